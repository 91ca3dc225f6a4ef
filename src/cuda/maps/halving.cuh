// Groups rows with like taps, better than a sort by fixed keys can: about a tenth fewer rows are multiplied.
//
// A block halves its rows again and again, down to slabs. To choose a first half it drops the rows that have the rarest
// tap, then those with the next rarest, and so on for as long as enough rows are left. The first half therefore lacks
// all of those taps. Counting the taps again after each one would save another hundredth of the rows, and take several
// times as long.
#pragma once

#include "cuda/maps/map.h"
#include "cuda/maps/row_bits.cuh"

namespace tapconv::cuda {

class Halving {
 public:
  static constexpr int kRows = 1024;
  static constexpr int kThreadRows = RowBits::kWords;
  static constexpr int kThreads = kRows / kThreadRows;

  /// A thread's rows. Rows whose masks have all bits set stay last in the block if they start there.
  struct Rows {
    std::uint32_t taps[kThreadRows];
    int numbers[kThreadRows];
  };

  /// The place of one of this thread's rows among the block's.
  __device__ static int place(int item) { return warp_index() * RowBits::kRows + 32 * item + lane_index(); }

  /// Reorders the block's rows, of which only the first `count` matter. The whole block calls this.
  __device__ static void reorder(Rows& rows, int count) {
    __shared__ uint2 moved[kRows];
#pragma unroll 1
    for (int size = kRows; size > kSlabRows; size /= 2) {
      if (count <= size / 2) continue;
      Halving(size).scatter(rows, moved);
      __syncthreads();
#pragma unroll
      for (int item = 0; item < kThreadRows; ++item) {
        const uint2 row = moved[place(item)];
        rows.taps[item] = row.x, rows.numbers[item] = static_cast<int>(row.y);
      }
    }
  }

 private:
  using Counts = int[kThreads / 32][32];  // For each warp and lane.

  /// The rows are halved in stretches of `size`.
  __device__ explicit Halving(int size)
      : half_(size / 2), warps_(size / RowBits::kRows), first_warp_(warp_index() & -warps_) {}

  __device__ static int warp_index() { return static_cast<int>(threadIdx.x / 32); }

  /// Sorts the lanes' values, by a bitonic network.
  __device__ static int sorted(int value) {
#pragma unroll
    for (int size = 2; size <= 32; size *= 2) {
#pragma unroll
      for (int step = size / 2; step > 0; step /= 2) {
        const int other = __shfl_xor_sync(kWholeWarp, value, step == size / 2 ? size - 1 : step);
        value = (lane_index() & step) != 0 ? max(value, other) : min(value, other);
      }
    }
    return value;
  }

  /// The size of this lane's set over the whole stretch, and over its warps before this one.
  [[nodiscard]] __device__ int2 add_up(const RowBits& set, Counts& counts) const {
    counts[warp_index()][lane_index()] = set.count();
    __syncthreads();
    int2 sums{};
#pragma unroll
    for (int i = 0; i < kThreads / 32; ++i) {
      const int count = i < warps_ ? counts[first_warp_ + i][lane_index()] : 0;
      sums.x += count;
      sums.y += first_warp_ + i < warp_index() ? count : 0;
    }
    return sums;
  }

  /// Moves each row to its half. The first half takes the rows that lack the most rare taps, and fills up with rows
  /// that have only the last of those. Both halves keep their order.
  __device__ void scatter(const Rows& rows, uint2 (&to)[kRows]) const {
    __shared__ Counts counts[2];
    const RowBits by_tap = RowBits::by_tap(rows.taps);
    const int tap = sorted(add_up(by_tap, counts[0]).x * 32 + lane_index()) % 32;
    const RowBits with_rarest = by_tap.of_lane(tap).accumulated();
    const auto [all, earlier] = add_up(with_rarest, counts[1]);
    // The count always includes `kNoTap`, and never `kEveryTap`.
    const int taps = __popc(__ballot_sync(kWholeWarp, all <= half_));

    const RowBits dropped = with_rarest.of_lane(taps - 1);
    const RowBits spare = with_rarest.of_lane(taps).without(dropped);
    const int dropped_earlier = __shfl_sync(kWholeWarp, earlier, taps - 1);
    const int spare_earlier = __shfl_sync(kWholeWarp, earlier, taps) - dropped_earlier;
    const int needed = __shfl_sync(kWholeWarp, all, taps) - half_;
#pragma unroll
    for (int item = 0; item < kThreadRows; ++item) {
      const int spare_before = spare_earlier + spare.before_own(item);
      const int second_before = dropped_earlier + dropped.before_own(item) + max(spare_before - needed, 0);
      const bool second = dropped.has_own(item) || (spare.has_own(item) && spare_before >= needed);
      to[second ? first_warp_ * RowBits::kRows + half_ + second_before : place(item) - second_before] = {
          rows.taps[item], static_cast<unsigned>(rows.numbers[item])};
    }
  }

  const int half_, warps_, first_warp_;
};

}  // namespace tapconv::cuda
