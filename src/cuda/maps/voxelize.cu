// Voxelising: a stable sort by cell gathers each voxel's points in their original order, and one thread sums each
// feature in that order. With the arithmetic of core/generic/binning.h, that gives the CPU's bits.

#include <array>
#include <bit>
#include <cstdint>

#include "core/generic/binning.h"
#include "cuda/maps/lines.cuh"
#include "cuda/maps/sort.h"
#include "cuda/maps/voxelize.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {
namespace {

using detail::Binning;

template <class Real>
struct Points {
  const Real* values;
  int count;
  std::int64_t columns;
  const int* used = nullptr;  ///< If set, only this many of the points are binned.
};

/// A double as an unsigned integer of the same order, on which atomics are exact. No finite value becomes zero.
using Ordinal = unsigned long long;
constexpr Ordinal kSignBit = Ordinal{1} << 63;

__device__ Ordinal to_ordinal(double value) {
  const auto bits = static_cast<Ordinal>(__double_as_longlong(value));
  return (bits & kSignBit) != 0 ? ~bits : bits | kSignBit;
}

double from_ordinal(Ordinal ordinal) {
  return std::bit_cast<double>((ordinal & kSignBit) != 0 ? ordinal & ~kSignBit : ~ordinal);
}

/// The warp's largest ordinal. The hardware reduces 32 bits at a time, so the high halves go first.
__device__ Ordinal warp_max(Ordinal own) {
  const auto own_high = static_cast<unsigned>(own >> 32);
  const unsigned high = __reduce_max_sync(kWholeWarp, own_high);
  const unsigned low = __reduce_max_sync(kWholeWarp, own_high == high ? static_cast<unsigned>(own) : 0U);
  return Ordinal{high} << 32 | low;
}

/// The largest ordinals of x, y and z, and then of their negatives. All stay zero without a finite point.
using Extremes = std::array<Ordinal, 6>;

template <class Real>
__global__ void find_extremes(Points<Real> points, Ordinal* extremes) {
  // Every thread takes part in its warp's reduction, so none may leave early.
  const std::int64_t index = thread_index();
  const Real* point = points.values + (index < points.count ? index : 0) * points.columns;
  const bool finite = detail::has_finite_position(point);
  for (int i = 0; i < 6; ++i) {
    const Ordinal largest = warp_max(finite ? to_ordinal(i < 3 ? point[i] : -point[i - 3]) : 0);
    if (threadIdx.x % warpSize == 0) atomicMax(extremes + i, largest);
  }
}

template <class Real>
detail::PointRange range_of(Queue& queue, const Points<Real>& points) {
  auto* on_device = queue.scratch<Extremes>(1);
  queue.fill(on_device, 0, sizeof(Extremes));
  queue.launch(find_extremes<Real>, points.count, points, reinterpret_cast<Ordinal*>(on_device));
  const Extremes extremes = queue.read(on_device);
  detail::PointRange range;
  if (extremes[0] == 0) return range;
  for (int axis = 0; axis < 3; ++axis) {
    range.greatest[axis] = from_ordinal(extremes[axis]);
    range.least[axis] = -from_ordinal(extremes[3 + axis]);
  }
  return range;
}

template <class Real>
__global__ void bin_points(Points<Real> points, Binning binning, std::uint64_t* cells, int* indices) {
  const std::int64_t index = thread_index();
  if (index >= points.count) return;
  const bool used = points.used == nullptr || index < *points.used;
  cells[index] = used ? binning.cell_of(points.values + index * points.columns) : binning.cells();
  indices[index] = static_cast<int>(index);
}

/// The points in the order of their cells. Those that have none come last.
struct Sorted {
  std::uint64_t* cells;
  int* indices;
  int count;
  std::uint64_t no_cell;

