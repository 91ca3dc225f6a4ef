// Bad arguments are refused with a message that names the cause.

#include <limits>

#include "support.h"

namespace tapconv::test {
namespace {

View reshaped(View view, const Shape& shape) {
  view.shape = shape;
  return view;
}
View retyped(View view, DType dtype) {
  view.dtype = dtype;
  return view;
}
View moved(View view, void* data) {
  view.data = data;
  return view;
}
View on_gpu(View view) {
  view.device = Device::cuda(1);
  return view;
}

TEST(Shape, HoldsAtMostSixExtents) {
  EXPECT_EQ(to_string(Shape{}), "[]");
  EXPECT_EQ(to_string(Shape{1, 2, 3, 4, 5, 6}), "[1, 2, 3, 4, 5, 6]");
  EXPECT_TRUE(refuses([] { Shape{1, 2, 3, 4, 5, 6, 7}; }, "at most 6 axes, not 7"));
}

TEST(Shape, VolumeSaturates) {
  EXPECT_EQ((Shape{2, 3, 4}.volume()), 24);
  EXPECT_EQ((Shape{kMaxCells, 4, 3}.volume()), std::numeric_limits<std::int64_t>::max());
  EXPECT_EQ((Shape{kMaxCells, 4, 0}.volume()), 0);
}

TEST(KernelNames, EndWithTheBaseline) { EXPECT_EQ(kernel_names(Device::cpu()).back(), "baseline"); }

std::int64_t check(DType dtype, const Values& coords, std::optional<std::int64_t> batch_size = {}) {
  return check_sites({}, {Tensor(dtype, {std::ssize(coords) / 3, 3}, coords).view(), {8, 4}}, batch_size);
}

TEST(CheckSites, ReturnsTheBatchSize) {
  EXPECT_EQ(check(DType::kInt32, {}), 0);
  EXPECT_EQ(check(DType::kInt32, {2, 7, 3, 0, 0, 0}), 3);
  EXPECT_EQ(check(DType::kInt64, {2, 7, 3, 0, 0, 0}, 5), 3);
}

TEST(CheckSites, NamesTheFirstBadRowAndItsAxis) {
  EXPECT_TRUE(refuses(
      [] {
        check(DType::kInt32, {0, 0, 0, 0, 1, 4, 0, 9, 0});
      },
      "coords row 1 is [0, 1, 4]: position 4 on axis 1 is outside the grid [8, 4]"));
  EXPECT_TRUE(refuses([] { check(DType::kInt32, {0, -1, 0}); }, "position -1 on axis 0"));
  EXPECT_TRUE(refuses([] { check(DType::kInt64, {0, 0x1p32, 0}); }, "position 4294967296 on axis 0"));
  EXPECT_TRUE(refuses([] { check(DType::kInt32, {-1, 0, 0}); }, "batch index -1 is negative"));
  EXPECT_TRUE(refuses([] { check(DType::kInt32, {2, 0, 0}, 2); }, "batch index 2 is not below the batch size 2"));
  EXPECT_TRUE(refuses([] { check(DType::kInt64, {0x1p31, 0, 0}); }, "limit on the batch size, 2147483648"));
}

TEST(CheckSites, RefusesBadGridsAndCoords) {
  const Tensor tensor(DType::kInt32, {1, 4}, {0, 0, 0, 0});
  const View coords = tensor.view();
  const auto with = [](const View& view, const Shape& grid, std::optional<std::int64_t> batch_size = {}) {
    return [=] { check_sites({}, {view, grid}, batch_size); };
  };
  EXPECT_TRUE(refuses(with(retyped(coords, DType::kFloat32), {8, 8, 8}), "int32 or int64, not float32"));
  EXPECT_TRUE(
      refuses(with(reshaped(coords, {4}), {8, 8, 8}), "coords must have shape [rows, 1 + dimensions], not [4]"));
  EXPECT_TRUE(refuses(with(reshaped(coords, {kMaxRows + 1, 4}), {8, 8, 8}), "rows, but the limit is"));
  EXPECT_TRUE(refuses(with(reshaped(coords, {-1, 4}), {8, 8, 8}), "negative extent"));
  EXPECT_TRUE(refuses(with(coords, {8, 8}), "the grid [8, 8] needs 3 columns"));
  EXPECT_TRUE(refuses(with(coords, {}), "1 to 4 axes"));
  EXPECT_TRUE(refuses(with(coords, {2, 2, 2, 2, 2}), "1 to 4 axes"));
  EXPECT_TRUE(refuses(with(coords, {8, 0, 8}), "extents must be between 1 and"));
  EXPECT_TRUE(refuses(with(coords, {8, kMaxExtent + 1, 8}), "extents must be between 1 and"));
  EXPECT_TRUE(refuses(with(coords, {kMaxExtent, kMaxExtent, 8}), "more cells than the limit"));
  EXPECT_TRUE(refuses(with(coords, {kMaxExtent, kMaxExtent, 1}, 5), "batch_size is 5, but the limit"));
  EXPECT_TRUE(refuses(with(coords, {8, 8, 8}, -1), "batch_size must not be negative"));
}

TEST(SubmanifoldMap, RefusesBadKernels) {
  const auto with = [](const Shape& kernel, const Shape& dilation) {
    return [=] { static_cast<void>(Wiring{{8, 8}, kernel, dilation, {0, 0, 0}}.map()); };
  };
  EXPECT_TRUE(refuses(with({3, 2}, {1, 1}), "odd on every axis, not [3, 2]"));
  EXPECT_TRUE(refuses(with({3, -1}, {1, 1}), "positive and odd"));
  EXPECT_TRUE(refuses(with({3}, {1, 1}), "the kernel [3] must have as many axes as the grid [8, 8]"));
  EXPECT_TRUE(refuses(with({3, 3}, {1}), "the dilation [1] must have as many axes"));
  EXPECT_TRUE(refuses(with({3, 3}, {1, 0}), "dilation must be positive"));
  EXPECT_TRUE(refuses(with({183, 183}, {1, 1}), "more taps than the limit of 32768"));
  EXPECT_TRUE(refuses(with({3, 3}, {1, kMaxExtent / 2}), "spans more cells than the limit"));
  EXPECT_TRUE(refuses(with({3, 3}, {1, kMaxCells}), "spans more cells than the limit"));
  const Tensor wide(DType::kInt64, {1, 2}, {0, 0});
  EXPECT_TRUE(refuses([&] { submanifold_map({}, {wide.view(), {8}}, {3}, {1}); }, "needs int32 coords, not int64"));
}

TEST(OutputGrid, RefusesBadGeometry) {
  const auto with = [](const Geometry& geometry) { return [=] { output_grid({8, 8}, geometry); }; };
  const Shape ones{1, 1};
  const Shape zeros{0, 0};
  EXPECT_TRUE(refuses(with({{2, 0}, ones, zeros, ones}), "the kernel must be positive on every axis, not [2, 0]"));
  EXPECT_TRUE(refuses(with({ones, {2}, zeros, ones}), "the stride [2] must have as many axes as the grid [8, 8]"));
  EXPECT_TRUE(refuses(with({ones, ones, {}, ones}), "the padding [] must have as many axes"));
  EXPECT_TRUE(refuses(with({ones, {1, 0}, zeros, ones}), "the stride must be between 1 and"));
  EXPECT_TRUE(refuses(with({ones, {1, kMaxExtent + 1}, zeros, ones}), "the stride must be between 1 and"));
  EXPECT_TRUE(refuses(with({ones, ones, {0, -1}, ones}), "the padding must be between 0 and"));
  EXPECT_TRUE(refuses(with({ones, ones, {0, kMaxPadding + 1}, ones}), "the padding must be between 0 and"));
  EXPECT_NO_THROW(with({{3, 4}, {2, 2}, {1, 1}, {1, 3}})());
  EXPECT_TRUE(
      refuses(with({{3, 6}, {2, 2}, {1, 1}, {1, 2}}),
              "the kernel [3, 6] with dilation [1, 2] is larger than the grid [8, 8] with padding [1, 1] on axis 1"));
  EXPECT_TRUE(refuses(with({ones, ones, {0, 4}, ones, true}), "leaves nothing of the output grid on axis 1"));
  EXPECT_TRUE(refuses(with({ones, {1, kMaxExtent}, zeros, ones, true}), "the output grid's extents must be between"));
}

TEST(ConvMap, RefusesSitesThatDoNotFitTheGeometry) {
  const Wiring wiring{{{8}, {0, 1}}, {{3}, {0, 1}}, {{2}, {2}, {0}, {1}}};
  const auto with = [&](const Sites& output) {
    return [&, output] { conv_map({}, wiring.input.sites(), output, wiring.geometry); };
  };
  const View coords = wiring.output.sites().coords;
  EXPECT_TRUE(
      refuses(with({coords, {3}}), "the output grid is [3], but this geometry pairs the input grid [8] with [4]"));
  EXPECT_TRUE(refuses(with({on_gpu(coords), {4}}), "the output sites are on cuda:1, but the input sites are on cpu"));
  EXPECT_TRUE(refuses(with({retyped(coords, DType::kInt64), {4}}), "needs int32 coords, not int64"));
  EXPECT_TRUE(refuses([&] { static_cast<void>(wiring.transposed().map()); },
                      "the input grid is [3], but this geometry pairs the output grid [8] with [4]"));
}

TEST(ConvMap, RefusesWhatItCannotDo) {
  const Map map = Wiring{{{8}, {0, 1, 0, 2}}, {{4}, {0, 1}}, {{2}, {2}, {0}, {1}}}.map({}, {.reversible = false});
  const Tensor input(DType::kFloat32, {2, 1});
  const Tensor weight(DType::kFloat32, {1, 2, 1});
  const Tensor output(DType::kFloat32, {1, 1});
  EXPECT_NO_THROW(conv_grads({}, map, input.view(), {}, output.view(), {.weight = weight.view()}));
  EXPECT_TRUE(
      refuses([&] { conv_grads({}, map, {}, weight.view(), output.view(), {.input = input.view()}); }, "`reversible`"));
  EXPECT_TRUE(refuses([&] { static_cast<void>(map.transposed()); }, "`reversible`"));
  EXPECT_TRUE(refuses([&] { conv({}, map, output.view(), weight.view(), {}, input.view()); },
                      "input has 1 rows, but there are 2 input sites"));
  EXPECT_TRUE(refuses([&] { conv({}, map, input.view(), weight.view(), {}, input.view()); },
                      "output has 2 rows, but there are 1 output sites"));
}

/// A valid float16 layer from 4 channels to 6, whose views a test spoils one at a time.
class ConvArguments : public testing::Test {
 protected:
  [[nodiscard]] auto forward(const View& x, const View& w, const std::optional<View>& b, const View& y,
                             const ConvOptions& options = {}, const Epilogue& epilogue = {}) const {
    return [=, this] { conv({}, map, x, w, b, y, options, epilogue); };
  }

