// Host arrays, random geometry and a float64 reference. None of it shares code with the library.
#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

#include "tapconv/tapconv.h"

namespace tapconv::test {

using Values = std::vector<double>;

/// The nearest value of a floating `dtype`, ties to even.
double round_to(DType dtype, double value);

/// An array on the CPU. It starts one element into its memory, so it is aligned no better than the library may assume.
class Tensor {
 public:
  /// Filled with NaN, or -1, to expose elements that a result leaves unwritten.
  Tensor(DType dtype, const Shape& shape);
  /// `values` are rounded to `dtype`.
  Tensor(DType dtype, const Shape& shape, const Values& values);

  [[nodiscard]] View view() const;
  [[nodiscard]] Values values() const;
  [[nodiscard]] const std::vector<std::byte>& bytes() const { return bytes_; }

 private:
  DType dtype_;
  Shape shape_;
  std::vector<std::byte> bytes_;
};

Values values_of(const View& view);
Values small_integers(std::int64_t count, std::mt19937& random);
Values uniform_reals(std::int64_t count, std::mt19937& random);

/// Sites on the host.
struct Cloud {
  Shape grid;
  std::vector<std::int32_t> coords;

  [[nodiscard]] std::int64_t rows() const { return std::ssize(coords) / (1 + grid.rank()); }
  [[nodiscard]] Sites sites() const;
};

/// The input row for each [output row, tap], or -1.
using Table = std::vector<std::int64_t>;

/// What a map is built from.
struct Wiring {
  Cloud input, output;
  Geometry geometry;
  bool submanifold = false;

  Wiring(Cloud from, Cloud to, const Geometry& rule) : input(std::move(from)), output(std::move(to)), geometry(rule) {}
  /// Submanifold.
  Wiring(const Shape& grid, const Shape& kernel, const Shape& dilation, const std::vector<std::int32_t>& coords);

  [[nodiscard]] Wiring transposed() const;
  [[nodiscard]] Map map(const Context& context = {}, const MapOptions& options = {}) const;
  /// Rows outside their grid have no taps, but for a submanifold's centre.
  [[nodiscard]] Table reference_table() const;
};

enum class Repeats : std::uint8_t { kNone, kAllowed };

/// Coordinates in random order, over two samples. Choose a small grid, so that rows have neighbours.
std::vector<std::int32_t> random_coords(const Shape& grid, std::int64_t rows, Repeats repeats, std::mt19937& random);

/// Any kernel, stride, padding and dilation, untransposed, between random sites that fill about half of small grids.
/// The fine grid may have cells left over that no tap reaches.
Wiring random_wiring(int dimensions, Repeats input_repeats, Repeats output_repeats, std::mt19937& random);

struct Operands {
  Values input, weight, bias, output_grad;
};

struct Results {
  Values output, input_grad, weight_grad, bias_grad;
};

/// All four passes, straight from their definition.
Results reference(const Wiring& wiring, std::int64_t in_channels, std::int64_t out_channels, int groups,
                  const Operands& operands);

/// Compares element by element, and names the first that differs by more than `tolerance(index)`. NaN matches NaN.
testing::AssertionResult all_close(const Values& actual, const Values& expected,
                                   const std::function<double(std::size_t)>& tolerance);
testing::AssertionResult all_equal(const Values& actual, const Values& expected);

/// Succeeds if `call` throws `std::invalid_argument` with `text` in its message.
testing::AssertionResult refuses(const std::function<void()>& call, std::string_view text);

Context with_threads(int threads);

}  // namespace tapconv::test
