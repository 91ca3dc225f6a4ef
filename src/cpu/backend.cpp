// The CPU's back end: a function for each job that has kernels of its own.

#include "core/backend.h"

#include <algorithm>

#include "core/jobs.h"
#include "cpu/dense/operations.h"
#include "cpu/runtime/machine.h"
#include "cpu/runtime/memory.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/depthwise.h"
#include "cpu/sparse/map.h"
#include "cpu/sparse/norm.h"
#include "cpu/sparse/operations.h"

namespace tapconv {
namespace cpu {
namespace {

using detail::CoordsScan;
using detail::DenseCall;
using detail::Grid;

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

/// The fastest instruction set whose name starts with `kernel`. That choice is the CPU's whole plan, so it is logged.
template <class Job>
const InstructionSet& choose_simd(const Context& context, const Job& /*job*/, std::string_view kernel) {
  if (context.log) context.log(std::string(Job::kName) + " on cpu: " + std::string(instruction_set_name(kernel)));
  return instruction_set(kernel);
}

std::vector<std::string> run_kernel_names(const Context& /*context*/, Device /*device*/,
                                          const detail::KernelNames& /*job*/) {
  return instruction_set_names();
}

CoordsScan run_scan_coords(const Context& /*context*/, Device /*device*/, const detail::ScanCoords& job) {
  const auto& [coords, grid, own] = job;
  return coords.dtype == DType::kInt32 ? scan_rows<std::int32_t>(coords, grid) : scan_rows<std::int64_t>(coords, grid);
}

detail::ReachedSites::Result run_reached_sites(const Context& context, Device /*device*/,
                                               const detail::ReachedSites& job) {
  const auto& [input, output, stencil] = job.steps.front();
  return {{reached_sites(context, {job.coords, input}, output, stencil)}};
}

std::shared_ptr<const detail::MapData> run_submanifold_map(const Context& context, Device /*device*/,
                                                           const detail::SubmanifoldMap& job) {
  return submanifold_map(context, job.sites, job.stencil);
}

std::shared_ptr<const detail::MapData> run_conv_map(const Context& context, Device /*device*/,
                                                    const detail::ConvMap& job) {
  return conv_map(context, job.input, job.output, job.stencil, job.options.reversible);
}

std::shared_ptr<const detail::MapData> run_transpose(const Context& /*context*/, Device /*device*/,
                                                     const detail::TransposeMap& job) {
  return transpose(tiled(job.map));
}

std::int64_t run_count_pairs(const Context& /*context*/, Device /*device*/, const detail::CountPairs& job) {
  return tiled(job.map).forward.pair_count();
}

/// A parameter in the features' dtype: itself, or a copy if it is float32.
Array rounded_to(const Context& context, const InstructionSet& simd, DType dtype, const View& parameter) {
  if (parameter.dtype == dtype) return {parameter, {}};
  Array copy = make_array(context, dtype, parameter.shape);
  converter_for(simd, dtype)
      ->narrow(parameter.as<const float>(), parameter.shape.volume(), copy.view.as<std::uint16_t>());
  return copy;
}

void run_conv(const Context& context, Device /*device*/, const detail::Conv& job) {
  const auto& [map, input, given_weight, given_bias, output, options, epilogue, moments] = job;
  const InstructionSet& simd = choose_simd(context, job, options.kernel);
  const auto [weight, weight_memory] = rounded_to(context, simd, input.dtype, given_weight);
  const Array rounded_bias = given_bias ? rounded_to(context, simd, input.dtype, *given_bias) : Array{};
  const std::optional<View> bias = given_bias ? std::optional(rounded_bias.view) : std::nullopt;
  prefer_huge_pages(output.data, output.bytes());
  if (is_depthwise(weight, options.groups)) {
    depthwise(context, simd, tiled(map), input, weight, bias, output, epilogue);
  } else {
    cpu::conv(context, simd, tiled(map), options.groups, input, weight, bias, output, epilogue);
  }
}

void run_conv_grads(const Context& context, Device /*device*/, const detail::ConvBackward& job) {
  const auto& [map, input, weight, output_grad, grads, options, extras] = job;
  const InstructionSet& simd = choose_simd(context, job, options.kernel);
  if (grads.input && weight) {
    prefer_huge_pages(grads.input->data, grads.input->bytes());
    const auto [rounded, memory] = rounded_to(context, simd, output_grad.dtype, *weight);
    if (is_depthwise(rounded, options.groups)) {
      depthwise_input_grad(context, simd, tiled(map), output_grad, rounded, *grads.input);
    } else {
      conv_input_grad(context, simd, tiled(map), options.groups, output_grad, rounded, *grads.input, extras.addend);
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

void run_conv_bias_grad(const Context& context, Device /*device*/, const detail::ConvBiasGrad& job) {
  cpu::conv_bias_grad(context, instruction_set(), job.output_grad, job.bias_grad);
}

void run_dense_conv(const Context& context, Device /*device*/, const detail::DenseConv& job) {
  const DenseCall& call = job.call;
  prefer_huge_pages(call.output.data, bytes_of(call, call.shape.output_channels, call.shape.output_cells()));
  cpu::dense_conv(context, choose_simd(context, job, call.method.kernel), call);
}

void run_dense_conv_grads(const Context& context, Device /*device*/, const detail::DenseConvBackward& job) {
  const auto& [call, grads] = job;
  const InstructionSet& simd = choose_simd(context, job, call.method.kernel);
  if (grads.input.data != nullptr) {
    prefer_huge_pages(grads.input.data, bytes_of(call, call.shape.input_channels, call.shape.input_cells()));
    dense_input_grad(context, simd, call, grads.input);
  }
  if (grads.weight.data != nullptr) dense_weight_grad(context, simd, call, grads.weight);
  if (grads.bias != nullptr) dense_bias_grad(context, simd, call, grads.bias);
}

std::string run_dense_kernel(const Context& /*context*/, Device /*device*/, const detail::DenseKernelName& job) {
  return std::string(instruction_set_name(job.call.method.kernel));
}

void run_tiled_matmul(const Context& context, Device /*device*/, const detail::TiledMatmul& job) {
  cpu::tiled_matmul(context, choose_simd(context, job, job.call.method.kernel), job.call);
}

Voxels run_voxelize(const Context& context, Device /*device*/, const detail::Voxelize& job) {
  return cpu::voxelize(context, job.points, job.voxel_size, job.bounds);
}

detail::Backend make_backend() {
  detail::Backend backend;
  backend.add(run_conv, run_conv_grads, run_dense_conv, run_kernel_names, run_scan_coords, run_reached_sites,
              run_submanifold_map, run_conv_map, run_transpose, run_count_pairs, run_conv_bias_grad,
              run_dense_conv_grads, run_dense_kernel, run_tiled_matmul, run_voxelize);
  backend.add(run_batch_norm, run_batch_norm_grads, run_fold_batch_norms, run_layer_norm, run_layer_norm_grads);
  add_generic_jobs(backend);
  return backend;
}

}  // namespace
}  // namespace cpu

const detail::Backend& detail::cpu_backend() {
  static const Backend backend = cpu::make_backend();
  return backend;
}

}  // namespace tapconv
