// Validates the norms and their gradients.

#include "tapconv/norm.h"

#include <cstdint>
#include <initializer_list>

#include "core/check.h"
#include "core/jobs.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::check_array;
using detail::require;

struct OptionalArgument {
  const char* name;
  const std::optional<View>& view;
};
using Arguments = std::initializer_list<OptionalArgument>;

/// Requires this shape, and a dtype that is summed as that of `input` is.
void check_summable(Arguments arguments, const Shape& shape, const Argument& input) {
  for (const auto& [name, view] : arguments) {
    if (!view) continue;
    detail::check_floating(name, view->dtype);
    require((view->dtype == DType::kFloat64) == (input.view.dtype == DType::kFloat64), name, " is ", view->dtype,
            ", but ", input.name, " is ", input.view.dtype);
    check_array({name, *view}, view->dtype, shape, input);
  }
}

void check_all_apart(Arguments results, Arguments operands) {
  for (const OptionalArgument& result : results) {
    if (!result.view) continue;
    const Argument written{result.name, *result.view};
    for (const Arguments others : {results, operands}) {
      for (const OptionalArgument& other : others) {
        if (&other != &result && other.view) detail::check_apart(written, {other.name, *other.view});
      }
    }
  }
}

/// `axis` is the one along which the statistics vary.
void check_operands(const Argument& input, const Affine& affine, const Epilogue& epilogue,
                    const std::optional<View>& statistics, int axis) {
  detail::check_floating(input.name, input.view.dtype);
  detail::check_table(input, "channels");
  const Shape& shape = input.view.shape;
  require(shape[1] > 0, "input has no channels");
  detail::check_channel_limit(input.name, shape[1]);
  check_summable({{"weight", affine.weight}, {"bias", affine.bias}}, {shape[1]}, input);
  require(affine.eps >= 0, "eps must not be negative, but is ", affine.eps);
  detail::check_epilogue({.activation = epilogue.activation, .norm = epilogue.norm}, input);
  require(axis == 1 || !epilogue.residual, "a layer norm takes no residual");
  if (epilogue.residual) check_array({"residual", *epilogue.residual}, input.view.dtype, shape, input);
  const DType sums = input.view.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  if (statistics) check_array({"statistics", *statistics}, sums, {2, shape[axis]}, input);
}

void check_grads(const View& input, const View& statistics, const View& output_grad, const NormGrads& grads,
                 const Affine& affine, const Epilogue& epilogue, const std::optional<View>& output) {
  const Argument model{"input", input};
  check_summable({{"output_grad", output_grad}}, input.shape, model);
  check_summable({{"weight_grad", grads.weight}, {"bias_grad", grads.bias}}, {input.shape[1]}, model);
  for (const auto& [name, view] :
       Arguments{{"input_grad", grads.input}, {"residual_grad", grads.residual}, {"output", output}}) {
    if (view) check_array({name, *view}, input.dtype, input.shape, model);
  }
  require(!output || epilogue.activation == Activation::kRelu, "only the gradient of a ReLU takes the output");
  check_all_apart({{"input_grad", grads.input},
                   {"residual_grad", grads.residual},
                   {"weight_grad", grads.weight},
                   {"bias_grad", grads.bias}},
                  {{"input", input},
                   {"statistics", statistics},
                   {"output_grad", output_grad},
                   {"weight", affine.weight},
                   {"bias", affine.bias},
                   {"residual", epilogue.residual},
                   {"output", output}});
}

}  // namespace

void batch_norm(const Context& context, const View& input, const View& output, const BatchNorm& norm,
                const Epilogue& epilogue, const std::optional<View>& statistics) {
  detail::batch_norm_from(context, input, output, norm, epilogue, statistics, {});
}

