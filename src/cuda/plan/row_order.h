// The order in which a GPU takes a map's rows.
//
// Matrix products want tiles with few taps, so rows are sorted by the Gray rank of their taps, within windows of
// consecutive rows: one window would cluster best, but a tile's inputs would no longer be in the cache. Channelwise
// work wants rows that share their inputs, so they are sorted along the Z-order curve.
#pragma once

#include <array>
#include <cstdint>

#include "core/divisor.h"
#include "core/geometry.h"

namespace tapconv::detail {

/// The place of a mask in the Gray code, where each differs from the next in one bit.
constexpr std::uint32_t gray_rank(std::uint32_t mask) {
  for (int shift = 1; shift < 32; shift *= 2) mask ^= mask >> shift;
  return mask;
}

/// From how many rows on layers that multiply this often for each pair gain more from ordered rows than it costs to
/// order them.
int fewest_ordered_rows(int taps, std::int64_t pair_products);

struct RowOrder {
  static constexpr int kMaxMaskBits = 27;
  static constexpr int kCurveBits = 29;

  /// Large kernels give each run of this many taps one bit.
  Divisor taps_per_bit;
  std::array<std::uint32_t, kMaxMaskBits> bits{};  ///< Each run's bit.
  bool by_place = false;
  int dimensions = 0;
  int rank_bits = 0;  ///< The bits of a key that lie below the window's number.
  /// A rank's lowest bits, which are dropped to make room for the numbers of very many windows.
  int lost_bits = 0;
  int key_bits = 0;     ///< The bits of a whole key: enough for a row's number too, and at most 31.
  Divisor window_rows;  ///< A multiple of the granule.

  RowOrder() = default;
  /// A tap that every row has, the `own_tap` of a submanifold map, needs no bit.
  RowOrder(const Stencil& stencil, const Grid& grid, std::int64_t rows, int granule, bool channelwise,
           int own_tap = -1);

  [[nodiscard]] constexpr std::uint32_t bit_of(int tap) const {
    taps_per_bit.take(tap);
    return bits[tap];
  }
  /// `mask` is the union of the `bits` of the row's taps.
  [[nodiscard]] constexpr std::uint32_t key(int row, const Site& site, std::uint32_t mask) const {
    window_rows.take(row);
    return static_cast<std::uint32_t>(row) << rank_bits | (by_place ? curve_rank(site) : gray_rank(mask) >> lost_bits);
  }
  /// Undoes `key`, unless `by_place` or with `lost_bits`.
  [[nodiscard]] constexpr std::uint32_t mask_of(std::uint32_t key) const {
    key &= (1U << rank_bits) - 1;
    return key ^ key >> 1;
  }

 private:
  /// Interleaves the low bits of the position. The rest, and the sample, only shift the curve by a hash: where two
  /// stretches then overlap, that costs a little speed.
  [[nodiscard]] constexpr std::uint32_t curve_rank(const Site& site) const {
    constexpr std::uint32_t kGolden = 0x9e3779b1;
    constexpr int kUnshiftedBits = 12;
    const int axis_bits = kCurveBits / dimensions;
    auto hash = static_cast<std::uint32_t>(site.sample);
    std::uint32_t code = 0;
    for (int axis = 0; axis < kMaxDimensions; ++axis) {
      const auto position = static_cast<std::uint32_t>(site.position[axis]);
      hash = ((hash ^ hash >> 15) + (position >> axis_bits)) * kGolden;
      for (int bit = 0; bit < axis_bits; ++bit)
        code |= (position >> bit & 1) << (bit * dimensions + kMaxDimensions - 1 - axis) % 32;
    }
    return (code + (hash >> kUnshiftedBits << kUnshiftedBits)) % (1U << kCurveBits);
  }
};

}  // namespace tapconv::detail
