// The 16-bit conversions of every instruction set, on every value and at every rounding boundary.

#include <cmath>
#include <limits>
#include <numeric>
#include <string>

#include "cpu/simd/instruction_sets.h"
#include "support.h"

namespace tapconv::test {
namespace {

constexpr std::int64_t kPatterns = 65536;

const cpu::Converter& converter(const std::string& kernel, DType dtype) {
  const cpu::InstructionSet& simd = cpu::instruction_set(kernel);
  return dtype == DType::kFloat16 ? simd.float16 : simd.bfloat16;
}

Tensor every_value(DType dtype) {
  Tensor tensor(dtype, {kPatterns});
  auto* bits = tensor.view().as<std::uint16_t>();
  std::iota(bits, bits + kPatterns, 0);
  return tensor;
}

TEST(Convert, WideningIsExact) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor narrow = every_value(dtype);
    for (const std::string& kernel : kernel_names(Device::cpu())) {
      const Tensor wide(DType::kFloat32, {kPatterns});
      converter(kernel, dtype).widen(narrow.view().as<std::uint16_t>(), kPatterns, wide.view().as<float>());
      EXPECT_TRUE(all_equal(wide.values(), narrow.values())) << kernel << " " << to_string(dtype);
    }
  }
}

TEST(Convert, NarrowingRoundsToNearestEven) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Values exact = every_value(dtype).values();
    std::vector<float> wide{std::numeric_limits<float>::max(), std::numeric_limits<float>::denorm_min(), 65536, 1e10};
    for (std::int64_t i = 1; i < kPatterns; ++i) {
      // The tie beyond each value, taking the gap before it so that the tie with infinity is among them,
      // and the tie before it, since the gap doubles at powers of two.
      const double half_gap = (exact[i] - exact[i - 1]) / 2;
      for (const double tie : {exact[i] + half_gap, exact[i] - half_gap}) {
        const auto value = static_cast<float>(tie);
        wide.insert(wide.end(), {std::nextafter(value, -kInfinity), value, std::nextafter(value, kInfinity)});
      }
      wide.push_back(static_cast<float>(exact[i]));
    }
    const Shape shape{std::ssize(wide)};
    const Values expected = Tensor(dtype, shape, Values(wide.begin(), wide.end())).values();
    for (const std::string& kernel : kernel_names(Device::cpu())) {
      const Tensor narrow(dtype, shape);
      converter(kernel, dtype).narrow(wide.data(), shape[0], narrow.view().as<std::uint16_t>());
      EXPECT_TRUE(all_equal(narrow.values(), expected)) << kernel << " " << to_string(dtype);
    }
  }
}

}  // namespace
}  // namespace tapconv::test
