// 128 rows as a warp sees them when it groups them by their taps: a lane for each tap, and a bit for each row.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// A set of a warp's 128 rows. Row `32 * word + lane` belongs to that lane.
struct RowBits {
  static constexpr int kWords = 4;
  static constexpr int kRows = 32 * kWords;
  /// The tap that `by_tap` gives every row, and the one that it gives none.
  static constexpr int kEveryTap = 31, kNoTap = 30;

  std::uint32_t words[kWords];

  /// From each lane's masks, the rows that have this lane's tap.
  __device__ static RowBits by_tap(const std::uint32_t (&masks)[kWords]) {
    RowBits set;
#pragma unroll
    for (int i = 0; i < kWords; ++i) set.words[i] = transposed((masks[i] | 1U << kEveryTap) & ~(1U << kNoTap));
    return set;
  }

  [[nodiscard]] __device__ int count() const {
    return __popc(words[0]) + __popc(words[1]) + __popc(words[2]) + __popc(words[3]);
  }
  [[nodiscard]] __device__ RowBits of_lane(int lane) const {
    return each([&](int i) { return __shfl_sync(kWholeWarp, words[i], lane); });
  }
  [[nodiscard]] __device__ RowBits without(const RowBits& other) const {
    return each([&](int i) { return words[i] & ~other.words[i]; });
  }
  /// The union of this lane's set with those of all lower lanes.
  [[nodiscard]] __device__ RowBits accumulated() const {
    return each([&](int i) {
      std::uint32_t word = words[i];
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) word |= __shfl_up_sync(kWholeWarp, word, distance);
      return word;
    });
  }

  [[nodiscard]] __device__ bool has_own(int word) const { return (words[word] >> lane_index() & 1) != 0; }
  /// How many of the set's rows come before this lane's row of a word.
  [[nodiscard]] __device__ int before_own(int word) const {
    int count = __popc(words[word] & ((1U << lane_index()) - 1));
#pragma unroll
    for (int i = 0; i < word; ++i) count += __popc(words[i]);
    return count;
  }

  template <class Word>
  __device__ static RowBits each(Word word) {
    return {{word(0), word(1), word(2), word(3)}};
  }

 private:
  /// Gives lane `i` bit `i` of every lane's word.
  __device__ static std::uint32_t transposed(std::uint32_t word) {
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      const std::uint32_t low = ~0U / ((1U << step) + 1);
      const bool upper = (lane_index() & step) != 0;
      const std::uint32_t other = __shfl_xor_sync(kWholeWarp, word, step);
      word = ptx::blend(upper ? ~low : low, word, __funnelshift_l(other, other, upper ? 32 - step : step));
    }
    return word;
  }
};

}  // namespace tapconv::cuda
