// The product of two matrices that are given as grids of tiles, without joining them:
//
//     c[i][j] = sum over l of a[i][l] * b[l][j]
//
// All tiles have one floating dtype and one device. Results are overwritten and have the same bits on every run.
// Bad arguments throw `std::invalid_argument` before any work starts. Nothing here waits for the GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "tapconv/context.h"
#include "tapconv/kernel_options.h"
#include "tapconv/view.h"

namespace tapconv {

/// A matrix with any strides, aligned to its element at least. It may be empty.
struct MatrixView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  std::int64_t rows = 0, columns = 0;
  std::int64_t row_stride = 0, column_stride = 0;  ///< In elements, and not negative.
};

/// Rows of tiles. The tiles of a row have one height, and those of a column one width.
using TileGrid = std::vector<std::vector<MatrixView>>;

/// The rows and columns of the whole product. It checks the grids' sizes, for a caller who has yet to allocate `c`.
Shape tiled_output_shape(const TileGrid& a, const TileGrid& b);

/// The tiles of `c` may interleave, as the column blocks of one matrix do, but one that shares an element with any
/// other tile is refused.
void tiled_matmul(const Context& context, const TileGrid& a, const TileGrid& b, const TileGrid& c,
                  const KernelOptions& options = {});

}  // namespace tapconv
