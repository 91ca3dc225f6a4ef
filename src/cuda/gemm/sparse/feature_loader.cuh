// The loader of the sparse implicit GEMM for features: it finds the rows of `gathered rows * weights` in the map's
// table.
//
// The sum runs over the taps that the tile has. They are taken in batches: the 32 of one mask word, and in an adjoint
// those again for each repeat.
#pragma once

#include "cuda/gemm/copiers.cuh"

namespace tapconv::cuda {

/// A team reads consecutive slots, with one load, into lines `kTeams` apart, which are all swizzled alike.
/// This is the slot that a line of a tile of features therefore holds.
__device__ inline int slot_of_line(unsigned line) {
  return static_cast<int>(line / kSlabRows * kSlabRows + line % kTeams * (kSlabRows / kTeams) +
                          line % kSlabRows / kTeams);
}

template <class Tile>
class SparseFeatureLoader : public FeatureCopier<Tile> {
  using Base = FeatureCopier<Tile>;
  using Base::kTeamRows;
  using Base::lane_;
  using Base::team_;
  /// An entry of a batch is a tap, and above it a bit for each slab that has that tap.
  static constexpr int kTapBits = 16;
  static_assert(kMaxTaps <= 1 << kTapBits);

 public:
  struct Step : Base::Step {
    int repeat;  ///< If positive, the step reads this pass of each row's repeats, in place of the row itself.
  };

  __device__ SparseFeatureLoader(const SparseProblem& problem, int thread) : Base(problem, thread), problem_(problem) {
    chunk_stride_ = problem.chunks.take(entry_stride_);
  }

  __device__ void start(const ConvJob<Tile>& job) {
    first_slab_ = job.down * Tile::kSlabs;
    split_ = job.split;
    source_ = problem_.source.group(job.group);
    weight_row_ = job.group * problem_.width + job.left;
    slots_ = table().inputs + first_slab_ * kSlabRows + team_ * kTeamRows;
    word_ = repeat_ = 0;
    open_batch();
  }

  /// Warms the caches for a job that starts later.
  __device__ void announce(const ConvJob<Tile>& job) const {
    const int thread = team_ * kLineChunks + lane_;
    const int tap = thread / Tile::kSlabs;
    const int slab = job.down * Tile::kSlabs + thread % Tile::kSlabs;
    if (tap < 2) ptx::prefetch_l1(table().outputs + slab * kSlabRows + tap * kSlabRows / 2);
    if (tap >= table().taps) return;
    if (tap == 0 && table().masks != nullptr) ptx::prefetch_l1(table().masks + slab);
    if (tap == 0 && repeats().depths != nullptr) ptx::prefetch_l1(repeats().depths + slab);
    ptx::prefetch_l2(table().at(tap, slab * kSlabRows));
    ptx::prefetch_l2(table().at(tap, slab * kSlabRows + kSlabRows / 2));
  }

  [[nodiscard]] __device__ bool done() const { return steps_ == 0; }

  /// Once the job is done, `next` gives steps in which no slab is live. A job with nothing to sum takes one such step.
  __device__ Step next() {
    unsigned entry = __shfl_sync(kWholeWarp, entries_, entry_);
    if (entry_ >= 32 || done()) entry = 0;
    const int tap = entry % (1 << kTapBits);
    Step step;
    const int* slots = displaced(slots_, 4 * tap, table().slots);
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) step.rows[slab] = step.rows[slab].load(slots + slab * kSlabRows);
    step.source = displaced(source_, chunk_, kChunkBytes);
    step.weight_chunk = tap * problem_.chunks.value + chunk_;
    step.weight_row = weight_row_;
    step.repeat = repeat_;
    step.live = entry >> kTapBits;

    chunk_ += chunk_stride_;
    entry_ += entry_stride_;
    if (chunk_ >= problem_.chunks.value) chunk_ -= problem_.chunks.value, ++entry_;
    steps_ = max(steps_ - 1, 0);
    if (done() && more_batches_) [[unlikely]]
      advance_batch(), open_batch();
    return step;
  }