void detail::batch_norm_from(const Context& context, const View& input, const View& output, const BatchNorm& norm,
                             const Epilogue& epilogue, const std::optional<View>& statistics, const Moments& moments) {
  const Argument model{"input", input};
  check_operands(model, norm.affine, epilogue, statistics, 1);
  check_array({"output", output}, input.dtype, input.shape, model);
  require(norm.training || norm.running, "a batch norm that is not training needs running statistics");
  require(!norm.training || input.shape[0] != 1,
          "Expected more than 1 value per channel when training, but a batch norm got 1 row");  // PyTorch's words.
  std::optional<View> mean;
  std::optional<View> variance;
  std::optional<View> batches;
  if (const auto& running = norm.running) {
    mean = running->mean;
    variance = running->variance;
    batches = running->batches;
    check_summable({{"running_mean", mean}, {"running_var", variance}}, {input.shape[1]}, model);
    if (batches) check_array({"batches", *batches}, DType::kInt64, {}, model);
    require(!norm.training || running->momentum || batches, "a cumulative average needs the count of batches");
  }
  check_all_apart(
      {{"output", output},
       {"statistics", statistics},
       {"running_mean", mean},
       {"running_var", variance},
       {"batches", batches}},
      {{"input", input.data == output.data ? std::nullopt : std::optional(input)}, {"residual", epilogue.residual}});
  check_all_apart({{"output", output}, {"statistics", statistics}},
                  {{"weight", norm.affine.weight}, {"bias", norm.affine.bias}});
  detail::run(context, input.device, detail::BatchNormForward{input, output, norm, epilogue, statistics, moments});
}

void fold_batch_norms(const Context& context, std::span<const NormToFold> norms) {
  if (norms.empty()) return;
  const Argument model{"the first result", norms.front().result};
  require(model.view.dtype == DType::kFloat32 || model.view.dtype == DType::kFloat64,
          "a folded norm must be float32 or float64, not ", model.view.dtype);
  for (const auto& [norm, input_bias, result] : norms) {
    if (norm.training || !norm.running) detail::refuse("only a batch norm that uses running statistics can be folded");
    require(norm.affine.eps >= 0, "eps must not be negative, but is ", norm.affine.eps);
    detail::check_table({"result", result}, "2");
    const std::int64_t channels = result.shape[0];
    detail::check_channel_limit("result", channels);
    check_array({"result", result}, model.view.dtype, {channels, 2}, model);
    const std::optional<View> mean = norm.running->mean;
    const std::optional<View> variance = norm.running->variance;
    const Arguments operands{{"weight", norm.affine.weight},
                             {"bias", norm.affine.bias},
                             {"running_mean", mean},
                             {"running_var", variance},
                             {"input_bias", input_bias}};
    check_summable(operands, {channels}, model);
    check_all_apart({{"result", result}}, operands);
  }
  detail::run(context, model.view.device, detail::FoldBatchNorms{norms});
}

void layer_norm(const Context& context, const View& input, const View& output, const Affine& affine,
                const Epilogue& epilogue, const std::optional<View>& statistics) {
  check_operands({"input", input}, affine, epilogue, statistics, 0);
  check_summable({{"output", output}}, input.shape, {"input", input});
  check_all_apart({{"output", output}, {"statistics", statistics}},
                  {{"input", input}, {"weight", affine.weight}, {"bias", affine.bias}});
  detail::run(context, input.device, detail::LayerNormForward{input, output, affine, epilogue, statistics});
}

void batch_norm_grads(const Context& context, const View& input, const View& statistics, const View& output_grad,
                      const NormGrads& grads, const BatchNorm& norm, const Epilogue& epilogue,
                      const std::optional<View>& output) {
  check_operands({"input", input}, norm.affine, epilogue, statistics, 1);
  check_grads(input, statistics, output_grad, grads, norm.affine, epilogue, output);
  detail::check_like({"output_grad", output_grad}, {"input", input});
  detail::run(
      context, input.device,
      detail::BatchNormBackward{{input, statistics, output_grad, grads, norm.affine, epilogue, output}, norm.training});
}

void layer_norm_grads(const Context& context, const View& input, const View& statistics, const View& output_grad,
                      const NormGrads& grads, const Affine& affine, const Epilogue& epilogue) {
  check_operands({"input", input}, affine, epilogue, statistics, 0);
  require(!grads.residual, "a layer norm takes no residual");
  check_grads(input, statistics, output_grad, grads, affine, epilogue, {});
  detail::run(context, input.device,
              detail::LayerNormBackward{{input, statistics, output_grad, grads, affine, epilogue, {}}});
}

}  // namespace tapconv
