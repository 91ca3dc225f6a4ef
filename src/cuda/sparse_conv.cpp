#include "cuda/sparse_conv.h"

#include <utility>

#include "core/plan.h"
#include "cuda/direct/depthwise.h"
#include "cuda/direct/explicit.h"
#include "cuda/direct/operands.h"
#include "cuda/direct/sums.h"
#include "cuda/gemm/delivery.h"
#include "cuda/maps/pairs.h"

namespace tapconv::cuda {
namespace {

using detail::Product;

bool is_depthwise(const View& weight, const ConvOptions& options) {
  return options.groups > 1 && weight.shape[0] == options.groups && weight.shape.back() == 1;
}

/// A product of operands of `dtype`, in three steps, so that two of them can run side by side.
class SparseProduct {
 public:
  /// Plans, and makes whatever else the product reads.
  SparseProduct(Queue& queue, Product product, const Gathered& gathered, const Matrix& dense, DType dtype,
                const View& result, const ConvOptions& options, const Finish& finish = {}, bool followed = false)
      : queue_(queue),
        shape_{.product = product,
               .math = math_for(dtype, options.allow_tf32),
               .rows = product == Product::kFeatures ? result.shape[0] : gathered.table.slots,
               .taps = gathered.table.taps,
               .channels = gathered.source.group_bytes / size_of(dtype),
               .width = result.shape[product == Product::kFeatures ? 1 : 0] / options.groups,
               .groups = options.groups,
               .followed = followed},
        plan_(plan_product(queue.chip(), shape_, options)),
        problem_(problem_of(shape_, gathered, dense, finish)),
        delivery_(queue, plan_, problem_, dtype, result) {
    if (options.algorithm == Algorithm::kImplicit || options.algorithm == Algorithm::kImplicitSplitK) {
      problem_.table.masks = nullptr;
    } else if (options.algorithm == Algorithm::kExplicit) {
      read(problem_, materialize(queue, gathered, options.groups));
    } else if (plan_.packed) {
      problem_.table = pack_pairs(queue, gathered.table);
    }
  }

  /// With `beside`, it needs nothing that the last launch makes.
  void start(bool beside = false) {
    problem_.beside = beside;
    multiply(queue_, plan_, shape_.math, problem_);
  }
  /// Returns whether it launched anything.
  bool finish(bool beside = false) const { return delivery_.finish(beside); }
  /// Whether its jobs go to whichever multiprocessor is free, so that it can fill the gaps of another.
  [[nodiscard]] bool fills_gaps() const { return !plan_.persistent; }
  void run() { start(), finish(); }

 private:
  static void read(SparseProblem& problem, const Gathered& gathered) {
    problem.source = gathered.source;
    problem.taps = gathered.table.taps;
    problem.table = gathered.table;
    problem.repeats = gathered.repeats;
  }

  static SparseProblem problem_of(const detail::ProductShape& shape, const Gathered& gathered, const Matrix& dense,
                                  const Finish& finish) {
    SparseProblem problem;
    read(problem, gathered);
    problem.dense = dense;
    problem.groups = shape.groups;
    problem.width = static_cast<int>(shape.width);
    problem.finish = finish;
    return problem;
  }

