// A dense convolution's passes. They are implicit GEMMs on copies with the channels last, but narrow layers take the
// direct kernels, and pointwise layers with their channels first take the tiled product.
#pragma once

#include <string>

#include "core/dense_call.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

void dense_conv(Queue& queue, const detail::DenseCall& call);
void dense_conv_grads(Queue& queue, const detail::DenseCall& call, const detail::DenseGrads& grads);
std::string dense_kernel(const detail::Chip& chip, const detail::DenseCall& call);

}  // namespace tapconv::cuda