  [[nodiscard]] __device__ bool is_binned(std::int64_t place) const { return cells[place] != no_cell; }
  [[nodiscard]] __device__ bool opens_voxel(std::int64_t place) const {
    return is_binned(place) && (place == 0 || cells[place - 1] != cells[place]);
  }
  [[nodiscard]] __device__ bool closes_voxel(std::int64_t place) const {
    return is_binned(place) && (place == count - 1 || cells[place + 1] != cells[place]);
  }
};

template <class Real>
Sorted sort_points(Queue& queue, const Points<Real>& points, const Binning& binning) {
  auto* cells = queue.scratch<std::uint64_t>(points.count);
  auto* indices = queue.scratch<int>(points.count);
  queue.launch(bin_points<Real>, points.count, points, binning, cells, indices);
  const Sorted sorted{queue.scratch<std::uint64_t>(points.count), queue.scratch<int>(points.count), points.count,
                      static_cast<std::uint64_t>(binning.cells())};
  const auto bits = static_cast<int>(std::bit_width(sorted.no_cell));
  sort_pairs<std::uint64_t>(queue, cells, indices, sorted.cells, sorted.indices, points.count, bits);
  return sorted;
}

__global__ void mark_voxels(Sorted sorted, int* opens) {
  const std::int64_t place = thread_index();
  if (place < sorted.count) opens[place] = sorted.opens_voxel(place) ? 1 : 0;
}

/// `opened` counts the voxels up to and including each place. Row `r` gets the places from `starts[r]` to the next.
__global__ void write_rows(Sorted sorted, Binning binning, const int* opened, int* starts, int* coords,
                           int* point_rows) {
  const std::int64_t place = thread_index();
  if (place >= sorted.count) return;
  const int row = opened[place] - 1;
  point_rows[sorted.indices[place]] = sorted.is_binned(place) ? row : -1;
  if (place == 0) starts[0] = 0;
  if (sorted.closes_voxel(place)) {
    starts[row + 1] = static_cast<int>(place) + 1;
    binning.write_coords(static_cast<std::int64_t>(sorted.cells[place]), coords + std::int64_t{row} * 4);
  }
}

/// A thread for each feature of the level's capacity finds its voxel's points by the running count in `opened`.
template <class Real>
__global__ void write_level(Points<Real> points, Sorted sorted, Binning binning, const int* opened,
                            detail::LevelRoom level, Real* features) {
  const std::int64_t row = thread_index() / points.columns;
  const std::int64_t column = thread_index() % points.columns;
  const int found = sorted.count == 0 ? 0 : opened[sorted.count - 1];
  if (row >= level.capacity || !(column == 0 ? level.settle(row, found) : row < level.usable(found))) return;
  const int first = lower_bound(opened, 0, sorted.count, static_cast<int>(row) + 1);
  int end = first + 1;
  while (!sorted.closes_voxel(end - 1)) ++end;
  if (column == 0) binning.write_coords(static_cast<std::int64_t>(sorted.cells[first]), level.at(row));
  features[thread_index()] =
      detail::mean_of(points.values + column, points.columns, sorted.indices + first, end - first);
}

template <class Real>
__global__ void average(Points<Real> points, const int* indices, const int* starts, std::int64_t rows, Real* features) {
  const std::int64_t index = thread_index();
  const std::int64_t row = index / points.columns;
  if (row >= rows) return;
  features[index] = detail::mean_of(points.values + index % points.columns, points.columns, indices + starts[row],
                                    starts[row + 1] - starts[row]);
}

/// For each place, how many voxels there are up to it.
const int* count_voxels(Queue& queue, const Sorted& sorted) {
  auto* opened = queue.scratch<int>(sorted.count);
  queue.launch(mark_voxels, sorted.count, sorted, opened);
  inclusive_sum(queue, opened, sorted.count);
  return opened;
}

Array make_array(const Queue& queue, DType dtype, const Shape& shape) {
  Array array{{nullptr, dtype, queue.device(), shape}, nullptr};
  if (array.view.bytes() > 0) array.memory = queue.allocate(array.view.bytes());
  array.view.data = array.memory.get();
  return array;
}

Voxels make_voxels(const Queue& queue, const View& points, const Binning& binning, std::int64_t rows) {
  return {make_array(queue, DType::kInt32, {rows, 4}), make_array(queue, points.dtype, {rows, points.shape[1]}),
          make_array(queue, DType::kInt32, {points.shape[0]}), binning.grid(), binning.origin};
}

template <class Real>
Voxels voxelize_as(Queue& queue, const View& points, const Xyz& voxel_size, const std::optional<Bounds>& bounds) {
  const Points<Real> cloud{points.as<const Real>(), static_cast<int>(points.shape[0]), points.shape[1]};
  const Binning binning = bounds ? Binning::covering(*bounds, voxel_size, points.dtype)
                                 : Binning::covering(range_of(queue, cloud), voxel_size);
  if (cloud.count == 0) return make_voxels(queue, points, binning, 0);

  const Sorted sorted = sort_points(queue, cloud, binning);
  const int* opened = count_voxels(queue, sorted);
  const std::int64_t rows = queue.read(opened + cloud.count - 1);

  Voxels voxels = make_voxels(queue, points, binning, rows);
  auto* starts = queue.scratch<int>(rows + 1);
  queue.launch(write_rows, cloud.count, sorted, binning, opened, starts, voxels.coords.view.as<int>(),
               voxels.point_rows.view.as<int>());
  queue.launch(average<Real>, rows * cloud.columns, cloud, sorted.indices, starts, rows,
               voxels.features.view.as<Real>());
  return voxels;
}

template <class Real>
void voxelize_level_as(Queue& queue, const detail::VoxelizeLevel& job, const View& means) {
  const auto& [points, used, binning, level] = job;
  const Points<Real> cloud{points.as<const Real>(), static_cast<int>(points.shape[0]), points.shape[1], used};
  const Sorted sorted = cloud.count > 0 ? sort_points(queue, cloud, binning) : Sorted{};
  const int* opened = cloud.count > 0 ? count_voxels(queue, sorted) : nullptr;
  queue.launch(write_level<Real>, means.shape.volume(), cloud, sorted, binning, opened, level, means.as<Real>());
}

}  // namespace

Array voxelize_level(Queue& queue, const detail::VoxelizeLevel& job) {
  // The means are allocated first, so that their place does not depend on the number of points.
  Array means = make_array(queue, job.points.dtype, {job.level.capacity, job.points.shape[1]});
  (job.points.dtype == DType::kFloat64 ? voxelize_level_as<double> : voxelize_level_as<float>)(queue, job, means.view);
  return means;
}

Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                const std::optional<Bounds>& bounds) {
  Queue queue(context, points.device);
  const auto run = points.dtype == DType::kFloat64 ? voxelize_as<double> : voxelize_as<float>;
  return run(queue, points, voxel_size, bounds);
}

}  // namespace tapconv::cuda
