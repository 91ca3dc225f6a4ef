// Sparse depthwise convolution, in which each channel has its own kernel. There is no matrix to multiply, so these are
// direct kernels, which read rows from the patches of a `channelwise` map.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// Computes the output, or with an adjoint's table the input's gradient. `weight` is [channels, taps].
void depthwise(Queue& queue, const Gathered& gathered, const View& weight, bool mirrored,
               const DeviceEpilogue& epilogue, const View& result);

void depthwise_weight_grad(Queue& queue, const Gathered& gathered, const View& output_grad, const View& weight_grad);

}  // namespace tapconv::cuda
