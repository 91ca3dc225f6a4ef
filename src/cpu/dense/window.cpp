#include "cpu/dense/window.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

namespace tapconv::cpu {
namespace {

/// A window stays in the second-level cache while each result channel passes over it.
constexpr std::int64_t kWindowBytes = 128 << 10;
/// Products that are summed in registers before they join a total. Their weights stay in the first-level cache.
constexpr std::int64_t kMaxSteps = 512;
constexpr std::int64_t kMaxRows = 384;
/// Narrow groups are staged several at a time, so that a channels-last array is read in whole cache lines.
constexpr std::int64_t kBundleChannels = 16;
/// Narrow groups spend more of their time staging, and get larger boxes, which have less halo.
constexpr std::int64_t kBoxCells = 512, kNarrowBoxCells = 1024;

std::int64_t product(const PassAxes& axes) {
  return std::reduce(axes.begin(), axes.end(), std::int64_t{1}, std::multiplies{});
}

}  // namespace

Windows::Windows(const Pass& pass, int lanes, int value_bytes) : pass_(pass), lanes_(lanes), box_(pass.result.extents) {
  const std::int64_t budget = kWindowBytes / value_bytes;
  const std::int64_t widest = std::max(pass.depth(), pass.rows());
  std::int64_t plane = 0;
  // A widely dilated kernel may need a smaller box for even one plane to fit.
  for (std::int64_t cells = widest < kBundleChannels ? kNarrowBoxCells : kBoxCells; cells > 0; cells /= 2) {
    choose_box(cells);
    plane = lay_out_plane();
    if (plane <= budget || cells <= lanes) break;
  }

  Box largest;
  locate(0, largest);
  plane_stride_ = spread_stride(plane + lanes, value_bytes);
  result_stride_ = spread_stride(std::ssize(largest.starts) * lanes, value_bytes);

  const std::int64_t planes = budget / plane_stride_;
  depth_ = even_piece(pass.depth(), std::min(planes, kMaxSteps / std::max<std::int64_t>(std::ssize(pass.taps), 1)));
  rows_ = even_piece(pass.rows(), kMaxRows);
  const std::int64_t fitting = std::min({pass.groups, kBundleChannels / widest, planes / depth_});
  bundle_ = depth_ == pass.depth() ? std::max<std::int64_t>(fitting, 1) : 1;

  for (std::int64_t channel = 0; channel < depth_; ++channel) {
    for (const Place z : axes_[1].taps) {
      for (const Place y : axes_[2].taps) {
        for (const Place x : axes_[3].taps) {
          const std::int64_t place = axes_[1].offset(z) + axes_[2].offset(y) + axes_[3].offset(x);
          offsets_.push_back(static_cast<std::int32_t>(channel * plane_stride_ + place));
        }
      }
    }
  }
}

/// Halves the box until it has `most_cells`, no fewer than a vector: across samples first, and then where it is
/// longest. The later axes count as shorter than they are, since long lines copy faster, and vectors run on from
/// one line into the next.
void Windows::choose_box(std::int64_t most_cells) {
  constexpr std::int64_t kLineDiscount = 16, kPlaneDiscount = 2;
  while (product(box_) > most_cells) {
    const int outer = box_[0] > 1 ? 0 : box_[1] > 1 && box_[1] * kPlaneDiscount >= box_[2] ? 1 : 2;
    if (outer > 0 && (box_[outer] == 1 || box_[kLastAxis] > box_[outer] * kLineDiscount)) {
      box_[kLastAxis] = round_up<std::int64_t>(ceil_div<std::int64_t>(box_[kLastAxis], 2), lanes_);
    } else {
      box_[outer] = ceil_div<std::int64_t>(box_[outer], 2);
    }
  }
}

/// Returns the size of a plane. It has a block for each combination of bands, so a band's lines follow one another, and
/// a vector that runs on past one finds the next.
std::int64_t Windows::lay_out_plane() {
  std::int64_t size = 1;
  for (int axis = kLastAxis; axis >= 0; --axis) {
    axes_[axis] = lay_out(axis);
    axes_[axis].cell_stride = size;
    size *= box_[axis] + axes_[axis].halo - (axis == kLastAxis ? shared_padding() : 0);
  }
  for (Axis& axis : axes_) {
    axis.band_stride = size;
    size *= std::max<std::int64_t>(std::ssize(axis.bands), 1);
  }
  return size + shared_padding();
}

/// Where a box has whole lines, the padding after one can also be the padding before the next.
std::int64_t Windows::shared_padding() const {
  const Axis& axis = axes_[kLastAxis];
  if (box_[kLastAxis] < pass_.result.extents[kLastAxis] || pass_.steps[kLastAxis] > 1 || axis.bands.size() != 1)
    return 0;
  const std::int64_t before = -axis.bands[0].shift;
  const std::int64_t after = box_[kLastAxis] + axis.halo - before - pass_.source.extents[kLastAxis];
  return std::clamp<std::int64_t>(std::min(before, after), 0, axis.halo);
}

Windows::Axis Windows::lay_out(int axis) const {
  const std::vector<std::int64_t>& shifts = pass_.shifts[axis];
  const std::int64_t step = pass_.steps[axis];
  std::vector<std::size_t> order(shifts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {},
                    [&](std::size_t tap) { return std::pair((shifts[tap] % step + step) % step, shifts[tap]); });

  Axis layout{{}, std::vector<Place>(shifts.size())};
  for (const std::size_t tap : order) {
    const auto joins = [&](const Band& band) {
      const std::int64_t distance = shifts[tap] - band.shift;
      return distance % step == 0 && distance / step <= band.halo + box_[axis];
    };
    if (layout.bands.empty() || !joins(layout.bands.back()))
      layout.bands.push_back({shifts[tap], std::ssize(layout.bands), 0});
    Band& band = layout.bands.back();
    band.halo = (shifts[tap] - band.shift) / step;
    layout.taps[tap] = {band.index, band.halo};
    layout.halo = std::max(layout.halo, band.halo);
  }
  return layout;
}

std::int64_t Windows::box_count() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < kPassAxes; ++axis) count *= ceil_div(pass_.result.extents[axis], box_[axis]);
  return count;
}

