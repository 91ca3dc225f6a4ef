#include "core/row_order.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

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

RowOrder::RowOrder(const Stencil& stencil, std::int64_t rows, int granule)
    : taps_per_bit(ceil_div(stencil.taps(), kMaskBits + 1)) {
  // The farthest taps are the rarest and gain most from being gathered in few tiles, so they get the highest bits.
  const int runs = ceil_div(stencil.taps(), taps_per_bit);
  std::array<std::pair<int, int>, kMaskBits + 1> by_distance{};
  for (int run = 0; run < runs; ++run) {
    const int middle = std::min(run * taps_per_bit + taps_per_bit / 2, stencil.taps() - 1);
    const bool centre = run == stencil.taps() / 2 / taps_per_bit;
    by_distance[run] = {centre ? -1 : distance_from_centre(stencil, middle), run};
  }
  std::sort(by_distance.begin(), by_distance.begin() + runs);
  for (int rank = 1; rank < runs; ++rank) bits[by_distance[rank].second] = 1U << (rank - 1);

  const char* tune = std::getenv("TUNE_WINDOW");
  const std::int64_t kWindowRows = tune ? std::atoi(tune) : 1 << 17;
  const auto windows = std::clamp<std::int64_t>((rows + kWindowRows / 2) / kWindowRows, 1, kMaxWindows);
  window_rows = static_cast<int>(round_up<std::int64_t>(std::max<std::int64_t>(ceil_div(rows, windows), 1), granule));
}

}  // namespace tapconv::detail
