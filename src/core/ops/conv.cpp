// Validates the passes of a convolution and hands them to the map's back end.

#include "tapconv/conv.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "core/check.h"
#include "core/jobs.h"
#include "core/ops/blocks.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::check_apart;
using detail::require;

constexpr bool is_16_bit(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }

void check_channels(const char* name, std::int64_t channels) {
  require(channels >= 1 && channels <= kMaxChannels, name, " must have between 1 and ", kMaxChannels, " channels, not ",
          channels);
}

void check_features(const Argument& features) {
  const auto& [name, view] = features;
  detail::check_floating(name, view.dtype);
  detail::check_table(features, "channels");
  check_channels(name, view.shape[1]);
}

/// `side` is what messages call these `rows` of a map that has two sets of sites.
void check_features(const Argument& features, const detail::MapData& map, std::int64_t rows, const char* side) {
  const auto& [name, view] = features;
  check_features(features);
  require(view.device == map.device, name, " is on ", view.device, ", but the sites are on ", map.device);
  require(view.shape[0] == rows, name, " has ", view.shape[0], " rows, but there are ", rows,
          map.submanifold ? "" : side, " sites");
}

/// Requires the device of `features`, and their dtype or, if that has 16 bits, float32.
void check_parameter(const Argument& argument, const Argument& features) {
  View model = features.view;
  if (is_16_bit(model.dtype) && argument.view.dtype == DType::kFloat32) model.dtype = DType::kFloat32;
  detail::check_like(argument, {features.name, model});
}

/// What messages call the operands of a pass.
struct Names {
  const char* input = "input";
  const char* weight = "weight";
  const char* output = "output";
};

void check_widths(const Names& names, std::int64_t in_channels, const Shape& weight, int groups) {
  require(groups >= 1, "groups must be positive, not ", groups);
  for (const auto& [name, channels] : {std::pair{names.input, in_channels}, std::pair{names.output, weight[0]}}) {
    check_channels(name, channels);
    require(channels % groups == 0, name, " has ", channels, " channels, which do not divide into ", groups, " groups");
  }
  require(weight.back() == in_channels / groups, names.input, " has ", in_channels, " channels, but ", names.weight,
          " of shape ", weight, " takes ", weight.back(), " per group, and groups is ", groups);
  // The input gradient sums over output channels, so the limit applies to them as well as to input channels.
  const std::int64_t taps = Shape(std::span(weight.begin() + 1, weight.end() - 1)).volume();
  require(taps <= kMaxFanIn / std::max(weight[0] / groups, weight.back()), names.weight, " has shape ", weight,
          ", but the limit on taps times channels is ", kMaxFanIn);
}

/// Checks what all three passes have: features on either side of the map, and weights between them.
void check_layer(const detail::MapData& map, const Argument& input, const Argument& weight, const Argument& output,
                 int groups) {
  check_features(input, map, map.input_rows, " input");
  check_parameter(weight, input);
  const Shape& shape = weight.view.shape;
  require(shape.rank() == map.kernel.rank() + 2 && std::equal(map.kernel.begin(), map.kernel.end(), shape.begin() + 1),
          weight.name, " must have shape [C_out, *kernel, C_in / groups] with the kernel ", map.kernel, ", not ",
          shape);
  check_widths({input.name, weight.name, output.name}, input.view.shape[1], shape, groups);
  check_features(output, map, map.output_rows, " output");
  detail::check_like(output, input);
  require(shape[0] == output.view.shape[1], output.name, " has ", output.view.shape[1], " channels, but ", weight.name,
          " of shape ", shape, " gives ", shape[0]);
  detail::check_memory(weight);
}

void check_bias(const Argument& bias, const Argument& output) {
  check_parameter(bias, output);
  const Shape& shape = bias.view.shape;
  require(shape.rank() == 1 && shape[0] == output.view.shape[1], bias.name, " must have shape [", output.view.shape[1],
          "], one value per output channel, not ", shape);
  detail::check_memory(bias);
}

