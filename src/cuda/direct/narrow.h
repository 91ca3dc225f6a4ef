// Dense convolutions whose groups have too few channels for a matrix product, depthwise ones above all.
#pragma once

#include "core/dense_call.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

void narrow_conv(Queue& queue, const detail::DenseCall& call);
void narrow_input_grad(Queue& queue, const detail::DenseCall& call, const detail::DenseArray& input_grad);
void narrow_weight_grad(Queue& queue, const detail::DenseCall& call, const detail::DenseArray& weight_grad);

}  // namespace tapconv::cuda
