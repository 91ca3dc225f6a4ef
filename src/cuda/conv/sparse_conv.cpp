#include "cuda/conv/sparse_conv.h"

#include <map>
#include <tuple>
#include <utility>

#include "cuda/conv/depthwise.h"
#include "cuda/conv/explicit.h"
#include "cuda/conv/repeat_sums.h"
#include "cuda/gemm/split_k.h"
#include "cuda/maps/pairs.h"
#include "cuda/maps/regroup.h"
#include "cuda/plan/describe.h"
#include "cuda/plan/plan.h"
#include "cuda/support/operands.h"
#include "cuda/support/sums.h"

namespace tapconv::cuda {
namespace {

using detail::Product;

bool is_depthwise(const View& weight, const ConvOptions& options) {
  return options.groups > 1 && weight.shape[0] == options.groups && weight.shape.back() == 1;
}

/// A capacity has room to spare, by default as much again as a typical frame needs.
std::int64_t expected_rows(const Table& table, const View& result) {
  return table.used_rows != nullptr ? ceil_div<std::int64_t>(result.shape[0], 2) : result.shape[0];
}

/// The fields of `ProductShape` that cannot be read off a product's operands.
struct Setting {
  bool followed = false, submanifold = false, identity = false;
};

/// Planning takes a fifth of a small layer's host time, and the layers on one set of sites repeat their shapes.
detail::Plan recent_plan(const Queue& queue, const detail::ProductShape& shape, const ConvOptions& options) {
  if (!options.kernel.empty()) return plan_product(queue.chip(), shape, options);
  constexpr std::size_t kMostPlans = 256;
  const std::tuple key(shape.rows, shape.channels, shape.width, shape.taps, shape.groups, shape.product, shape.math,
                       shape.followed, shape.submanifold, shape.identity, shape.padded, options.algorithm,
                       options.splits, queue.device().index);
  thread_local std::map<std::remove_const_t<decltype(key)>, detail::Plan> plans;
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans[key] = plan_product(queue.chip(), shape, options);
}

struct Planned {
  DType dtype;
  detail::ProductShape shape;
  detail::Plan plan;

  /// The product gathers rows of `channels` through `table`, and makes `result`.
  Planned(const Queue& queue, Product product, const Table& table, DType dtype, std::int64_t channels,
          const View& result, const ConvOptions& options, const Setting& setting = {})
      : dtype(dtype),
        shape{.product = product,
              .math = math_for(dtype, options.allow_tf32),
              .rows = product == Product::kFeatures ? expected_rows(table, result) : table.slots,
              .taps = table.taps,
              .channels = round_up<std::int64_t>(channels / options.groups, kChunkBytes / size_of(dtype)),
              .width = result.shape[product == Product::kFeatures ? 1 : 0] / options.groups,
              .groups = options.groups,
              .followed = setting.followed,
              .submanifold = setting.submanifold,
              .identity = setting.identity,
              .padded = table.used_rows != nullptr},
        plan(recent_plan(queue, shape, options)) {
    plan.chained = plan.chained && lies_on_chunk(result.data);
    queue.log([&] { return describe(queue.chip(), shape, plan); });
  }

  /// For an input's gradient: whether TMA can load the layer's weights in place, which spares a transposed copy.
  [[nodiscard]] bool can_read_transposed(const View& weight) const {
    const int size = size_of(dtype);
    return detail::kVariants[plan.variant].transposes_weights(shape.math) && shape.groups == 1 &&
           lies_on_chunk(weight.data) && weight.shape[0] * size % kLineBytes == 0 &&
           shape.width * size % kChunkBytes == 0;
  }
};

/// An implicit GEMM that is set up before it is launched, so that two of them can run side by side.
class SparseProduct {
 public:
  /// `operands` has all that is not gathered. The constructor queues the kernels that make any other table or matrix
  /// which the plan needs.
  SparseProduct(Queue& queue, const Planned& planned, const Gathered& gathered, const Problem& operands,
                const View& result, const ConvOptions& options, const std::optional<Shape>& strides = {})
      : queue_(queue),
        math_(planned.shape.math),
        plan_(planned.plan),
        problem_(problem_of(planned.shape, gathered, operands)),
        reduction_(queue, plan_, problem_, planned.dtype, result, 1, strides) {
    if (options.algorithm == Algorithm::kImplicit || options.algorithm == Algorithm::kImplicitSplitK) {
      problem_.table.masks = nullptr;
    } else if (options.algorithm == Algorithm::kExplicit) {
      read(problem_, materialize(queue, gathered, options.groups));
    } else if (plan_.packed) {
      problem_.table = pack_pairs(queue, gathered.table);
    } else if (plan_.regrouped) {
      read(problem_, regroup(queue, gathered, plan_.splits));
      if (plan_.chained) problem_.carry = queue.scratch(static_cast<std::int64_t>(result.bytes()));
    }
  }

