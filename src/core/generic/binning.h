// The arithmetic of voxelising, written once so that the CPU and the GPU get the same bits.
// It is all in double precision, and has no product that a compiler could fuse with a sum.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "tapconv/view.h"
#include "tapconv/voxelize.h"

namespace tapconv::detail {

template <class Real>
constexpr bool is_finite(Real value) {
  return value >= std::numeric_limits<Real>::lowest() && value <= std::numeric_limits<Real>::max();
}

template <class Real>
constexpr bool has_finite_position(const Real* point) {
  return is_finite(point[0]) && is_finite(point[1]) && is_finite(point[2]);
}

/// The least and greatest coordinates among points with finite positions. Without such points, least > greatest.
struct PointRange {
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Xyz least{kInfinity, kInfinity, kInfinity};
  Xyz greatest{-kInfinity, -kInfinity, -kInfinity};
};

/// A grid of voxels, whose cells are numbered in lexicographic order.
struct Binning {
  Bounds admitted;  ///< The positions that are binned. Rounding may have moved these bounds off the grid's faces.
  Xyz origin{};
  Xyz voxel_size{};
  std::array<std::int64_t, 3> extent{};

  /// Both overloads throw `std::invalid_argument` for a grid beyond the limits.
  static Binning covering(const Bounds& bounds, const Xyz& voxel_size, DType points);
  static Binning covering(const PointRange& range, const Xyz& voxel_size);

  [[nodiscard]] Shape grid() const { return Shape(extent); }
  [[nodiscard]] constexpr std::int64_t cells() const { return extent[0] * extent[1] * extent[2]; }

  /// The cell that holds a point, or `cells()` if none does, so that such points sort last.
  template <class Real>
  [[nodiscard]] constexpr std::int64_t cell_of(const Real* point) const {
    std::int64_t cell = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const double position = point[axis];
      const bool inside = position >= admitted.lower[axis] && position < admitted.upper[axis];  // NaN fails both.
      if (!inside) return cells();
      // An admitted position may lie a sliver outside the grid, and then belongs to the nearest voxel.
      const double place = (position - origin[axis]) / voxel_size[axis];
      const auto last = static_cast<double>(extent[axis] - 1);
      cell = cell * extent[axis] + static_cast<std::int64_t>(place < 0 ? 0 : (place < last ? place : last));
    }
    return cell;
  }

  /// Writes a cell's four coordinates: sample 0, x, y, z.
  constexpr void write_coords(std::int64_t cell, std::int32_t* coords) const {
    coords[0] = 0;
    for (int axis = 2; axis >= 0; --axis) {
      coords[1 + axis] = static_cast<std::int32_t>(cell % extent[axis]);
      cell /= extent[axis];
    }
  }
};

/// The mean of one column's finite values over the points `members[0, count)`, summed in that order, or 0 without any.
template <class Real>
constexpr Real mean_of(const Real* column, std::int64_t stride, const std::int32_t* members, int count) {
  double sum = 0;
  int terms = 0;
  for (int member = 0; member < count; ++member) {
    const Real value = column[members[member] * stride];
    if (!is_finite(value)) continue;
    sum += value;
    ++terms;
  }
  return terms > 0 ? static_cast<Real>(sum / terms) : 0;
}

}  // namespace tapconv::detail
