// The CUDA back end: opens a queue for each job, and calls the job's kernels with it.

#include "core/backend.h"

#include <memory>
#include <tuple>

#include "core/jobs.h"
#include "cuda/conv/dense_conv.h"
#include "cuda/conv/narrow.h"
#include "cuda/conv/sparse_conv.h"
#include "cuda/gemm/tiled/tiled_matmul.h"
#include "cuda/maps/map.h"
#include "cuda/maps/reached.h"
#include "cuda/maps/voxelize.h"
#include "cuda/norm/norm.h"
#include "cuda/support/copy_weights.h"
#include "cuda/support/machine.h"
#include "cuda/support/rounding.h"
#include "cuda/support/sums.h"
#include "tapconv/runtime.h"

namespace tapconv {
namespace cuda {
namespace {

std::vector<std::string> run_kernel_names(const Context& /*context*/, Device device,
                                          const detail::KernelNames& /*job*/) {
  std::vector<std::string> names = variant_names(chip_of(device));
  names.insert(names.end(), kNarrowKernels.begin(), kNarrowKernels.end());
  return names;
}

detail::CoordsScan run_scan_coords(const Context& context, Device device, const detail::ScanCoords& job) {
  Queue queue(context, device);
  return cuda::scan_coords(queue, job.coords, job.grid, job.own);
}

detail::CoordsRange::Result run_coords_range(const Context& context, Device device, const detail::CoordsRange& job) {
  Queue queue(context, device);
  return cuda::coords_range(queue, job.coords);
}

detail::ReachedSites::Result run_reached_sites(const Context& context, Device device, const detail::ReachedSites& job) {
  Queue queue(context, device);
  return cuda::reached_sites(queue, job);
}

std::shared_ptr<const detail::MapData> run_submanifold_map(const Context& context, Device device,
                                                           const detail::SubmanifoldMap& job) {
  Queue queue(context, device);
  return cuda::submanifold_map(queue, job.sites, job.stencil, job.options);
}

std::shared_ptr<const detail::MapData> run_conv_map(const Context& context, Device device, const detail::ConvMap& job) {
  Queue queue(context, device);
  return cuda::conv_map(queue, job.input, job.output, job.stencil, job.options);
}

std::shared_ptr<const detail::MapData> run_transpose(const Context& /*context*/, Device /*device*/,
                                                     const detail::TransposeMap& job) {
  return cuda::transpose(device_map(job.map));
}

std::int64_t run_count_pairs(const Context& context, Device device, const detail::CountPairs& job) {
  Queue queue(context, device);
  return cuda::count_pairs(queue, device_map(job.map).table);
}

void run_conv(const Context& context, Device device, const detail::Conv& job) {
  const auto& [map, input, weight, bias, output, options, epilogue, moments] = job;
  Queue queue(context, device, true);
  const Parameters rounded = rounded_to(queue, input.dtype, {weight, bias});
  cuda::conv(queue, device_map(map), input, rounded.weight, rounded.bias, output, options, epilogue, moments);
}

void run_conv_grads(const Context& context, Device device, const detail::ConvBackward& job) {
  const auto& [map, input, weight, output_grad, grads, options, extras] = job;
  Queue queue(context, device, true);
  const View rounded = grads.input && weight ? rounded_to(queue, output_grad.dtype, {*weight}).weight : View{};
  cuda::conv_grads(queue, device_map(map), input.value_or(View{}), rounded, output_grad, grads, options, extras);
}

void run_conv_bias_grad(const Context& context, Device device, const detail::ConvBiasGrad& job) {
  const auto& [output_grad, bias_grad] = job;
  Queue queue(context, device);
  if (output_grad.shape[0] == 0) return queue.fill(bias_grad.data, 0, bias_grad.bytes());
  add_rows(queue, output_grad, bias_grad);
}

void run_dense_conv(const Context& context, Device device, const detail::DenseConv& job) {
  Queue queue(context, device, true);
  cuda::dense_conv(queue, job.call);
}

void run_dense_conv_grads(const Context& context, Device device, const detail::DenseConvBackward& job) {
  Queue queue(context, device, true);
  cuda::dense_conv_grads(queue, job.call, job.grads);
}

std::string run_dense_kernel(const Context& /*context*/, Device device, const detail::DenseKernelName& job) {
  return cuda::dense_kernel(chip_of(device), job.call);
}

void run_tiled_matmul(const Context& context, Device device, const detail::TiledMatmul& job) {
  Queue queue(context, device, true);
  cuda::tiled_matmul(queue, job.call);
}

Voxels run_voxelize(const Context& context, Device /*device*/, const detail::Voxelize& job) {
  return cuda::voxelize(context, job.points, job.voxel_size, job.bounds);
}

void run_reach_level(const Context& context, Device device, const detail::ReachLevel& job) {
  Queue queue(context, device);
  cuda::reach_level(queue, job);
}

Array run_voxelize_level(const Context& context, Device device, const detail::VoxelizeLevel& job) {
  Queue queue(context, device);
  return cuda::voxelize_level(queue, job);
}

detail::Backend make_backend() {
  detail::Backend backend;
  backend.add(run_conv, run_conv_grads, run_dense_conv, run_kernel_names, run_scan_coords, run_reached_sites,
              run_submanifold_map, run_conv_map, run_transpose, run_count_pairs, run_conv_bias_grad,
              run_dense_conv_grads, run_dense_kernel, run_tiled_matmul, run_voxelize);
  backend.add(run_batch_norm, run_batch_norm_grads, run_fold_batch_norms, run_layer_norm, run_layer_norm_grads);
  backend.add(run_reach_level, run_voxelize_level, run_copy_weights, run_coords_range);
  add_generic_jobs(backend);
  return backend;
}

}  // namespace
}  // namespace cuda

std::vector<std::string> cuda_architectures() { return {TAPCONV_MACHINE_CODE, "compute_80"}; }

// A graph's life is followed through a user object, which the graph and its executables retain.
std::optional<CapturedGraph> captured_graph(const Context& context, Device device) {
  if (device.kind != Device::Kind::kCuda) return {};
  const cuda::DeviceGuard guard(device);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  cudaGraph_t graph = nullptr;
  cuda::check(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(context.stream), &status, &id, &graph));
  if (status != cudaStreamCaptureStatusActive) return {};

  thread_local CapturedGraph last;  // Spares a graph one user object for each of its layers.
  if (last.id == id && !last.lifetime.expired()) return last;

  // CUDA runs the destructor on a thread of its own and forbids its API there, so the token owns nothing.
  using Token = std::shared_ptr<const void>;
  auto token = std::make_unique<Token>(std::make_shared<char>());
  CapturedGraph captured{id, *token};
  const auto destroy = [](void* owned) { delete static_cast<Token*>(owned); };
  cudaUserObject_t object = nullptr;
  cuda::check(cudaUserObjectCreate(&object, token.get(), destroy, 1, cudaUserObjectNoDestructorSync));
  std::ignore = token.release();
  const cudaError_t retained = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (retained != cudaSuccess) cudaUserObjectRelease(object);
  cuda::check(retained);
  last = captured;
  return captured;
}

const detail::Backend& detail::cuda_backend() {
  static const Backend backend = cuda::make_backend();
  return backend;
}

}  // namespace tapconv
