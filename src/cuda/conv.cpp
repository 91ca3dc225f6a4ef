#include "cuda/conv.h"

#include "core/plan.h"
#include "cuda/direct/depthwise.h"
#include "cuda/direct/explicit.h"
#include "cuda/direct/operands.h"
#include "cuda/direct/sums.h"
#include "cuda/gemm/problem.h"

namespace tapconv::cuda {
namespace {

using detail::Product;

Math math_for(DType dtype, const ConvOptions& options) {
  if (dtype == DType::kFloat16) return Math::kFloat16;
  if (dtype == DType::kBFloat16) return Math::kBFloat16;
  if (dtype == DType::kFloat64) return Math::kFloat64;
  return options.allow_tf32 ? Math::kTf32 : Math::kFloat32;
}

bool is_depthwise(const View& weight, const ConvOptions& options) {
  return options.groups > 1 && weight.shape[0] == options.groups && weight.shape.back() == 1;
}

/// Plans and runs a product of operands of `dtype`, whose `gathered`, `dense` and `bias` are set.
/// `columns` counts the channels on the side that is not gathered.
void run(Queue& queue, Product product, Problem& problem, std::int64_t columns, DType dtype, const View& result,
         const ConvOptions& options) {
  const bool features = product == Product::kFeatures;
  const Table table = problem.gathered.table;
  const int channels = problem.gathered.source.group_bytes / size_of(dtype);
  const Math math = math_for(dtype, options);
  problem.groups = options.groups;
  problem.width = static_cast<int>(columns / options.groups);
  const std::int64_t rows = features ? result.shape[0] : table.slots;
  const detail::Plan plan =
      plan_product(queue.chip(), {product, math, rows, table.taps, channels, problem.width, problem.groups}, options);

  if (options.algorithm == Algorithm::kImplicit || options.algorithm == Algorithm::kImplicitSplitK) {
    problem.gathered.table.masks = nullptr;
  } else if (options.algorithm == Algorithm::kExplicit) {
    problem.gathered = materialize(queue, problem.gathered, problem.groups);
  }

  // The kernel writes the result itself unless there are splits to add up, or padded weights to trim.
  const bool trimmed = !features && (channels != result.shape.back() ||
                                     reinterpret_cast<std::uintptr_t>(result.data) % kChunkBytes != 0);
  const std::int64_t fan_in = std::int64_t{table.taps} * channels;
  if (plan.splits == 1 && !trimmed) {
    problem.results = {result.data, result.dtype == sum_dtype(dtype), features ? columns : fan_in};
    return multiply(queue, plan, math, problem);
  }
  const int sum_size = size_of(sum_dtype(dtype));
  const int pitch = features ? round_up(static_cast<int>(columns), kChunkBytes / sum_size) : channels;
  const std::int64_t part = result.shape.volume() / result.shape.back() * pitch;
  void* parts = queue.scratch(plan.splits * part * sum_size);
  problem.results = {parts, true, features ? pitch : fan_in, part};
  multiply(queue, plan, math, problem);
  add_parts(queue, parts, plan.splits, pitch, result);
}

/// Multiplies each output row by every tap's weights, and then adds up what each input row is owed.
void explicit_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                         const View& input_grad, ConvOptions options) {
  View terms{
      nullptr, sum_dtype(input_grad.dtype), input_grad.device, {map.output_rows, input_grad.shape[1] * map.table.taps}};
  terms.data = queue.scratch(static_cast<std::int64_t>(terms.bytes()));
  Problem problem;
  problem.gathered.table = {
      .inputs = map.table.outputs, .outputs = map.table.outputs, .taps = 1, .slots = map.table.slots};
  problem.gathered.source = as_matrix(queue, output_grad, options.groups);
  problem.dense = adjoint_weights(queue, weight, options.groups, false);
  options.algorithm = Algorithm::kImplicit;
  run(queue, Product::kFeatures, problem, terms.shape[1], output_grad.dtype, terms, options);
  add_terms(queue, map.adjoint, terms.data, input_grad);
}

}  // namespace

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options) {
  if (map.output_rows == 0) return;
  if (is_depthwise(weight, options) && map.input_rows > 0) {
    return depthwise(queue, {map.table, {}, as_matrix(queue, input)}, weight, false, bias, output);
  }
  Problem problem;
  problem.gathered = {map.table, {}, as_matrix(queue, input, options.groups)};
  problem.dense = as_matrix(queue, weight);
  if (bias) problem.bias = as_matrix(queue, *bias, options.groups);
  run(queue, Product::kFeatures, problem, output.shape[1], input.dtype, output, options);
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
  Problem problem;
  problem.gathered = {table, repeats, as_matrix(queue, output_grad, options.groups)};
  problem.dense = adjoint_weights(queue, weight, options.groups, mirrored);
  run(queue, Product::kFeatures, problem, input_grad.shape[1], output_grad.dtype, input_grad, options);
}

void conv_weight_grad(Queue& queue, const DeviceMap& map, const View& input, const View& output_grad,
                      const View& weight_grad, const ConvOptions& options) {
  if (map.input_rows == 0 || map.output_rows == 0) return queue.fill(weight_grad.data, 0, weight_grad.bytes());
  if (is_depthwise(weight_grad, options)) {
    return depthwise_weight_grad(queue, {map.table, {}, as_matrix(queue, input)}, output_grad, weight_grad);
  }
  Problem problem;
  problem.gathered = {map.table, {}, as_matrix(queue, input, options.groups)};
  problem.dense = as_matrix(queue, output_grad, options.groups);
  run(queue, Product::kWeights, problem, output_grad.shape[1], input.dtype, weight_grad, options);
}

}  // namespace tapconv::cuda
