// A product of two grids of matrices, in one launch.
#pragma once

#include <cstdint>

#include "core/dense_call.h"
#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// Repeats a product with the same a, for pointwise convolutions. Pitches are in elements, and whole chunks.
struct Samples {
  int count = 1;
  std::int64_t b_pitch = 0, c_pitch = 0;
  /// Only for a c of one piece, whose rows are contiguous and whole chunks. The bias has a value for each row of c, and
  /// the residual is laid out as c is.
  DeviceEpilogue epilogue{};
};

detail::ProductShape tiled_shape(const detail::TiledCall& call, int samples);
void tiled_matmul(Queue& queue, const detail::TiledCall& call, const Samples& samples = {});

}  // namespace tapconv::cuda