/// The gradients may be computed at the same time, so none may overlap another, or another's operand.
void check_grads_apart(const std::optional<View>& input, const std::optional<View>& weight, const Argument& output_grad,
                       const ConvGrads& grads) {
  const std::array results{std::pair{"input_grad", &grads.input}, std::pair{"weight_grad", &grads.weight},
                           std::pair{"bias_grad", &grads.bias}};
  for (const auto& [name, view] : results) {
    if (!*view) continue;
    const Argument result{name, **view};
    check_apart(result, output_grad);
    if (input && grads.weight) check_apart(result, {"input", *input});
    if (weight && grads.input) check_apart(result, {"weight", *weight});
    for (const auto& [other_name, other] : results) {
      if (other != view && *other) check_apart(result, {other_name, **other});
    }
  }
}

void check_options(const ConvOptions& options, Device device) {
  require(options.algorithm <= Algorithm::kExplicit, "unknown algorithm ", static_cast<int>(options.algorithm));
  detail::check_kernel_choice(device, options.kernel, options.splits);
}

}  // namespace

void check_conv_widths(std::int64_t in_channels, const Shape& weight, int groups) {
  require(weight.rank() >= 3, "weight must have shape [C_out, *kernel, C_in / groups], not ", weight);
  check_widths({}, in_channels, weight, groups);
}

void conv(const Context& context, const Map& map, const View& input, const View& weight,
          const std::optional<View>& bias, const View& output, const ConvOptions& options, const Epilogue& epilogue) {
  detail::conv_with_moments(context, map, input, weight, bias, output, options, epilogue, nullptr);
}

void detail::conv_with_moments(const Context& context, const Map& map, const View& input, const View& weight,
                               const std::optional<View>& bias, const View& output, const ConvOptions& options,
                               const Epilogue& epilogue, Moments* moments) {
  const Argument result{"output", output};
  check_layer(map.data(), {"input", input}, {"weight", weight}, result, options.groups);
  check_apart(result, {"input", input});
  check_apart(result, {"weight", weight});
  if (bias) {
    check_bias({"bias", *bias}, result);
    check_apart(result, {"bias", *bias});
  }
  detail::check_epilogue(epilogue, result, /*takes_norm=*/options.groups == 1);
  check_options(options, map.device());
  detail::run(context, map.device(), detail::Conv{map.data(), input, weight, bias, output, options, epilogue, moments});
}

void conv_grads(const Context& context, const Map& map, const std::optional<View>& input,
                const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                const ConvOptions& options) {
  detail::conv_grads_with(context, map, input, weight, output_grad, grads, options, {});
}

void detail::conv_grads_with(const Context& context, const Map& map, const std::optional<View>& input,
                             const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                             const ConvOptions& options, const GradExtras& extras) {
  const auto& [addend, weight_strides] = extras;
  const detail::MapData& data = map.data();
  const Argument operand{"output_grad", output_grad};
  if (grads.input) {
    require(data.reversible, "an input gradient needs a map that was built with `reversible`");
    if (!weight) detail::refuse("an input gradient needs the weight");
    check_layer(data, {"input_grad", *grads.input}, {"weight", *weight}, operand, options.groups);
    require(!addend || takes_addend(map, options), "this layer's input gradient takes no addend");
    check_epilogue({.residual = addend}, {"input_grad", *grads.input});
  }
  if (grads.weight) {
    if (!input) detail::refuse("a weight gradient needs the input");
    check_layer(data, {"input", *input}, {"weight_grad", *grads.weight}, operand, options.groups);
    require(!weight_strides || (options.groups == 1 && map.device().kind == Device::Kind::kCuda),
            "this layer's weight gradient takes no strides");
    if (grads.input) {
      require(grads.input->shape == input->shape, "input_grad has shape ", grads.input->shape, ", but input has ",
              input->shape);
    }
  }
  check_features(operand, data, data.output_rows, " output");
  if (grads.bias) check_bias({"bias_grad", *grads.bias}, operand);
  check_grads_apart(input, weight, operand, grads);
  check_options(options, map.device());
  detail::run(context, map.device(), detail::ConvBackward{data, input, weight, output_grad, grads, options, extras});
}

void conv_bias_grad(const Context& context, const View& output_grad, const View& bias_grad) {
  const Argument operand{"output_grad", output_grad};
  const Argument result{"bias_grad", bias_grad};
  check_features(operand);
  check_bias(result, operand);
  check_apart(result, operand);
  detail::run(context, output_grad.device, detail::ConvBiasGrad{output_grad, bias_grad});
}

}  // namespace tapconv
