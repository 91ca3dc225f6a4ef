// Places arrays in one block of memory, so that those that are never needed together share it.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace tapconv::detail::network {

inline constexpr std::size_t kAlignment = 256;

/// An array that is needed from one step to another, both included.
struct Lifetime {
  std::size_t bytes;
  int first, last;
};

struct MemoryPlan {
  std::vector<std::size_t> offsets;  ///< Multiples of `kAlignment`.
  std::size_t bytes = 0;
};

/// The largest array goes first, and each takes the lowest place that is free for all of its life.
MemoryPlan plan_memory(std::span<const Lifetime> arrays);

}  // namespace tapconv::detail::network
