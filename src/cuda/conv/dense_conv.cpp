#include "cuda/conv/dense_conv.h"

#include <array>
#include <optional>
#include <span>

#include "cuda/conv/narrow.h"
#include "cuda/gemm/split_k.h"
#include "cuda/gemm/tiled/tiled_matmul.h"
#include "cuda/plan/describe.h"
#include "cuda/support/operands.h"
#include "cuda/support/sums.h"

namespace tapconv::cuda {
namespace {

using detail::DenseArray;
using detail::DenseAxes;
using detail::DenseCall;
using detail::DenseShape;
using detail::Method;
using detail::Product;
using detail::Strided;

/// Whether a layer takes the direct kernels, because tensor cores would mostly multiply the zeros that pad its narrow
/// groups. Naming a GEMM kernel overrides that, but not for a depthwise layer, whose padded copy would be eight times
/// its size.
bool is_narrow(const DenseCall& call) {
  const DenseShape& shape = call.shape;
  const std::int64_t pairs = std::int64_t{shape.group_inputs()} * shape.group_outputs();
  if (call.method.kernel.starts_with("direct") || pairs == 1) return true;
  return call.method.kernel.empty() && pairs <= (shape.groups > 1 ? 64 : 16);
}

/// With its channels first, a pointwise layer is a plain GEMM of the weights and each sample, and needs no copy.
class Pointwise {
 public:
  /// Returns the product from the input to the output, or if `adjoint` the reverse, if the layer is of this kind.
  static std::optional<Pointwise> find(const DenseCall& call, const DenseArray& source, const DenseArray& result,
                                       bool adjoint) {
    const DenseShape& shape = call.shape;
    const int side = kChunkBytes / size_of(call.method.dtype);
    const bool pointwise =
        shape.taps() == 1 && shape.groups == 1 && shape.stride == DenseAxes{1, 1, 1} && shape.input == shape.output;
    const bool in_chunks =
        shape.input_cells() % side == 0 && shape.input_channels % side == 0 && lies_on_chunk(source.data);
    // A tile lies within one sample, so small samples would leave it mostly empty.
    if (!pointwise || !in_chunks || source.channels_last || result.channels_last || shape.input_cells() < kSlabRows)
      return {};
    return Pointwise(call, source, result, adjoint);
  }

  [[nodiscard]] detail::TiledCall call() const {
    return {method_, {&results_, 1}, {&cells_, 1}, {&sources_, 1}, {&weights_, 1}, {&source_, 1}, {&result_, 1}};
  }
  [[nodiscard]] const Samples& samples() const { return samples_; }

 private:
  Pointwise(const DenseCall& call, const DenseArray& source, const DenseArray& result, bool adjoint)
      : method_(call.method),
        cells_(call.shape.input_cells()),
        sources_(adjoint ? call.shape.output_channels : call.shape.input_channels),
        results_(adjoint ? call.shape.input_channels : call.shape.output_channels),
        weights_{call.weight.data, adjoint ? 1 : sources_, adjoint ? results_ : 1},
        source_{source.data, cells_, 1},
        result_{result.data, cells_, 1},
        samples_{call.shape.samples, std::int64_t{sources_} * cells_, std::int64_t{results_} * cells_,
                 adjoint ? DeviceEpilogue{} : epilogue_of(call)} {}

