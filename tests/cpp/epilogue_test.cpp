// Every activation, after sparse, depthwise and dense convolutions on the CPU, against float64.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "support.h"

namespace tapconv::test {
namespace {

constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr double kSlope = 0.2;

struct Formula {
  const char* name;
  Activation activation;
  double (*function)(double);
};

constexpr std::array kFormulas{
    Formula{"None", Activation::kNone, [](double x) { return x; }},
    Formula{"Relu", Activation::kRelu, [](double x) { return std::max(x, 0.0); }},
    Formula{"LeakyRelu", Activation::kLeakyRelu, [](double x) { return std::max(x, kSlope * x); }},
    Formula{"Silu", Activation::kSilu, [](double x) { return x * (1 + std::tanh(x / 2)) / 2; }},
    Formula{"Gelu", Activation::kGelu, [](double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }},
    Formula{
        "GeluTanh", Activation::kGeluTanh,
        [](double x) { return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2; }},
};

/// Multiples of 1/4. Their sums of products are exact in float32, and mostly lie where the activations curve.
Values quarters(std::int64_t count, std::mt19937& random) {
  Values values = small_integers(count, random);
  for (double& value : values) value /= 4;
  return values;
}

/// Reorders values from [samples, channels, cells] to `layout`.
Values in_layout(const Values& values, const Shape& shape, Layout layout) {
  if (layout == Layout::kChannelsFirst) return values;
  const std::int64_t channels = shape[1], cells = shape.volume() / shape[0] / channels;
  Values moved(values.size());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    moved[(i / (channels * cells) * cells + i % cells) * channels + i / cells % channels] = values[i];
  }
  return moved;
}

/// The sums of a 3 x 3 convolution with a padding of 1, with every array's channels first.
Values dense_sums(const Shape& input, const Shape& weight, const Operands& operands) {
  const std::int64_t rows = input[2], columns = input[3], group_outputs = weight[0] / (input[1] / weight[1]);
  Values sums(input[0] * weight[0] * rows * columns);
  for (std::int64_t i = 0; i < std::ssize(sums); ++i) {
    const std::int64_t sample = i / (rows * columns) / weight[0], output = i / (rows * columns) % weight[0];
    sums[i] = operands.bias[output];
    for (std::int64_t term = 0; term < weight[1] * 9; ++term) {
      const std::int64_t row = i / columns % rows + term / 3 % 3 - 1, column = i % columns + term % 3 - 1;
      if (row < 0 || row >= rows || column < 0 || column >= columns) continue;
      const std::int64_t channel = output / group_outputs * weight[1] + term / 9;
      sums[i] += operands.weight[output * weight[1] * 9 + term] *
                 operands.input[((sample * input[1] + channel) * rows + row) * columns + column];
    }
  }
  return sums;
}

class Activations : public testing::TestWithParam<Formula> {
 protected:
  /// Calls `layer(dtype, kernel, output, epilogue)` in every dtype and instruction set, with and without a residual.
  void check(const Shape& shape, const Values& sums, const auto& layer) {
    Values addends = quarters(shape.volume(), random);
    addends[1] = std::numeric_limits<double>::quiet_NaN();
    addends[2] = -200;  // Here `exp(-x)` overflows in float32.
    addends[3] = 200;
    for (const bool adds : {false, true}) {
      Values before = sums, expected(sums.size());
      for (std::size_t i = 0; i < sums.size(); ++i) {
        if (adds) before[i] += addends[i];
        expected[i] = GetParam().function(before[i]);
      }
      for (const DType dtype : kDTypes) {
        // The sums are exact, which leaves the activation's own arithmetic and one rounding to the dtype.
        const double arithmetic = dtype == DType::kFloat64 ? 0x1p-50 : 0x1p-21;
        const double rounding = size_of(dtype) > 2 ? 0 : (dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8);
        const auto tolerance = [&](std::size_t i) {
          return arithmetic * std::abs(before[i]) + rounding * std::abs(expected[i]);
        };
        const Tensor residual(dtype, shape, addends);
        const Epilogue epilogue{adds ? std::optional(residual.view()) : std::nullopt, GetParam().activation, kSlope};
        for (const std::string& kernel : kernel_names(Device::cpu())) {
          const Tensor output(dtype, shape);
          layer(dtype, kernel, output.view(), epilogue);
          EXPECT_TRUE(all_close(output.values(), expected, tolerance))
              << kernel << " " << to_string(dtype) << " " << to_string(shape) << (adds ? " with a residual" : "");
        }
      }
    }
  }