  const Map map = Wiring{{8}, {3}, {1}, {0, 1, 0, 2}}.map();
  const std::vector<Tensor> tensors{
      {DType::kFloat16, {2, 4}}, {DType::kFloat16, {6, 3, 4}}, {DType::kFloat16, {6}}, {DType::kFloat16, {2, 6}}};
  const View input = tensors[0].view();
  const View weight = tensors[1].view();
  const View bias = tensors[2].view();
  const View output = tensors[3].view();
};

TEST_F(ConvArguments, Shapes) {
  EXPECT_NO_THROW(forward(input, weight, bias, output)());
  EXPECT_TRUE(
      refuses(forward(reshaped(input, {8}), weight, bias, output), "input must have shape [rows, channels], not [8]"));
  EXPECT_TRUE(
      refuses(forward(reshaped(input, {1, 4}), weight, bias, output), "input has 1 rows, but there are 2 sites"));
  EXPECT_TRUE(refuses(forward(reshaped(input, {2, 0}), weight, bias, output), "between 1 and 1048576 channels, not 0"));
  EXPECT_TRUE(refuses(forward(reshaped(input, {2, 3}), weight, bias, output),
                      "input has 3 channels, but weight of shape [6, 3, 4] takes 4"));
  EXPECT_TRUE(refuses(forward(input, weight, bias, reshaped(output, {2, 5})),
                      "output has 5 channels, but weight of shape [6, 3, 4] gives 6"));
  EXPECT_TRUE(refuses(forward(input, reshaped(weight, {6, 1, 4}), bias, output), "with the kernel [3], not [6, 1, 4]"));
  EXPECT_TRUE(refuses(forward(input, reshaped(weight, {}), bias, output), "[C_out, *kernel, C_in / groups]"));
  EXPECT_TRUE(refuses(forward(input, weight, reshaped(bias, {4}), output), "bias must have shape [6]"));
}

TEST_F(ConvArguments, Groups) {
  EXPECT_NO_THROW(forward(input, reshaped(weight, {6, 3, 2}), bias, output, {.groups = 2})());
  EXPECT_TRUE(refuses(forward(input, weight, bias, output, {.groups = 0}), "groups must be positive, not 0"));
  EXPECT_TRUE(refuses(forward(input, weight, bias, output, {.groups = 2}), "takes 4 per group, and groups is 2"));
  EXPECT_TRUE(refuses(forward(input, weight, bias, output, {.groups = 3}),
                      "input has 4 channels, which do not divide into 3 groups"));
  EXPECT_TRUE(refuses(forward(input, reshaped(weight, {6, 3, 1}), bias, output, {.groups = 4}),
                      "output has 6 channels, which do not divide into 4 groups"));
}

TEST_F(ConvArguments, Transposing) {
  EXPECT_TRUE(refuses([&] { static_cast<void>(map.transposed()); }, "a submanifold map cannot be transposed"));
}

TEST_F(ConvArguments, FanIn) {
  const Map wide = Wiring{{8}, {1025}, {1}, {}}.map();
  const auto call = [&] {
    conv({}, wide, reshaped(input, {0, kMaxChannels}), reshaped(weight, {6, 1025, kMaxChannels}), {},
         reshaped(output, {0, 6}));
  };
  EXPECT_TRUE(refuses(call, "the limit on taps times channels is 1073741824"));
}

TEST_F(ConvArguments, DTypesAndDevices) {
  EXPECT_TRUE(refuses(forward(retyped(input, DType::kInt32), weight, bias, output), "or float64, not int32"));
  EXPECT_TRUE(refuses(forward(input, retyped(weight, DType::kFloat64), bias, output),
                      "weight is float64, but input is float16"));
  EXPECT_TRUE(refuses(forward(input, weight, retyped(bias, DType::kBFloat16), output), "bias is bfloat16"));
  EXPECT_TRUE(refuses(forward(input, weight, bias, retyped(output, DType::kBFloat16)), "output is bfloat16"));
  EXPECT_TRUE(refuses(forward(on_gpu(input), weight, bias, output), "input is on cuda:1, but the sites are on cpu"));
  EXPECT_TRUE(refuses(forward(input, on_gpu(weight), bias, output), "weight is on cuda:1, but input is on cpu"));
  EXPECT_TRUE(refuses(forward(input, weight, on_gpu(bias), output), "bias is on cuda:1"));
}

TEST_F(ConvArguments, Memory) {
  EXPECT_TRUE(
      refuses(forward(input, moved(weight, nullptr), bias, output), "weight has shape [6, 3, 4] but null data"));
  EXPECT_TRUE(
      refuses(forward(moved(input, input.as<char>() + 1), weight, bias, output), "input is not aligned to its 2-byte"));
  EXPECT_TRUE(refuses(forward(moved(input, output.data), weight, bias, output), "output overlaps input"));
  EXPECT_TRUE(refuses(forward(input, weight, bias, moved(output, weight.as<char>() + 100)), "output overlaps weight"));
  EXPECT_TRUE(refuses(forward(input, weight, moved(bias, output.data), output), "output overlaps bias"));

  const Tensor both(DType::kFloat16, {20});
  EXPECT_NO_THROW(
      forward(moved(input, both.view().data), weight, bias, moved(output, both.view().as<char>() + input.bytes()))());
}

TEST_F(ConvArguments, Options) {
  ConvOptions options{.kernel = "base"};
  EXPECT_NO_THROW(forward(input, weight, bias, output, options)());
  options.splits = -1;
  EXPECT_TRUE(refuses(forward(input, weight, bias, output, options), "splits must not be negative"));
  EXPECT_TRUE(
      refuses(forward(input, weight, bias, output, {.kernel = "sm90"}), "no kernel on cpu starts with \"sm90\""));
}

TEST_F(ConvArguments, Epilogues) {
  const Tensor tensor(DType::kFloat16, {2, 6});
  const View residual = tensor.view();
  const auto with = [&](const Epilogue& epilogue) { return forward(input, weight, bias, output, {}, epilogue); };
  EXPECT_NO_THROW(with({residual, Activation::kRelu})());
  EXPECT_TRUE(refuses(with({input}), "residual must have the output's shape [2, 6], not [2, 4]"));
  EXPECT_TRUE(refuses(with({retyped(residual, DType::kBFloat16)}), "residual is bfloat16, but output is float16"));
  EXPECT_TRUE(refuses(with({on_gpu(residual)}), "residual is on cuda:1"));
  EXPECT_TRUE(refuses(with({moved(residual, nullptr)}), "residual has shape [2, 6] but null data"));
  EXPECT_TRUE(refuses(with({output}), "output overlaps residual"));
}

TEST_F(ConvArguments, Gradients) {
  const std::vector<Tensor> room{{DType::kFloat16, {2, 4}}, {DType::kFloat32, {6, 3, 4}}, {DType::kFloat16, {6}}};
  const View dx = room[0].view();
  const View dw = room[1].view();
  const View db = room[2].view();
  const auto backward = [&](const ConvGrads& grads) {
    return [=, this] { conv_grads({}, map, input, weight, output, grads); };
  };
  EXPECT_NO_THROW(backward({dx, dw, db})());
  EXPECT_NO_THROW(backward({})());
  EXPECT_TRUE(refuses([&] { conv_grads({}, map, input, {}, output, {.input = dx}); }, "needs the weight"));
  EXPECT_TRUE(refuses([&] { conv_grads({}, map, {}, weight, output, {.weight = dw}); }, "needs the input"));
  EXPECT_TRUE(refuses([&] { conv_grads({}, map, {}, {}, reshaped(output, {1, 6}), {.bias = db}); }, "has 1 rows"));
  EXPECT_TRUE(refuses(
      [&] {
        conv_grads({}, map, reshaped(input, {2, 2}), weight, output, {dx, reshaped(dw, {6, 3, 2})});
      },
      "input_grad has shape [2, 4], but input has [2, 2]"));
  EXPECT_TRUE(refuses(backward({.input = reshaped(dx, {2, 3})}), "input_grad has 3 channels"));
  EXPECT_TRUE(
      refuses(backward({.weight = retyped(dw, DType::kFloat64)}), "weight_grad is float64, but input is float16"));
  EXPECT_TRUE(refuses(backward({.bias = reshaped(db, {4})}), "bias_grad must have shape [6]"));
  EXPECT_TRUE(refuses(backward({.input = moved(dx, output.data)}), "input_grad overlaps output_grad"));
  EXPECT_TRUE(refuses(backward({input, dw}), "input_grad overlaps input"));
  EXPECT_TRUE(refuses(backward({dx, weight}), "weight_grad overlaps weight"));
  EXPECT_TRUE(refuses(backward({dx, dw, moved(db, dw.data)}), "weight_grad overlaps bias_grad"));
  EXPECT_TRUE(refuses([&] { conv_bias_grad({}, output, reshaped(bias, {1, 6})); }, "bias_grad must have shape [6]"));
  EXPECT_TRUE(refuses([&] { conv_bias_grad({}, output, moved(bias, output.data)); }, "bias_grad overlaps output_grad"));
}

}  // namespace
}  // namespace tapconv::test
