// The loader of the sparse weight gradient: it finds the rows of `gathered rows, transposed * output gradient`. The sum
// runs over the slabs of the map that have any of the tile's taps.
#pragma once

#include "cuda/gemm/copiers.cuh"

namespace tapconv::cuda {

template <class Tile>
class SparseWgradLoader : public WgradCopier<Tile> {
  using Base = WgradCopier<Tile>;
  using Base::kPanels;
  using Base::kTeamRows;
  using Base::team_;
  static_assert(Base::kTileChunks <= 32, "a tile's taps must fit one word");

 public:
  using typename Base::Step;

  __device__ SparseWgradLoader(const SparseProblem& problem, int thread) : Base(problem, thread), problem_(problem) {}

  __device__ void start(const ConvJob<Tile>& job) {
    first_tap_ = job.down * Base::kTileChunks;
    problem_.chunks.take(first_tap_);
    outputs_ = table().outputs + (table().packed ? std::int64_t{first_tap_} * table().slots : 0);
#pragma unroll
    for (unsigned& taps : taps_of_) taps = 0;
    this->aim(job, [&](int panel, int tap) {
      taps_of_[Base::slab_of(panel)] |= __reduce_or_sync(kWholeWarp, 1U << (tap - first_tap_));
      inputs_[panel] = table().at(min(tap, table().taps - 1), 0);
    });
    batch_ = first_slab(job.split) - 32;
    end_ = first_slab(job.split + 1);
    open_batch();
  }

  [[nodiscard]] __device__ bool done() const { return pending_ == 0; }

  __device__ Step next() {
    const int index = __ffs(pending_) - 1;
    const int slot = done() ? 0 : (batch_ + index) * kSlabRows + depth_ + team_ * kTeamRows;
    Step step = this->aimed(done(), __shfl_sync(kWholeWarp, live_, index));
    step.outputs = read_slots(outputs_, slot);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) step.inputs[panel] = read_slots(inputs_[panel], slot);
    depth_ = done() ? 0 : (depth_ + Tile::kDepth) % kSlabRows;
    if (depth_ == 0) pending_ &= pending_ - 1;
    if (__builtin_expect(done(), 0)) open_batch();
    return step;
  }

 private:
  [[nodiscard]] __device__ const Table& table() const { return problem_.table; }

  /// Tapered splits shrink evenly, from 1.75 times their mean length to a quarter of it.
  [[nodiscard]] __device__ int first_slab(int split) const {
    const int even = split_start(problem_, table().slabs(), split);
    if (!problem_.tapered) return even;
    const std::int64_t slabs = table().slabs();
    return even + static_cast<int>(3 * (slabs - even) * even / (4 * slabs));
  }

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
      const unsigned taps = slab < end_ ? table().mask_from(first_tap_, slab) : 0;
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

  /// Prefetches a slab's part of the table. The four warps divide it by halves of the slab, and by odd and even taps.
  __device__ void prefetch(int slab, unsigned taps) const {
    const int warp = team_ / 4;
    const int slot = slab * kSlabRows + warp % 2 * (kSlabRows / 2);
    if (warp >= 2) ptx::prefetch_l2(outputs_ + slot);
    for (taps &= 0x55555555U << warp / 2; taps != 0; taps &= taps - 1) {
      ptx::prefetch_l2(table().at(min(first_tap_ + __ffs(taps) - 1, table().taps - 1), slot));
    }
  }

  const SparseProblem& problem_;

  // The job. `inputs_` has the table's line for this thread's tap in each panel, and `taps_of_` the taps of each slab
  // of the tile, as bits from `first_tap_` on.
  int first_tap_ = 0, end_ = 0;
  const int* inputs_[kPanels] = {};
  const int* outputs_ = nullptr;
  unsigned taps_of_[Tile::kSlabs] = {};

  // The batch of 32 of the map's slabs: `pending_` has a bit for each that is still to come, and `live_` is
  // `Step::live` for this lane's slab.
  int batch_ = 0;
  unsigned pending_ = 0, live_ = 0;
  int depth_ = 0;  // Rows already loaded of the current slab.
};

}  // namespace tapconv::cuda
