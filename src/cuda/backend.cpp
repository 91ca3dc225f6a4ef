// The CUDA back end: opens a queue for each call, and hands it on.

#include "core/backend.h"

#include "cuda/conv.h"
#include "cuda/direct/sums.h"
#include "cuda/direct/voxelize.h"
#include "cuda/maps/map.h"
#include "tapconv/runtime.h"

namespace tapconv {
namespace cuda {
namespace {

const DeviceMap& own(const detail::MapData& map) { return static_cast<const DeviceMap&>(map); }

class CudaBackend final : public detail::Backend {
 public:
  [[nodiscard]] std::vector<std::string> kernel_names(Device device) const override {
    return variant_names(chip_of(device));
  }

  [[nodiscard]] detail::SiteSurvey survey(const Context& context, const View& coords,
                                          const detail::Grid& grid) const override {
    Queue queue(context, coords.device);
    return cuda::survey(queue, coords, grid);
  }

  [[nodiscard]] std::shared_ptr<const detail::MapData> submanifold_map(const Context& context, const View& coords,
                                                                       const detail::Grid& grid,
                                                                       const detail::Stencil& stencil) const override {
    Queue queue(context, coords.device);
    return cuda::submanifold_map(queue, coords, grid, stencil);
  }

  [[nodiscard]] std::int64_t count_pairs(const Context& context, const detail::MapData& map) const override {
    Queue queue(context, map.device);
    return cuda::count_pairs(queue, own(map).table);
  }

  void conv(const Context& context, const detail::MapData& map, const View& input, const View& weight,
            const std::optional<View>& bias, const View& output, const ConvOptions& options) const override {
    Queue queue(context, map.device);
    cuda::conv(queue, own(map), input, weight, bias, output, options);
  }

  void conv_input_grad(const Context& context, const detail::MapData& map, const View& output_grad, const View& weight,
                       const View& input_grad, const ConvOptions& options) const override {
    Queue queue(context, map.device);
    cuda::conv_input_grad(queue, own(map), output_grad, weight, input_grad, options);
  }

  void conv_weight_grad(const Context& context, const detail::MapData& map, const View& input, const View& output_grad,
                        const View& weight_grad, const ConvOptions& options) const override {
    Queue queue(context, map.device);
    cuda::conv_weight_grad(queue, own(map), input, output_grad, weight_grad, options);
  }

  void conv_bias_grad(const Context& context, const View& output_grad, const View& bias_grad) const override {
    Queue queue(context, bias_grad.device);
    if (output_grad.shape[0] == 0) return queue.fill(bias_grad.data, 0, bias_grad.bytes());
    add_rows(queue, output_grad, bias_grad);
  }

  [[nodiscard]] Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                                const std::optional<Bounds>& bounds) const override {
    return cuda::voxelize(context, points, voxel_size, bounds);
  }
};

}  // namespace
}  // namespace cuda

std::vector<std::string> cuda_architectures() { return {"sm_80", "sm_90a", "compute_80"}; }

const detail::Backend& detail::cuda_backend() {
  static const cuda::CudaBackend backend;
  return backend;
}

}  // namespace tapconv
