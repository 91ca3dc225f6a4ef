// Warp-wide matrix instructions, from Ampere on.
#pragma once

#include <cstdint>

#include "cuda/plan/variants.h"

namespace tapconv::cuda::ptx {

/// Loads four matrices of 8 rows by 16 bytes. Lane `l` gives the address of row `l % 8` of matrix `l / 8`.
template <bool kTransposed>
__device__ inline void load_matrices(std::uint32_t (&to)[4], std::uint32_t address) {
#define TAPCONV_LDMATRIX(modifier)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
               : "r"(address)                                                              \
               : "memory")
  if constexpr (kTransposed) {
    TAPCONV_LDMATRIX(".trans");
  } else {
    TAPCONV_LDMATRIX("");
  }
#undef TAPCONV_LDMATRIX
}

/// Transposes an 8 x 8 matrix of 16-bit values of which each lane holds two.
__device__ inline std::uint32_t transpose_matrix(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// sums[16 x 8] += a[16 x 32 bytes] * b[8 x 32 bytes]
template <detail::Math kMath>
__device__ inline void mma(float* sums, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
#define TAPCONV_MMA(depth, type)                                   \
  asm("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type \
      ".f32 "                                                      \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kMath == detail::Math::kFloat16) {
    TAPCONV_MMA("k16", "f16");
  } else if constexpr (kMath == detail::Math::kBFloat16) {
    TAPCONV_MMA("k16", "bf16");
  } else {
    static_assert(kMath == detail::Math::kTf32);
    TAPCONV_MMA("k8", "tf32");
  }
#undef TAPCONV_MMA
}

/// This lane's part of the 8 x 8 unit matrix, as a B operand.
template <bool kBFloat16>
__device__ inline std::uint32_t unit_matrix() {
  const unsigned lane = threadIdx.x % 32;
  return lane / 8 == lane % 4 ? (kBFloat16 ? 0x3f80 : 0x3c00) << (lane & 4) * 4 : 0;
}

/// Widens a lane's four 16-bit values in one instruction, by multiplying them with `unit_matrix`. It is exact unless a
/// value is not finite, which makes NaN of the pair in the same place in each of the four neighbouring lanes.
template <bool kBFloat16>
__device__ inline void widen_four(float* to, std::uint32_t first, std::uint32_t second, std::uint32_t unit) {
#define TAPCONV_WIDEN(type)                                                                                     \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};" \
      : "=f"(to[0]), "=f"(to[1]), "=f"(to[2]), "=f"(to[3])                                                      \
      : "r"(first), "r"(second), "r"(unit), "f"(0.0F))
  if constexpr (kBFloat16) {
    TAPCONV_WIDEN("bf16");
  } else {
    TAPCONV_WIDEN("f16");
  }
#undef TAPCONV_WIDEN
}

/// sums[8 x 8] += a[8 x 4] * b[8 x 4]
__device__ inline void mma(double* sums, double a, double b) {
  asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
      : "+d"(sums[0]), "+d"(sums[1])
      : "d"(a), "d"(b));
}

}  // namespace tapconv::cuda::ptx
