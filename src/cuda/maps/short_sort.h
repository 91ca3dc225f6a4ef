// A stable radix sort in a single launch. For a short list, the dozen launches of CUB's cost more than the sorting.
#pragma once

#include <cstdint>
#include <span>

#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// Keys to sort, each with its index as its value.
struct SortList {
  const std::uint32_t* keys = nullptr;
  std::uint32_t* sorted_keys = nullptr;
  int* sorted_indices = nullptr;
  int count = 0;
  int bits = 0;
  const int* used = nullptr;  ///< Where the device has the number of keys to sort, at most `count`.
};

/// Sorts one or two lists. Returns false, having done nothing, if they are too long.
bool try_short_sort(Queue& queue, std::span<const SortList> lists);

}  // namespace tapconv::cuda
