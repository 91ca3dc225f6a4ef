#include "core/network/memory_plan.h"

#include <algorithm>
#include <numeric>

#include "core/geometry.h"

namespace tapconv::detail::network {

MemoryPlan plan_memory(std::span<const Lifetime> arrays) {
  std::vector<std::size_t> by_size(arrays.size());
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](std::size_t index) { return arrays[index].bytes; });

  MemoryPlan plan{std::vector<std::size_t>(arrays.size())};
  const auto offset_of = [&](std::size_t index) { return plan.offsets[index]; };
  const auto end_of = [&](std::size_t index) { return offset_of(index) + round_up(arrays[index].bytes, kAlignment); };
  std::vector<std::size_t> placed;  // In the order of their offsets.
  for (const std::size_t index : by_size) {
    for (const std::size_t other : placed) {
      if (arrays[other].last < arrays[index].first || arrays[index].last < arrays[other].first) continue;
      if (end_of(index) <= offset_of(other)) break;
      plan.offsets[index] = std::max(offset_of(index), end_of(other));
    }
    placed.insert(std::ranges::upper_bound(placed, offset_of(index), {}, offset_of), index);
    plan.bytes = std::max(plan.bytes, end_of(index));
  }
  return plan;
}

}  // namespace tapconv::detail::network
