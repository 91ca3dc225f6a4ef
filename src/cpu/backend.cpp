// The CPU's side of the back-end contract.

#include "core/backend.h"

#include <algorithm>

#include "cpu/dense/operations.h"
#include "cpu/runtime/memory.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/sparse/depthwise.h"
#include "cpu/sparse/map.h"
#include "cpu/sparse/operations.h"

namespace tapconv {
namespace cpu {
namespace {

using detail::CoordsScan;
using detail::DenseCall;
using detail::DenseGrads;
using detail::Grid;
using detail::MapData;
using detail::SiteSet;
using detail::Stencil;

template <class Index>
CoordsScan scan_rows(const View& coords, const Grid& grid) {
  CoordsScan scan;
  for (std::int64_t row = 0; row < coords.shape[0]; ++row) {
    const Index* site = coords.as<const Index>() + row * coords.shape[1];
    if (grid.locate(site).cell >= 0) {
      scan.batch_size = std::max(scan.batch_size, std::int64_t{site[0]} + 1);
    } else if (scan.bad_row < 0) {
      scan.bad_row = row;
      std::copy_n(site, coords.shape[1], scan.bad.begin());
    }
  }
  return scan;
}

std::size_t bytes_of(const DenseCall& call, std::size_t channels, std::size_t cells) {
  return call.shape.samples * channels * cells * size_of(call.method.dtype);
}

class CpuBackend final : public detail::Backend {
 public:
  [[nodiscard]] std::vector<std::string> kernel_names(Device /*device*/) const override {
    return instruction_set_names();
  }

  [[nodiscard]] CoordsScan scan_coords(const Context& /*context*/, const View& coords,
                                       const Grid& grid) const override {
    return coords.dtype == DType::kInt32 ? scan_rows<std::int32_t>(coords, grid)
                                         : scan_rows<std::int64_t>(coords, grid);
  }

  [[nodiscard]] Array reached_sites(const Context& context, const SiteSet& input, const Grid& output_grid,
                                    const Stencil& stencil) const override {
    return cpu::reached_sites(context, input, output_grid, stencil);
  }

  [[nodiscard]] std::shared_ptr<const MapData> submanifold_map(const Context& context, const SiteSet& sites,
                                                               const Stencil& stencil,
                                                               const MapOptions& /*options*/) const override {
    return cpu::submanifold_map(context, sites, stencil);
  }

  [[nodiscard]] std::shared_ptr<const MapData> conv_map(const Context& context, const SiteSet& input,
                                                        const SiteSet& output, const Stencil& stencil,
                                                        const MapOptions& options) const override {
    return cpu::conv_map(context, input, output, stencil, options.reversible);
  }

  [[nodiscard]] std::shared_ptr<const MapData> transpose(const MapData& map) const override {
    return cpu::transpose(tiled(map));
  }

  [[nodiscard]] std::int64_t count_pairs(const Context& /*context*/, const MapData& map) const override {
    return tiled(map).forward.pair_count();
  }

  void conv(const Context& context, const MapData& map, const View& input, const View& weight,
            const std::optional<View>& bias, const View& output, const ConvOptions& options,
            const Epilogue& epilogue) const override {
    const InstructionSet& simd = instruction_set(options.kernel);
    prefer_huge_pages(output.data, output.bytes());
    if (is_depthwise(weight, options.groups)) {
      depthwise(context, simd, tiled(map), input, weight, bias, output, epilogue);
    } else {
      cpu::conv(context, simd, tiled(map), options.groups, input, weight, bias, output, epilogue);
    }
  }

  void conv_grads(const Context& context, const MapData& map, const std::optional<View>& input,
                  const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                  const ConvOptions& options) const override {
    const InstructionSet& simd = instruction_set(options.kernel);
    if (grads.input && weight) {
      prefer_huge_pages(grads.input->data, grads.input->bytes());
      if (is_depthwise(*weight, options.groups)) {
        depthwise_input_grad(context, simd, tiled(map), output_grad, *weight, *grads.input);
      } else {
        conv_input_grad(context, simd, tiled(map), options.groups, output_grad, *weight, *grads.input);
      }
    }
    if (grads.weight && input) {
      if (is_depthwise(*grads.weight, options.groups)) {
        depthwise_weight_grad(context, simd, tiled(map), *input, output_grad, *grads.weight);
      } else {
        conv_weight_grad(context, simd, tiled(map), options.groups, *input, output_grad, *grads.weight);
      }
    }
    if (grads.bias) cpu::conv_bias_grad(context, simd, output_grad, *grads.bias);
  }

  void conv_bias_grad(const Context& context, const View& output_grad, const View& bias_grad) const override {
    cpu::conv_bias_grad(context, instruction_set(), output_grad, bias_grad);
  }

  void dense_conv(const Context& context, const DenseCall& call) const override {
    prefer_huge_pages(call.output.data, bytes_of(call, call.shape.output_channels, call.shape.output_cells()));
    cpu::dense_conv(context, instruction_set(call.method.kernel), call);
  }

  void dense_conv_grads(const Context& context, const DenseCall& call, const DenseGrads& grads) const override {
    const InstructionSet& simd = instruction_set(call.method.kernel);
    if (grads.input.data != nullptr) {
      prefer_huge_pages(grads.input.data, bytes_of(call, call.shape.input_channels, call.shape.input_cells()));
      dense_input_grad(context, simd, call, grads.input);
    }
    if (grads.weight.data != nullptr) dense_weight_grad(context, simd, call, grads.weight);
    if (grads.bias != nullptr) dense_bias_grad(context, simd, call, grads.bias);
  }

  [[nodiscard]] std::string dense_kernel(const DenseCall& call) const override {
    return std::string(instruction_set_name(call.method.kernel));
  }

  void tiled_matmul(const Context& context, const detail::TiledCall& call) const override {
    cpu::tiled_matmul(context, instruction_set(call.method.kernel), call);
  }

  [[nodiscard]] Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                                const std::optional<Bounds>& bounds) const override {
    return cpu::voxelize(context, points, voxel_size, bounds);
  }
};

constinit const CpuBackend kBackend;

}  // namespace
}  // namespace cpu

const detail::Backend& detail::cpu_backend() { return cpu::kBackend; }

}  // namespace tapconv
