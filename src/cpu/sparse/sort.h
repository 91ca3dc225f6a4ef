// Ordering rows by cell, which both maps and voxelising start with.
#pragma once

#include <cstdint>

#include "cpu/runtime/memory.h"
#include "tapconv/context.h"

namespace tapconv::cpu {

struct SortedRows {
  Storage<std::int64_t> keys;  ///< In ascending order.
  Storage<std::int32_t> rows;  ///< Where each key was before the sort. Equal keys keep their order.
};

/// Sorts `count` keys, none of them negative.
SortedRows sort_rows(const Context& context, Storage<std::int64_t> keys, std::int64_t count);

}  // namespace tapconv::cpu
