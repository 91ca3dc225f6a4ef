// From a point cloud to sites and features.
#pragma once

#include <array>
#include <optional>

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv {

/// Lengths or a position along x, y and z, in the points' unit.
using Xyz = std::array<double, 3>;

/// The box with `lower <= position < upper` on every axis, where each bound is first rounded to the points' dtype.
struct Bounds {
  Xyz lower{};
  Xyz upper{};
};

struct Voxels {
  Array coords;      ///< int32 [M, 4]: sample 0, x, y, z, in lexicographic order.
  Array features;    ///< [M, 3 + attributes] in the points' dtype: the mean of each voxel's finite values, or 0.
  Array point_rows;  ///< int32 [N]: each point's row, or -1 if its position is not finite or out of bounds.
  Shape grid;        ///< The extents along x, y and z.
  Xyz origin{};      ///< The lower corner of voxel (0, 0, 0).
};

/// Bins float32 or float64 `points` [N, 3 + attributes], x y z first, into voxel
/// `floor((position - origin) / voxel_size)`, which is computed in float64.
///
/// With `bounds`, the origin is their lower corner and the grid has the fewest voxels that cover them, to one part in
/// a million. Without, it starts at the least finite position and ends with the voxel that holds the greatest.
///
/// The results are on the points' device, in memory from the context's allocator, and have the same bits on every run
/// and every device. Bad arguments, and a grid beyond the limits in sites.h, throw `std::invalid_argument`.
/// On a GPU this waits for the stream: once with `bounds`, twice without.
Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                const std::optional<Bounds>& bounds = {});

}  // namespace tapconv
