// The arithmetic of voxelising, written once so that the CPU and the GPU get the same bits.
// It is all in double precision, and has no product that a compiler could fuse with a sum.
#pragma once

#include <array>
#include <cstdint>
#include <limits>

#include "tapconv/view.h"
#include "tapconv/voxelize.h"

namespace tapconv::detail {

constexpr bool has_finite_position(const float* point) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  for (int axis = 0; axis < 3; ++axis) {
    const bool finite = point[axis] >= -kLargest && point[axis] <= kLargest;
    if (!finite) return false;
  }
  return true;
}

/// The least and greatest coordinates among points with finite positions. Without such points, least > greatest.
struct PointRange {
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::array<float, 3> least{kInfinity, kInfinity, kInfinity};
  std::array<float, 3> greatest{-kInfinity, -kInfinity, -kInfinity};
};

/// A grid of voxels, whose cells are numbered in lexicographic order.
struct Binning {
  Bounds bounds;
  Xyz voxel_size{};
  std::array<std::int64_t, 3> extent{};

  /// Both throw `std::invalid_argument` for a grid beyond the limits.
  static Binning covering(const Bounds& bounds, const Xyz& voxel_size);
  static Binning covering(const PointRange& range, const Xyz& voxel_size);

  [[nodiscard]] Shape grid() const { return Shape(extent); }
  [[nodiscard]] constexpr std::int64_t cells() const { return extent[0] * extent[1] * extent[2]; }

  /// The cell that holds a point, or `cells()` if none does, so that such points sort last.
  [[nodiscard]] constexpr std::int64_t cell_of(const float* point) const {
    std::int64_t cell = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const double position = point[axis];
      const bool inside = position >= bounds.lower[axis] && position < bounds.upper[axis];  // NaN fails both.
      if (!inside) return cells();
      const auto index = static_cast<std::int64_t>((position - bounds.lower[axis]) / voxel_size[axis]);
      // The bounds may end a sliver beyond the grid, which belongs to the last voxel.
      cell = cell * extent[axis] + (index < extent[axis] ? index : extent[axis] - 1);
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

/// The mean of one column over the points `members[0, count)`, summed in that order.
constexpr float mean_of(const float* column, std::int64_t stride, const std::int32_t* members, int count) {
  double sum = 0;
  for (int member = 0; member < count; ++member) sum += column[members[member] * stride];
  // Devices differ in the sign and payload of the NaN that arithmetic gives.
  return sum == sum ? static_cast<float>(sum / count) : std::numeric_limits<float>::quiet_NaN();
}

}  // namespace tapconv::detail
