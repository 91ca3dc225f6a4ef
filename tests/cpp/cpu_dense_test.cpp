// The CPU's dense convolution and its gradients, for every instruction set, dtype and layout, against float64.

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <string>

#include "core/jobs.h"
#include "reserved.h"
#include "support.h"

namespace tapconv::test {
namespace {

using detail::DenseShape;

constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

/// One bit for each array that is channels-last.
enum Layouts : std::uint8_t { kInput = 1, kWeight = 2, kOutput = 4, kInputGrad = 8, kWeightGrad = 16, kAll = 31 };

/// Fills in the output, for the same padding at both ends.
DenseShape completed(DenseShape shape) {
  for (int axis = 0; axis < 3; ++axis) {
    const int reach = (shape.kernel[axis] - 1) * shape.dilation[axis];
    shape.output[axis] = (shape.input[axis] + 2 * shape.padding[axis] - reach - 1) / shape.stride[axis] + 1;
  }
  return shape;
}

/// A square kernel whose padding keeps the size at stride 1.
DenseShape image(int samples, int inputs, int outputs, int groups, int side, int kernel, int stride = 1) {
  return completed({samples,
                    groups,
                    inputs,
                    outputs,
                    {1, side, side + 1},
                    {},
                    {1, kernel, kernel},
                    {1, stride, stride},
                    {0, kernel / 2, kernel / 2}});
}

Operands draw(const DenseShape& shape, Values (*values)(std::int64_t, std::mt19937&), std::mt19937& random) {
  return {values(shape.samples * shape.input_channels * shape.input_cells(), random),
          values(shape.output_channels * shape.group_inputs() * shape.taps(), random),
          values(shape.output_channels, random),
          values(shape.samples * shape.output_channels * shape.output_cells(), random)};
}

/// The input cell that a tap of an output cell reads, or -1 for padding.
int source_of(const DenseShape& shape, int cell, int tap) {
  int source = 0;
  for (int axis = 2, scale = 1; axis >= 0; scale *= shape.input[axis--]) {
    const int at = cell % shape.output[axis] * shape.stride[axis] - shape.padding[axis] +
                   tap % shape.kernel[axis] * shape.dilation[axis];
    if (at < 0 || at >= shape.input[axis]) return -1;
    source += at * scale;
    cell /= shape.output[axis];
    tap /= shape.kernel[axis];
  }
  return source;
}

/// All four passes from their definition, with channels first.
Results expect(const DenseShape& shape, const Operands& operands) {
  Results results{Values(operands.output_grad.size()), Values(operands.input.size()), Values(operands.weight.size()),
                  Values(operands.bias.size())};
  const int cells = shape.output_cells(), taps = shape.taps(), depth = shape.group_inputs(),
            plane = shape.input_cells();
  std::vector<int> sources(cells * taps);
  for (int i = 0; i < cells * taps; ++i) sources[i] = source_of(shape, i / taps, i % taps);
  for (int y = 0; y < std::ssize(results.output); ++y) {
    const int sample = y / cells / shape.output_channels, output = y / cells % shape.output_channels;
    const int first = (sample * shape.input_channels + output / shape.group_outputs() * depth) * plane;
    const double grad = operands.output_grad[y];
    double sum = operands.bias[output];
    for (int tap = 0; tap < taps; ++tap) {
      const int source = sources[y % cells * taps + tap];
      for (int channel = 0; channel < depth; ++channel) {
        const int x = first + channel * plane + source, w = (output * depth + channel) * taps + tap;
        const double value = source < 0 ? 0 : operands.input[x];
        sum += value * operands.weight[w];
        results.weight_grad[w] += value * grad;
        if (source >= 0) results.input_grad[x] += operands.weight[w] * grad;
      }
    }
    results.output[y] = sum;
    results.bias_grad[output] += grad;
  }
  return results;
}

/// A tensor in either layout, whose values come and go with channels first.
class Dense {
 public:
  /// Without `values`, it is filled with NaN.
  Dense(DType dtype, const Shape& shape, bool channels_last, const Values& values = {})
      : shape_(shape),
        channels_last_(channels_last),
        tensor_(values.empty() ? Tensor(dtype, shape) : Tensor(dtype, shape, reordered(values, shape[1], shape[2]))) {}

  [[nodiscard]] detail::DenseArray array() const { return {tensor_.view().data, channels_last_}; }
  [[nodiscard]] Values values() const { return reordered(tensor_.values(), shape_[2], shape_[1]); }

 private:
  [[nodiscard]] Values reordered(const Values& values, std::int64_t rows, std::int64_t columns) const {
    Values result = values;
    for (std::int64_t i = 0; channels_last_ && i < std::ssize(values); ++i) {
      result[i - i % (rows * columns) + i % columns * rows + i / columns % rows] = values[i];
    }
    return result;
  }

