// Loads the stages of `gathered rows, transposed * output gradient`.
//
// A tile covers a stretch of (tap, channel), so narrow layers share one load of the gradient among several taps. The
// sum runs over the slabs of the map that have any of those taps. See `FeatureLoader` for the interface.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

template <class Tile>
class WeightLoader {
  static constexpr int kTeamRows = Tile::kDepth / kTeams;
  static constexpr int kPanels = Tile::kHeight / Tile::kDepth;
  static constexpr int kTileChunks = kPanels * kLineChunks;
  static constexpr int kChunkElements = Tile::kDepth / kLineChunks;
  static constexpr int kWidthChunks = Tile::kWidth / kChunkElements;
  static_assert(kTileChunks <= 32, "a tile's taps must fit one word");

 public:
  struct Step {
    Pack<int, kTeamRows> inputs[kPanels];
    Pack<int, kTeamRows> outputs;
    const std::byte* input_source[kPanels];  ///< This thread's chunk of row 0.
    const std::byte* output_source;
    int output_chunks;  ///< From this thread's first to the end of the group.
    unsigned live;      ///< A bit for each slab of the tile that has something to multiply.
  };

  __device__ WeightLoader(const Problem& problem, int thread)
      : problem_(problem), team_(thread / kLineChunks), lane_(thread % kLineChunks), offset_(swizzled(team_, lane_)) {}

