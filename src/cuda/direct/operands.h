// Brings operands into the form that the matrix products read. Copies live in the queue's scratch memory.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

/// An array as rows of its last axis. It is copied only if a group's part of a row does not start on a whole chunk.
Matrix as_matrix(Queue& queue, const View& array, int groups = 1);

/// Turns each group's weights from [outputs, taps, inputs] into [inputs, taps, outputs], and if `mirrored` reverses
/// the taps.
Matrix adjoint_weights(Queue& queue, const View& weight, int groups, bool mirrored);

}  // namespace tapconv::cuda
