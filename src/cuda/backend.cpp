// The CUDA back end: opens a queue for each call, and hands it on.

#include "core/backend.h"

#include <memory>
#include <tuple>

#include "cuda/conv/dense_conv.h"
#include "cuda/conv/narrow.h"
#include "cuda/conv/sparse_conv.h"
#include "cuda/gemm/tiled/tiled_matmul.h"
#include "cuda/maps/map.h"
#include "cuda/maps/voxelize.h"
#include "cuda/support/sums.h"
#include "tapconv/runtime.h"

namespace tapconv {
namespace cuda {
namespace {

using detail::DenseCall;
using detail::Grid;
using detail::MapData;
using detail::SiteSet;
using detail::Stencil;

class CudaBackend final : public detail::Backend {
 public:
  [[nodiscard]] std::vector<std::string> kernel_names(Device device) const override {
    std::vector<std::string> names = variant_names(chip_of(device));
    names.insert(names.end(), kNarrowKernels.begin(), kNarrowKernels.end());
    return names;
  }

  [[nodiscard]] detail::CoordsScan scan_coords(const Context& context, const View& coords,
                                               const Grid& grid) const override {
    Queue queue(context, coords.device);
    return cuda::scan_coords(queue, coords, grid);
  }

  [[nodiscard]] Array reached_sites(const Context& context, const SiteSet& input, const Grid& output_grid,
                                    const Stencil& stencil) const override {
    Queue queue(context, input.coords.device);
    return cuda::reached_sites(queue, input, output_grid, stencil);
  }

  [[nodiscard]] std::shared_ptr<const MapData> submanifold_map(const Context& context, const SiteSet& sites,
                                                               const Stencil& stencil,
                                                               const MapOptions& options) const override {
    Queue queue(context, sites.coords.device);
    return cuda::submanifold_map(queue, sites, stencil, options);
  }

  [[nodiscard]] std::shared_ptr<const MapData> conv_map(const Context& context, const SiteSet& input,
                                                        const SiteSet& output, const Stencil& stencil,
                                                        const MapOptions& options) const override {
    Queue queue(context, input.coords.device);
    return cuda::conv_map(queue, input, output, stencil, options);
  }

  [[nodiscard]] std::shared_ptr<const MapData> transpose(const MapData& map) const override {
    return cuda::transpose(device_map(map));
  }

  [[nodiscard]] std::int64_t count_pairs(const Context& context, const MapData& map) const override {
    Queue queue(context, map.device);
    return cuda::count_pairs(queue, device_map(map).table);
  }

  void conv(const Context& context, const MapData& map, const View& input, const View& weight,
            const std::optional<View>& bias, const View& output, const ConvOptions& options,
            const Epilogue& epilogue) const override {
    Queue queue(context, map.device, true);
    cuda::conv(queue, device_map(map), input, weight, bias, output, options, epilogue);
  }

  void conv_grads(const Context& context, const MapData& map, const std::optional<View>& input,
                  const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                  const ConvOptions& options) const override {
    Queue queue(context, map.device, true);
    cuda::conv_grads(queue, device_map(map), input.value_or(View{}), weight.value_or(View{}), output_grad, grads,
                     options);
  }

  void conv_bias_grad(const Context& context, const View& output_grad, const View& bias_grad) const override {
    Queue queue(context, bias_grad.device);
    if (output_grad.shape[0] == 0) return queue.fill(bias_grad.data, 0, bias_grad.bytes());
    add_rows(queue, output_grad, bias_grad);
  }

  void dense_conv(const Context& context, const DenseCall& call) const override {
    Queue queue(context, call.method.device, true);
    cuda::dense_conv(queue, call);
  }

  void dense_conv_grads(const Context& context, const DenseCall& call, const detail::DenseGrads& grads) const override {
    Queue queue(context, call.method.device, true);
    cuda::dense_conv_grads(queue, call, grads);
  }

  [[nodiscard]] std::string dense_kernel(const DenseCall& call) const override {
    return cuda::dense_kernel(chip_of(call.method.device), call);
  }

  void tiled_matmul(const Context& context, const detail::TiledCall& call) const override {
    Queue queue(context, call.method.device, true);
    cuda::tiled_matmul(queue, call);
  }

  [[nodiscard]] Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                                const std::optional<Bounds>& bounds) const override {
    return cuda::voxelize(context, points, voxel_size, bounds);
  }
};

}  // namespace
}  // namespace cuda

std::vector<std::string> cuda_architectures() { return {"sm_80", "sm_90a", "compute_80"}; }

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
  const CapturedGraph captured{id, *token};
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
  static const cuda::CudaBackend backend;
  return backend;
}

}  // namespace tapconv
