// The order in which a GPU takes a map's rows, so that each tile has few taps.
//
// Rows are sorted by the Gray rank of their taps, within windows of consecutive rows. One window would cluster best,
// but then a tile's neighbours are no longer in the cache.
#pragma once

#include <array>
#include <cstdint>

#include "core/geometry.h"

namespace tapconv::detail {

struct RowOrder {
  static constexpr int kMaskBits = 26;
  static constexpr int kMaxWindows = 32;

  /// Large kernels give each run of this many taps one bit.
  int taps_per_bit = 1;
  /// Each run's bit. The centre's is 0, since every row has it.
  std::array<std::uint32_t, kMaskBits + 1> bits{};
  int window_rows = 0;

  /// `window_rows` will be a multiple of `granule`.
  RowOrder(const Stencil& stencil, std::int64_t rows, int granule);

  /// A 31-bit sort key. `mask` is the union of the `bits` of the row's taps.
  [[nodiscard]] constexpr std::uint32_t key(int row, std::uint32_t mask) const {
    for (int shift = 1; shift < kMaskBits; shift *= 2) mask ^= mask >> shift;
    return static_cast<std::uint32_t>(row / window_rows) << kMaskBits | mask;
  }
  static constexpr std::uint32_t mask_of(std::uint32_t key) {
    key &= (1U << kMaskBits) - 1;
    return key ^ key >> 1;
  }
};

}  // namespace tapconv::detail
