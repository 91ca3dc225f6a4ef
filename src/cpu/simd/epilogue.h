// The CPU's epilogue, for sparse, depthwise and dense layers.
#pragma once

#include "core/generic/activation.h"
#include "cpu/simd/simd.h"

namespace tapconv::cpu {

/// results = activation(sums + bias + residual), for `count` values. `bias` and `residual` may be null, and `results`
/// may be `sums`.
template <class T>
void apply_epilogue(const Microkernels<T>& kernels, const T* sums, const T* bias, const T* residual,
                    const detail::Activator& activator, int count, T* results) {
  kernels.epilogue(sums, bias, residual, activator, count, results);
  // The costly activations are applied here because they call the standard library, which simd.cpp must not: simd.h
  // says why.
  activator.visit</*kCheap=*/false>([=](auto function) {
    for (int i = 0; i < count; ++i) results[i] = function(results[i]);
  });
}

}  // namespace tapconv::cpu
