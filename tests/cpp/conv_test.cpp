// All passes on the CPU, for every instruction set and dtype, against the float64 reference.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>

#include "support.h"

namespace tapconv::test {
namespace {

constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

struct Layer {
  Wiring wiring;
  std::int64_t in_channels;
  std::int64_t out_channels;
  int groups = 1;

  [[nodiscard]] Shape weight_shape() const {
    std::vector<std::int64_t> extents(wiring.geometry.kernel.begin(), wiring.geometry.kernel.end());
    extents.insert(extents.begin(), out_channels);
    extents.push_back(in_channels / groups);
    return Shape(extents);
  }

  [[nodiscard]] Operands draw(Values (*values)(std::int64_t, std::mt19937&), std::mt19937& random) const {
    return {values(wiring.input.rows() * in_channels, random), values(weight_shape().volume(), random),
            values(out_channels, random), values(wiring.output.rows() * out_channels, random)};
  }

  [[nodiscard]] Results expect(const Operands& operands) const {
    return reference(wiring, in_channels, out_channels, groups, operands);
  }

  /// `grad_dtype` is that of the weight and bias gradients.
  [[nodiscard]] Results run(const Operands& operands, DType dtype, DType grad_dtype, std::string_view kernel = {},
                            const Context& context = {}) const {
    const Tensor input(dtype, {wiring.input.rows(), in_channels}, operands.input);
    const Tensor weight(dtype, weight_shape(), operands.weight);
    const Tensor bias(dtype, {out_channels}, operands.bias);
    const Tensor output_grad(dtype, {wiring.output.rows(), out_channels}, operands.output_grad);
    const Tensor output(dtype, output_grad.view().shape);
    const Tensor input_grad(dtype, input.view().shape);
    const Tensor weight_grad(grad_dtype, weight_shape());
    const Tensor bias_grad(grad_dtype, {out_channels});

    const Map map = wiring.map(context);
    const ConvOptions options{.groups = groups, .kernel = kernel};
    conv(context, map, input.view(), weight.view(), bias.view(), output.view(), options);
    conv_grads(context, map, input.view(), weight.view(), output_grad.view(),
               {input_grad.view(), weight_grad.view(), bias_grad.view()}, options);
    return {output.values(), input_grad.values(), weight_grad.values(), bias_grad.values()};
  }
};

Wiring cube(std::int64_t side, std::int64_t rows, Repeats repeats, std::mt19937& random) {
  const Shape grid{side, side, side};
  return {grid, {3, 3, 3}, {1, 1, 1}, random_coords(grid, rows, repeats, random)};
}

Values rounded(DType dtype, Values values) {
  for (double& value : values) value = round_to(dtype, value);
  return values;
}

Values magnitudes(Values values) {
  for (double& value : values) value = std::abs(value);
  return values;
}

void expect_equal(const Results& actual, const Results& expected) {
  EXPECT_TRUE(all_equal(actual.output, expected.output));
  EXPECT_TRUE(all_equal(actual.input_grad, expected.input_grad));
  EXPECT_TRUE(all_equal(actual.weight_grad, expected.weight_grad));
  EXPECT_TRUE(all_equal(actual.bias_grad, expected.bias_grad));
}

/// Sums of small integers are exact in float32, so each result must be the true one, rounded once.
void expect_exact(const Layer& layer, const Operands& operands) {
  const Results exact = layer.expect(operands);
  for (const DType dtype : kDTypes) {
    const Results expected{rounded(dtype, exact.output), rounded(dtype, exact.input_grad),
                           rounded(dtype, exact.weight_grad), rounded(dtype, exact.bias_grad)};
    for (const std::string& kernel : kernel_names(Device::cpu())) {
      SCOPED_TRACE(kernel + " " + to_string(dtype) + " " + to_string(layer.weight_shape()));
      expect_equal(layer.run(operands, dtype, dtype, kernel), expected);
    }
  }
}

void expect_exact(const Layer& layer, std::mt19937& random) { expect_exact(layer, layer.draw(small_integers, random)); }

TEST(Conv, EveryChannelCountUpToTwoPanels) {
  std::mt19937 random(1);
  const Wiring wiring{{12}, {3}, {1}, random_coords({12}, 17, Repeats::kNone, random)};
  for (std::int64_t channels = 1; channels <= 130; ++channels) {
    expect_exact({wiring, 1 + channels % 13, channels}, random);
  }
}

TEST(Conv, TheEpilogueComesBeforeTheRounding) {
  std::mt19937 random(20);
  const Wiring wiring = cube(8, 300, Repeats::kNone, random);
  for (const Layer& layer : {Layer{wiring, 3, 5}, Layer{wiring, 40, 135}, Layer{wiring, 6, 18, 6}}) {
    const Operands operands = layer.draw(small_integers, random);
    Values expected = layer.expect(operands).output;
    for (std::size_t i = 0; i < expected.size(); ++i)
      expected[i] = std::max(expected[i] + operands.output_grad[i], 0.0);
    for (const DType dtype : kDTypes) {
      const Tensor input(dtype, {wiring.input.rows(), layer.in_channels}, operands.input);
      const Tensor weight(dtype, layer.weight_shape(), operands.weight);
      const Tensor bias(dtype, {layer.out_channels}, operands.bias);
      const Tensor residual(dtype, {wiring.output.rows(), layer.out_channels}, operands.output_grad);
      const Tensor output(dtype, residual.view().shape);
      conv({}, wiring.map(), input.view(), weight.view(), bias.view(), output.view(), {.groups = layer.groups},
           {residual.view(), Activation::kRelu});
      EXPECT_TRUE(all_equal(output.values(), rounded(dtype, expected))) << to_string(dtype);
    }
  }
}

TEST(Conv, ChannelsBeyondOneBlock) {
  std::mt19937 random(2);
  const Wiring wiring{{14, 14}, {1, 3}, {1, 1}, random_coords({14, 14}, 270, Repeats::kNone, random)};
  expect_exact({wiring, 261, 290}, random);
  expect_exact({wiring, 4096, 3}, random);
}

TEST(Conv, RowCountsAroundATile) {
  std::mt19937 random(3);
  for (const std::int64_t rows : {1, 2, 255, 256, 257, 700}) {
    expect_exact({cube(8, rows, Repeats::kNone, random), 5, 33}, random);
  }
}

TEST(Conv, RepeatedSitesGetTheExactAdjoint) {
  std::mt19937 random(4);
  expect_exact({cube(7, 600, Repeats::kAllowed, random), 9, 17}, random);
  // Each site's rows fill more than a tile.
  expect_exact({{{3}, {3}, {1}, random_coords({3}, 2000, Repeats::kAllowed, random)}, 3, 2}, random);
}

TEST(Conv, RandomKernelsInOneToFourDimensions) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 24; ++trial) {
    const int dimensions = 1 + trial % 4;
    std::vector<std::int64_t> grid;
    std::vector<std::int64_t> kernel;
    std::vector<std::int64_t> dilation;
    for (int axis = 0; axis < dimensions; ++axis) {
      grid.push_back(std::uniform_int_distribution(3, dimensions < 3 ? 20 : 6)(random));
      kernel.push_back(1 + 2 * std::uniform_int_distribution(0, 2)(random));
      dilation.push_back(std::uniform_int_distribution(1, 2)(random));
    }
    const Repeats repeats = trial % 3 == 0 ? Repeats::kAllowed : Repeats::kNone;
    const auto coords = random_coords(Shape(grid), Shape(grid).volume(), repeats, random);
    expect_exact({{Shape(grid), Shape(kernel), Shape(dilation), coords}, 3, 7}, random);
  }
}

