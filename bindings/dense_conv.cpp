#include "tapconv/dense_conv.h"

#include <stdexcept>

#include "epilogue.h"
#include "kernel_options.h"
#include "module.h"

namespace tapconv::python {
namespace {

using GeometryFields = std::tuple<Extents, Extents, Extents, Extents, int>;

DenseGeometry to_geometry(const GeometryFields& fields) {
  const auto& [stride, padding, far_padding, dilation, groups] = fields;
  return {Shape(stride), Shape(padding), Shape(far_padding), Shape(dilation), groups};
}

DenseView to_dense_view(const Tensor& tensor, const char* name) {
  const StridedView strided = to_strided_view(tensor, name);
  if (strided.is_contiguous()) return {strided.view, Layout::kChannelsFirst};
  if (strided.is_contiguous(/*innermost=*/1)) return {strided.view, Layout::kChannelsLast};
  throw std::invalid_argument(std::string(name) + " must be contiguous, with its channels first or last");
}

std::optional<DenseView> to_optional_dense_view(const Tensor& tensor, const char* name) {
  if (tensor.is_none()) return {};
  return to_dense_view(tensor, name);
}

std::optional<View> to_residual(const Tensor& tensor, const DenseView& output) {
  if (tensor.is_none()) return {};
  const StridedView strided = to_strided_view(tensor, "residual");
  const bool last = output.layout == Layout::kChannelsLast;
  // The library refuses another shape, with a better message.
  if (strided.view.shape == output.view.shape &&
      !(last ? strided.is_contiguous(/*innermost=*/1) : strided.is_contiguous())) {
    throw std::invalid_argument(std::string("residual must have the output's layout: contiguous, with its channels ") +
                                (last ? "last" : "first"));
  }
  return strided.view;
}

}  // namespace

void bind_dense_conv(nb::module_& module) {
  nb::enum_<DenseKind>(module, "DenseKind")
      .value("depthwise", DenseKind::kDepthwise)
      .value("grouped", DenseKind::kGrouped)
      .value("pointwise", DenseKind::kPointwise)
      .value("stem", DenseKind::kStem)
      .value("general", DenseKind::kGeneral);

  module.def(
      "dense_output_shape",
      [](const Extents& input, const Extents& weight, const GeometryFields& geometry) {
        const Shape output = dense_output_shape(Shape(input), Shape(weight), to_geometry(geometry));
        return Extents(output.begin(), output.end());
      },
      "input"_a, "weight"_a, "geometry"_a);

  module.def(
      "dense_conv",
      [](const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& residual, const Tensor& output,
         const GeometryFields& geometry, const EpilogueFields& epilogue, const KernelOptionsFields& options) {
        const DenseView features = to_dense_view(input, "input");
        const DenseView result = to_dense_view(output, "output");
        run(features.view.device, dense_conv, features, to_dense_view(weight, "weight"), to_optional_view(bias, "bias"),
            result, to_geometry(geometry), to_options(options), to_epilogue(to_residual(residual, result), epilogue));
      },
      "input"_a, "weight"_a, "bias"_a.none(), "residual"_a.none(), "output"_a, "geometry"_a, "epilogue"_a, "options"_a,
      "Features and weights may have their channels first or last. The residual must have the output's layout.");

  module.def(
      "dense_conv_grads",
      [](const Tensor& input, const Tensor& weight, const Tensor& output_grad, const Tensor& input_grad,
         const Tensor& weight_grad, const Tensor& bias_grad, const GeometryFields& geometry,
         const KernelOptionsFields& options) {
        const DenseView grad = to_dense_view(output_grad, "output_grad");
        const DenseGradients gradients{to_optional_dense_view(input_grad, "input_grad"),
                                       to_optional_dense_view(weight_grad, "weight_grad"),
                                       to_optional_view(bias_grad, "bias_grad")};
        run(grad.view.device, dense_conv_grads, to_optional_dense_view(input, "input"),
            to_optional_dense_view(weight, "weight"), grad, gradients, to_geometry(geometry), to_options(options));
      },
      "input"_a.none(), "weight"_a.none(), "output_grad"_a, "input_grad"_a.none(), "weight_grad"_a.none(),
      "bias_grad"_a.none(), "geometry"_a, "options"_a);

  module.def(
      "plan_dense_conv",
      [](const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& output,
         const GeometryFields& geometry, const KernelOptionsFields& options) {
        const DensePlan plan = plan_dense_conv(to_dense_view(input, "input"), to_dense_view(weight, "weight"),
                                               to_optional_view(bias, "bias"), to_dense_view(output, "output"),
                                               to_geometry(geometry), to_options(options));
        return std::tuple(plan.kind, plan.kernel, plan.flops, plan.bytes);
      },
      "input"_a, "weight"_a, "bias"_a.none(), "output"_a, "geometry"_a, "options"_a);
}

}  // namespace tapconv::python
