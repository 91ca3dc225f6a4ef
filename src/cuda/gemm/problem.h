// The arguments of the two matrix products, and the one way to launch them.
#pragma once

#include <cuda.h>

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

/// A row-major matrix whose rows start on a chunk and are padded with zeros to whole chunks.
struct Matrix {
  const std::byte* data = nullptr;
  std::uint32_t row_bytes = 0;

  [[nodiscard]] constexpr int chunks() const { return static_cast<int>(row_bytes / kChunkBytes); }
};

/// The matrix [slots, taps * channels] of the rows that a table names. It is never stored.
struct Gathered {
  Table table;
  Matrix source;
  // An input gradient reads the map backwards. If there are repeats, each tap but the centre then reads `merged`,
  // in which the lowest row at a site is the sum of all rows there.
  Repeats repeats;
  const std::byte* merged = nullptr;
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
  /// For features, the weights [width, taps * channels], in which a "row" is one tap's channels.
  /// For weights, the output's gradient [rows, width].
  Matrix dense;
  int width = 0;
  const void* bias = nullptr;  ///< Padded to whole chunks.
  /// [rows, width] for features; [width, taps * channels] for weights.
  Results results;

  // Set by `multiply`.
  int tiles_down = 0, tiles_across = 0, splits = 1, jobs = 0;
  bool boxed = false;  ///< Whether the copy engine loads `dense`, through `boxes`.
  CUtensorMap boxes{};
};

void multiply(const Queue& queue, const detail::Plan& plan, Math math, Problem problem);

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
