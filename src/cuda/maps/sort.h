// Device-wide sorting and scanning. CUB compiles slowly, so sort.cu alone includes it.
#pragma once

#include <cstdint>

#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// Stable sort of `values` by the low `bits` of `keys`, into other arrays. `Key` is uint32_t or uint64_t.
template <class Key>
void sort_pairs(Queue& queue, const Key* keys, const int* values, Key* sorted_keys, int* sorted_values, int count,
                int bits);

/// Replaces each value by the sum of itself and those before it.
void inclusive_sum(Queue& queue, int* values, int count);

}  // namespace tapconv::cuda
