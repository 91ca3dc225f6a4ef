// The CPU's tiled matrix product, for every instruction set and dtype, against float64.

#include <array>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

#include "core/jobs.h"
#include "reserved.h"
#include "support.h"

namespace tapconv::test {
namespace {

using Extents = std::vector<int>;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

int total(const Extents& extents) { return std::reduce(extents.begin(), extents.end()); }

/// A row-major matrix cut into tiles, each row-major, column-major or neither, with NaN in the gaps.
class Tiles {
 public:
  Tiles(DType dtype, const Extents& heights, const Extents& widths, const Values& values, std::mt19937& random)
      : places_(values.size()), memory_(dtype, {0}) {
    const int columns = total(widths);
    std::vector<std::int64_t> starts{0};
    for (int top = 0; const int height : heights) {
      for (int left = 0; const int width : widths) {
        const int step = random() % 4 == 0 ? 2 : 1, gap = static_cast<int>(random() % 3);
        const detail::Strided tile = random() % 2 == 0 ? detail::Strided{nullptr, width * step + gap, step}
                                                       : detail::Strided{nullptr, step, height * step + gap};
        std::int64_t place = 0;
        for (int i = 0; i < height * width; ++i) {
          place = starts.back() + i / width * tile.row_stride + i % width * tile.column_stride;
          places_[(top + i / width) * columns + left + i % width] = place;
        }
        tiles_.push_back(tile);
        starts.push_back(place + 2);
        left += width;
      }
      top += height;
    }
    Values spread(starts.back(), kNaN);
    for (std::size_t i = 0; i < values.size(); ++i) spread[places_[i]] = values[i];
    memory_ = Tensor(dtype, {starts.back()}, spread);
    for (std::size_t i = 0; i < tiles_.size(); ++i)
      tiles_[i].data = memory_.view().as<std::byte>() + starts[i] * size_of(dtype);
  }

  [[nodiscard]] std::span<const detail::Strided> tiles() const { return tiles_; }

  /// Also checks that the gaps are untouched.
  [[nodiscard]] Values values() const {
    Values spread = memory_.values(), values;
    for (const std::int64_t place : places_) values.push_back(std::exchange(spread[place], kNaN));
    EXPECT_TRUE(all_equal(spread, Values(spread.size(), kNaN)));
    return values;
  }

 private:
  std::vector<std::int64_t> places_;
  std::vector<detail::Strided> tiles_;
  Tensor memory_;
};

struct Product {
  Extents heights, widths, depths;

  [[nodiscard]] Values expect(const Values& a, const Values& b) const {
    const int rows = total(heights), columns = total(widths), depth = total(depths);
    Values c(rows * columns);
    for (int i = 0; i < rows * columns; ++i) {
      for (int step = 0; step < depth; ++step) c[i] += a[i / columns * depth + step] * b[step * columns + i % columns];
    }
    return c;
  }

  [[nodiscard]] Values run(const Values& a, const Values& b, DType dtype, std::mt19937& random,
                           std::string_view kernel = {}, const Context& context = {}) const {
    const Tiles left(dtype, heights, depths, a, random), right(dtype, depths, widths, b, random);
    const Tiles result(dtype, heights, widths, Values(total(heights) * total(widths), kNaN), random);
    detail::run(context, Device::cpu(),
                detail::TiledMatmul{{{dtype, Device::cpu(), false, kernel},
                                     heights,
                                     widths,
                                     depths,
                                     left.tiles(),
                                     right.tiles(),
                                     result.tiles()}});
    return result.values();
  }

  /// Sums of small integers are exact in float32, so each result must be the true one, rounded once.
  void expect_exact(std::mt19937& random) const {
    const Values a = small_integers(total(heights) * total(depths), random);
    const Values b = small_integers(total(depths) * total(widths), random);
    const Values exact = expect(a, b);
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
      Values rounded = exact;
      for (double& value : rounded) value = round_to(dtype, value);
      for (const std::string& kernel : kernel_names(Device::cpu())) {
        EXPECT_TRUE(all_equal(run(a, b, dtype, random, kernel), rounded)) << kernel << " " << to_string(dtype);
      }
    }
  }
};

TEST(CpuTiled, RaggedGridsWithAnyStrides) {
  std::mt19937 random(1);
  const auto extents = [&] {
    Extents list(1 + random() % 3);
    for (int& extent : list) extent = 1 + static_cast<int>(random() % 36);
    return list;
  };
  for (int trial = 0; trial < 20; ++trial) Product{extents(), extents(), extents()}.expect_exact(random);
}

TEST(CpuTiled, TilesBeyondOneBlock) {
  std::mt19937 random(2);
  Product{{1100, 3}, {9}, {7}}.expect_exact(random);
  Product{{7}, {2, 601}, {9}}.expect_exact(random);
  Product{{7}, {19}, {700, 1}}.expect_exact(random);
}

TEST(CpuTiled, NoDepthGivesZeros) {
  std::mt19937 random(3);
  Product{{3, 40}, {17, 2}, {}}.expect_exact(random);
}

TEST(CpuTiled, ThreadsChangeNoBit) {
  std::mt19937 random(4);
  const Product product{{200}, {150, 20}, {300}};
  const Values a = uniform_reals(200 * 300, random), b = uniform_reals(300 * 170, random);
  const Values serial = product.run(a, b, DType::kFloat32, random);
  for (const int threads : {2, 7}) {
    EXPECT_TRUE(all_equal(product.run(a, b, DType::kFloat32, random, {}, with_threads(threads)), serial));
  }
}

TEST(CpuTiled, StridesOfZeroAndBeyondTwoBillion) {
  constexpr std::int64_t kFar = std::int64_t{1} << 31;
  const Reserved<float> memory(kFar + 4);
  memory[0] = 1, memory[1] = 2, memory[kFar] = 3, memory[kFar + 1] = 4;
  float ten = 10;
  const std::array extents{2};
  const std::array<detail::Strided, 1> a{{{&memory[0], kFar, 1}}}, b{{{&ten, 0, 0}}}, c{{{&memory[2], 1, kFar}}};
  detail::run({}, Device::cpu(), detail::TiledMatmul{{{}, extents, extents, extents, a, b, c}});
  EXPECT_TRUE(all_equal({memory[2], memory[3], memory[kFar + 2], memory[kFar + 3]}, {30, 70, 30, 70}));
}

}  // namespace
}  // namespace tapconv::test
