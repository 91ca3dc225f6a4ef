#include "support.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <stdexcept>

namespace tapconv::test {
namespace {

/// A 16-bit floating format, worked by arithmetic where the library works by bits.
struct Format {
  int fraction_bits;
  int bias;

  explicit Format(DType dtype)
      : fraction_bits(dtype == DType::kFloat16 ? 10 : 7), bias(dtype == DType::kFloat16 ? 15 : 127) {}

  [[nodiscard]] int infinity() const { return (2 * bias + 1) << fraction_bits; }

  [[nodiscard]] std::uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const double magnitude = std::min(std::abs(value), std::ldexp(1.0, bias + 1));
    const int exponent = magnitude == 0 ? 1 - bias : std::max(std::ilogb(magnitude), 1 - bias);
    const auto units = static_cast<int>(std::nearbyint(std::ldexp(magnitude, fraction_bits - exponent)));
    return (std::signbit(value) ? 0x8000 : 0) + ((exponent + bias - 1) << fraction_bits) + units;
  }

  [[nodiscard]] double decode(std::uint16_t bits) const {
    const int magnitude = bits & 0x7fff;
    if (magnitude > infinity()) return std::numeric_limits<double>::quiet_NaN();
    const int field = std::max(magnitude >> fraction_bits, 1);
    const int units = magnitude - ((field - 1) << fraction_bits);
    const double value = magnitude == infinity() ? HUGE_VAL : std::ldexp(units, field - bias - fraction_bits);
    return bits == magnitude ? value : -value;
  }
};

/// Calls `body(pointer)` with the view's data as its own type, or as bits if that has 16.
template <class Body>
void with_data(const View& view, const Body& body) {
  switch (view.dtype) {
    case DType::kFloat16:
    case DType::kBFloat16:
      return body(view.as<std::uint16_t>());
    case DType::kFloat32:
      return body(view.as<float>());
    case DType::kFloat64:
      return body(view.as<double>());
    case DType::kInt32:
      return body(view.as<std::int32_t>());
    case DType::kInt64:
      return body(view.as<std::int64_t>());
  }
}

}  // namespace

double round_to(DType dtype, double value) {
  if (size_of(dtype) == 2) return Format(dtype).decode(Format(dtype).encode(value));
  return dtype == DType::kFloat32 ? static_cast<float>(value) : value;
}

Tensor::Tensor(DType dtype, const Shape& shape)
    : dtype_(dtype), shape_(shape), bytes_((shape.volume() + 1) * size_of(dtype), std::byte{0xff}) {}

Tensor::Tensor(DType dtype, const Shape& shape, const Values& values) : Tensor(dtype, shape) {
  if (std::ssize(values) != shape.volume()) throw std::logic_error("the values do not fill " + to_string(shape));
  with_data(view(), [&]<class T>(T* data) {
    for (const double value : values) *data++ = sizeof(T) == 2 ? Format(dtype).encode(value) : static_cast<T>(value);
  });
}

View Tensor::view() const {
  return {const_cast<std::byte*>(bytes_.data()) + size_of(dtype_), dtype_, Device::cpu(), shape_};
}

Values Tensor::values() const { return values_of(view()); }

Values values_of(const View& view) {
  Values values(view.shape.volume());
  with_data(view, [&]<class T>(const T* data) {
    for (double& value : values) {
      value =
          sizeof(T) == 2 ? Format(view.dtype).decode(static_cast<std::uint16_t>(*data)) : static_cast<double>(*data);
      ++data;
    }
  });
  return values;
}

Values small_integers(std::int64_t count, std::mt19937& random) {
  Values values(count);
  for (double& value : values) value = static_cast<double>(random() % 7) - 3;
  return values;
}

Values uniform_reals(std::int64_t count, std::mt19937& random) {
  Values values(count);
  for (double& value : values) value = std::uniform_real_distribution(-1.0, 1.0)(random);
  return values;
}

Map Geometry::map(const Context& context) const {
  const View view{const_cast<std::int32_t*>(coords.data()), DType::kInt32, Device::cpu(), {rows(), 1 + grid.rank()}};
  return submanifold_map(context, {view, grid}, kernel, dilation);
}

