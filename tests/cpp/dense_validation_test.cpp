// What the core makes of dense and tiled arguments before a back end sees them.

#include <array>
#include <set>

#include "core/dense_shape.h"
#include "support.h"

namespace tapconv::test {
namespace {

using detail::DenseAxes;

TEST(DenseShape, FewerDimensionsTakeTheLastAxes) {
  const DenseGeometry geometry{
      .stride = {2, 1}, .padding = {1, 0}, .far_padding = {1, 2}, .dilation = {1, 3}, .groups = 2};
  const auto [output, shape] = detail::dense_layer({5, 4, 9, 8}, {6, 2, 3, 2}, geometry);
  EXPECT_EQ(output, (Shape{5, 6, 5, 7}));
  EXPECT_EQ(shape.input, (DenseAxes{1, 9, 8}));
  EXPECT_EQ(shape.output, (DenseAxes{1, 5, 7}));
  EXPECT_EQ(shape.kernel, (DenseAxes{1, 3, 2}));
  EXPECT_EQ(shape.stride, (DenseAxes{1, 2, 1}));
  EXPECT_EQ(shape.padding, (DenseAxes{0, 1, 0}));
  EXPECT_EQ(shape.dilation, (DenseAxes{1, 1, 3}));
}

TEST(DenseShape, StepsThatAreNeverTakenAreCutShort) {
  const auto [output, shape] =
      detail::dense_layer({1, 1, 7}, {1, 1, 1}, {.stride = {kMaxExtent}, .dilation = {kMaxExtent}});
  EXPECT_EQ(output, (Shape{1, 1, 1}));
  EXPECT_EQ(shape.stride[2], 7);
  EXPECT_EQ(shape.dilation[2], 1);
}

TEST(DenseShape, IsRefusedPastEachLimit) {
  const auto refused = [](const Shape& input, const Shape& weight, const DenseGeometry& geometry, const char* text) {
    return refuses([&] { dense_output_shape(input, weight, geometry); }, text);
  };
  EXPECT_EQ(dense_output_shape({1, 8, kMaxRows}, {8, 8, 1}, {}), (Shape{1, 8, kMaxRows}));
  EXPECT_TRUE(refused({1, 8, kMaxRows}, {8, 8, 1}, {.far_padding = {1}}, "the limit on all their cells"));
  EXPECT_TRUE(refused({1 << 11, 8, 1 << 10, 1 << 10}, {8, 8, 1, 1}, {}, "the limit on all their cells"));
  EXPECT_TRUE(refused({1, 8, kMaxCells}, {8, 8, 1}, {}, "the limit on cells"));
  EXPECT_TRUE(refused({1, 8, 4}, {kMaxChannels + 1, 8, 1}, {}, "output channels, but the limit"));
  EXPECT_TRUE(refused({1, 8, kMaxExtent}, {8, 8, kMaxTaps + 1}, {}, "the limit on taps is"));
  EXPECT_TRUE(refused({1, kMaxChannels, 2048}, {8, kMaxChannels, 2048}, {}, "taps times channels"));
  EXPECT_TRUE(refused({1, 8, kMaxExtent}, {8, 8, 2}, {.dilation = {detail::kMaxDenseSpan}}, "their product"));
  EXPECT_TRUE(refused({1, 8, 4}, {8, 8, 1}, {.stride = {1, 1}}, "stride must have one entry for each"));
  EXPECT_TRUE(refused({1, 8, 4}, {8, 8, 1}, {.padding = {-1}}, "padding must be between 0 and"));
  EXPECT_TRUE(refused({1, 8, 2, 2, 2, 2}, {8, 8, 1, 1, 1, 1}, {}, "1 to 3 spatial axes"));
}

class DenseConv : public testing::Test {
 protected:
  const Tensor input_{DType::kFloat32, {1, 2, 3}, {1, 2, 3, 4, 5, 6}};
  const Tensor weight_{DType::kFloat32, {1, 2, 2}, {1000, 100, 10, 1}};
  const Tensor output_{DType::kFloat32, {1, 1, 2}};
};

TEST_F(DenseConv, ReadsEachArrayInItsOwnLayout) {
  dense_conv({}, {input_.view()}, {weight_.view()}, {}, {output_.view()});
  EXPECT_EQ(output_.values(), (Values{1245, 2356}));
  dense_conv({}, {input_.view(), Layout::kChannelsLast}, {weight_.view()}, {}, {output_.view()});
  EXPECT_EQ(output_.values(), (Values{1324, 3546}));
  dense_conv({}, {input_.view()}, {weight_.view(), Layout::kChannelsLast}, {}, {output_.view()});
  EXPECT_EQ(output_.values(), (Values{1425, 2536}));
}

TEST_F(DenseConv, RefusesAnOutputOfTheWrongShapeOrPlace) {
  const auto run = [&](const View& output) { dense_conv({}, {input_.view()}, {weight_.view()}, {}, {output}); };
  View output = output_.view();
  EXPECT_TRUE(refuses([&] { run(weight_.view()); }, "output must have shape [1, 1, 2], not [1, 2, 2]"));
  output.data = input_.view().as<float>() + 4;
  EXPECT_TRUE(refuses([&] { run(output); }, "output overlaps input"));
  output.data = nullptr;
  EXPECT_TRUE(refuses([&] { run(output); }, "null data"));
}

TEST_F(DenseConv, EachGradientNeedsTheOtherOperand) {
  const DenseView input{input_.view()}, weight{weight_.view()}, output{output_.view()};
  EXPECT_TRUE(refuses([&] { dense_conv_grads({}, input, {}, output, {.input = input}); }, "needs the weight"));
  EXPECT_TRUE(refuses([&] { dense_conv_grads({}, {}, weight, output, {.weight = weight}); }, "needs the input"));
  EXPECT_TRUE(refuses([&] { dense_conv_grads({}, input, weight, output, {.input = weight}); }, "input_grad must have"));
  EXPECT_TRUE(refuses([&] { dense_conv_grads({}, input, weight, output, {.input = input}); }, "input_grad overlaps"));
}

MatrixView matrix(float* data, std::int64_t rows, std::int64_t columns, std::int64_t row_stride,
                  std::int64_t column_stride) {
  return {data, DType::kFloat32, Device::cpu(), rows, columns, row_stride, column_stride};
}

std::set<float*> elements_of(const MatrixView& tile) {
  std::set<float*> elements;
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    for (std::int64_t column = 0; column < tile.columns; ++column) {
      elements.insert(static_cast<float*>(tile.data) + row * tile.row_stride + column * tile.column_stride);
    }
  }
  return elements;
}

/// Whether these are refused as the tiles of one row of a product.
bool refused_as_results(const std::vector<MatrixView>& results) {
  float one = 1;
  TileGrid b(1);
  for (const MatrixView& result : results) b[0].push_back(matrix(&one, 1, result.columns, 0, 0));
  return refuses([&] { tiled_matmul({}, {{matrix(&one, results[0].rows, 1, 0, 0)}}, b, {results}); }, "out[0][");
}

TEST(TiledMatmul, RefusesExactlyTheResultsThatOverlapThemselves) {
  std::array<float, 64> memory{};
  std::mt19937 random(0);
  for (int trial = 0; trial < 2000; ++trial) {
    const MatrixView tile = matrix(memory.data(), 1 + random() % 4, 1 + random() % 4, random() % 7, random() % 7);
    EXPECT_EQ(refused_as_results({tile}), std::ssize(elements_of(tile)) < tile.rows * tile.columns) << trial;
  }
}

TEST(TiledMatmul, RefusesExactlyTheBlocksOfOneMatrixThatOverlap) {
  constexpr int kSide = 6;
  std::array<float, kSide * kSide> memory{};
  std::mt19937 random(0);
  for (int trial = 0; trial < 4000; ++trial) {
    const int rows = 1 + random() % 4, row_stride = trial % 2 == 0 ? kSide : 1, column_stride = kSide / row_stride;
    const auto block = [&] {
      const int columns = 1 + random() % 4;
      const int row = random() % (kSide - rows + 1), column = random() % (kSide - columns + 1);
      return matrix(&memory[row * row_stride + column * column_stride], rows, columns, row_stride, column_stride);
    };
    const MatrixView first = block(), second = block();
    std::set<float*> shared = elements_of(second);
    elements_of(first).merge(shared);  // That leaves behind those that both have.
    EXPECT_EQ(refused_as_results({first, second}), !shared.empty()) << trial;
  }
}

TEST(TiledMatmul, RefusesTilesThatCannotBeAddressed) {
  float value = 0;
  const MatrixView good = matrix(&value, 1, 1, 1, 1);
  const auto refused = [&](const MatrixView& a, const char* text) {
    return refuses([&] { tiled_matmul({}, {{a}, {a}}, {{good}}, {{good}, {good}}); }, text);
  };
  EXPECT_TRUE(refused(matrix(nullptr, 1, 1, 1, 1), "a[0][0] has null data"));
  EXPECT_TRUE(refused(matrix(&value, -1, 1, 1, 1), "a[0][0] has a negative extent"));
  EXPECT_TRUE(refused(matrix(&value, 1, 1, -1, 1), "a[0][0] has a negative stride"));
  EXPECT_TRUE(refused(matrix(&value, kMaxRows, 1, 0, 0), "the tiles up to a[1][0] have more than the limit"));
}

}  // namespace
}  // namespace tapconv::test
