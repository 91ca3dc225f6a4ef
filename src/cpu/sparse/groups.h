// How a matrix product with groups is cut into blocks of columns, and where each block's weights lie.
#pragma once

#include <cstdint>

#include "cpu/runtime/parallel.h"
#include "cpu/runtime/workspace.h"

namespace tapconv::cpu {

/// Some columns of one group, counted from the group's first.
struct ColumnBlock {
  std::int64_t group;
  Range columns;
};

/// In each of `count` groups, `depth` gathered channels meet `columns` channels of the tile's rows.
struct Groups {
  std::int64_t count, depth, columns;
  int taps;
  int lanes;  ///< The values in one of the microkernels' vectors.

  [[nodiscard]] std::int64_t block_count() const { return count * blocks_per_group(); }
  [[nodiscard]] ColumnBlock block(std::int64_t index) const {
    return {index / blocks_per_group(), Range::piece(index % blocks_per_group(), kBlockColumns, columns)};
  }
  [[nodiscard]] std::int64_t step_count() const { return ceil_div(depth, kBlockDepth); }
  /// The gathered channels that are summed together, counted from the group's first.
  [[nodiscard]] Range step(std::int64_t index) const { return Range::piece(index, kBlockDepth, depth); }

  /// Where a block's columns, and a step's channels, lie in a whole row of features.
  [[nodiscard]] Range columns_of(ColumnBlock block) const { return block.columns.shifted(block.group * columns); }
  [[nodiscard]] Range channels_of(ColumnBlock block, Range step) const { return step.shifted(block.group * depth); }

  // Weights and their gradients are kept by group, block, tap and channel, with columns padded to whole vectors.

  [[nodiscard]] std::int64_t padded(std::int64_t width) const { return round_up<std::int64_t>(width, lanes); }
  [[nodiscard]] std::int64_t weight_count() const { return count * padded(columns) * taps * depth; }
  [[nodiscard]] std::int64_t weight_offset(ColumnBlock block, std::int64_t tap, Range step) const {
    return (block.group * padded(columns) + block.columns.begin) * taps * depth +
           (tap * depth + step.begin) * padded(block.columns.size());
  }

 private:
  [[nodiscard]] std::int64_t blocks_per_group() const { return ceil_div(columns, kBlockColumns); }
};

}  // namespace tapconv::cpu