  /// Has the epilogue sum the moments of a 16-bit `result`, if it sees the whole sums. Each warp adds to a part of its
  /// own, so the order is fixed. Unless `forced`, the parts must be small, and the result too large for a norm to find
  /// it on the chip again.
  detail::Moments add_moments(const View& result, bool forced) {
    constexpr std::size_t kLeastBytes = 64 << 20, kLeastBytesPerPartByte = 12;
    const std::int64_t parts = warps_of(queue_, plan_, problem_);
    const auto bytes = static_cast<std::size_t>(parts * 2 * result.shape[1]) * sizeof(float);
    const bool repays = result.bytes() >= std::max(kLeastBytes, kLeastBytesPerPartByte * bytes);
    if (plan_.splits > 1 || !detail::kVariants[plan_.variant].sums_moments(math_) || !(repays || forced)) return {};
    detail::Moments moments{queue_.allocate(bytes), static_cast<int>(parts)};
    problem_.moments = static_cast<float*>(moments.sums.get());
    queue_.fill(problem_.moments, 0, bytes);
    return moments;
  }

  /// The product must live until the work has run.
  void add_to(SideBySide& work) {
    const auto start = [this](bool pdl_skip_wait) {
      problem_.pdl_skip_wait = pdl_skip_wait;
      multiply(queue_, plan_, math_, problem_);
    };
    work.add(start, reduction_.finisher());
  }

  void run(const std::optional<View>& norm = {}) {
    if (norm) problem_.norm = norm->data;
    multiply(queue_, plan_, math_, problem_);
    reduction_.finish(false, problem_.table.used_rows);
  }

 private:
  static void read(SparseProblem& problem, const Gathered& gathered) {
    problem.source = gathered.source;
    problem.taps = gathered.table.taps;
    problem.table = gathered.table;
    problem.repeats = gathered.repeats;
  }

  static SparseProblem problem_of(const detail::ProductShape& shape, const Gathered& gathered,
                                  const Problem& operands) {
    SparseProblem problem{operands, {}, {}};
    read(problem, gathered);
    problem.groups = shape.groups;
    problem.rows = static_cast<int>(shape.rows);
    problem.width = static_cast<int>(shape.width);
    return problem;
  }

