// Validates the passes of a dense convolution and hands them to the device's back end.

#include "tapconv/dense_conv.h"

#include <array>
#include <cstddef>
#include <span>

#include "core/check.h"
#include "core/dense_shape.h"
#include "core/jobs.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::DenseLayer;
using detail::require;

/// The arrays of one call, which are checked against the first one and against each other as they are added.
class Arrays {
 public:
  Arrays(const char* name, const View& first) {
    detail::check_floating(name, first.dtype);
    add_operand(name, first);
  }

  void add_operand(const char* name, const View& view) {
    entries_[count_++] = {name, &view};
    detail::check_like({name, view}, argument(0));
    detail::check_memory({name, view});
  }

  /// A result is checked for overlap with the arrays added before it, so add the operands first.
  void add_result(const char* name, const View& view) {
    add_operand(name, view);
    for (int other = 0; other < count_ - 1; ++other) detail::check_apart({name, view}, argument(other));
  }

 private:
  struct Entry {
    const char* name;
    const View* view;
  };

  [[nodiscard]] Argument argument(int index) const { return {entries_[index].name, *entries_[index].view}; }

  std::array<Entry, 6> entries_{};
  int count_ = 0;
};

void check_shape(const Argument& argument, const Shape& shape) {
  require(argument.view.shape == shape, argument.name, " must have shape ", shape, ", not ", argument.view.shape);
}

void check_bias(const Argument& bias, std::int64_t channels) {
  require(bias.view.shape == Shape{channels}, bias.name, " must have shape [", channels,
          "], one value per output channel, not ", bias.view.shape);
}

detail::Method method_for(const View& view, const KernelOptions& options) {
  detail::check_kernel_choice(view.device, options.kernel, options.splits);
  return {view.dtype, view.device, options.allow_tf32, options.kernel, options.splits};
}

/// With one channel or one cell, channels-first and channels-last are the same memory. The back end is then given the
/// layout with the longer contiguous runs.
detail::DenseArray to_array(const std::optional<DenseView>& array) {
  if (!array) return {};
  const Shape& shape = array->view.shape;
  const bool one_cell = Shape(std::span(shape.begin() + 2, shape.end())).volume() == 1;
  return {array->view.data, one_cell || (array->layout == Layout::kChannelsLast && shape[1] > 1)};
}

detail::DenseCall forward_call(const DenseView& input, const DenseView& weight, const std::optional<View>& bias,
                               const DenseView& output, const DenseGeometry& geometry, const KernelOptions& options) {
  const DenseLayer layer = detail::dense_layer(input.view.shape, weight.view.shape, geometry);
  check_shape({"output", output.view}, layer.output);
  Arrays arrays("input", input.view);
  arrays.add_operand("weight", weight.view);
  if (bias) {
    check_bias({"bias", *bias}, weight.view.shape[0]);
    arrays.add_operand("bias", *bias);
  }
  arrays.add_result("output", output.view);
  return {method_for(input.view, options), layer.shape, to_array(input), to_array(weight), to_array(output),
          bias ? bias->data : nullptr};
}

/// The layer behind a backward pass, from whichever of an operand and its gradient is there.
DenseLayer backward_layer(const std::optional<DenseView>& input, const std::optional<DenseView>& weight,
                          const Shape& output, const DenseGradients& gradients, const DenseGeometry& geometry) {
  require(weight || !gradients.input, "the input's gradient needs the weight");
  require(input || !gradients.weight, "the weight's gradient needs the input");
  if (input && gradients.input) check_shape({"input_grad", gradients.input->view}, input->view.shape);
  if (weight && gradients.weight) check_shape({"weight_grad", gradients.weight->view}, weight->view.shape);
  const std::optional<DenseView>& any_input = input ? input : gradients.input;
  const std::optional<DenseView>& any_weight = weight ? weight : gradients.weight;
  if (any_input && any_weight) return detail::dense_layer(any_input->view.shape, any_weight->view.shape, geometry);

  // The bias's gradient depends on the output alone, so a pointwise layer with that output stands in for the real one.
  require(output.rank() > 2 && output.rank() <= 2 + detail::kDenseAxes,
          "output_grad must have shape [samples, channels, *grid] with 1 to 3 spatial axes, not ", output);
  std::array<std::int64_t, 2 + detail::kDenseAxes> pointwise{output[1], output[1], 1, 1, 1};
  if (output[1] == 0) pointwise[0] = gradients.bias ? gradients.bias->shape[0] : 1;
  return detail::dense_layer(output, Shape(std::span(pointwise).first(output.rank())), {});
}

