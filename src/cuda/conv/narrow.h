// Direct convolution, without a GEMM, for narrow dense layers: those whose groups have too few channels for the tensor
// cores, depthwise layers above all.
#pragma once

#include <array>
#include <string_view>

#include "core/dense_call.h"
#include "cuda/support/runtime.h"
#include "cuda/support/side_by_side.h"

namespace tapconv::cuda {

/// The direct kernels, named for the box of results that a thread takes.
inline constexpr std::array<std::string_view, 2> kNarrowKernels{"direct/8x1", "direct/8x4"};

/// The name of the kernel that `narrow_conv` would run.
std::string_view narrow_kernel(const detail::Chip& chip, const detail::DenseCall& call);

void narrow_conv(Queue& queue, const detail::DenseCall& call);
void narrow_input_grad(Queue& queue, SideBySide& work, const detail::DenseCall& call,
                       const detail::DenseArray& input_grad);
void narrow_weight_grad(Queue& queue, SideBySide& work, const detail::DenseCall& call,
                        const detail::DenseArray& weight_grad);

}  // namespace tapconv::cuda
