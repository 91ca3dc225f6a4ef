#include "cuda/plan/row_order.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "tapconv/sites.h"

namespace tapconv::detail {
namespace {

int distance_from_centre(const Stencil& stencil, int tap) {
  int distance = 0;
  for (int axis = kMaxDimensions - 1; axis >= 0; --axis) {
    distance += std::abs(tap % stencil.size[axis] - stencil.size[axis] / 2);
    tap /= stencil.size[axis];
  }
  return distance;
}

}  // namespace

int fewest_ordered_rows(int taps, std::int64_t pair_products) {
  // In nanoseconds on an H100. Narrow layers are bound by their loads, and cost as much as one of 32 channels.
  constexpr double kSortLatency = 30000, kSortRow = 0.15, kSavedByProduct = 2.5e-6;
  const double products = taps * static_cast<double>(std::max<std::int64_t>(pair_products, 1024));
  // `kSortRow` is for 27 taps. A row's sort key needs a look-up for each tap, so larger kernels cost more.
  const double gain = kSavedByProduct * products - kSortRow * std::max(taps / 27.0, 1.0);
  return static_cast<int>(gain * kMaxRows > kSortLatency ? kSortLatency / gain : kMaxRows);
}

RowOrder::RowOrder(const Stencil& stencil, const Grid& grid, std::int64_t rows, int granule, bool channelwise,
                   int own_tap)
    : taps_per_bit(ceil_div(stencil.taps(), kMaxMaskBits)), by_place(channelwise), dimensions(grid.dimensions) {
  // The farthest taps are the rarest and gain most from being gathered in few tiles, so they get the highest bits.
  const int length = taps_per_bit.value;
  int runs = 0;
  std::array<std::pair<int, int>, kMaxMaskBits> by_distance{};
  for (int run = 0; run * length < stencil.taps(); ++run) {
    const int middle = std::min(run * length + length / 2, stencil.taps() - 1);
    if (length > 1 || run != own_tap) by_distance[runs++] = {distance_from_centre(stencil, middle), run};
  }
  std::sort(by_distance.begin(), by_distance.begin() + runs);
  for (int rank = 0; rank < runs; ++rank) bits[by_distance[rank].second] = 1U << rank;

  // Up to three windows' worth of rows gain more from being sorted as one than they lose in the cache.
  constexpr std::int64_t kWindowRows = 1 << 17;
  const std::int64_t windows = by_place || rows < 3 * kWindowRows ? 1 : (rows + kWindowRows / 2) / kWindowRows;
  window_rows =
      Divisor(static_cast<int>(round_up<std::int64_t>(std::max<std::int64_t>(ceil_div(rows, windows), 1), granule)));
  const auto bits_for = [](std::int64_t value) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value)));
  };
  lost_bits = std::max(runs + bits_for(windows - 1) - 31, 0);
  rank_bits = by_place ? kCurveBits : runs - lost_bits;
  key_bits = std::max(rank_bits + bits_for(windows - 1), bits_for(rows));
}

}  // namespace tapconv::detail