  Queue& queue_;
  Math math_;
  detail::Plan plan_;
  SparseProblem problem_;
  SplitKReduction reduction_;
};

/// Multiplies each output row by every tap's weights, and then adds up the terms that belong to each input row.
void explicit_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                         const View& input_grad, ConvOptions options) {
  View terms{
      nullptr, sum_dtype(input_grad.dtype), input_grad.device, {map.output_rows, input_grad.shape[1] * map.table.taps}};
  terms.data = queue.scratch(static_cast<std::int64_t>(terms.bytes()));
  const Table itself{.inputs = map.table.outputs, .outputs = map.table.outputs, .taps = 1, .slots = map.table.slots};
  options.algorithm = Algorithm::kImplicit;
  const Planned planned(queue, Product::kFeatures, itself, output_grad.dtype, output_grad.shape[1], terms, options);
  Problem operands;
  operands.dense = adjoint_weights(queue, weight, options.groups, false);
  SparseProduct(queue, planned, {itself, {}, as_matrix(queue, output_grad, options.groups)}, operands, terms, options)
      .run();
  add_terms(queue, map.adjoint, terms, input_grad);
}

void multiply_for_grads(Queue& queue, const DeviceMap& map, const View& input, const View& weight,
                        const View& output_grad, const ConvGrads& grads, const ConvOptions& options,
                        const detail::GradExtras& extras) {
  const auto& [addend, weight_strides] = extras;
  const Table& table = map.adjoint.table;
  const bool mirrored = map.adjoint.mirrored;
  const DType dtype = output_grad.dtype;
  std::optional<Planned> input_plan;
  Matrix input_rows;
  Problem for_input, for_weight;
  Matrix& output_rows = for_weight.dense;
  OperandPacker packer(dtype);
  packer.add_rows(output_rows, rows_of(output_grad), options.groups);
  if (grads.input) {
    input_plan.emplace(queue, Product::kFeatures, table, dtype, output_grad.shape[1], *grads.input, options,
                       Setting{.submanifold = map.submanifold});
    for_input.transposed = input_plan->can_read_transposed(weight);
    for_input.mirrored = mirrored;
    for_input.transposed ? packer.add_rows(for_input.dense, rows_of(weight))
                         : packer.add_adjoint(for_input.dense, rows_of(weight), options.groups, mirrored);
    if (addend) packer.add_rows(for_input.epilogue.residual, rows_of(*addend));
  }
  if (grads.weight) packer.add_rows(input_rows, rows_of(input), options.groups);
  packer.run(queue);

  // The weight gradient's jobs are the longer and less equal. They go first if the input gradient is not persistent,
  // since its blocks then fill whichever multiprocessors fall free.
  const bool weights_first = input_plan && !input_plan->plan.persistent;
  std::optional<SparseProduct> of_input, of_weight;
  if (input_plan && grads.input) {
    const Repeats repeats = sum_repeats(queue, map.adjoint, output_rows, map.output_rows, dtype);
    of_input.emplace(queue, *input_plan, Gathered{table, repeats, output_rows}, for_input, *grads.input, options);
  }
  if (grads.weight) {
    const Planned planned(queue, Product::kWgrad, map.table, dtype, input.shape[1], *grads.weight, options,
                          {.followed = weights_first});
    of_weight.emplace(queue, planned, Gathered{map.table, {}, input_rows}, for_weight, *grads.weight, options,
                      weight_strides);
  }

  SideBySide work;
  if (of_weight && weights_first) of_weight->add_to(work);
  if (of_input) of_input->add_to(work);
  if (of_weight && !weights_first) of_weight->add_to(work);
  if (grads.bias)
    add_rows(queue, work, options.groups == 1 ? output_rows : as_matrix(queue, output_grad), output_grad, *grads.bias);
  work.run(queue);
}

}  // namespace

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options, const Epilogue& epilogue, detail::Moments* moments) {
  if (map.output_rows == 0) return;
  const bool channelwise = is_depthwise(weight, options) && map.input_rows > 0;
  const int groups = channelwise ? 1 : options.groups;
  Matrix rows;
  Problem operands;
  DeviceEpilogue& packed = operands.epilogue;
  packed.activator = detail::Activator(epilogue);
  OperandPacker packer(input.dtype);
  packer.add_rows(rows, rows_of(input), groups);
  if (!channelwise) packer.add_rows(operands.dense, rows_of(weight));
  if (bias) packer.add_rows(packed.bias, rows_of(*bias), groups);
  if (epilogue.residual) packer.add_rows(packed.residual, rows_of(*epilogue.residual), groups);
  packer.run(queue);
  if (channelwise) return depthwise(queue, {map.table, {}, rows}, weight, false, packed, output);
  const Planned planned(queue, Product::kFeatures, map.table, input.dtype, input.shape[1], output, options,
                        {.submanifold = map.submanifold, .identity = map.identity});
  SparseProduct product(queue, planned, {map.table, {}, rows}, operands, output, options);
  if (moments != nullptr) *moments = product.add_moments(output, options.splits == 1);
  product.run(epilogue.norm);
}

void conv_grads(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const View& output_grad,
                ConvGrads grads, const ConvOptions& options, const detail::GradExtras& extras) {
  // Each special case below computes a gradient and removes it from `grads`. The implicit GEMMs compute those that
  // remain.
  const auto take = [](std::optional<View>& grad) { return *std::exchange(grad, {}); };
  const auto clear = [&](std::optional<View>& grad) {
    if (grad) queue.fill(grad->data, 0, grad->bytes());
    grad.reset();
  };
  if (map.input_rows == 0 || map.output_rows == 0) clear(grads.input), clear(grads.weight);
  if (map.output_rows == 0) clear(grads.bias);

  if (grads.input && is_depthwise(weight, options)) {
    const Adjoint& adjoint = map.adjoint;
    const Matrix rows = as_matrix(queue, output_grad);
    const Repeats repeats = sum_repeats(queue, adjoint, rows, map.output_rows, output_grad.dtype);
    depthwise(queue, {adjoint.table, repeats, rows}, weight, adjoint.mirrored, {}, take(grads.input));
  }
  if (grads.weight && is_depthwise(*grads.weight, options)) {
    depthwise_weight_grad(queue, {map.table, {}, as_matrix(queue, input)}, output_grad, take(grads.weight));
  }
  if (grads.input && options.algorithm == Algorithm::kExplicit) {
    explicit_input_grad(queue, map, output_grad, weight, take(grads.input), options);
  }
  if (grads.input || grads.weight)
    return multiply_for_grads(queue, map, input, weight, output_grad, grads, options, extras);
  if (grads.bias) add_rows(queue, output_grad, *grads.bias);
}

}  // namespace tapconv::cuda
