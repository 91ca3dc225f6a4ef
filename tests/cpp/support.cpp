#include "support.h"

#include <algorithm>
#include <array>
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

using Site = std::vector<std::int64_t>;

/// The rows at each site inside the grid, lowest first.
std::map<Site, std::vector<std::int64_t>> rows_by_site(const Cloud& cloud) {
  const auto is_inside = [](std::int64_t extent, std::int64_t at) { return at >= 0 && at < extent; };
  const int width = 1 + cloud.grid.rank();
  std::map<Site, std::vector<std::int64_t>> rows;
  for (std::int64_t row = 0; row < cloud.rows(); ++row) {
    const Site site(cloud.coords.begin() + row * width, cloud.coords.begin() + (row + 1) * width);
    if (site[0] >= 0 && std::equal(cloud.grid.begin(), cloud.grid.end(), site.begin() + 1, is_inside)) {
      rows[site].push_back(row);
    }
  }
  return rows;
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

Sites Cloud::sites() const {
  return {{const_cast<std::int32_t*>(coords.data()), DType::kInt32, Device::cpu(), {rows(), 1 + grid.rank()}}, grid};
}

Wiring::Wiring(const Shape& grid, const Shape& kernel, const Shape& dilation, const std::vector<std::int32_t>& coords)
    : input{grid, coords}, output(input), submanifold(true) {
  std::vector<std::int64_t> padding(kernel.rank());
  for (int axis = 0; axis < kernel.rank(); ++axis) padding[axis] = kernel[axis] / 2 * dilation[axis];
  geometry = {kernel, Shape(std::vector<std::int64_t>(kernel.rank(), 1)), Shape(padding), dilation};
}

Wiring Wiring::transposed() const {
  Wiring wiring(output, input, geometry);
  wiring.geometry.transposed = !geometry.transposed;
  return wiring;
}

Map Wiring::map(const Context& context, const MapOptions& options) const {
  return submanifold ? submanifold_map(context, input.sites(), geometry.kernel, geometry.dilation, options)
                     : conv_map(context, input.sites(), output.sites(), geometry, options);
}

Table Wiring::reference_table() const {
  const auto& [kernel, stride, padding, dilation, backwards] = geometry;
  const auto fine = rows_by_site(backwards ? output : input);
  const std::int64_t taps = kernel.volume();
  Table table(output.rows() * taps, -1);
  for (const auto& [coarse_site, coarse_rows] : rows_by_site(backwards ? input : output)) {
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      Site site = coarse_site;
      std::int64_t rest = tap;
      for (int axis = kernel.rank() - 1; axis >= 0; rest /= kernel[axis--]) {
        site[1 + axis] = site[1 + axis] * stride[axis] - padding[axis] + rest % kernel[axis] * dilation[axis];
      }
      const auto found = fine.find(site);
      if (found == fine.end()) continue;
      for (const std::int64_t row : backwards ? found->second : coarse_rows) {
        table[row * taps + tap] = (backwards ? coarse_rows : found->second).front();
      }
    }
  }
  for (std::int64_t row = 0; submanifold && row < output.rows(); ++row) table[row * taps + taps / 2] = row;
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

Wiring random_wiring(int dimensions, Repeats input_repeats, Repeats output_repeats, std::mt19937& random) {
  const auto draw = [&](int least, int most) { return std::uniform_int_distribution(least, most)(random); };
  const int longest = std::array{300, 20, 7, 4}.at(dimensions - 1);
  std::vector<std::int64_t> kernel, stride, padding, dilation, fine, coarse;
  while (std::ssize(kernel) < dimensions) {
    const int size = draw(1, dimensions < 4 ? 5 : 3), step = draw(1, 3), pad = draw(0, 3), gap = draw(1, 2);
    const int windows = draw(2, longest);
    // Long enough for so many windows, and too short for another.
    const int extent = (windows - 1) * step + (size - 1) * gap + 1 + draw(0, step - 1) - 2 * pad;
    if (extent < 2 || extent > 2 * longest) continue;
    kernel.push_back(size);
    stride.push_back(step);
    padding.push_back(pad);
    dilation.push_back(gap);
    fine.push_back(extent);
    coarse.push_back(windows);
  }
  const auto cloud = [&](const Shape& grid, Repeats repeats) {
    return Cloud{grid, random_coords(grid, grid.volume(), repeats, random)};
  };
  return {cloud(Shape(fine), input_repeats),
          cloud(Shape(coarse), output_repeats),
          {Shape(kernel), Shape(stride), Shape(padding), Shape(dilation)}};
}

Results reference(const Wiring& wiring, std::int64_t in_channels, std::int64_t out_channels, int groups,
                  const Operands& operands) {
  const Table table = wiring.reference_table();
  const std::int64_t taps = wiring.geometry.kernel.volume();
  const std::int64_t depth = in_channels / groups;
  Results results{Values(operands.output_grad.size()), Values(operands.input.size()), Values(operands.weight.size()),
                  Values(operands.bias.size())};
  for (std::int64_t row = 0; row < wiring.output.rows(); ++row) {
    for (std::int64_t out = 0; out < out_channels; ++out) {
      const double grad = operands.output_grad[row * out_channels + out];
      double sum = operands.bias[out];
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t source = table[row * taps + tap];
        if (source < 0) continue;
        for (std::int64_t in = 0; in < depth; ++in) {
          const std::int64_t x = source * in_channels + out / (out_channels / groups) * depth + in;
          const std::int64_t w = (out * taps + tap) * depth + in;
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
