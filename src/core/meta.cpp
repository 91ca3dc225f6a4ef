// The meta device's back end, which computes nothing, so that a call on it is only validated.

#include <memory>

#include "core/generic/binning.h"
#include "core/generic/machine.h"
#include "core/jobs.h"

namespace tapconv::detail {
namespace {

Array meta_array(DType dtype, const Shape& shape) { return {{nullptr, dtype, Device::meta(), shape}, nullptr}; }

/// A machine that runs no steps, and on which a selection finds nothing.
struct Machine {
  template <class T>
  static T* scratch(std::int64_t /*count*/) {
    return nullptr;
  }
  static Array array(DType dtype, const Shape& shape) { return meta_array(dtype, shape); }
  static void clear(const View& /*view*/) {}
  static void transfer(const void* /*from*/, void* /*to*/, std::size_t /*bytes*/) {}
  static void each(std::int64_t /*count*/, const auto& /*step*/) {}
  static Sorted sort(int /*count*/, std::int64_t /*largest*/, const auto& /*key_of*/) { return {}; }
  static int accumulate(int* /*values*/, int /*count*/) { return 0; }
  static void with_features(DType /*dtype*/, const auto& /*body*/) {}
  static void fold_map(const MapData& /*map*/, const auto& /*fold*/) {}
};

struct Runner {
  template <class Job>
  static ResultOf<Job> run(const Context& /*context*/, Device /*device*/, const Job& job) {
    Machine machine;
    return execute(machine, job);
  }
};

/// Runs a job whose result, if it has one, is zero or empty.
struct Skipper {
  template <class Job>
  static ResultOf<Job> run(const Context& /*context*/, Device /*device*/, const Job& /*job*/) {
    return ResultOf<Job>();
  }
};

/// The extents of a stencil's kernel on the axes that the grid has.
Shape kernel_of(const Stencil& stencil, const Grid& grid) {
  std::array<std::int64_t, kMaxDimensions> extents{};
  for (int axis = 0; axis < kMaxDimensions; ++axis) extents[axis] = stencil.size[axis];
  return Shape(std::span(extents).last(grid.dimensions));
}

ReachedSites::Result run_reached_sites(const Context& /*context*/, Device /*device*/, const ReachedSites& job) {
  return {{meta_array(DType::kInt32, {0, job.coords.shape[1]})}};
}

std::shared_ptr<const MapData> run_submanifold_map(const Context& /*context*/, Device device,
                                                   const SubmanifoldMap& job) {
  const std::int64_t rows = job.sites.coords.shape[0];
  return std::make_shared<MapData>(
      MapData{device, rows, rows, kernel_of(job.stencil, job.sites.grid), /*submanifold=*/true});
}

std::shared_ptr<const MapData> run_conv_map(const Context& /*context*/, Device device, const ConvMap& job) {
  return std::make_shared<MapData>(MapData{device, job.input.coords.shape[0], job.output.coords.shape[0],
                                           kernel_of(job.stencil, job.input.grid), /*submanifold=*/false,
                                           job.options.reversible});
}

std::shared_ptr<const MapData> run_transpose(const Context& /*context*/, Device device, const TransposeMap& job) {
  return std::make_shared<MapData>(MapData{device, job.map.output_rows, job.map.input_rows, job.map.kernel});
}

/// Without bounds the grid depends on the points, and the result has the grid of an empty cloud.
Voxels run_voxelize(const Context& /*context*/, Device /*device*/, const Voxelize& job) {
  const auto& [points, voxel_size, bounds] = job;
  const Binning binning =
      bounds ? Binning::covering(*bounds, voxel_size, points.dtype) : Binning::covering(PointRange{}, voxel_size);
  return {meta_array(DType::kInt32, {0, 4}), meta_array(points.dtype, {0, points.shape[1]}),
          meta_array(DType::kInt32, {points.shape[0]}), binning.grid(), binning.origin};
}

Backend make_backend() {
  Backend backend;
  add_jobs<Skipper>(backend, JobList<KernelNames, ScanCoords, CountPairs, Conv, ConvBackward, ConvBiasGrad, DenseConv,
                                     DenseConvBackward, DenseKernelName, TiledMatmul>{});
  add_jobs<Skipper>(
      backend, JobList<BatchNormForward, BatchNormBackward, FoldBatchNorms, LayerNormForward, LayerNormBackward>{});
  backend.add(run_reached_sites, run_submanifold_map, run_conv_map, run_transpose, run_voxelize);
  add_generic_jobs<Runner>(backend);
  return backend;
}

}  // namespace

const Backend& meta_backend() {
  static const Backend backend = make_backend();
  return backend;
}

}  // namespace tapconv::detail