TEST(Conv, LargeKernels) {
  std::mt19937 random(6);
  expect_exact({{{8, 8, 8}, {7, 7, 7}, {1, 1, 1}, random_coords({8, 8, 8}, 300, Repeats::kNone, random)}, 4, 5},
               random);
  expect_exact({{{20000}, {kMaxTaps - 1}, {1}, random_coords({20000}, 20, Repeats::kNone, random)}, 1, 2}, random);
}

TEST(Conv, Groups) {
  std::mt19937 random(12);
  const Wiring wiring{{150}, {3}, {1}, random_coords({150}, 270, Repeats::kAllowed, random)};
  expect_exact({wiring, 64, 64, 2}, random);
  expect_exact({wiring, 15, 51, 3}, random);
  expect_exact({wiring, 24, 6, 6}, random);
  // Each group has more than a block of columns and of depth.
  expect_exact({wiring, 2 * 261, 2 * 259, 2}, random);
}

TEST(Conv, DepthwiseAtEveryWidthUpToTwoBlocks) {
  std::mt19937 random(13);
  const Wiring wiring{{12}, {3}, {1}, random_coords({12}, 17, Repeats::kAllowed, random)};
  for (int channels = 1; channels <= 258; ++channels) expect_exact({wiring, channels, channels, channels}, random);
}

TEST(Conv, ChannelMultipliers) {
  std::mt19937 random(14);
  const Wiring wiring{{20}, {5}, {1}, random_coords({20}, 30, Repeats::kAllowed, random)};
  for (const int groups : {2, 17, 70}) {
    for (const int multiplier : {2, 3, 7, 15, 16, 130})
      expect_exact({wiring, groups, groups * multiplier, groups}, random);
  }
}

struct Widths {
  const char* name;
  int in_channels, out_channels, groups;
};

/// What must hold on each of the CPU's paths.
class EveryPath : public testing::TestWithParam<Widths> {
 protected:
  static Layer layer_on(const Wiring& wiring) {
    return {wiring, GetParam().in_channels, GetParam().out_channels, GetParam().groups};
  }
};

INSTANTIATE_TEST_SUITE_P(Conv, EveryPath,
                         testing::Values(Widths{"Full", 7, 18, 1}, Widths{"Grouped", 6, 15, 3},
                                         Widths{"Depthwise", 21, 21, 21}, Widths{"Multiplied", 5, 15, 5}),
                         [](const auto& test) { return test.param.name; });

