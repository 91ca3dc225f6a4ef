// Loads the stages of `gathered rows * weights`.
//
// The sum runs over the taps that the tile has and, within each, over its channels, a chunk at a time. Each thread of
// a team keeps its own place in that sequence, so several narrow taps fold into one stage and no width needs padding
// beyond a chunk.
//
// Every loader works in two steps, which lets a pipeline read the table well ahead of the rows that it names:
// `next` starts the table reads for one stage, and `copy` starts that stage's copies.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

template <class Tile>
class FeatureLoader {
  static constexpr int kTeamRows = kSlabRows / kTeams;

 public:
  struct Step {
    Rows<kTeamRows> rows[Tile::kSlabs];
    const std::byte* source;  ///< This thread's chunk of row 0.
    int weight_chunk;         ///< Its place in a row of the weights, or -1 past the last tap.
    int first_column;
    unsigned live;  ///< A bit for each slab that has something to multiply.
  };

  __device__ FeatureLoader(const Problem& problem, int thread)
      : problem_(problem), team_(thread / kLineChunks), lane_(thread % kLineChunks) {
    const Gathered& gathered = problem.gathered;
    merging_ = gathered.merged != nullptr && *gathered.repeats.count > 0;
  }

  __device__ void start(const Job& job) {
    first_slab_ = job.down * Tile::kSlabs;
    first_column_ = job.across * Tile::kWidth;
    int taps = 0;
    for (int word = table().words() - 1; word >= 0; --word) {
      read_masks(word);
      taps += __popc(pending_);
    }
    const int steps = ceil_div(taps * chunks(), kLineChunks);
    const int first = Job::boundary(steps, job.split, problem_.splits);
    steps_ = Job::boundary(steps, job.split + 1, problem_.splits) - first;
    chunk_ = first * kLineChunks + lane_;
    settle();
  }

  /// Warms the caches for a job that starts later.
  __device__ void announce(const Job& job) const {
    const int thread = team_ * kLineChunks + lane_;
    const int tap = thread / Tile::kSlabs;
    const int slab = job.down * Tile::kSlabs + thread % Tile::kSlabs;
    if (tap >= table().taps) return;
    if (tap == 0 && table().masks != nullptr) ptx::prefetch_l1(table().masks + slab);
    ptx::prefetch_l2(table().at(tap, slab * kSlabRows));
    ptx::prefetch_l2(table().at(tap, slab * kSlabRows + kSlabRows / 2));
  }

  [[nodiscard]] __device__ bool done() const { return steps_ <= 0; }

  /// A job with nothing to sum still takes one step, in which no slab is live.
  __device__ Step next() {
    const unsigned bit = done() ? 0 : pending_ & -pending_;
    const int tap = word_ * 32 + __ffs(bit) - 1;
    const int* rows = table().at(tap, first_slab_ * kSlabRows + team_ * kTeamRows);
    Step step;
    unsigned live = 0;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      step.rows[slab] = Rows<kTeamRows>::load(rows + slab * kSlabRows, masks_[slab] & bit);
      if (masks_[slab] & bit) live |= 1 << slab;
    }
    const Gathered& gathered = problem_.gathered;
    step.source = (merging_ && tap != centre() ? gathered.merged : gathered.source.data) + chunk_ * kChunkBytes;
    step.weight_chunk = bit != 0 ? tap * chunks() + chunk_ : -1;
    step.first_column = first_column_;
    step.live = __reduce_or_sync(kWholeWarp, live);
    --steps_;
    chunk_ += kLineChunks;
    settle();
    return step;
  }

  /// `barrier` is the one that the copy engine reports to, on chips that have one.
  __device__ void copy(const Step& step, std::uint32_t stage, [[maybe_unused]] std::uint32_t barrier = 0) const {
    if (step.live == 0) return;
    const std::uint32_t row_bytes = problem_.gathered.source.row_bytes;
#if __CUDA_ARCH__ == 900
    if (problem_.boxed && team_ == 0 && lane_ == 0) {
      ptx::copy_box(stage + Tile::kABytes, problem_.boxes, step.weight_chunk * (Tile::kDepth / kLineChunks),
                    step.first_column, Tile::kBBytes, barrier);
    }
#endif
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      if ((step.live >> slab & 1) == 0) continue;
#pragma unroll
      for (int i = 0; i < kTeamRows; ++i) {
        const int row = step.rows[slab].row[i];
        ptx::copy16(stage + slab * Tile::kSlabBytes + swizzled(team_ * kTeamRows + i, lane_),
                    step.source + std::uint64_t{static_cast<unsigned>(row)} * row_bytes, row >= 0);
      }
    }
    if (problem_.boxed) return;
    const std::int64_t pitch = std::int64_t{table().taps} * row_bytes;
    const int column = step.first_column + team_;
    const std::byte* weights = problem_.dense.data + column * pitch + std::int64_t{step.weight_chunk} * kChunkBytes;
    const int columns = step.weight_chunk >= 0 ? problem_.width - column : 0;
#pragma unroll
    for (int line = 0; line < Tile::kWidth; line += kTeams) {
      ptx::copy16(stage + Tile::kABytes + line * kLineBytes + swizzled(team_, lane_), weights, line < columns);
      weights += kTeams * pitch;
    }
  }

 private:
  [[nodiscard]] __device__ const Table& table() const { return problem_.gathered.table; }
  [[nodiscard]] __device__ int chunks() const { return problem_.gathered.source.chunks(); }
  [[nodiscard]] __device__ int centre() const { return table().taps / 2; }

  __device__ void read_masks(int word) {
    word_ = word;
    pending_ = 0;
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      masks_[slab] = table().mask(word, first_slab_ + slab);
      if (merging_ && problem_.gathered.repeats.in_slab[first_slab_ + slab]) {
        masks_[slab] = word == centre() / 32 ? 1U << centre() % 32 : 0;
      }
      pending_ |= masks_[slab];
    }
  }

  /// Drops taps until `chunk_` lies within the lowest pending one, or none is left.
  __device__ void settle() {
    while (true) {
      for (; pending_ != 0 && chunk_ >= chunks(); chunk_ -= chunks()) pending_ &= pending_ - 1;
      if (pending_ != 0 || word_ + 1 >= table().words()) return;
      read_masks(word_ + 1);
    }
  }

  const Problem& problem_;
  const int team_, lane_;
  bool merging_;
  int first_slab_ = 0, first_column_ = 0;
  int steps_ = 0;
  int word_ = 0, chunk_ = 0;
  unsigned masks_[Tile::kSlabs] = {};  // Of the 32 taps in `word_`.
  unsigned pending_ = 0;               // Those of them that are still to come.
};

}  // namespace tapconv::cuda
