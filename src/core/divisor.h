#pragma once

#include <bit>
#include <cstdint>

namespace tapconv::detail {

/// Divides numbers below 2^31 with a multiplication.
struct Divisor {
  int value = 1;
  std::uint32_t shift = 0, magic = 1;

  Divisor() = default;
  explicit Divisor(int divisor) : value(divisor), shift(std::bit_width(static_cast<std::uint32_t>(divisor) - 1)) {
    magic = static_cast<std::uint32_t>((((std::uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  /// Divides `number` in place, and returns the remainder.
  constexpr int take(int& number) const {
    const auto whole = static_cast<std::uint32_t>(number);
    const std::uint32_t quotient = (static_cast<std::uint32_t>(std::uint64_t{whole} * magic >> 32) + whole) >> shift;
    number = static_cast<int>(quotient);
    return static_cast<int>(whole - quotient * value);
  }

  /// Divides any number that is not negative in place, and returns the remainder.
  constexpr int take(std::int64_t& number) const {
    if (number > INT32_MAX) [[unlikely]] {
      const std::int64_t whole = number;
      number /= value;
      return static_cast<int>(whole - number * value);
    }
    int narrow = static_cast<int>(number);
    const int remainder = take(narrow);
    number = narrow;
    return remainder;
  }
};

}  // namespace tapconv::detail
