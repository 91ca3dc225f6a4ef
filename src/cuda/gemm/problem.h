// The arguments of the two matrix products, and the one way to launch them.
#pragma once

#include <cuda.h>

#include <bit>
#include <cstddef>
#include <cstdint>

#include "core/plan.h"
#include "cuda/maps/map.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

using detail::kLineBytes;
using detail::Math;

/// The unit of every copy.
inline constexpr int kChunkBytes = 16;

/// A row-major matrix. Each row has a part for each group, which starts on a chunk and is padded with zeros to whole
/// chunks.
struct Matrix {
  const std::byte* data = nullptr;
  int group_bytes = 0;
  int row_bytes = 0;

  [[nodiscard]] constexpr int chunks() const { return group_bytes / kChunkBytes; }
  [[nodiscard]] constexpr const std::byte* group(int index) const { return data + std::int64_t{group_bytes} * index; }
};

/// The matrix [slots, taps * channels] of the rows that a table names, for each group. It is never stored.
struct Gathered {
  Table table;
  Repeats repeats;  ///< Empty unless the table is an adjoint's.
  Matrix source;
};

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
    number = static_cast<int>((static_cast<std::uint32_t>(std::uint64_t{whole} * magic >> 32) + whole) >> shift);
    return static_cast<int>(whole) - number * value;
  }
};

/// Where a product's sums go: a matrix of the operands' type or, if `wide`, of the sums' type, one for each split.
struct Results {
  void* data = nullptr;
  bool wide = false;
  std::int64_t pitch = 0;        ///< Elements from one row to the next.
  std::int64_t split_pitch = 0;  ///< Elements from one split's matrix to the next.
};

struct Problem {
  Gathered gathered;
  /// For features, the weights [groups * width, taps * channels], in which a "row" is one tap's channels.
  /// For weights, the output's gradient [rows, groups * width].
  Matrix dense;
  int groups = 1;
  int width = 0;  ///< Of one group's results.
  Matrix bias;    ///< One row, or none.
  /// [rows, groups * width] for features; [groups * width, taps * channels] for weights.
  Results results;

  // Set by `multiply`.
  Divisor tiles_across, group_count, tiles_down, splits, chunks;
  int jobs = 0;
  bool boxed = false;  ///< Whether the copy engine loads `dense`, through `boxes`.
  CUtensorMap boxes{};
};

void multiply(const Queue& queue, const detail::Plan& plan, Math math, Problem& problem);

/// One instantiation of a pipeline.
struct Kernel {
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

/// Each is defined by the file that is compiled for its chips. `variant` indexes `kVariants`.
Kernel sm90_kernel(int variant, Math math);
Kernel sm80_kernel(int variant, Math math);

}  // namespace tapconv::cuda
