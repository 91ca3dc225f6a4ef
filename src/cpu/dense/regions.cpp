#include "cpu/dense/regions.h"

#include <algorithm>

namespace tapconv::cpu {

Regions::Regions(const Pass& pass, std::int64_t most_cells) : pass_(pass) {
  for (int axis = kLastAxis; axis >= 0; --axis) {
    box_[axis] = even_piece(pass.result.extents[axis], most_cells);
    most_cells /= box_[axis];
  }
}

std::int64_t Regions::box_count() const {
  std::int64_t count = 1;
  for (int axis = 0; axis < kPassAxes; ++axis) count *= ceil_div(pass_.result.extents[axis], box_[axis]);
  return count;
}

void Regions::move_to(std::int64_t index) {
  if (index == index_) return;
  index_ = index;
  for (int axis = kLastAxis; axis >= 0; --axis) {
    const std::int64_t count = ceil_div(pass_.result.extents[axis], box_[axis]);
    split(axis, Range::piece(index % count, box_[axis], pass_.result.extents[axis]));
    index /= count;
  }
  regions_.clear();
  cells_.clear();
  taps_.clear();
  Parts parts;
  combine(0, parts);
}

/// Cuts the box's `cells` on one axis wherever a tap enters or leaves the source. The shifts of a forward pass ascend,
/// so the taps inside are successive.
void Regions::split(int axis, Range cells) {
  const std::vector<std::int64_t>& shifts = pass_.shifts[axis];
  const std::int64_t step = pass_.steps[axis];
  axes_[axis].clear();
  while (cells.size() > 0) {
    std::int64_t end = cells.end;
    // Counts the taps that read before `edge`, and ends the part where the last of them reaches it.
    const auto taps_before = [&](std::int64_t edge) {
      const std::int64_t count = std::ranges::lower_bound(shifts, edge - cells.begin * step) - shifts.begin();
      if (count > 0) end = std::min(end, ceil_div(edge - shifts[count - 1], step));
      return count;
    };
    const Range taps{taps_before(0), taps_before(pass_.source.extents[axis])};
    axes_[axis].push_back({{cells.begin, end}, taps});
    cells.begin = end;
  }
}

/// Lists a region for each choice of a part on every axis from this one on.
void Regions::combine(int axis, Parts& parts) {
  if (axis < kPassAxes) {
    for (const Part& part : axes_[axis]) {
      parts[axis] = part;
      combine(axis + 1, parts);
    }
    return;
  }
  const std::int64_t first_cell = std::ssize(cells_), first_tap = std::ssize(taps_);
  list_cells(parts, 0, {});
  list_taps(parts, 0, {});
  regions_.push_back({{first_cell, std::ssize(cells_)}, {first_tap, std::ssize(taps_)}});
}

/// A cell's offset in the source is that of its first tap, so it never points outside.
void Regions::list_cells(const Parts& parts, int axis, Region::Cell first) {
  const auto [cells, taps] = parts[axis];
  const std::int64_t source_stride = taps.size() > 0 ? pass_.source.strides[axis] : 0;
  const std::int64_t shift = taps.size() > 0 ? pass_.shifts[axis][taps.begin] : 0;
  const std::int64_t step = pass_.steps[axis], result_stride = pass_.result.strides[axis];
  const auto at = [=](std::int64_t i) {
    return Region::Cell{first.source + (i * step + shift) * source_stride, first.result + i * result_stride};
  };
  for (std::int64_t i = cells.begin; i < cells.end; ++i) {
    axis == kLastAxis ? cells_.push_back(at(i)) : list_cells(parts, axis + 1, at(i));
  }
}

void Regions::list_taps(const Parts& parts, int axis, Region::Tap first) {
  const std::vector<std::int64_t>& shifts = pass_.shifts[axis];
  const Range taps = parts[axis].taps;
  for (std::int64_t i = taps.begin; i < taps.end; ++i) {
    const Region::Tap tap{first.source + (shifts[i] - shifts[taps.begin]) * pass_.source.strides[axis],
                          first.index * std::ssize(shifts) + i};
    axis == kLastAxis ? taps_.push_back(tap) : list_taps(parts, axis + 1, tap);
  }
}

}  // namespace tapconv::cpu
