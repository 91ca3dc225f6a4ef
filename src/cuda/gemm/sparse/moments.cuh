// The part of an epilogue that sums each column's rounded values, and their squares, for a batch norm.
#pragma once

#include "cuda/gemm/accumulator.cuh"

namespace tapconv::cuda {

/// Adds an accumulator's moments to `part`, which is [2, pitch] from the accumulator's first column on and belongs to
/// this warp. A column's additions all come from one lane, and so keep their order.
///
/// With X for 8 columns of the 16 rows, one mma multiplies X transposed, and below it 8 rows of ones, by X. The squares
/// are on the diagonal of the upper half, and every row of the lower half has the sums.
template <class Tile, int kCount>
__device__ void add_moments(const float (&sums)[kCount], const int (&rows)[2], float* part, int pitch, int columns) {
  using Output = typename Tile::ElementOutput;
  const std::uint32_t ones = round_pair<Output>(1, 1);
  const int line = threadIdx.x % 32 / 4;
  const int column = threadIdx.x % 4 * 2 + line % 2;
  const bool has_square = column == line;
  const bool has_sum = column == (line ^ 2);
  part += has_square ? pitch + column : column;
  columns = has_square || has_sum ? columns - column : 0;
#pragma unroll
  for (int n = 0; n < 2 * kCount; n += 8) {
    std::uint32_t halves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* pair = sums + n / 2 + 2 * half;
      halves[half] = ptx::transpose_matrix(rows[half] >= 0 ? round_pair<Output>(pair[0], pair[1]) : 0);
    }
    float products[4] = {};
    ptx::mma<Tile::kMath>(products, {halves[0], ones, halves[1], ones}, halves[0], halves[1]);
    const float square = line % 2 == 0 ? products[0] : products[1];
    const float sum = line % 2 == 0 ? products[2] : products[3];
    ptx::add_global(part + n, has_square ? square : sum, n < columns);
  }
}

}  // namespace tapconv::cuda