  std::mt19937 random{1};
};

// The channels in, the channels out and the groups. The second layer spans two blocks of columns.
constexpr std::array<std::array<int, 3>, 4> kLayers{{{3, 5, 1}, {2, 135, 1}, {19, 19, 19}, {4, 6, 2}}};

TEST_P(Activations, Sparse) {
  const Wiring wiring{{6, 6}, {3, 3}, {1, 1}, random_coords({6, 6}, 40, Repeats::kNone, random)};
  const Map map = wiring.map();
  for (const auto& layer : kLayers) {
    const int inputs = layer[0], outputs = layer[1], groups = layer[2];
    const Shape input{40, inputs}, weight{outputs, 3, 3, inputs / groups}, output{40, outputs};
    const Operands operands{quarters(input.volume(), random), quarters(weight.volume(), random),
                            quarters(outputs, random), Values(output.volume())};
    check(output, reference(wiring, inputs, outputs, groups, operands).output,
          [&](DType dtype, std::string_view kernel, const View& result, const Epilogue& epilogue) {
            conv({}, map, Tensor(dtype, input, operands.input).view(), Tensor(dtype, weight, operands.weight).view(),
                 Tensor(dtype, {outputs}, operands.bias).view(), result, {.groups = groups, .kernel = kernel},
                 epilogue);
          });
  }
}

TEST_P(Activations, DenseInBothLayouts) {
  for (const auto& layer : kLayers) {
    const int inputs = layer[0], outputs = layer[1], groups = layer[2];
    // The narrow layers get a grid of several boxes.
    const std::int64_t rows = outputs < 10 ? 37 : 3, columns = outputs < 10 ? 35 : 7;
    const Shape input{2, inputs, rows, columns}, weight{outputs, inputs / groups, 3, 3},
        output{2, outputs, rows, columns};
    const Operands operands{
        quarters(input.volume(), random), quarters(weight.volume(), random), quarters(outputs, random), {}};
    const Values sums = dense_sums(input, weight, operands);
    for (const Layout layout : {Layout::kChannelsFirst, Layout::kChannelsLast}) {
      check(output, in_layout(sums, output, layout),
            [&](DType dtype, std::string_view kernel, const View& result, const Epilogue& epilogue) {
              dense_conv(with_threads(3), {Tensor(dtype, input, operands.input).view()},
                         {Tensor(dtype, weight, operands.weight).view()},
                         Tensor(dtype, {outputs}, operands.bias).view(), {result, layout},
                         {.padding = {1, 1}, .groups = groups}, {.kernel = kernel}, epilogue);
            });
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Epilogue, Activations, testing::ValuesIn(kFormulas),
                         [](const auto& test) { return test.param.name; });

TEST(Epilogue, ADenseLayerRefusesABadOne) {
  const Tensor input(DType::kFloat32, {1, 2, 4}), weight(DType::kFloat32, {3, 2, 1}),
      output(DType::kFloat32, {1, 3, 4});
  const Tensor halves(DType::kFloat16, {1, 3, 4});
  const auto with = [&](const Epilogue& epilogue) {
    return [&, epilogue] { dense_conv({}, {input.view()}, {weight.view()}, {}, {output.view()}, {}, {}, epilogue); };
  };
  EXPECT_TRUE(refuses(with({input.view()}), "residual must have the output's shape [1, 3, 4], not [1, 2, 4]"));
  EXPECT_TRUE(refuses(with({halves.view()}), "residual is float16, but output is float32"));
  EXPECT_TRUE(refuses(with({output.view()}), "output overlaps residual"));
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  EXPECT_TRUE(refuses(with({.activation = static_cast<Activation>(99)}), "unknown activation 99"));
}

}  // namespace
}  // namespace tapconv::test
