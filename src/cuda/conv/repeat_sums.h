// Adds up the repeats of crowded sites ahead of an input gradient, which would otherwise take a pass for each.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// Returns the adjoint's repeats with their sums of `source`, which has `rows` rows of `dtype`.
Repeats sum_repeats(Queue& queue, const Adjoint& adjoint, const Matrix& source, std::int64_t rows, DType dtype);

}  // namespace tapconv::cuda