  // Lines past the last tap or channel hold the last tap again, or zeros. They reach only sums that are never stored.
  __device__ void start(const Job<Tile>& job) {
    first_tap_ = job.down * kTileChunks;
    problem_.chunks.take(first_tap_);
#pragma unroll
    for (unsigned& taps : taps_of_) taps = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      int tap = job.down * kTileChunks + panel * kLineChunks + lane_;
      input_source_[panel] = problem_.gathered.source.group(job.group) + problem_.chunks.take(tap) * kChunkBytes;
      taps_of_[slab_of(panel)] |= __reduce_or_sync(kWholeWarp, 1U << (tap - first_tap_));
      inputs_[panel] = table().at(min(tap, table().taps - 1), 0);
    }
    const int chunk = job.left / kChunkElements + lane_;
    output_source_ = problem_.dense.group(job.group) + chunk * kChunkBytes;
    output_chunks_ = problem_.dense.chunks() - chunk;
    batch_ = split_start(problem_, table().slabs(), job.split) - 32;
    end_ = split_start(problem_, table().slabs(), job.split + 1);
    open_batch();
  }

  __device__ void announce(const Job<Tile>& /*job*/) const {}

  [[nodiscard]] __device__ bool done() const { return pending_ == 0; }

  __device__ Step next() {
    const int index = __ffs(pending_) - 1;
    const int slot = done() ? 0 : (batch_ + index) * kSlabRows + depth_ + team_ * kTeamRows;
    const unsigned live = __shfl_sync(kWholeWarp, live_, index);
    Step step;
    step.live = done() ? 0 : live;
    step.outputs = read_slots(table().outputs, slot);
    step.output_source = output_source_;
    step.output_chunks = done() ? 0 : output_chunks_;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      step.inputs[panel] = read_slots(inputs_[panel], slot);
      step.input_source[panel] = input_source_[panel];
    }
    depth_ = done() ? 0 : (depth_ + Tile::kDepth) % kSlabRows;
    if (depth_ == 0) pending_ &= pending_ - 1;
    if (__builtin_expect(done(), 0)) open_batch();
    return step;
  }

  __device__ void copy_box(const Step& /*step*/, std::uint32_t /*stage*/, std::uint32_t /*barrier*/) const {}

  __device__ void copy(const Step& step, std::uint32_t stage) const {
    const Matrix& source = problem_.gathered.source;
    stage += offset_;
#pragma unroll
    for (int i = 0; i < kPanels * kTeamRows; ++i) {
      const int panel = i / kTeamRows;
      const int row = step.inputs[panel].at[i % kTeamRows];
      const bool live = step.live & 1 << slab_of(panel);
      ptx::copy16(stage + i * kTeamsBytes, displaced(step.input_source[panel], row, source.row_bytes),
                  live && row >= 0);
    }
    if (kWidthChunks < kLineChunks && lane_ >= kWidthChunks) return;
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const int row = step.outputs.at[i];
      const std::byte* from = displaced(step.output_source, row, problem_.dense.row_bytes);
#pragma unroll
      for (int chunk = 0; chunk < kWidthChunks; chunk += kLineChunks) {
        ptx::copy16(stage + Tile::kABytes + chunk / kLineChunks * Tile::kPanelBytes + i * kTeamsBytes,
                    from + chunk * kChunkBytes, chunk < step.output_chunks && row >= 0);
      }
    }
  }

 private:
  [[nodiscard]] __device__ const Table& table() const { return problem_.gathered.table; }
  __device__ static constexpr int slab_of(int panel) { return panel * Tile::kDepth / kSlabRows; }

  __device__ static Pack<int, kTeamRows> read_slots(const int* rows, int slot) {
    rows = displaced(rows, slot, sizeof(int));
    ptx::prefetch_l1(rows + kSlabRows);  // The next slab is usually the next step's.
    return Pack<int, kTeamRows>::load(rows);
  }

  /// Looks through the map, a lane to a slab, until a batch of 32 has work or none is left.
  __device__ void open_batch() {
    while (pending_ == 0 && batch_ + 32 < end_) {
      batch_ += 32;
      const int slab = batch_ + static_cast<int>(threadIdx.x % 32);
      const unsigned taps = slab < end_ ? taps_in(slab) : 0;
      live_ = 0;
      unsigned wanted = 0;
#pragma unroll
      for (int i = 0; i < Tile::kSlabs; ++i) {
        if (taps & taps_of_[i]) live_ |= 1 << i;
        wanted |= taps_of_[i];
      }
      pending_ = __ballot_sync(kWholeWarp, live_ != 0);
      if (table().masks != nullptr)
        ptx::prefetch_l1(table().masks + std::int64_t{first_tap_ / 32} * table().slabs() + slab + 32);
      if (live_ != 0) prefetch(slab, wanted);
    }
  }

  /// The slab's mask, shifted to start at the tile's first tap.
  [[nodiscard]] __device__ unsigned taps_in(int slab) const {
    const int word = first_tap_ / 32;
    const unsigned high = word + 1 < table().words() ? table().mask(word + 1, slab) : 0;
    return __funnelshift_r(table().mask(word, slab), high, first_tap_);
  }

  /// The four warps share the work: two halves of a slab, and two parities of tap.
  __device__ void prefetch(int slab, unsigned taps) const {
    const int warp = team_ / 4;
    const int slot = slab * kSlabRows + warp % 2 * (kSlabRows / 2);
    if (warp >= 2) ptx::prefetch_l2(table().outputs + slot);
    for (taps &= 0x55555555U << warp / 2; taps != 0; taps &= taps - 1) {
      ptx::prefetch_l2(table().at(min(first_tap_ + __ffs(taps) - 1, table().taps - 1), slot));
    }
  }

  const Problem& problem_;
  const int team_, lane_;
  const std::uint32_t offset_;  // Of this thread's first chunk in a stage.

  // The job. Each panel has this thread's tap and channels; each slab of the tile, its taps from `first_tap_` on.
  int first_tap_ = 0, end_ = 0;
  const int* inputs_[kPanels] = {};
  const std::byte* input_source_[kPanels] = {};
  const std::byte* output_source_ = nullptr;
  int output_chunks_ = 0;
  unsigned taps_of_[Tile::kSlabs] = {};

  // The batch of the map's slabs: those still to come, and `Step::live` for this lane's.
  int batch_ = 0;
  unsigned pending_ = 0, live_ = 0;
  int depth_ = 0;  // Rows already loaded of the current slab.
};

}  // namespace tapconv::cuda
