// Brings operands into the form that the matrix products read. Copies live in the queue's scratch memory.
#pragma once

#include <cstddef>

#include "cuda/gemm/problem.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

/// An array as rows of its last axis. It is copied only if those do not start on whole chunks.
Matrix as_matrix(Queue& queue, const View& array);

/// The weights [C_out, taps, C_in] of the convolution that runs a map backwards: [C_in, taps reversed, C_out].
Matrix adjoint_weights(Queue& queue, const View& weight);

/// `Gathered::merged` for these rows. It is written only if there are repeats.
const std::byte* merge_repeats(Queue& queue, const Repeats& repeats, const Matrix& source, int rows, DType dtype);

/// Stores the gathered matrix, and returns it as the source of a table with one tap.
Gathered materialize(Queue& queue, const Gathered& gathered);

}  // namespace tapconv::cuda
