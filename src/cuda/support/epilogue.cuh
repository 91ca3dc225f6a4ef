// Applies the epilogue to a thread's sums, for every kernel that has one.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/ptx/math.cuh"

namespace tapconv::cuda {

/// The activations that a kernel has.
enum class Activations : std::uint8_t {
  kCheap,  ///< For a kernel with no registers to spare, which must then never be given a costly one.
  kAll,
  kQuickSilu,  ///< All, with SiLU from the GPU's approximate functions. Their error is far below a 16-bit result's.
};

/// Adds the residual to `sums`, which started from the bias, and activates them. Only the kernel knows where its sums
/// lie, so it passes `add_residual(matrix)`, which is called if there is a residual.
template <Activations kActivations = Activations::kAll, class Sum, int kCount, class AddResidual>
__device__ __forceinline__ void apply_epilogue(const DeviceEpilogue& epilogue, Sum (&sums)[kCount],
                                               AddResidual add_residual) {
  constexpr bool kCheapOnly = kActivations == Activations::kCheap;
  if (epilogue.residual.data != nullptr) add_residual(epilogue.residual);
  const detail::Activator& activator = epilogue.activator;
  // One branch takes a plain layer past all activations. In the cheap-only kernels it would cause spills.
  if (!kCheapOnly && activator.kind == Activation::kNone) return;
  activator.visit<true>([&](auto activate) {
#pragma unroll
    for (Sum& sum : sums) sum = activate(sum);
  });
  if constexpr (kActivations == Activations::kQuickSilu) {
    if (activator.kind == Activation::kSilu) {
#pragma unroll
      for (Sum& sum : sums) sum = sum * ptx::quick_sigmoid(sum);
      return;
    }
  }
  if constexpr (!kCheapOnly) {
    // Costly activations would swell the kernel if they were unrolled, and a function call would serialise its wgmmas.
    // A loop cannot index registers, so each iteration activates the first few sums and rotates them to the end.
    constexpr int kStep = kCount >= 64 ? 4 : kCount >= 8 ? 2 : 1;
    static_assert(kCount % kStep == 0);
    if (!is_costly(activator)) return;
#pragma unroll 1
    for (int left = kCount; left > 0; left -= kStep) {
      Sum first[kStep];
#pragma unroll
      for (int i = 0; i < kStep; ++i) first[i] = sums[i];
      activator.visit<false>([&](auto activate) {
#pragma unroll
        for (Sum& sum : first) sum = activate(sum);
      });
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = i + kStep < kCount ? sums[(i + kStep) % kCount] : first[i % kStep];
    }
  }
}

/// The epilogue of a kernel that adds no residual itself.
template <Activations kActivations = Activations::kAll, class Sum, int kCount>
__device__ __forceinline__ void apply_epilogue(const detail::Activator& activator, Sum (&sums)[kCount]) {
  apply_epilogue<kActivations>(DeviceEpilogue{{}, {}, activator}, sums, [](const Matrix& /*residual*/) {});
}

}  // namespace tapconv::cuda
