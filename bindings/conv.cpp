// Small layers are bound by the host, so these functions also do what Python does for the others: they cast their
// operands, make them contiguous and allocate the results.
#include "conv.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "context.h"
#include "tapconv/conv.h"
#include "tensor.h"

namespace tapconv::python {
namespace {

using namespace nb::literals;
using OptionsFields = std::tuple<int, Algorithm, bool, std::string_view, int>;
using Form = std::pair<nb::handle, nb::handle>;  // A shape and a `torch.dtype`.

ConvOptions to_options(const OptionsFields& fields) {
  const auto& [groups, algorithm, allow_tf32, kernel, splits] = fields;
  return {groups, algorithm, allow_tf32, kernel, splits};
}

std::optional<Operand> to_optional_operand(nb::handle tensor, const char* name, std::optional<DType> dtype = {}) {
  if (tensor.is_none()) return {};
  return to_operand(tensor, name, dtype);
}

std::optional<View> view_of(const std::optional<Operand>& operand) {
  return operand ? std::optional(operand->view) : std::nullopt;
}

/// Room for a sum over all rows that is wanted as `dtype`. It is never rounded to the terms' dtype on the way.
nb::object empty_sum(const Operand& terms, nb::handle shape, nb::handle dtype) {
  if (dtype.is(to_torch(terms.view.dtype))) return new_empty(terms, Shape(nb::cast<std::vector<std::int64_t>>(shape)));
  return terms.tensor.attr(pytorch().new_empty)(*shape, "dtype"_a = to_torch(DType::kFloat32));
}

nb::object converted(const nb::object& sum, const std::optional<View>& view, nb::handle dtype) {
  return !view || dtype.is(to_torch(view->dtype)) ? sum : sum.attr("to")(dtype);
}

nb::object forward(const Map& map, nb::handle input, nb::handle weight, nb::handle bias, const OptionsFields& options,
                   nb::handle residual, bool relu) {
  const Operand features = to_operand(input, "input");
  const Operand taps = to_operand(weight, "weight", features.view.dtype);
  const std::optional<Operand> offsets = to_optional_operand(bias, "bias", features.view.dtype);
  const std::optional<Operand> addend = to_optional_operand(residual, "residual");
  nb::object output = new_empty(features, {map.output_rows(), taps.view.shape[0]});
  run(map.device(), conv, map, features.view, taps.view, view_of(offsets), to_view(output, "output"),
      to_options(options), Epilogue{view_of(addend), relu ? Activation::kRelu : Activation::kNone});
  return output;
}

nb::tuple backward(const Map& map, nb::handle input, nb::handle weight, nb::handle output_grad,
                   const std::optional<Form>& weight_form, nb::handle bias_dtype, const OptionsFields& fields) {
  const ConvOptions options = to_options(fields);
  const Operand grad = to_operand(output_grad, "output_grad");
  const std::optional<Operand> features = to_optional_operand(input, "input");
  const std::optional<Operand> taps = to_optional_operand(weight, "weight", grad.view.dtype);
  if (grad.view.shape.rank() != 2 || (taps && taps->view.shape.rank() == 0)) {
    throw nb::value_error("output_grad must be [rows, channels], and weight [C_out, *kernel, C_in / groups]");
  }

  const auto [shape, weight_dtype] = weight_form.value_or(Form{});
  const nb::object none = nb::none();
  const nb::object of_input =
      taps ? new_empty(grad, {map.input_rows(), taps->view.shape.back() * options.groups}) : none;
  const nb::object of_weight = features && weight_form ? empty_sum(grad, shape, weight_dtype) : none;
  const nb::object of_bias =
      bias_dtype.is_none() ? none : empty_sum(grad, nb::make_tuple(grad.view.shape[1]), bias_dtype);
  const ConvGrads grads{to_optional_view(of_input, "input_grad"), to_optional_view(of_weight, "weight_grad"),
                        to_optional_view(of_bias, "bias_grad")};
  run(map.device(), conv_grads, map, view_of(features), view_of(taps), grad.view, grads, options);
  return nb::make_tuple(of_input, converted(of_weight, grads.weight, weight_dtype),
                        converted(of_bias, grads.bias, bias_dtype));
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

  module.def("check_conv_widths", [](std::int64_t in_channels, const std::vector<std::int64_t>& weight, int groups) {
    check_conv_widths(in_channels, Shape(weight), groups);
  });

  module.def("conv", forward, "map"_a, "input"_a, "weight"_a, "bias"_a.none(), "options"_a, "residual"_a.none(),
             "relu"_a);
  module.def("conv_grads", backward, "map"_a, "input"_a.none(), "weight"_a.none(), "output_grad"_a,
             "weight_form"_a.none(), "bias_dtype"_a.none(), "options"_a);

  module.def("conv_bias_grad", [](nb::handle output_grad, nb::handle bias_grad) {
    const View rows = to_view(output_grad, "output_grad");
    run(rows.device, conv_bias_grad, rows, to_view(bias_grad, "bias_grad"));
  });
}

}  // namespace tapconv::python
