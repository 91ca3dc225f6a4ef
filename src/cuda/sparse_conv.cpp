#include "cuda/sparse_conv.h"

#include "core/plan.h"
#include "cuda/direct/depthwise.h"
#include "cuda/direct/explicit.h"
#include "cuda/direct/operands.h"
#include "cuda/direct/sums.h"
#include "cuda/gemm/delivery.h"

namespace tapconv::cuda {
namespace {

using detail::Product;

bool is_depthwise(const View& weight, const ConvOptions& options) {
  return options.groups > 1 && weight.shape[0] == options.groups && weight.shape.back() == 1;
}

/// Plans and runs a product of operands of `dtype`.
void run(Queue& queue, Product product, Gathered gathered, const Matrix& dense, const Matrix& bias, DType dtype,
         const View& result, const ConvOptions& options) {
  const bool features = product == Product::kFeatures;
  const detail::ProductShape shape{.product = product,
                                   .math = math_for(dtype, options.allow_tf32),
                                   .rows = features ? result.shape[0] : gathered.table.slots,
                                   .taps = gathered.table.taps,
                                   .channels = gathered.source.group_bytes / size_of(dtype),
                                   .width = result.shape[features ? 1 : 0] / options.groups,
                                   .groups = options.groups};
  const detail::Plan plan = plan_product(queue.chip(), shape, options);
  SparseProblem problem;
  problem.source = gathered.source;
  problem.taps = shape.taps;
  problem.dense = dense;
  problem.groups = shape.groups;
  problem.width = static_cast<int>(shape.width);
  problem.bias = bias;
  const Delivery delivery(queue, plan, problem, dtype, result);

  if (options.algorithm == Algorithm::kImplicit || options.algorithm == Algorithm::kImplicitSplitK) {
    gathered.table.masks = nullptr;
  } else if (options.algorithm == Algorithm::kExplicit) {
    gathered = materialize(queue, gathered, problem.groups);
    problem.source = gathered.source;
    problem.taps = gathered.table.taps;
  }
  problem.table = gathered.table;
  problem.repeats = gathered.repeats;
  multiply(queue, plan, shape.math, problem);
  delivery.finish();
}

/// Multiplies each output row by every tap's weights, and then adds up what each input row is owed.
void explicit_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                         const View& input_grad, ConvOptions options) {
  View terms{
      nullptr, sum_dtype(input_grad.dtype), input_grad.device, {map.output_rows, input_grad.shape[1] * map.table.taps}};
  terms.data = queue.scratch(static_cast<std::int64_t>(terms.bytes()));
  const Table itself{.inputs = map.table.outputs, .outputs = map.table.outputs, .taps = 1, .slots = map.table.slots};
  options.algorithm = Algorithm::kImplicit;
  run(queue, Product::kFeatures, {itself, {}, as_matrix(queue, output_grad, options.groups)},
      adjoint_weights(queue, weight, options.groups, false), {}, output_grad.dtype, terms, options);
  add_terms(queue, map.adjoint, terms.data, input_grad);
}

}  // namespace

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options) {
  if (map.output_rows == 0) return;
  if (is_depthwise(weight, options) && map.input_rows > 0) {
    return depthwise(queue, {map.table, {}, as_matrix(queue, input)}, weight, false, bias, output);
  }
  run(queue, Product::kFeatures, {map.table, {}, as_matrix(queue, input, options.groups)}, as_matrix(queue, weight),
      bias ? as_matrix(queue, *bias, options.groups) : Matrix{}, input.dtype, output, options);
}

void conv_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                     const View& input_grad, const ConvOptions& options) {
  if (map.input_rows == 0 || map.output_rows == 0) return queue.fill(input_grad.data, 0, input_grad.bytes());
  const auto& [table, repeats, mirrored] = map.adjoint;
  if (is_depthwise(weight, options)) {
    return depthwise(queue, {table, repeats, as_matrix(queue, output_grad)}, weight, mirrored, {}, input_grad);
  }
  if (options.algorithm == Algorithm::kExplicit) {
    return explicit_input_grad(queue, map, output_grad, weight, input_grad, options);
  }
  run(queue, Product::kFeatures, {table, repeats, as_matrix(queue, output_grad, options.groups)},
      adjoint_weights(queue, weight, options.groups, mirrored), {}, output_grad.dtype, input_grad, options);
}

void conv_weight_grad(Queue& queue, const DeviceMap& map, const View& input, const View& output_grad,
                      const View& weight_grad, const ConvOptions& options) {
  if (map.input_rows == 0 || map.output_rows == 0) return queue.fill(weight_grad.data, 0, weight_grad.bytes());
  if (is_depthwise(weight_grad, options)) {
    return depthwise_weight_grad(queue, {map.table, {}, as_matrix(queue, input)}, output_grad, weight_grad);
  }
  run(queue, Product::kWeights, {map.table, {}, as_matrix(queue, input, options.groups)},
      as_matrix(queue, output_grad, options.groups), {}, input.dtype, weight_grad, options);
}

}  // namespace tapconv::cuda