/// Zeroes `view` on any device, by asking for a matrix product without terms.
void fill_with_zeros(const Context& context, const detail::Method& method, const View& view) {
  if (view.shape.volume() == 0) return;
  const std::array height{static_cast<int>(view.shape[0])};
  const std::array width{static_cast<int>(view.shape.volume() / view.shape[0])};
  const std::array result{detail::Strided{view.data, width[0], 1}};
  detail::run(context, method.device, detail::TiledMatmul{{method, height, width, {}, {}, {}, result}});
}

}  // namespace

Shape dense_output_shape(const Shape& input, const Shape& weight, const DenseGeometry& geometry) {
  return detail::dense_layer(input, weight, geometry).output;
}

void dense_conv(const Context& context, const DenseView& input, const DenseView& weight,
                const std::optional<View>& bias, const DenseView& output, const DenseGeometry& geometry,
                const KernelOptions& options, const Epilogue& epilogue) {
  detail::DenseCall call = forward_call(input, weight, bias, output, geometry, options);
  detail::check_epilogue(epilogue, {"output", output.view});
  call.epilogue = epilogue;
  if (output.view.shape.volume() != 0) detail::run(context, call.method.device, detail::DenseConv{call});
}

void dense_conv_grads(const Context& context, const std::optional<DenseView>& input,
                      const std::optional<DenseView>& weight, const DenseView& output_grad,
                      const DenseGradients& gradients, const DenseGeometry& geometry, const KernelOptions& options) {
  const DenseLayer layer = backward_layer(input, weight, output_grad.view.shape, gradients, geometry);
  check_shape({"output_grad", output_grad.view}, layer.output);
  Arrays arrays("output_grad", output_grad.view);
  if (input) arrays.add_operand("input", input->view);
  if (weight) arrays.add_operand("weight", weight->view);
  if (gradients.input) arrays.add_result("input_grad", gradients.input->view);
  if (gradients.weight) arrays.add_result("weight_grad", gradients.weight->view);
  if (gradients.bias) {
    check_bias({"bias_grad", *gradients.bias}, layer.shape.output_channels);
    arrays.add_result("bias_grad", *gradients.bias);
  }
  const detail::Method method = method_for(output_grad.view, options);

  if (layer.output.volume() == 0) {  // The input is then empty too, so its gradient needs no zeros.
    if (gradients.weight) fill_with_zeros(context, method, gradients.weight->view);
    if (gradients.bias) fill_with_zeros(context, method, *gradients.bias);
  } else if (gradients.input || gradients.weight || gradients.bias) {
    detail::run(
        context, method.device,
        detail::DenseConvBackward{
            {method, layer.shape, to_array(input), to_array(weight), to_array(output_grad)},
            {to_array(gradients.input), to_array(gradients.weight), gradients.bias ? gradients.bias->data : nullptr}});
  }
}

DensePlan plan_dense_conv(const DenseView& input, const DenseView& weight, const std::optional<View>& bias,
                          const DenseView& output, const DenseGeometry& geometry, const KernelOptions& options) {
  const detail::DenseCall call = forward_call(input, weight, bias, output, geometry, options);
  const std::int64_t outputs = output.view.shape.volume();
  const std::size_t bytes = input.view.bytes() + weight.view.bytes() + (bias ? bias->bytes() : 0) + output.view.bytes();
  return {.kind = detail::kind_of(call.shape),
          .kernel = outputs == 0 ? "" : detail::run({}, call.method.device, detail::DenseKernelName{call}),
          .flops = Shape{2, outputs, call.shape.taps(), call.shape.group_inputs()}.volume(),
          .bytes = static_cast<std::int64_t>(bytes)};
}

}  // namespace tapconv
