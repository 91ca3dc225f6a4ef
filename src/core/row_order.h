// The order in which a GPU takes a map's rows.
//
// Matrix products want tiles with few taps, so rows are sorted by the Gray rank of their taps. Channelwise work wants
// rows that share their inputs, so they are sorted by brick, and only within that by their taps. Both sort within
// windows of consecutive rows: one window would cluster best, but a tile's inputs would no longer be in the cache.
#pragma once

#include <array>
#include <cstdint>

#include "core/geometry.h"

namespace tapconv::detail {

struct RowOrder {
  static constexpr int kMaxMaskBits = 27;

  /// Large kernels give each run of this many taps one bit.
  int taps_per_bit = 1;
  std::array<std::uint32_t, kMaxMaskBits> bits{};  ///< Each run's bit.
  bool by_brick = false;
  int rank_bits = 0;    ///< Of a key, below the window's number.
  int key_bits = 0;     ///< Enough for a row's number too, and at most 31.
  int window_rows = 0;  ///< A multiple of the granule.

  RowOrder() = default;
  RowOrder(const Stencil& stencil, std::int64_t rows, int granule, bool channelwise);

  /// `mask` is the union of the `bits` of the row's taps.
  [[nodiscard]] constexpr std::uint32_t key(int row, const Site& site, std::uint32_t mask) const {
    return static_cast<std::uint32_t>(row / window_rows) << rank_bits |
           (by_brick ? brick_rank(site, mask) : gray_rank(mask));
  }
  /// Undoes `key`, unless `by_brick`.
  [[nodiscard]] constexpr std::uint32_t mask_of(std::uint32_t key) const {
    key &= (1U << rank_bits) - 1;
    return key ^ key >> 1;
  }

 private:
  static constexpr std::uint32_t gray_rank(std::uint32_t mask) {
    for (int shift = 1; shift < kMaxMaskBits; shift *= 2) mask ^= mask >> shift;
    return mask;
  }

  /// Hashes of the site's brick of 16 cells a side, and of its taps. A collision only costs a little speed.
  static constexpr std::uint32_t brick_rank(const Site& site, std::uint32_t mask) {
    constexpr std::uint32_t kGolden = 0x9e3779b1;
    constexpr int kTapBits = 11;
    auto brick = static_cast<std::uint32_t>(site.sample);
    for (const int position : site.position) brick = ((brick ^ brick >> 15) + (position >> 4)) * kGolden;
    return brick >> (32 - kMaxMaskBits + kTapBits) << kTapBits | mask * kGolden >> (32 - kTapBits);
  }
};

}  // namespace tapconv::detail
