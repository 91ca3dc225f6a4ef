// All passes on the CPU, for every instruction set and dtype, against the float64 reference.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <utility>

#include "support.h"

namespace tapconv::test {
namespace {

constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};

struct Layer {
  Geometry geometry;
  std::int64_t in_channels;
  std::int64_t out_channels;

  [[nodiscard]] Shape weight_shape() const {
    std::vector<std::int64_t> extents(geometry.kernel.begin(), geometry.kernel.end());
    extents.insert(extents.begin(), out_channels);
    extents.push_back(in_channels);
    return Shape(extents);
  }

  [[nodiscard]] Operands draw(Values (*values)(std::int64_t, std::mt19937&), std::mt19937& random) const {
    return {values(geometry.rows() * in_channels, random), values(weight_shape().volume(), random),
            values(out_channels, random), values(geometry.rows() * out_channels, random)};
  }

  [[nodiscard]] Results expect(const Operands& operands) const {
    return reference(geometry, in_channels, out_channels, operands);
  }

  /// `grad_dtype` is that of the weight and bias gradients.
  [[nodiscard]] Results run(const Operands& operands, DType dtype, DType grad_dtype, std::string_view kernel = {},
                            const Context& context = {}) const {
    const Tensor input(dtype, {geometry.rows(), in_channels}, operands.input);
    const Tensor weight(dtype, weight_shape(), operands.weight);
    const Tensor bias(dtype, {out_channels}, operands.bias);
    const Tensor output_grad(dtype, {geometry.rows(), out_channels}, operands.output_grad);
    const Tensor output(dtype, output_grad.view().shape);
    const Tensor input_grad(dtype, input.view().shape);
    const Tensor weight_grad(grad_dtype, weight_shape());
    const Tensor bias_grad(grad_dtype, {out_channels});

    const Map map = geometry.map(context);
    const ConvOptions options{.kernel = kernel};
    conv(context, map, input.view(), weight.view(), bias.view(), output.view(), options);
    conv_input_grad(context, map, output_grad.view(), weight.view(), input_grad.view(), options);
    conv_weight_grad(context, map, input.view(), output_grad.view(), weight_grad.view(), options);
    conv_bias_grad(context, output_grad.view(), bias_grad.view());
    return {output.values(), input_grad.values(), weight_grad.values(), bias_grad.values()};
  }
};

Geometry cube(std::int64_t side, std::int64_t rows, Repeats repeats, std::mt19937& random) {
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
  const Geometry geometry{{12}, {3}, {1}, random_coords({12}, 17, Repeats::kNone, random)};
  for (std::int64_t channels = 1; channels <= 130; ++channels) {
    expect_exact({geometry, 1 + channels % 13, channels}, random);
  }
}

TEST(Conv, ChannelsBeyondOneBlock) {
  std::mt19937 random(2);
  const Geometry geometry{{14, 14}, {1, 3}, {1, 1}, random_coords({14, 14}, 270, Repeats::kNone, random)};
  expect_exact({geometry, 261, 290}, random);
  expect_exact({geometry, 4096, 3}, random);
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

TEST(Conv, NoRowsGiveZeroGradients) {
  std::mt19937 random(7);
  expect_exact({cube(4, 0, Repeats::kNone, random), 1, 3}, random);
}

TEST(Conv, NanReachesOnlyItsNeighbours) {
  std::mt19937 random(8);
  const Layer layer{cube(8, 300, Repeats::kNone, random), 5, 7};
  Operands operands = layer.draw(small_integers, random);
  operands.input[0] = std::numeric_limits<double>::quiet_NaN();
  operands.output_grad.back() = std::numeric_limits<double>::infinity();
  expect_exact(layer, operands);
}

TEST(Conv, SixteenBitFeaturesMayHaveFloat32Gradients) {
  std::mt19937 random(9);
  const Layer layer{{{60000}, {3}, {1}, random_coords({60000}, 100001, Repeats::kNone, random)}, 1, 2};
  const Operands ones{Values(100001, 1), Values(6, 1), Values(2, 1), Values(200002, 1)};
  const Results expected = layer.expect(ones);
  ASSERT_EQ(expected.weight_grad[1], 100001);
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    expect_equal(layer.run(ones, dtype, DType::kFloat32, {}, with_threads(2)), expected);
  }
}

TEST(Conv, RealValuesAreAsAccurateAsTheDType) {
  std::mt19937 random(10);
  const Layer layer{cube(7, 400, Repeats::kAllowed, random), 33, 65};
  const Operands drawn = layer.draw(uniform_reals, random);
  for (const auto& [dtype, bits] :
       {std::pair{DType::kFloat16, 11}, {DType::kBFloat16, 8}, {DType::kFloat32, 24}, {DType::kFloat64, 53}}) {
    const Operands operands{rounded(dtype, drawn.input), rounded(dtype, drawn.weight), rounded(dtype, drawn.bias),
                            rounded(dtype, drawn.output_grad)};
    const Results exact = layer.expect(operands);
    const Results scale = layer.expect({magnitudes(operands.input), magnitudes(operands.weight),
                                        magnitudes(operands.bias), magnitudes(operands.output_grad)});
    // One rounding of the result, and a few of the sum of the terms' magnitudes.
    const double result_error = std::ldexp(1.0, -bits);
    const double sum_error = std::ldexp(8.0, -std::max(bits, 24));
    for (const std::string& kernel : kernel_names(Device::cpu())) {
      SCOPED_TRACE(kernel + " " + to_string(dtype));
      const Results actual = layer.run(operands, dtype, dtype, kernel);
      for (const auto pass : {&Results::output, &Results::input_grad, &Results::weight_grad, &Results::bias_grad}) {
        EXPECT_TRUE(all_close(actual.*pass, exact.*pass, [&](std::size_t i) {
          return result_error * std::abs((exact.*pass)[i]) + sum_error * (scale.*pass)[i];
        }));
      }
    }
  }
}

TEST(Conv, BitsDoNotDependOnThreads) {
  std::mt19937 random(11);
  const Layer layer{cube(24, 13000, Repeats::kAllowed, random), 7, 18};
  const Operands operands = layer.draw(uniform_reals, random);
  const Results serial = layer.run(operands, DType::kFloat32, DType::kFloat32);
  for (const int threads : {2, 3, 16}) {
    expect_equal(layer.run(operands, DType::kFloat32, DType::kFloat32, {}, with_threads(threads)), serial);
  }
}

TEST(Conv, WithoutBias) {
  const Map map = Geometry{{4}, {3}, {1}, {0, 1, 0, 1, 0, 2}}.map();
  const Tensor input(DType::kFloat32, {3, 1}, {1, 2, 4});
  const Tensor weight(DType::kFloat32, {1, 3, 1}, {100, 10, 1});
  const Tensor output(DType::kFloat32, {3, 1});
  conv({}, map, input.view(), weight.view(), {}, output.view());
  EXPECT_EQ(output.values(), (Values{14, 24, 140}));
}

}  // namespace
}  // namespace tapconv::test