  Method method_;
  int cells_, sources_, results_;
  Strided weights_, source_, result_;
  Samples samples_;
};

Operand input_of(const DenseCall& call) {
  return {call.input, call.shape.samples, call.shape.input_channels, call.shape.input_cells()};
}
Operand output_of(const DenseCall& call, const DenseArray& array) {
  return {array, call.shape.samples, call.shape.output_channels, call.shape.output_cells()};
}
Operand weight_of(const DenseCall& call, const DenseArray& array) {
  return {array, call.shape.output_channels, call.shape.group_inputs(), call.shape.taps()};
}

/// `channels` and `width` are those of one group.
detail::ProductShape shape_of(const DenseCall& call, Product product, std::span<const Window> windows, int channels,
                              int width) {
  const Method& method = call.method;
  const Window& window = windows.front();
  int taps = 1;
  for (const Window::Phase& phase : window.phases) taps = std::max(taps, phase.tap_count);
  return {.addressing = Addressing::kDense,
          .product = product,
          .math = math_for(method.dtype, method.allow_tf32),
          .rows = std::int64_t{window.rows} * window.phase_count.value,
          .taps = taps,
          .channels = round_up(channels, kChunkBytes / size_of(method.dtype)),
          .width = width,
          .groups = call.shape.groups};
}

detail::Plan plan_for(const detail::Chip& chip, const detail::ProductShape& shape, const Method& method) {
  return plan_product(chip, shape, {.kernel = method.kernel, .splits = method.splits});
}

/// Runs a product whose operands are set, over each window in turn. `channels` are those of a group of its source.
void run(Queue& queue, const DenseCall& call, Product product, DenseProblem& problem, std::span<const Window> windows,
         int channels, const Operand& result) {
  const Method& method = call.method;
  problem.taps = call.shape.taps();
  problem.groups = call.shape.groups;
  problem.width = (product == Product::kFeatures ? result.channels : result.samples) / problem.groups;
  const detail::ProductShape shape = shape_of(call, product, windows, channels, problem.width);
  const detail::Plan plan = plan_for(queue.chip(), shape, method);
  queue.log([&] { return describe(queue.chip(), shape, plan); });
  const View rows{result.array.data, method.dtype, method.device, {result.samples, result.cells, result.channels}};
  const SplitKReduction reduction(queue, plan, problem, method.dtype, rows,
                                  result.array.channels_last ? 1 : result.cells);
  for (const Window& window : windows) {
    problem.window = window;
    multiply(queue, plan, math_for(method.dtype, method.allow_tf32), problem);
  }
  reduction.finish();
}

void multiply_for_grads(Queue& queue, const DenseCall& call, DenseArray input_grad, const DenseArray& weight_grad) {
  const DenseShape& shape = call.shape;
  if (const auto pointwise = Pointwise::find(call, call.output, input_grad, true);
      pointwise && input_grad.data != nullptr) {
    tiled_matmul(queue, pointwise->call(), pointwise->samples());
    input_grad = {};
  }
  if (input_grad.data == nullptr && weight_grad.data == nullptr) return;

  DenseProblem features;
  DenseProblem weights;
  OperandPacker packer(call.method.dtype, call.method.allow_tf32);
  features.source_rounded = packer.add_features(features.source, output_of(call, call.output), shape.groups);
  if (input_grad.data != nullptr) packer.add_adjoint(features.dense, weight_of(call, call.weight), shape.groups);
  if (weight_grad.data != nullptr) packer.add_rows(weights.source, input_of(call), shape.groups);
  packer.run(queue);

  if (input_grad.data != nullptr) {
    run(queue, call, Product::kFeatures, features, adjoint_windows(shape), shape.group_outputs(),
        {input_grad, shape.samples, shape.input_channels, shape.input_cells()});
  }
  if (weight_grad.data != nullptr) {
    weights.dense = features.source;
    run(queue, call, Product::kWgrad, weights, std::array{forward_window(shape)}, shape.group_inputs(),
        weight_of(call, weight_grad));
  }
}

}  // namespace

void dense_conv(Queue& queue, const DenseCall& call) {
  if (is_narrow(call)) return narrow_conv(queue, call);
  if (const auto pointwise = Pointwise::find(call, call.input, call.output, false)) {
    return tiled_matmul(queue, pointwise->call(), pointwise->samples());
  }
  const DenseShape& shape = call.shape;
  DenseProblem problem;
  problem.epilogue = epilogue_of(call);

  OperandPacker packer(call.method.dtype, call.method.allow_tf32);
  problem.source_rounded = packer.add_features(problem.source, input_of(call), shape.groups);
  packer.add_weights(problem.dense, weight_of(call, call.weight));
  if (call.bias != nullptr) {
    packer.add_rows(problem.epilogue.bias, {{const_cast<void*>(call.bias), true}, 1, shape.output_channels, 1},
                    shape.groups);
  }
  packer.run(queue);
  run(queue, call, Product::kFeatures, problem, std::array{forward_window(shape)}, shape.group_inputs(),
      output_of(call, call.output));
}

void dense_conv_grads(Queue& queue, const DenseCall& call, const detail::DenseGrads& grads) {
  if (is_narrow(call)) {
    if (grads.input.data != nullptr) narrow_input_grad(queue, call, grads.input);
    if (grads.weight.data != nullptr) narrow_weight_grad(queue, call, grads.weight);
  } else {
    multiply_for_grads(queue, call, grads.input, grads.weight);
  }
  if (grads.bias == nullptr) return;
  const DenseShape& shape = call.shape;
  const auto view = [&](void* data, const Shape& extents) {
    return View{data, call.method.dtype, call.method.device, extents};
  };
  const View bias_grad = view(grads.bias, {shape.output_channels});
  if (call.output.channels_last) {
    add_rows(queue, view(call.output.data, {std::int64_t{shape.samples} * shape.output_cells(), shape.output_channels}),
             bias_grad);
  } else {
    add_planes(queue, view(call.output.data, {shape.samples, shape.output_channels, shape.output_cells()}), bias_grad);
  }
}

std::string dense_kernel(const detail::Chip& chip, const DenseCall& call) {
  if (is_narrow(call)) return std::string(narrow_kernel(chip, call));
  const DenseShape& shape = call.shape;
  const auto pointwise = Pointwise::find(call, call.input, call.output, false);
  const detail::ProductShape product = pointwise ? tiled_shape(pointwise->call(), shape.samples)
                                                 : shape_of(call, Product::kFeatures, std::array{forward_window(shape)},
                                                            shape.group_inputs(), shape.group_outputs());
  return std::string(detail::kVariants[plan_for(chip, product, call.method).variant].name);
}

}  // namespace tapconv::cuda
