// Small layers are bound by the host, so these functions also do work that other operations leave to Python: they cast
// their operands, make them contiguous and allocate the results.
#include "tapconv/conv.h"

#include "epilogue.h"
#include "module.h"
#include "weight_copies.h"

namespace tapconv::python {
namespace {

using OptionsFields = std::tuple<int, Algorithm, bool, std::string_view, int>;
using TensorSpec = std::pair<Extents, TorchDType>;
/// The shape of a weight that is stored in another order, and the strides of the library's weight within it.
using Stored = std::pair<Extents, Extents>;
using Gradients = std::tuple<std::optional<Tensor>, std::optional<Tensor>, std::optional<Tensor>>;

ConvOptions to_options(const OptionsFields& fields) {
  const auto& [groups, algorithm, allow_tf32, kernel, splits] = fields;
  return {groups, algorithm, allow_tf32, kernel, splits};
}

/// The library rounds float32 to 16 bits in a fraction of the host's time that PyTorch takes, which casts the rest.
Operand to_parameter(nb::handle tensor, const char* name, DType dtype) {
  Operand found = to_operand(tensor, name);
  const bool is_taken = found.view.dtype == dtype || (found.view.dtype == DType::kFloat32 && size_of(dtype) == 2);
  return is_taken ? std::move(found) : to_operand(tensor, name, dtype);
}

std::optional<Operand> to_optional_parameter(nb::handle tensor, const char* name, DType dtype) {
  return tensor.is_none() ? std::nullopt : std::optional(to_parameter(tensor, name, dtype));
}

/// Room for a sum over all rows that is wanted as `dtype`. It is never rounded to the terms' dtype on the way.
Tensor empty_sum(const Operand& terms, const Shape& shape, const TorchDType& dtype) {
  return new_empty(terms, shape, dtype.is(to_torch(terms.view.dtype)) ? terms.view.dtype : DType::kFloat32);
}

void convert(std::optional<Tensor>& sum, const std::optional<View>& view, const TorchDType& dtype) {
  if (sum && view && !dtype.is(to_torch(view->dtype))) sum = Tensor(sum->attr("to")(dtype));
}

Tensor forward(const Map& map, const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& residual,
               const EpilogueFields& fields, const OptionsFields& options) {
  const Operand features = to_operand(input, "input");
  const Operand taps = to_parameter(weight, "weight", features.view.dtype);
  const std::optional<Operand> offsets = to_optional_parameter(bias, "bias", features.view.dtype);
  const std::optional<Operand> addend = to_optional_operand(residual, "residual");
  Tensor output = new_empty(features, {map.output_rows(), taps.view.shape[0]});
  run(map.device(), conv, map, features.view, taps.view, view_of(offsets), to_view(output, "output"),
      to_options(options), to_epilogue(view_of(addend), fields));
  return output;
}

Gradients backward(const Map& map, const Tensor& input, const Tensor& weight, const Tensor& output_grad,
                   const std::optional<TensorSpec>& weight_spec, const TorchDType& bias_dtype,
                   const OptionsFields& fields, const std::optional<Stored>& stored) {
  const ConvOptions options = to_options(fields);
  const Operand grad = to_operand(output_grad, "output_grad");
  const std::optional<Operand> features = to_optional_operand(input, "input");
  const std::optional<Operand> taps = to_optional_parameter(weight, "weight", grad.view.dtype);
  if (grad.view.shape.rank() != 2 || (taps && taps->view.shape.rank() == 0)) {
    throw nb::value_error("output_grad must be [rows, channels], and weight [C_out, *kernel, C_in / groups]");
  }

  Gradients results;
  auto& [of_input, of_weight, of_bias] = results;
  ConvGrads grads;
  if (taps) {
    of_input = new_empty(grad, {map.input_rows(), taps->view.shape.back() * options.groups});
    grads.input = to_view(*of_input, "input_grad");
  }
  detail::GradExtras extras;
  if (features && weight_spec) {
    const Shape shape(weight_spec->first);
    of_weight = empty_sum(grad, stored ? Shape(stored->first) : shape, weight_spec->second);
    const View whole = to_view(*of_weight, "weight_grad");
    if (stored) check_reach(whole, shape, extras.weight_strides.emplace(stored->second), 0);
    grads.weight = part_of(whole, 0, shape);
  }
  if (!bias_dtype.is_none()) {
    of_bias = empty_sum(grad, {grad.view.shape[1]}, bias_dtype);
    grads.bias = to_view(*of_bias, "bias_grad");
  }
  run(map.device(), detail::conv_grads_with, map, view_of(features), view_of(taps), grad.view, grads, options, extras);
  if (weight_spec) convert(of_weight, grads.weight, weight_spec->second);
  convert(of_bias, grads.bias, bias_dtype);
  return results;
}

Tensor rearranged(const Tensor& weight, const Extents& shape, const Extents& strides, const TorchDType& dtype) {
  const Operand from = to_operand(weight, "weight");
  const Operand to = new_operand(from, Shape(shape), to_dtype(dtype, "input"));
  WeightCopies copies;
  copies.gather(from, to.view.shape, Shape(strides), to);
  copies.run(from.view.device);
  return Tensor(to.tensor);
}

}  // namespace

void bind_conv(nb::module_& module) {
  nb::enum_<Algorithm>(module, "Algorithm")
      .value("auto", Algorithm::kAuto)
      .value("implicit", Algorithm::kImplicit)
      .value("masked", Algorithm::kMasked)
      .value("implicit_split_k", Algorithm::kImplicitSplitK)
      .value("masked_split_k", Algorithm::kMaskedSplitK)
      .value("explicit", Algorithm::kExplicit);

  module.def(
      "check_conv_widths",
      [](std::int64_t in_channels, const Extents& weight, int groups) {
        check_conv_widths(in_channels, Shape(weight), groups);
      },
      "in_channels"_a, "weight"_a, "groups"_a);

  module.def("conv", forward, "map"_a, "input"_a, "weight"_a, "bias"_a.none(), "residual"_a.none(), "epilogue"_a,
             "options"_a, "Takes operands with any strides, casts the weight and the bias, and allocates the result.");
  module.def("conv_grads", backward, "map"_a, "input"_a.none(), "weight"_a.none(), "output_grad"_a,
             "weight_spec"_a.none(), "bias_dtype"_a.none(), "options"_a, "stored"_a.none() = nb::none(),
             "Takes operands as `conv` does, and returns the gradients of the input, the weight and the bias.\n\n"
             "On a GPU, `stored` may give another shape for the weight's, and its strides within that.");

  module.def("rearranged", rearranged, "weight"_a, "shape"_a, "strides"_a, "dtype"_a,
             "A contiguous copy of `weight.contiguous().as_strided(shape, strides)` in this `dtype`.");

  module.def(
      "conv_bias_grad",
      [](const Tensor& output_grad, const Tensor& bias_grad) {
        const View rows = to_view(output_grad, "output_grad");
        run(rows.device, conv_bias_grad, rows, to_view(bias_grad, "bias_grad"));
      },
      "output_grad"_a, "bias_grad"_a);
}

}  // namespace tapconv::python
