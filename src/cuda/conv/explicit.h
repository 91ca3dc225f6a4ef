// The gather and the scatter of the explicit GEMM (im2col), which stores the matrix that an implicit GEMM never does.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// Stores the gathered matrix in scratch memory, and returns it as the source of a table with one tap.
Gathered materialize(Queue& queue, const Gathered& gathered, int groups);

/// The adjoint of gathering. `terms` is [output rows, channels * taps] of `sum_dtype(input_grad.dtype)`.
void add_terms(Queue& queue, const Adjoint& adjoint, const View& terms, const View& input_grad);

}  // namespace tapconv::cuda
