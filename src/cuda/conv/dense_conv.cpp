#include "cuda/conv/dense_conv.h"

#include <array>
#include <optional>
#include <span>
#include <utility>
#include <vector>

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
bool is_pointwise(const DenseCall& call, const DenseArray& source, const DenseArray& result) {
  const DenseShape& shape = call.shape;
  const int side = kChunkBytes / size_of(call.method.dtype);
  const bool pointwise =
      shape.taps() == 1 && shape.groups == 1 && shape.stride == DenseAxes{1, 1, 1} && shape.input == shape.output;
  const bool in_chunks =
      shape.input_cells() % side == 0 && shape.input_channels % side == 0 && lies_on_chunk(source.data);
  // A tile lies within one sample, so small samples would leave it mostly empty.
  return pointwise && in_chunks && !source.channels_last && !result.channels_last && shape.input_cells() >= kSlabRows;
}

class Pointwise {
 public:
  /// Returns the product from the input to the output, or if `adjoint` the reverse, if the layer is of this kind.
  static std::optional<Pointwise> find(const DenseCall& call, const DenseArray& source, const DenseArray& result,
                                       bool adjoint) {
    if (!is_pointwise(call, source, result)) return {};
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

/// Whether the weight gradient should be a tiled product too. In a small layer, the copies that this spares cost less
/// than its slower start.
bool has_pointwise_weight_grad(const DenseCall& call) {
  constexpr std::int64_t kFewestValues = 1 << 20;
  const DenseShape& shape = call.shape;
  const std::int64_t cells = std::int64_t{shape.samples} * shape.input_cells();
  return is_pointwise(call, call.input, call.output) && lies_on_chunk(call.output.data) &&
         cells * (shape.input_channels + shape.output_channels) >= kFewestValues;
}

/// Its sum has a piece for each sample.
void pointwise_weight_grad(Queue& queue, const DenseCall& call, const DenseArray& weight_grad) {
  const DenseShape& shape = call.shape;
  const int cells = shape.input_cells();
  const auto planes = [&](const DenseArray& array, std::int64_t first) {
    return static_cast<std::byte*>(array.data) + first * cells * size_of(call.method.dtype);
  };
  std::vector<Strided> grads, inputs;
  for (std::int64_t sample = 0; sample < shape.samples; ++sample) {
    grads.push_back({planes(call.output, sample * shape.output_channels), cells, 1});
    inputs.push_back({planes(call.input, sample * shape.input_channels), 1, cells});
  }
  const std::vector<int> depths(shape.samples, cells);
  const Strided result{weight_grad.data, shape.input_channels, 1};
  tiled_matmul(
      queue,
      {call.method, {&shape.output_channels, 1}, {&shape.input_channels, 1}, depths, grads, inputs, {&result, 1}});
}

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

/// An implicit GEMM whose operands are set. It is launched over each window in turn.
class DenseProduct {
 public:
  /// `channels` are those of a group of its source. The windows must outlive the product.
  DenseProduct(Queue& queue, const DenseCall& call, Product product, const DenseProblem& operands,
               std::span<const Window> windows, int channels, const Operand& result)
      : queue_(queue),
        windows_(windows),
        shape_(shape_of(call, product, windows, channels,
                        (product == Product::kFeatures ? result.channels : result.samples) / call.shape.groups)),
        plan_(plan_for(queue.chip(), shape_, call.method)),
        problem_(problem_of(call, shape_, operands)),
        reduction_(
            queue, plan_, problem_, call.method.dtype,
            {result.array.data, call.method.dtype, call.method.device, {result.samples, result.cells, result.channels}},
            result.array.channels_last ? 1 : result.cells) {
    queue.log([&] { return describe(queue.chip(), shape_, plan_); });
  }

  /// The product must live until the work has run.
  void add_to(SideBySide& work) {
    work.add([this](bool pdl_skip_wait) { start(pdl_skip_wait); }, reduction_.finisher());
  }

  void run() { start(false), reduction_.finish(); }

 private:
  static DenseProblem problem_of(const DenseCall& call, const detail::ProductShape& shape, DenseProblem problem) {
    problem.taps = call.shape.taps();
    problem.groups = shape.groups;
    problem.width = static_cast<int>(shape.width);
    return problem;
  }

  void start(bool pdl_skip_wait) {
    for (const Window& window : windows_) {
      problem_.window = window;
      problem_.pdl_skip_wait = std::exchange(pdl_skip_wait, false);
      multiply(queue_, plan_, shape_.math, problem_);
    }
  }

  Queue& queue_;
  std::span<const Window> windows_;
  detail::ProductShape shape_;
  detail::Plan plan_;
  DenseProblem problem_;
  SplitKReduction reduction_;
};

/// Adds the bias's gradient to the others' `work`, and runs it all.
void finish_grads(Queue& queue, SideBySide& work, const DenseCall& call, void* bias_grad) {
  const DenseShape& shape = call.shape;
  const auto view = [&](void* data, const Shape& extents) {
    return View{data, call.method.dtype, call.method.device, extents};
  };
  const View sums = view(bias_grad, {shape.output_channels});
  if (bias_grad != nullptr && call.output.channels_last) {
    const View rows =
        view(call.output.data, {std::int64_t{shape.samples} * shape.output_cells(), shape.output_channels});
    add_rows(queue, work, as_matrix(queue, rows), rows, sums);
  } else if (bias_grad != nullptr) {
    add_planes(queue, work, view(call.output.data, {shape.samples, shape.output_channels, shape.output_cells()}), sums);
  }
  work.run(queue);
}

void multiply_for_grads(Queue& queue, const DenseCall& call, const detail::DenseGrads& grads) {
  const DenseShape& shape = call.shape;
  SideBySide work;
  bool of_input = grads.input.data != nullptr, of_weight = grads.weight.data != nullptr;
  if (const auto pointwise = Pointwise::find(call, call.output, grads.input, true); pointwise && of_input) {
    work.add(
        [&queue, layer = *pointwise](bool /*pdl_skip_wait*/) { tiled_matmul(queue, layer.call(), layer.samples()); });
    of_input = false;
  }
  if (of_weight && has_pointwise_weight_grad(call)) {
    work.add([&](bool /*pdl_skip_wait*/) { pointwise_weight_grad(queue, call, grads.weight); });
    of_weight = false;
  }
  if (!of_input && !of_weight) return finish_grads(queue, work, call, grads.bias);

  DenseProblem for_input, for_weight;
  OperandPacker packer(call.method.dtype, call.method.allow_tf32);
  for_input.source_rounded = packer.add_features(for_input.source, output_of(call, call.output), shape.groups);
  if (of_input) packer.add_adjoint(for_input.dense, weight_of(call, call.weight), shape.groups);
  if (of_weight) packer.add_rows(for_weight.source, input_of(call), shape.groups);
  packer.run(queue);
  for_weight.dense = for_input.source;

  const std::vector<Window> adjoint = of_input ? adjoint_windows(shape) : std::vector<Window>{};
  const std::array forward{forward_window(shape)};
  std::optional<DenseProduct> input_product, weight_product;
  if (of_input) {
    const Operand result{grads.input, shape.samples, shape.input_channels, shape.input_cells()};
    input_product.emplace(queue, call, Product::kFeatures, for_input, adjoint, shape.group_outputs(), result)
        .add_to(work);
  }
  if (of_weight) {
    const Operand result = weight_of(call, grads.weight);
    weight_product.emplace(queue, call, Product::kWgrad, for_weight, forward, shape.group_inputs(), result)
        .add_to(work);
  }
  finish_grads(queue, work, call, grads.bias);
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
  const std::array windows{forward_window(shape)};
  DenseProduct(queue, call, Product::kFeatures, problem, windows, shape.group_inputs(), output_of(call, call.output))
      .run();
}

void dense_conv_grads(Queue& queue, const DenseCall& call, const detail::DenseGrads& grads) {
  if (!is_narrow(call)) return multiply_for_grads(queue, call, grads);
  SideBySide work;
  if (grads.input.data != nullptr) narrow_input_grad(queue, work, call, grads.input);
  if (grads.weight.data != nullptr) narrow_weight_grad(queue, work, call, grads.weight);
  finish_grads(queue, work, call, grads.bias);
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
