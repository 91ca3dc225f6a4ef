// As in conv.cpp, these functions make their operands contiguous and allocate the results.
#include "tapconv/norm.h"

#include "epilogue.h"
#include "module.h"

namespace tapconv::python {
namespace {

/// The running mean and variance, the count of batches, whether it is training, the momentum and eps.
using BatchNormFields = std::tuple<std::optional<Tensor>, std::optional<Tensor>, std::optional<Tensor>, bool,
                                   std::optional<double>, double>;
using Results = std::pair<Tensor, std::optional<Tensor>>;
/// Of the input, the weight, the bias and the residual.
using Wanted = std::array<bool, 4>;
using Gradients = std::array<std::optional<Tensor>, 4>;

using python::view_of;

std::optional<View> view_of(const std::optional<Tensor>& tensor, const char* name) {
  return tensor ? to_optional_view(*tensor, name) : std::nullopt;
}

/// What every function here takes.
struct Operands {
  Operand input;
  std::optional<Operand> weight, bias, residual;

  Operands(const Tensor& input, const Tensor& weight, const Tensor& bias, nb::handle residual)
      : input(to_operand(input, "input")),
        weight(to_optional_operand(weight, "weight")),
        bias(to_optional_operand(bias, "bias")),
        residual(to_optional_operand(residual, "residual")) {}

  [[nodiscard]] Affine affine(double eps) const { return {view_of(weight), view_of(bias), eps}; }

  [[nodiscard]] std::optional<Tensor> new_statistics(bool wanted, int axis) const {
    if (!wanted) return {};
    const DType dtype = input.view.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    return new_empty(input, {2, input.view.shape[axis]}, dtype);
  }

  /// Allocates the gradients into `results`, each like its operand.
  NormGrads new_grads(const Wanted& wanted, Gradients& results) const {
    const auto make = [&](int index, const std::optional<Operand>& like) {
      if (wanted[index] && like) results[index] = new_empty(input, like->view.shape, like->view.dtype);
      return view_of(results[index], "gradient");
    };
    return {.input = make(0, input), .residual = make(3, input), .weight = make(1, weight), .bias = make(2, bias)};
  }
};

Results batch_forward(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& residual,
                      const BatchNormFields& fields, const EpilogueFields& epilogue, bool saves) {
  const Operands operands(input, weight, bias, residual);
  const View& features = operands.input.view;
  const auto& [mean, variance, batches, training, momentum, eps] = fields;
  BatchNorm norm{operands.affine(eps), {}, training};
  if (mean && variance) {
    norm.running = {to_view(*mean, "running_mean"), to_view(*variance, "running_var"),
                    training ? view_of(batches, "num_batches_tracked") : std::nullopt, momentum};
  }
  Results results{new_empty(operands.input, features.shape), operands.new_statistics(saves, 1)};
  run(features.device, batch_norm, features, to_view(results.first, "output"), norm,
      to_epilogue(view_of(operands.residual), epilogue), view_of(results.second, "statistics"));
  return results;
}

Gradients batch_backward(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& residual,
                         const Tensor& output, const Tensor& statistics, const Tensor& output_grad, bool training,
                         const EpilogueFields& epilogue, const Wanted& wanted) {
  const Operands operands(input, weight, bias, residual);
  const Operand grad = to_operand(output_grad, "output_grad");
  const Operand saved = to_operand(statistics, "statistics");
  const std::optional<Operand> activated = to_optional_operand(output, "output");
  Gradients results;
  run(grad.view.device, batch_norm_grads, operands.input.view, saved.view, grad.view,
      operands.new_grads(wanted, results), BatchNorm{operands.affine(0), {}, training},
      to_epilogue(view_of(operands.residual), epilogue), view_of(activated));
  return results;
}

Results layer_forward(const Tensor& input, const Tensor& weight, const Tensor& bias, double eps,
                      const EpilogueFields& epilogue, const TorchDType& dtype, bool saves) {
  const Operands operands(input, weight, bias, nb::none());
  const View& features = operands.input.view;
  Results results{new_empty(operands.input, features.shape, to_dtype(dtype, "output")),
                  operands.new_statistics(saves, 0)};
  run(features.device, layer_norm, features, to_view(results.first, "output"), operands.affine(eps),
      to_epilogue({}, epilogue), view_of(results.second, "statistics"));
  return results;
}

Gradients layer_backward(const Tensor& input, const Tensor& weight, const Tensor& bias, const Tensor& statistics,
                         const Tensor& output_grad, const EpilogueFields& epilogue, const Wanted& wanted) {
  const Operands operands(input, weight, bias, nb::none());
  const Operand grad = to_operand(output_grad, "output_grad");
  const Operand saved = to_operand(statistics, "statistics");
  Gradients results;
  run(grad.view.device, layer_norm_grads, operands.input.view, saved.view, grad.view,
      operands.new_grads(wanted, results), operands.affine(0), to_epilogue({}, epilogue));
  return results;
}

}  // namespace

void bind_norm(nb::module_& module) {
  module.def("batch_norm", batch_forward, "input"_a, "weight"_a.none(), "bias"_a.none(), "residual"_a.none(), "norm"_a,
             "epilogue"_a, "saves"_a, "Returns the output and, if it `saves` them, the statistics.");
  module.def("batch_norm_grads", batch_backward, "input"_a, "weight"_a.none(), "bias"_a.none(), "residual"_a.none(),
             "output"_a.none(), "statistics"_a, "output_grad"_a, "training"_a, "epilogue"_a, "wanted"_a,
             "Returns the `wanted` gradients among those of the input, the weight, the bias and the residual.");
  module.def("layer_norm", layer_forward, "input"_a, "weight"_a.none(), "bias"_a.none(), "eps"_a, "epilogue"_a,
             "dtype"_a, "saves"_a, "Returns what `batch_norm` does.");
  module.def("layer_norm_grads", layer_backward, "input"_a, "weight"_a.none(), "bias"_a.none(), "statistics"_a,
             "output_grad"_a, "epilogue"_a, "wanted"_a, "Returns what `batch_norm_grads` does.");
}

}  // namespace tapconv::python
