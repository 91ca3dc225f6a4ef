// Puts a kernel together: the loader and the strips that go with a tile, for each row of the table of variants.
#pragma once

#include <array>
#include <utility>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/feature_loader.cuh"
#include "cuda/gemm/weight_loader.cuh"

namespace tapconv::cuda {

template <class Tile>
using Loader = std::conditional_t<Tile::kTransposed, WeightLoader<Tile>, FeatureLoader<Tile>>;

template <class Tile, int kColumns>
using Strip = std::conditional_t<Tile::kTransposed, WeightStrip<Tile, kColumns>, FeatureStrip<Tile, kColumns>>;

inline constexpr int kMaths = static_cast<int>(Math::kFloat64) + 1;

template <detail::Pipeline kPipeline, template <class> class Describe, int kVariant, Math kMath>
Kernel kernel_if_listed() {
  if constexpr (detail::kVariants[kVariant].pipeline == kPipeline && detail::kVariants[kVariant].supports(kMath)) {
    return Describe<Tile<kVariant, kMath>>::kernel();
  }
  return {};
}

/// Instantiates `Describe<Tile>::kernel()` for all of a pipeline's variants and their kinds of math, and returns one.
template <detail::Pipeline kPipeline, template <class> class Describe>
Kernel find_kernel(int variant, Math math) {
  static const auto kernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{kernel_if_listed<kPipeline, Describe, kIndex / kMaths, static_cast<Math>(kIndex % kMaths)>()...};
  }
  (std::make_integer_sequence<int, detail::kVariants.size() * kMaths>{});
  return kernels[variant * kMaths + static_cast<int>(math)];
}

}  // namespace tapconv::cuda
