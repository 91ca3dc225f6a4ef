// Instantiates a pipeline for each row of the table of variants.
#pragma once

#include <array>
#include <utility>

#include "cuda/gemm/concepts.cuh"
#include "cuda/gemm/tile.cuh"

namespace tapconv::cuda {

inline constexpr int kMaths = static_cast<int>(Math::kFloat64) + 1;

/// Whether a kernel skips PDL's wait. A tiled product never does.
template <class Tile>
__device__ bool pdl_skips_wait(const typename Tile::Problem& problem) {
  if constexpr (Tile::kAddressing != Addressing::kTiled) return problem.pdl_skip_wait;
  return false;
}

template <template <class> class Pipeline, class Tile>
Kernel kernel_if_listed() {
  constexpr detail::Variant kVariant = detail::kVariants[Tile::kIndex];
  if constexpr (kVariant.pipeline == Pipeline<Tile>::kPipeline && kVariant.addressing == Tile::kAddressing &&
                kVariant.supports(Tile::kMath)) {
    return Pipeline<Tile>::kernel();
  }
  return {};
}

template <template <class> class Pipeline, template <int, Math> class Tile>
Kernel find_kernel(int variant, Math math) {
  static const auto kernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{kernel_if_listed<Pipeline, Tile<kIndex / kMaths, static_cast<Math>(kIndex % kMaths)>>()...};
  }
  (std::make_integer_sequence<int, static_cast<int>(detail::kVariants.size()) * kMaths>{});
  return kernels[variant * kMaths + static_cast<int>(math)];
}

}  // namespace tapconv::cuda
