// Voxelising: a stable sort by cell gathers each voxel's points, in their original order.

#include <algorithm>
#include <utility>

#include "core/generic/binning.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/sparse/operations.h"
#include "cpu/sparse/sort.h"

namespace tapconv::cpu {
namespace {

using detail::Binning;

constexpr std::int64_t kPiece = 8192;

template <class Real>
detail::PointRange range_of(const View& points) {
  detail::PointRange range;
  for (std::int64_t index = 0; index < points.shape[0]; ++index) {
    const Real* point = points.as<const Real>() + index * points.shape[1];
    if (!detail::has_finite_position(point)) continue;
    for (int axis = 0; axis < 3; ++axis) {
      range.least[axis] = std::min<double>(range.least[axis], point[axis]);
      range.greatest[axis] = std::max<double>(range.greatest[axis], point[axis]);
    }
  }
  return range;
}

template <class Real>
Voxels voxelize_as(const Context& context, const View& points, const Xyz& voxel_size,
                   const std::optional<Bounds>& bounds) {
  const Binning binning = bounds ? Binning::covering(*bounds, voxel_size, points.dtype)
                                 : Binning::covering(range_of<Real>(points), voxel_size);
  const auto* values = points.as<const Real>();
  const std::int64_t count = points.shape[0];
  const std::int64_t columns = points.shape[1];

  Storage<std::int64_t> cells(context, count);
  for_each_piece(context, count, kPiece, [&](Range range) {
    for (std::int64_t point = range.begin; point < range.end; ++point) {
      cells[point] = binning.cell_of(values + point * columns);
    }
  });
  const SortedRows sorted = sort_rows(context, std::move(cells), count);

  // Where each row's points begin in the sorted order, and then where the last row's end.
  const Storage<std::int32_t> starts(context, count + 1);
  std::int64_t rows = 0;
  std::int32_t place = 0;
  for (; place < count && sorted.keys[place] != binning.cells(); ++place) {
    if (place == 0 || sorted.keys[place] != sorted.keys[place - 1]) starts[rows++] = place;
  }
  starts[rows] = place;

  Voxels voxels{make_array(context, DType::kInt32, {rows, 4}), make_array(context, points.dtype, {rows, columns}),
                make_array(context, DType::kInt32, {count}), binning.grid(), binning.origin};
  auto* coords = voxels.coords.view.as<std::int32_t>();
  auto* features = voxels.features.view.as<Real>();
  auto* point_rows = voxels.point_rows.view.as<std::int32_t>();
  std::fill_n(point_rows, count, -1);
  for_each_piece(context, rows, kPiece, [&](Range range) {
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      const std::int32_t* members = &sorted.rows[starts[row]];
      const int size = starts[row + 1] - starts[row];
      binning.write_coords(sorted.keys[starts[row]], coords + row * 4);
      for (std::int64_t column = 0; column < columns; ++column) {
        features[row * columns + column] = detail::mean_of(values + column, columns, members, size);
      }
      for (int member = 0; member < size; ++member) point_rows[members[member]] = static_cast<std::int32_t>(row);
    }
  });
  return voxels;
}

}  // namespace

Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                const std::optional<Bounds>& bounds) {
  const auto run = points.dtype == DType::kFloat64 ? voxelize_as<double> : voxelize_as<float>;
  return run(context, points, voxel_size, bounds);
}

}  // namespace tapconv::cpu