std::vector<std::int64_t> Geometry::reference_table() const {
  using Site = std::vector<std::int64_t>;
  const int width = 1 + grid.rank();
  const auto site_of = [&](std::int64_t row) {
    return Site(coords.begin() + row * width, coords.begin() + (row + 1) * width);
  };
  const auto is_inside = [&](const Site& site) {
    return site[0] >= 0 && std::equal(grid.begin(), grid.end(), site.begin() + 1,
                                      [](std::int64_t extent, std::int64_t at) { return at >= 0 && at < extent; });
  };
  std::map<Site, std::int64_t> lowest;
  for (std::int64_t row = 0; row < rows(); ++row) {
    if (is_inside(site_of(row))) lowest.emplace(site_of(row), row);
  }

  const std::int64_t taps = kernel.volume();
  std::vector<std::int64_t> table(rows() * taps, -1);
  for (std::int64_t row = 0; row < rows(); ++row) {
    for (std::int64_t tap = 0; tap < taps && is_inside(site_of(row)); ++tap) {
      Site site = site_of(row);
      std::int64_t rest = tap;
      for (int axis = grid.rank() - 1; axis >= 0; rest /= kernel[axis--]) {
        site[1 + axis] += (rest % kernel[axis] - kernel[axis] / 2) * dilation[axis];
      }
      if (const auto found = lowest.find(site); found != lowest.end()) table[row * taps + tap] = found->second;
    }
    table[row * taps + taps / 2] = row;
  }
  return table;
}

std::vector<std::int32_t> random_coords(const Shape& grid, std::int64_t rows, Repeats repeats, std::mt19937& random) {
  std::set<std::vector<std::int32_t>> seen;
  std::vector<std::int32_t> coords;
  while (std::ssize(coords) < rows * (1 + grid.rank())) {
    std::vector<std::int32_t> site{static_cast<std::int32_t>(random() % 2)};
    for (const std::int64_t extent : grid) site.push_back(static_cast<std::int32_t>(random() % extent));
    if (seen.insert(site).second || repeats == Repeats::kAllowed) coords.insert(coords.end(), site.begin(), site.end());
  }
  return coords;
}

Results reference(const Geometry& geometry, std::int64_t in_channels, std::int64_t out_channels,
                  const Operands& operands) {
  const std::vector<std::int64_t> table = geometry.reference_table();
  const std::int64_t taps = geometry.kernel.volume();
  Results results{Values(operands.output_grad.size()), Values(operands.input.size()), Values(operands.weight.size()),
                  Values(operands.bias.size())};
  for (std::int64_t row = 0; row < geometry.rows(); ++row) {
    for (std::int64_t out = 0; out < out_channels; ++out) {
      const double grad = operands.output_grad[row * out_channels + out];
      double sum = operands.bias[out];
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t source = table[row * taps + tap];
        if (source < 0) continue;
        for (std::int64_t in = 0; in < in_channels; ++in) {
          const std::int64_t x = source * in_channels + in;
          const std::int64_t w = (out * taps + tap) * in_channels + in;
          sum += operands.input[x] * operands.weight[w];
          results.input_grad[x] += grad * operands.weight[w];
          results.weight_grad[w] += grad * operands.input[x];
        }
      }
      results.output[row * out_channels + out] = sum;
      results.bias_grad[out] += grad;
    }
  }
  return results;
}

testing::AssertionResult all_close(const Values& actual, const Values& expected,
                                   const std::function<double(std::size_t)>& tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " elements, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (actual[i] == expected[i] || (std::isnan(actual[i]) && std::isnan(expected[i]))) continue;
    if (std::abs(actual[i] - expected[i]) <= tolerance(i)) continue;
    return testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not " << expected[i];
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult all_equal(const Values& actual, const Values& expected) {
  return all_close(actual, expected, [](std::size_t /*index*/) { return 0.0; });
}

testing::AssertionResult refuses(const std::function<void()>& call, std::string_view text) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    if (std::string_view(error.what()).find(text) != std::string_view::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

Context with_threads(int threads) {
  Context context;
  context.threads = threads;
  return context;
}

}  // namespace tapconv::test
