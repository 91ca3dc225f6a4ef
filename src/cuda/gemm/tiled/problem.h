// The arguments of a product of two grids of matrices. The matrices are called pieces here, since "tile" means a
// block's results.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/gemm/problem.h"

namespace tapconv::cuda {

/// A matrix as lines. An operand's lines run along the axis that is summed over, unless it is `transposed`; a result's
/// are its rows.
struct alignas(16) Piece {
  std::byte* data = nullptr;
  std::int64_t line_pitch = 0, element_pitch = 0;  ///< In elements.
  int tensor_map = -1;                             ///< The offset of its tensor map in the problem's `space`, or -1.
  bool transposed = false;
  bool in_chunks = false;  ///< Whether its lines are contiguous and start on chunks.
};

/// The part of an axis that one row or column of pieces covers.
struct Cut {
  int first;  ///< How many tiles, or stages, come before this cut.
  int extent;
};

struct TiledProblem {
  /// The directory and the tensor maps travel with the launch, as far as they fit. A launch takes 4 KB.
  alignas(CUtensorMap) std::array<std::byte, 3840> space;
  /// The pieces of a, b and c, each grid row by row, and then the cuts of the heights, widths and depths.
  /// If this is null, they are at the start of `space`.
  const Piece* directory = nullptr;
  int heights = 0, widths = 0, depths = 0;

  /// The product is repeated for each sample, with b and c moved on by these many elements.
  std::int64_t b_sample_pitch = 0, c_sample_pitch = 0;
  DeviceEpilogue epilogue;  ///< As in `Samples`.

  /// A tile is as high as a cluster, and as wide as a block. Empty ones fill up the last cluster of a row.
  int tiles_down = 0, tiles_across = 0;
  int stages = 0, jobs = 0;

  Divisor splits;
  /// With several splits the sums go here, as [samples, splits, rows, columns] with room for whole tiles.
  void* parts = nullptr;

  [[nodiscard]] __host__ __device__ const Piece* a() const {
    return directory != nullptr ? directory : reinterpret_cast<const Piece*>(space.data());
  }
  [[nodiscard]] __host__ __device__ const Piece* b() const { return a() + std::int64_t{heights} * depths; }
  [[nodiscard]] __host__ __device__ const Piece* c() const { return b() + std::int64_t{depths} * widths; }
  [[nodiscard]] __host__ __device__ const Cut* row_cuts() const {
    return reinterpret_cast<const Cut*>(c() + std::int64_t{heights} * widths);
  }
  [[nodiscard]] __host__ __device__ const Cut* column_cuts() const { return row_cuts() + heights; }
  [[nodiscard]] __host__ __device__ const Cut* depth_cuts() const { return column_cuts() + widths; }
};
static_assert(sizeof(TiledProblem) < 4096);

}  // namespace tapconv::cuda