  Shape shape_;
  bool channels_last_;
  Tensor tensor_;
};

Results run(const DenseShape& shape, const Operands& operands, DType dtype, unsigned layouts,
            std::string_view kernel = {}, const Context& context = {}) {
  const Shape inputs{shape.samples, shape.input_channels, shape.input_cells()};
  const Shape weights{shape.output_channels, shape.group_inputs(), shape.taps()};
  const Shape outputs{shape.samples, shape.output_channels, shape.output_cells()};
  const auto dense = [&](const Shape& extents, Layouts bit, const Values& values = {}) {
    return Dense(dtype, extents, (layouts & bit) != 0, values);
  };
  const Dense input = dense(inputs, kInput, operands.input), input_grad = dense(inputs, kInputGrad);
  const Dense weight = dense(weights, kWeight, operands.weight), weight_grad = dense(weights, kWeightGrad);
  const Dense output = dense(outputs, kOutput), output_grad = dense(outputs, kOutput, operands.output_grad);
  const Tensor bias(dtype, {shape.output_channels}, operands.bias), bias_grad(dtype, {shape.output_channels});

  const detail::Method method{dtype, Device::cpu(), false, kernel};
  detail::run(context, Device::cpu(),
              detail::DenseConv{{method, shape, input.array(), weight.array(), output.array(), bias.view().data}});
  // Each gradient gets only the operands that it needs.
  detail::run(
      context, Device::cpu(),
      detail::DenseConvBackward{{method, shape, {}, weight.array(), output_grad.array()}, {input_grad.array(), {}}});
  detail::run(context, Device::cpu(),
              detail::DenseConvBackward{{method, shape, input.array(), {}, output_grad.array()},
                                        {{}, weight_grad.array(), bias_grad.view().data}});
  return {output.values(), input_grad.values(), weight_grad.values(), bias_grad.values()};
}

void expect_rounded(DType dtype, const Results& actual, Results expected) {
  for (const auto part : {&Results::output, &Results::input_grad, &Results::weight_grad, &Results::bias_grad}) {
    for (double& value : expected.*part) value = round_to(dtype, value);
    EXPECT_TRUE(all_equal(actual.*part, expected.*part));
  }
}

/// Sums of small integers are exact in float32, so each result must be the true one, rounded once.
/// Each instruction set gets random layouts in float32, and the opposite ones in a random dtype.
void expect_exact(const DenseShape& shape, const Operands& operands, std::mt19937& random) {
  const Results exact = expect(shape, operands);
  for (const std::string& kernel : kernel_names(Device::cpu())) {
    const unsigned layouts = random() & kAll;
    for (const auto& [dtype, flipped] : {std::pair(DType::kFloat32, 0U), {kDTypes[random() % kDTypes.size()], kAll}}) {
      SCOPED_TRACE(kernel + " " + to_string(dtype) + " layouts " + std::to_string(layouts ^ flipped));
      expect_rounded(dtype, run(shape, operands, dtype, layouts ^ flipped, kernel), exact);
    }
  }
}

void expect_exact(const DenseShape& shape, std::mt19937& random) {
  expect_exact(shape, draw(shape, small_integers, random), random);
}

/// Channels-last inputs and outputs, with the weights in either layout.
void expect_exact_channels_last(const DenseShape& shape, std::mt19937& random) {
  const Operands operands = draw(shape, small_integers, random);
  const Results exact = expect(shape, operands);
  for (const std::string& kernel : kernel_names(Device::cpu())) {
    for (const unsigned layouts : {kInput | kOutput, kInput | kOutput | kWeight}) {
      const DType dtype = random() % 3 == 0 ? DType::kFloat64 : DType::kFloat32;
      SCOPED_TRACE(kernel + " " + to_string(dtype) + " layouts " + std::to_string(layouts));
      expect_rounded(dtype, run(shape, operands, dtype, layouts, kernel), exact);
    }
  }
}

DenseShape with_random_axes(DenseShape shape, int dimensions, std::mt19937& random) {
  const auto between = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  for (int axis = 3 - dimensions; axis < 3; ++axis) {
    shape.input[axis] = shape.output[axis] = between(1, std::array{90, 16, 6}[dimensions - 1]);
    if (between(0, 3) == 0) continue;  // The kernel leaves this axis alone.
    shape.kernel[axis] = between(1, 4);
    shape.stride[axis] = between(1, 4);
    shape.dilation[axis] = between(1, 3);
    shape.padding[axis] = between(0, 4);
    const int spare =
        shape.input[axis] + shape.padding[axis] + between(0, 4) - (shape.kernel[axis] - 1) * shape.dilation[axis] - 1;
    shape.output[axis] = std::max(spare, 0) / shape.stride[axis] + 1;
  }
  return shape;
}

TEST(CpuDense, RandomGeometry) {
  std::mt19937 random(1);
  const auto between = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  for (int trial = 0; trial < 240; ++trial) {
    SCOPED_TRACE(trial);
    const int groups = between(1, 3), dimensions = 1 + trial % 3;
    const DenseShape shape{between(1, 3), groups, groups * between(1, 5), groups * between(1, 7)};
    expect_exact(with_random_axes(shape, dimensions, random), random);
  }
}

TEST(CpuDense, RandomGeometryWithWholeVectorsOfChannels) {
  std::mt19937 random(10);
  for (int trial = 0; trial < 90; ++trial) {
    SCOPED_TRACE(trial);
    const int width = 16 * (1 + trial % 5);
    const std::array<DenseShape, 3> layers{{{2, 1, 3, width}, {1, 2, 4, 2 * width}, {2, width, width, width}}};
    expect_exact_channels_last(with_random_axes(layers[trial / 3 % 3], 1 + trial % 3, random), random);
  }
}

TEST(CpuDense, ChannelsLastBeyondOneBoxAndBlock) {
  std::mt19937 random(11);
  expect_exact_channels_last(image(2, 2, 16, 1, 25, 3), random);
  expect_exact_channels_last(image(37, 16, 16, 16, 5, 3), random);
  expect_exact_channels_last(image(1, 135, 80, 1, 4, 3), random);
  expect_exact_channels_last(image(1, 1031, 16, 1, 11, 1), random);
  expect_exact_channels_last(completed({1, 1, 2, 16, {1, 1, 2003}, {}, {1, 1, 5}, {1, 1, 2}, {0, 0, 2}}), random);
}

TEST(CpuDense, EveryDTypeInEveryLayout) {
  std::mt19937 random(2);
  const DenseShape shape = image(2, 10, 12, 2, 9, 3, 2);
  const Operands operands = draw(shape, small_integers, random);
  const Results exact = expect(shape, operands);
  for (const DType dtype : kDTypes) {
    for (unsigned layouts = 0; layouts <= kAll; ++layouts)
      expect_rounded(dtype, run(shape, operands, dtype, layouts), exact);
  }
}

TEST(CpuDense, CellsBeyondOneBox) {
  std::mt19937 random(3);
  expect_exact(image(1, 2, 17, 1, 45, 3), random);
  expect_exact(image(2, 2, 3, 1, 75, 3, 2), random);
  expect_exact(image(37, 3, 16, 1, 5, 3), random);
  expect_exact(completed({1, 1, 2, 2, {11, 13, 19}, {}, {3, 3, 3}, {1, 1, 1}, {1, 1, 1}}), random);
  expect_exact(completed({1, 1, 4, 5, {1, 1, 5003}, {}, {1, 1, 5}, {1, 1, 2}, {0, 0, 2}}), random);
}

TEST(CpuDense, ChannelsBeyondOneBlock) {
  std::mt19937 random(4);
  expect_exact(image(1, 130, 14, 2, 4, 3), random);
  expect_exact(image(1, 5, 401, 1, 4, 1), random);
  expect_exact(image(1, 531, 7, 1, 4, 1), random);
}

TEST(CpuDense, DepthwiseAndNarrowGroups) {
  std::mt19937 random(5);
  expect_exact(image(2, 37, 37, 37, 9, 7), random);
  expect_exact(image(1, 19, 38, 19, 11, 3, 2), random);
  expect_exact(image(1, 21, 28, 7, 11, 3), random);
}

TEST(CpuDense, WideKernels) {
  std::mt19937 random(6);
  // Taps lie further apart than a box is long, and then so many do that the box must shrink.
  expect_exact(completed({1, 1, 2, 2, {1, 1, 3000}, {}, {1, 1, 3}, {1, 1, 1}, {0, 0, 1500}, {1, 1, 1500}}), random);
  expect_exact(completed({1, 1, 1, 1, {1, 32, 32}, {}, {1, 9, 9}, {1, 1, 1}, {0, 160, 160}, {1, 40, 40}}), random);
  expect_exact(completed({1, 1, 2, 1, {1, 1, 700}, {}, {1, 1, 600}}), random);
}

TEST(CpuDense, NaNReachesOnlyWhatDependsOnIt) {
  std::mt19937 random(7);
  for (const DenseShape& shape :
       {image(2, 4, 6, 2, 5, 3), image(1, 5, 5, 5, 6, 3, 2), completed({1, 1, 2, 2, {1, 4, 5}, {}, {1, 3, 3}})}) {
    for (int cell = 0; cell < shape.input_cells(); ++cell) {
      Operands operands = draw(shape, small_integers, random);
      operands.input[cell] = kNaN;
      operands.output_grad[operands.output_grad.size() - 1 - cell % shape.output_cells()] = kNaN;
      expect_exact(shape, operands, random);
    }
  }
}

TEST(CpuDense, ThreadsChangeNoBit) {
  std::mt19937 random(8);
  for (const DenseShape& shape : {image(1, 70, 100, 1, 9, 3, 2), image(5, 3, 5, 1, 70, 3), image(3, 40, 40, 40, 12, 3),
                                  image(1, 120, 80, 1, 16, 3), image(2, 48, 48, 48, 19, 3)}) {
    const Operands operands = draw(shape, uniform_reals, random);
    for (const unsigned layouts : {0U, unsigned{kAll}}) {
      const Results serial = run(shape, operands, DType::kFloat32, layouts);
      for (const int threads : {2, 7}) {
        expect_rounded(DType::kFloat32, run(shape, operands, DType::kFloat32, layouts, {}, with_threads(threads)),
                       serial);
      }
    }
  }
}

TEST(CpuDense, EpilogueFollowsTheWholeSum) {
  std::mt19937 random(12);
  const DenseShape shape = image(1, 135, 80, 1, 12, 3);
  const Operands operands = draw(shape, small_integers, random);
  Values expected = expect(shape, operands).output;
  for (std::size_t i = 0; i < expected.size(); ++i) expected[i] = std::max(expected[i] + operands.output_grad[i], 0.0);
  const Shape outputs{1, shape.output_channels, shape.output_cells()};
  for (const bool channels_last : {false, true}) {
    const Dense input(DType::kFloat32, {1, shape.input_channels, shape.input_cells()}, channels_last, operands.input);
    const Dense output(DType::kFloat32, outputs, channels_last);
    const Dense residual(DType::kFloat32, outputs, channels_last, operands.output_grad);
    const Tensor weight(DType::kFloat32, {std::ssize(operands.weight)}, operands.weight);
    const Tensor bias(DType::kFloat32, {shape.output_channels}, operands.bias);
    detail::DenseCall call{{}, shape, input.array(), {weight.view().data}, output.array(), bias.view().data};
    call.epilogue = {View{residual.array().data, DType::kFloat32, Device::cpu(), outputs}, Activation::kRelu};
    detail::run({}, Device::cpu(), detail::DenseConv{call});
    EXPECT_TRUE(all_equal(output.values(), expected));
  }
}

TEST(CpuDense, WorkspaceDoesNotGrowWithTheCells) {
  std::mt19937 random(9);
  std::size_t largest = 0;
  Context context;
  context.allocator = [&](std::size_t bytes, Device /*device*/) {
    largest = std::max(largest, bytes);
    return Buffer(std::aligned_alloc(64, (bytes + 63) / 64 * 64), std::free);
  };
  const DenseShape shape = image(1, 2, 2, 1, 400, 5);
  run(shape, draw(shape, small_integers, random), DType::kFloat32, 0, {}, context);
  EXPECT_GT(largest, 0);
  EXPECT_LT(largest, shape.input_cells());
}

TEST(CpuDense, ReadsBeyondTwoBillionElements) {
  // The stride skips all but two cells of each channel.
  constexpr int kCells = (1 << 30) + 1;
  const DenseShape shape = completed({1, 1, 4, 1, {1, 1, kCells}, {}, {1, 1, 1}, {1, 1, kCells - 1}});
  for (const bool channels_last : {false, true}) {
    const Reserved<float> input(std::int64_t{4} * kCells);
    for (std::int64_t channel = 0; channel < 4; ++channel) {
      input[channels_last ? std::int64_t{4} * (kCells - 1) + channel : channel * kCells + kCells - 1] = 1 + channel;
    }
    const Tensor weight(DType::kFloat32, {4}, {1, 10, 100, 1000}), output(DType::kFloat32, {2});
    const detail::DenseCall call{{}, shape, {&input[0], channels_last}, {weight.view().data}, {output.view().data}};
    detail::run({}, Device::cpu(), detail::DenseConv{call});
    EXPECT_TRUE(all_equal(output.values(), {0, 4321}));
    detail::run({}, Device::cpu(), detail::DenseConvBackward{call, {{}, call.weight}});
    EXPECT_TRUE(all_equal(weight.values(), {4321, 2 * 4321, 3 * 4321, 4 * 4321}));
  }
}

TEST(CpuDense, NamesTheKernelThatRuns) {
  const std::vector<std::string> names = kernel_names(Device::cpu());
  detail::DenseCall call;
  EXPECT_EQ(detail::run({}, Device::cpu(), detail::DenseKernelName{call}), names.front());
  call.method.kernel = "base";
  EXPECT_EQ(detail::run({}, Device::cpu(), detail::DenseKernelName{call}), "baseline");
}

}  // namespace
}  // namespace tapconv::test
