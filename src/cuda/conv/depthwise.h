// Depthwise convolution, in which each channel has its own kernel. There is no matrix to multiply, so these kernels
// read rows from the patches of a `channelwise` map.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// The output, or with an adjoint's table the input's gradient. `weight` is [channels, taps].
void depthwise(Queue& queue, const Gathered& gathered, const View& weight, bool mirrored, const Finish& finish,
               const View& result);

void depthwise_weight_grad(Queue& queue, const Gathered& gathered, const View& output_grad, const View& weight_grad);

}  // namespace tapconv::cuda