void Windows::locate(std::int64_t index, Box& box) const {
  Corners corners;
  for (int axis = kLastAxis; axis >= 0; --axis) {
    const std::int64_t count = ceil_div(pass_.result.extents[axis], box_[axis]);
    corners[axis] = Range::piece(index % count, box_[axis], pass_.result.extents[axis]);
    index /= count;
  }
  box.padded = false;
  box.sources.clear();
  box.starts.clear();
  box.results.clear();
  list_sources(corners, 0, pass_.source.offset, 0, box);
  list_results(corners, 0, pass_.result.offset, 0, box);
}

void Windows::list_sources(const Corners& corners, int axis, std::int64_t offset, std::int64_t place, Box& box) const {
  const std::int64_t step = pass_.steps[axis];
  const auto steps_over = [&](std::int64_t distance) {
    return distance <= 0 ? 0 : step == 1 ? distance : ceil_div(distance, step);
  };
  for (const Band& band : axes_[axis].bands) {
    const std::int64_t first = corners[axis].begin * step + band.shift;
    const Range inside{steps_over(-first),
                       std::min(corners[axis].size() + band.halo, steps_over(pass_.source.extents[axis] - first))};
    box.padded |= inside.size() < corners[axis].size() + band.halo;
    for (std::int64_t i = inside.begin; i < inside.end; ++i) {
      const std::int64_t from = offset + (first + i * step) * pass_.source.strides[axis];
      const std::int64_t to = place + axes_[axis].offset({band.index, i});
      if (axis == kLastAxis) {
        box.sources.push_back({from, static_cast<int>(to), static_cast<int>(inside.size())});
        break;
      }
      list_sources(corners, axis + 1, from, to, box);
    }
  }
}

void Windows::list_results(const Corners& corners, int axis, std::int64_t offset, std::int64_t place, Box& box) const {
  const Range range = corners[axis];
  offset += range.begin * pass_.result.strides[axis];
  if (axis < kLastAxis) {
    for (std::int64_t i = 0; i < range.size(); ++i) {
      list_results(corners, axis + 1, offset + i * pass_.result.strides[axis], place + axes_[axis].offset({0, i}), box);
    }
    return;
  }
  // The last vector of the line before may reach into this one.
  const std::int64_t reached = box.starts.empty() ? 0 : std::max<std::int64_t>(box.starts.back() + lanes_ - place, 0);
  box.results.push_back(
      {offset, static_cast<int>(std::ssize(box.starts) * lanes_ - reached), static_cast<int>(range.size())});
  for (std::int64_t i = reached; i < range.size(); i += lanes_)
    box.starts.push_back(static_cast<std::int32_t>(place + i));
}

}  // namespace tapconv::cpu