  __device__ void copy_gathered(const Step& step, std::uint32_t stage) const {
    if (step.repeat == 0) [[likely]] {
      this->template copy_rows<false>(step, stage);
    } else {
      copy_repeats(step, stage);
    }
  }

  __device__ void copy(const Step& step, std::uint32_t stage) const {
    copy_gathered(step, stage);
    this->copy_dense(step, stage);
  }

 private:
  [[nodiscard]] __device__ const Table& table() const { return problem_.table; }
  [[nodiscard]] __device__ const Repeats& repeats() const { return problem_.repeats; }

  __device__ void copy_repeats(const Step& step, std::uint32_t stage) const {
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const std::byte* from[kTeamRows];
#pragma unroll
      for (int i = 0; i < kTeamRows; ++i)
        from[i] = repeats().find(step.rows[slab].at[i], step.repeat, step.source, problem_.source.row_bytes);
#pragma unroll
      for (int i = 0; i < kTeamRows; ++i) {
        ptx::copy16(stage + this->offset_ + (slab * kTeamRows + i) * kTeamsBytes, from[i],
                    (step.live & 1 << slab) != 0 && from[i] != nullptr);
      }
    }
  }

  __device__ void advance_batch() {
    if (++word_ == table().words()) word_ = 0, ++repeat_;
  }

  /// Moves to the first batch, from the current one on, in which this job has steps.
  __device__ void open_batch() {
    const int lane = static_cast<int>(threadIdx.x % 32);
    for (;; advance_batch()) {
      // Every fourth lane reads the same slab.
      const int slab = first_slab_ + lane % Tile::kSlabs;
      unsigned mask = table().mask(table().regrouped ? split_ : word_, slab);
      more_batches_ = word_ + 1 < table().words();
      if (repeats().depths != nullptr) {
        const int depth = repeats().depths[slab];
        mask &= repeats().taps(word_, depth, repeat_);
        more_batches_ |= __any_sync(kWholeWarp, repeat_ < depth);
      }
      const unsigned taps = __reduce_or_sync(kWholeWarp, mask);
      const int bit = nth_bit(taps, lane);
      entries_ = 0;
#pragma unroll
      for (int i = 0; i < Tile::kSlabs; ++i)
        entries_ |= (__shfl_sync(kWholeWarp, mask, i) >> bit & 1) << (kTapBits + i);
      entries_ = lane < __popc(taps) ? entries_ | (word_ * 32 + bit) : 0;

      const int steps = ceil_div<unsigned>(__popc(taps) * problem_.chunks.value, kLineChunks);
      const int first = table().regrouped ? 0 : split_start(problem_, steps, split_);
      steps_ = table().regrouped ? steps : split_start(problem_, steps, split_ + 1) - first;
      entry_ = first * kLineChunks + lane_;
      chunk_ = problem_.chunks.take(entry_);
      if (steps_ > 0 || !more_batches_) break;
    }
    // Each warp brings in one slab's part of the table, a tap to a lane.
    const int slab = team_ / 4;
    if (slab >= Tile::kSlabs || entries_ == 0) return;
    const int* slots = table().at(entries_ % (1 << kTapBits), (first_slab_ + slab) * kSlabRows);
    ptx::prefetch_l1(slots);
    ptx::prefetch_l1(slots + kSlabRows / 2);
  }

  /// The position of the `n`-th set bit.
  __device__ static int nth_bit(unsigned bits, int n) {
    int place = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      if (__popc(bits << (32 - place - step)) <= n) place += step;
    }
    return place;
  }

  const SparseProblem& problem_;
  int entry_stride_ = kLineChunks, chunk_stride_ = 0;  // How far `entry_` and `chunk_` move in a step.

  // The state of the current job.
  int first_slab_ = 0, split_ = 0, weight_row_ = 0;
  const std::byte* source_ = nullptr;
  const int* slots_ = table().inputs;

  // The batch: lane `i` of `entries_` holds its entry `i`.
  int word_ = 0, repeat_ = 0;
  bool more_batches_ = false;
  unsigned entries_ = 0;
  int steps_ = 0, entry_ = 0, chunk_ = 0;
};

}  // namespace tapconv::cuda
