// Validates voxelising, and lays out its grid.

#include "tapconv/voxelize.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/check.h"
#include "core/generic/binning.h"
#include "core/jobs.h"

namespace tapconv {
namespace {

using detail::Binning;
using detail::require;

constexpr std::array kAxisNames{"x", "y", "z"};

/// Bounds such as [0, 70.4) at 0.05 mean a whole number of voxels, but division, or a trip through float32, leaves a
/// little more. This much of the length may lie beyond the last voxel.
constexpr double kSlack = 1e-6;

/// The value that a point of this dtype has once it is clamped to `bound`.
double rounded_to(DType dtype, double bound) {
  const bool rounds = dtype == DType::kFloat32 && std::abs(bound) <= std::numeric_limits<float>::max();
  return rounds ? static_cast<float>(bound) : bound;
}

Binning checked_binning(const Bounds& bounds, const Bounds& admitted, const Xyz& voxel_size, const Xyz& extents) {
  Binning binning{admitted, bounds.lower, voxel_size, {}};
  for (int axis = 0; axis < 3; ++axis) {
    require(extents[axis] <= kMaxExtent, "voxels of size ", voxel_size[axis], " from ", bounds.lower[axis], " to ",
            bounds.upper[axis], " make ", extents[axis], " cells along ", kAxisNames[axis], ", but the limit is ",
            kMaxExtent, "; use larger voxels or tighter bounds");
    binning.extent[axis] = static_cast<std::int64_t>(extents[axis]);
  }
  require(binning.grid().volume() <= kMaxCells, "the grid ", binning.grid(), " has more cells than the limit of ",
          kMaxCells, "; use larger voxels or tighter bounds");
  return binning;
}

}  // namespace

Binning Binning::covering(const Bounds& bounds, const Xyz& voxel_size, DType points) {
  Bounds admitted;
  Xyz extents{};
  for (int axis = 0; axis < 3; ++axis) {
    const double length = (bounds.upper[axis] - bounds.lower[axis]) / voxel_size[axis];
    const double whole = std::round(length);
    extents[axis] = std::max(1.0, length - whole <= kSlack * length ? whole : whole + 1);
    admitted.lower[axis] = rounded_to(points, bounds.lower[axis]);
    admitted.upper[axis] = rounded_to(points, bounds.upper[axis]);
  }
  return checked_binning(bounds, admitted, voxel_size, extents);
}

Binning Binning::covering(const PointRange& range, const Xyz& voxel_size) {
  if (range.least[0] > range.greatest[0]) return {Bounds{}, Xyz{}, voxel_size, {1, 1, 1}};
  Bounds bounds{range.least, range.greatest};
  Xyz extents{};
  for (int axis = 0; axis < 3; ++axis) {
    bounds.lower[axis] += 0.0;  // Devices differ on whether -0 is less than 0; this makes both 0.
    extents[axis] = std::floor((bounds.upper[axis] - bounds.lower[axis]) / voxel_size[axis]) + 1;
  }
  return checked_binning(bounds, {bounds.lower, {HUGE_VAL, HUGE_VAL, HUGE_VAL}}, voxel_size, extents);
}

Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                const std::optional<Bounds>& bounds) {
  require(points.dtype == DType::kFloat32 || points.dtype == DType::kFloat64, "points must be float32 or float64, not ",
          points.dtype);
  detail::check_table({"points", points}, "3 + attributes");
  require(points.shape[1] >= 3 && points.shape[1] <= kMaxChannels, "points must have between 3 and ", kMaxChannels,
          " columns, x y z first, not ", points.shape[1]);
  for (int axis = 0; axis < 3; ++axis) {
    require(std::isfinite(voxel_size[axis]) && voxel_size[axis] > 0, "the voxel size must be positive and finite, not ",
            voxel_size[axis], " along ", kAxisNames[axis]);
    if (!bounds) continue;
    const double lower = bounds->lower[axis];
    const double upper = bounds->upper[axis];
    require(std::isfinite(lower) && std::isfinite(upper) && lower < upper,
            "bounds must be finite with lower < upper, not ", lower, " to ", upper, " along ", kAxisNames[axis]);
  }
  return detail::run(context, points.device, detail::Voxelize{points, voxel_size, bounds});
}

}  // namespace tapconv
