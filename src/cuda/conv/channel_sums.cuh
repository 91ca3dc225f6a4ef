// A thread's sums in a depthwise layer, and how it widens what it adds to them.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/support/elements.cuh"

namespace tapconv::cuda {

/// One chunk's channels, as sums.
template <class Element>
struct alignas(kChunkBytes) Sums {
  static constexpr int kSize = Vector<Element>::kSize;
  SumOf<Element> values[kSize];

  __device__ static Sums from(const uint4& chunk) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums.values[i] = reinterpret_cast<const Element*>(&chunk)[i];
    return sums;
  }

  __device__ void add(const Sums& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += other.values[i];
  }

  __device__ void add_product(const Sums& a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += a.values[i] * b.values[i];
  }

  __device__ void store(Element* to) const {
    Vector<Element> rounded;
#pragma unroll
    for (int i = 0; i < kSize; ++i) rounded.values[i] = values[i];
    ptx::store_global(to, reinterpret_cast<const uint4&>(rounded));
  }

  /// Stores the first `count` channels, at an address of any alignment.
  __device__ void store_singly(Element* to, int count) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) to[i] = values[i];
    }
  }
};

template <class Element>
struct Widen {
  __device__ Sums<Element> operator()(const uint4& chunk) const { return Sums<Element>::from(chunk); }
  template <int kCount>
  __device__ static bool may_have_spoilt(const Sums<Element> (&/*sums*/)[kCount]) {
    return false;
  }
};

/// Widens 16-bit values to float32 on the tensor cores. Widening is most of a depthwise layer's work, and they do it
/// four times as fast, for a whole warp. But a value that is not finite then spoils other channels, so the caller must
/// redo such sums with plain conversions.
template <class Element>
struct WidenQuickly {
  static constexpr bool kBFloat16 = std::is_same_v<Element, nv_bfloat16>;
  std::uint32_t unit = ptx::keep_own(ptx::unit_matrix<kBFloat16>());

  __device__ Sums<Element> operator()(const uint4& chunk) const {
    Sums<Element> sums;
    ptx::widen_four<kBFloat16>(sums.values, chunk.x, chunk.y, unit);
    ptx::widen_four<kBFloat16>(sums.values + 4, chunk.z, chunk.w, unit);
    return sums;
  }

  template <int kCount>
  __device__ static bool may_have_spoilt(const Sums<Element> (&sums)[kCount]) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kCount * 8; i += 2) total += sums[i / 8].values[i % 8];
    return !isfinite(total);
  }
};

template <class Element>
using FirstWiden = std::conditional_t<sizeof(Element) == 2, WidenQuickly<Element>, Widen<Element>>;

}  // namespace tapconv::cuda
