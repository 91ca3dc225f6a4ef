#include "core/check.h"

#include <array>
#include <cstdint>
#include <cstdio>

#include "tapconv/sites.h"

namespace tapconv::detail {

std::string spell(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", value);
  return text.data();
}

void check_memory(const Argument& argument) {
  const auto& [name, view] = argument;
  for (const std::int64_t extent : view.shape) require(extent >= 0, name, " has a negative extent: ", view.shape);
  if (view.shape.volume() == 0) return;
  require(view.data != nullptr, name, " has shape ", view.shape, " but null data");
  require(reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0, name, " is not aligned to its ",
          size_of(view.dtype), "-byte elements");
}

void check_table(const Argument& argument, const char* columns) {
  const auto& [name, view] = argument;
  require(view.shape.rank() == 2, name, " must have shape [rows, ", columns, "], not ", view.shape);
  require(view.shape[0] <= kMaxRows, name, " has ", view.shape[0], " rows, but the limit is ", kMaxRows);
  check_memory(argument);
}

void check_apart(const Argument& result, const Argument& operand) {
  const auto first = reinterpret_cast<std::uintptr_t>(result.view.data);
  const auto second = reinterpret_cast<std::uintptr_t>(operand.view.data);
  const std::size_t first_bytes = result.view.bytes();
  const std::size_t second_bytes = operand.view.bytes();
  if (first_bytes == 0 || second_bytes == 0) return;
  require(first + first_bytes <= second || second + second_bytes <= first, result.name, " overlaps ", operand.name,
          " in memory");
}

}  // namespace tapconv::detail
