#include "cuda/conv.h"

#include "core/plan.h"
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

/// Plans and runs a product of operands of `dtype`. Fills in `problem.results`.
void run(Queue& queue, Product product, const DeviceMap& map, Problem problem, DType dtype, const View& result,
         const ConvOptions& options) {
  const bool features = product == Product::kFeatures;
  const int taps = map.table.taps;
  const int channels = static_cast<int>(problem.gathered.source.row_bytes) / size_of(dtype);
  const Math math = math_for(dtype, options);
  const detail::Plan plan =
      plan_product(queue.chip(), {product, math, map.rows, taps, channels, problem.width}, options);

  if (options.algorithm == Algorithm::kImplicit || options.algorithm == Algorithm::kImplicitSplitK) {
    problem.gathered.table.masks = nullptr;
  } else if (options.algorithm == Algorithm::kExplicit) {
    problem.gathered = materialize(queue, problem.gathered);
  }

  // The kernel writes the result itself unless there are splits to add up, or padded weights to trim.
  const bool trimmed = !features && (channels != result.shape.back() ||
                                     reinterpret_cast<std::uintptr_t>(result.data) % kChunkBytes != 0);
  const std::int64_t fan_in = std::int64_t{taps} * channels;
  if (plan.splits == 1 && !trimmed) {
    problem.results = {result.data, result.dtype == sum_dtype(dtype), features ? problem.width : fan_in};
    return multiply(queue, plan, math, problem);
  }
  const int sum_size = size_of(sum_dtype(dtype));
  const int pitch = features ? round_up(problem.width, kChunkBytes / sum_size) : channels;
  const std::int64_t part = result.shape.volume() / result.shape.back() * pitch;
  void* parts = queue.scratch(plan.splits * part * sum_size);
  problem.results = {parts, true, features ? pitch : fan_in, part};
  multiply(queue, plan, math, problem);
  add_parts(queue, parts, plan.splits, pitch, result);
}

}  // namespace

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options) {
  if (map.rows == 0) return;
  Problem problem;
  problem.gathered.table = map.table;
  problem.gathered.source = as_matrix(queue, input);
  problem.dense = as_matrix(queue, weight);
  problem.width = static_cast<int>(output.shape[1]);
  if (bias) problem.bias = as_matrix(queue, *bias).data;
  run(queue, Product::kFeatures, map, problem, input.dtype, output, options);
}

// A submanifold map read backwards is the same map with its taps reversed, repeats aside.
void conv_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                     const View& input_grad, const ConvOptions& options) {
  if (map.rows == 0) return;
  const Matrix source = as_matrix(queue, output_grad);
  Problem problem;
  problem.gathered = {map.table, source, map.repeats,
                      merge_repeats(queue, map.repeats, source, static_cast<int>(map.rows), output_grad.dtype)};
  problem.dense = adjoint_weights(queue, weight);
  problem.width = static_cast<int>(input_grad.shape[1]);
  run(queue, Product::kFeatures, map, problem, output_grad.dtype, input_grad, options);
}

void conv_weight_grad(Queue& queue, const DeviceMap& map, const View& input, const View& output_grad,
                      const View& weight_grad, const ConvOptions& options) {
  if (map.rows == 0) return queue.fill(weight_grad.data, 0, weight_grad.bytes());
  Problem problem;
  problem.gathered.table = map.table;
  problem.gathered.source = as_matrix(queue, input);
  problem.dense = as_matrix(queue, output_grad);
  problem.width = static_cast<int>(output_grad.shape[1]);
  run(queue, Product::kWeights, map, problem, input.dtype, weight_grad, options);
}

}  // namespace tapconv::cuda