  Queue& queue_;
  detail::ProductShape shape_;
  detail::Plan plan_;
  SparseProblem problem_;
  Delivery delivery_;
};

/// Multiplies each output row by every tap's weights, and then adds up what each input row is owed.
void explicit_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                         const View& input_grad, ConvOptions options) {
  View terms{
      nullptr, sum_dtype(input_grad.dtype), input_grad.device, {map.output_rows, input_grad.shape[1] * map.table.taps}};
  terms.data = queue.scratch(static_cast<std::int64_t>(terms.bytes()));
  const Table itself{.inputs = map.table.outputs, .outputs = map.table.outputs, .taps = 1, .slots = map.table.slots};
  options.algorithm = Algorithm::kImplicit;
  SparseProduct(queue, Product::kFeatures, {itself, {}, as_matrix(queue, output_grad, options.groups)},
                adjoint_weights(queue, weight, options.groups, false), output_grad.dtype, terms, options)
      .run();
  add_terms(queue, map.adjoint, terms.data, input_grad);
}

/// None of the gradients needs another, so each starts on whatever multiprocessors the one before it has left.
void multiply_for_grads(Queue& queue, const DeviceMap& map, const std::optional<View>& input,
                        const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                        const ConvOptions& options) {
  const auto& [table, repeats, mirrored] = map.adjoint;
  const DType dtype = output_grad.dtype;
  Matrix output_rows, input_rows, weights;
  Preparation preparation(dtype);
  preparation.add_rows(output_rows, rows_of(output_grad), options.groups);
  if (grads.input) preparation.add_adjoint(weights, rows_of(*weight), options.groups, mirrored);
  if (grads.weight) preparation.add_rows(input_rows, rows_of(*input), options.groups);
  preparation.run(queue);

  std::optional<SparseProduct> of_input, of_weight;
  std::optional<RowSum> of_bias;
  if (grads.input) {
    of_input.emplace(queue, Product::kFeatures, Gathered{table, repeats, output_rows}, weights, dtype, *grads.input,
                     options);
  }
  // The weights' jobs are the longer and less equal, so they go first if the others can make up for that.
  const bool weights_first = of_input && of_input->fills_gaps();
  if (grads.weight) {
    of_weight.emplace(queue, Product::kWeights, Gathered{map.table, {}, input_rows}, output_rows, dtype, *grads.weight,
                      options, Finish{}, weights_first);
  }
  if (grads.bias)
    of_bias.emplace(queue, options.groups == 1 ? output_rows : as_matrix(queue, output_grad), output_grad);

  std::array products{&of_input, &of_weight};
  if (weights_first) std::swap(products[0], products[1]);
  bool beside = false;
  for (auto* product : products) {
    if (*product) (*product)->start(std::exchange(beside, true));
  }
  if (of_bias) of_bias->start(beside);
  beside = false;
  for (const auto* product : products) beside |= *product && (*product)->finish(beside);
  if (of_bias) of_bias->finish(*grads.bias, beside);
}

}  // namespace

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options, const Epilogue& epilogue) {
  if (map.output_rows == 0) return;
  const bool direct = is_depthwise(weight, options) && map.input_rows > 0;
  const int groups = direct ? 1 : options.groups;
  Finish finish{{}, {}, epilogue.activation == Activation::kRelu};
  Matrix rows, weights;
  Preparation preparation(input.dtype);
  preparation.add_rows(rows, rows_of(input), groups);
  if (!direct) preparation.add_rows(weights, rows_of(weight));
  if (bias) preparation.add_rows(finish.bias, rows_of(*bias), groups);
  if (epilogue.residual) preparation.add_rows(finish.residual, rows_of(*epilogue.residual), groups);
  preparation.run(queue);
  if (direct) return depthwise(queue, {map.table, {}, rows}, weight, false, finish, output);
  SparseProduct(queue, Product::kFeatures, {map.table, {}, rows}, weights, input.dtype, output, options, finish).run();
}

void conv_grads(Queue& queue, const DeviceMap& map, const std::optional<View>& input, const std::optional<View>& weight,
                const View& output_grad, ConvGrads grads, const ConvOptions& options) {
  // Each special way takes its gradients off the list.
  const auto take = [](std::optional<View>& grad) { return *std::exchange(grad, {}); };
  const auto clear = [&](std::optional<View>& grad) {
    if (grad) queue.fill(grad->data, 0, grad->bytes());
    grad.reset();
  };
  if (map.input_rows == 0 || map.output_rows == 0) clear(grads.input), clear(grads.weight);
  if (map.output_rows == 0) clear(grads.bias);

  if (grads.input && is_depthwise(*weight, options)) {
    const auto& [table, repeats, mirrored] = map.adjoint;
    depthwise(queue, {table, repeats, as_matrix(queue, output_grad)}, *weight, mirrored, {}, take(grads.input));
  }
  if (grads.weight && is_depthwise(*grads.weight, options)) {
    depthwise_weight_grad(queue, {map.table, {}, as_matrix(queue, *input)}, output_grad, take(grads.weight));
  }
  if (grads.input && options.algorithm == Algorithm::kExplicit) {
    explicit_input_grad(queue, map, output_grad, *weight, take(grads.input), options);
  }
  if (grads.input || grads.weight) return multiply_for_grads(queue, map, input, weight, output_grad, grads, options);
  if (grads.bias) add_rows(queue, output_grad, *grads.bias);
}

}  // namespace tapconv::cuda