TEST_P(EveryPath, RandomStridedAndTransposedLayers) {
  std::mt19937 random(15);
  for (int trial = 0; trial < 16; ++trial) {
    SCOPED_TRACE(trial);
    const Wiring wiring = random_wiring(1 + trial % 4, Repeats(trial / 4 % 2), Repeats(trial / 8), random);
    expect_exact(layer_on(wiring), random);
    expect_exact(layer_on(wiring.transposed()), random);
  }
}

TEST_P(EveryPath, NoRowsGiveTheBiasAndZeroGradients) {
  std::mt19937 random(7);
  expect_exact(layer_on(cube(4, 0, Repeats::kNone, random)), random);
  const Wiring wiring{{{8}, {}}, {{4}, {0, 1, 0, 3}}, {{2}, {2}, {0}, {1}}};
  expect_exact(layer_on(wiring), random);
  expect_exact(layer_on(wiring.transposed()), random);
}

TEST_P(EveryPath, NanReachesOnlyItsNeighboursAndItsGroup) {
  std::mt19937 random(8);
  const Layer layer = layer_on(cube(8, 300, Repeats::kNone, random));
  Operands operands = layer.draw(small_integers, random);
  operands.input[0] = std::numeric_limits<double>::quiet_NaN();
  operands.output_grad.back() = std::numeric_limits<double>::infinity();
  expect_exact(layer, operands);
}

TEST_P(EveryPath, SixteenBitFeaturesMayHaveFloat32Gradients) {
  std::mt19937 random(9);
  const Layer layer = layer_on({{60000}, {3}, {1}, random_coords({60000}, 100001, Repeats::kNone, random)});
  const Operands ones =
      layer.draw([](std::int64_t count, std::mt19937& /*random*/) { return Values(count, 1); }, random);
  const Results expected = layer.expect(ones);
  ASSERT_EQ(expected.weight_grad[layer.weight_shape().back()], 100001);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    expect_equal(layer.run(ones, dtype, DType::kFloat32, {}, with_threads(2)), expected);
  }
}

void expect_accurate(const Layer& layer, std::mt19937& random) {
  const Operands drawn = layer.draw(uniform_reals, random);
  for (const DType dtype : kDTypes) {
    const Operands operands{rounded(dtype, drawn.input), rounded(dtype, drawn.weight), rounded(dtype, drawn.bias),
                            rounded(dtype, drawn.output_grad)};
    const Results exact = layer.expect(operands);
    const Results scale = layer.expect({magnitudes(operands.input), magnitudes(operands.weight),
                                        magnitudes(operands.bias), magnitudes(operands.output_grad)});
    // A sum may be off by a few roundings of the sum of its terms' magnitudes, and is then rounded once.
    const double sum_error = std::ldexp(8.0, dtype == DType::kFloat64 ? -53 : -24);
    for (const std::string& kernel : kernel_names(Device::cpu())) {
      SCOPED_TRACE(kernel + " " + to_string(dtype));
      const Results actual = layer.run(operands, dtype, dtype, kernel);
      for (const auto pass : {&Results::output, &Results::input_grad, &Results::weight_grad, &Results::bias_grad}) {
        EXPECT_TRUE(all_close(actual.*pass, exact.*pass, [&](std::size_t i) {
          const double truth = (exact.*pass)[i];
          const double slack = std::copysign(sum_error * (scale.*pass)[i], (actual.*pass)[i] - truth);
          return std::abs(round_to(dtype, truth + slack) - truth);
        }));
      }
    }
  }
}

TEST(Conv, RealValuesAreAsAccurateAsTheDType) {
  std::mt19937 random(10);
  const Wiring wiring = cube(7, 400, Repeats::kAllowed, random);
  expect_accurate({wiring, 33, 65}, random);
  expect_accurate({wiring, 33, 66, 3}, random);
  expect_accurate({wiring, 33, 33, 33}, random);
  expect_accurate({wiring, 33, 66, 33}, random);
}

TEST_P(EveryPath, BitsDoNotDependOnThreads) {
  std::mt19937 random(11);
  const Layer layer = layer_on(cube(24, 13000, Repeats::kAllowed, random));
  const Operands operands = layer.draw(uniform_reals, random);
  const Results serial = layer.run(operands, DType::kFloat32, DType::kFloat32);
  for (const int threads : {2, 3, 16}) {
    expect_equal(layer.run(operands, DType::kFloat32, DType::kFloat32, {}, with_threads(threads)), serial);
  }
}

TEST(Conv, WithoutBias) {
  const Map map = Wiring{{4}, {3}, {1}, {0, 1, 0, 1, 0, 2}}.map();
  const Tensor input(DType::kFloat32, {3, 1}, {1, 2, 4});
  const Tensor weight(DType::kFloat32, {1, 3, 1}, {100, 10, 1});
  const Tensor output(DType::kFloat32, {3, 1});
  conv({}, map, input.view(), weight.view(), {}, output.view());
  EXPECT_EQ(output.values(), (Values{14, 24, 140}));
}

}  // namespace
}  // namespace tapconv::test
