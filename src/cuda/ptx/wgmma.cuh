// Hopper's warpgroup-wide matrix instructions (sm_90a).
#pragma once

#include <cstdint>

#include "cuda/plan/variants.h"

namespace tapconv::cuda::ptx {

/// Describes an operand in shared memory: 128-byte lines, swizzled in groups of eight. `panel_bytes`, the distance
/// between runs of 64 columns, matters to transposed operands only.
__device__ inline std::uint64_t matrix_descriptor(std::uint32_t address, int panel_bytes) {
  constexpr std::uint64_t kGroupBytes = 1024;
  constexpr std::uint64_t kSwizzle128 = 1;
  return address >> 4 | std::uint64_t(panel_bytes >> 4) << 16 | (kGroupBytes >> 4) << 32 | kSwizzle128 << 62;
}

/// Describes an unswizzled operand that lies in planes, each of which has one chunk of every line.
__device__ inline std::uint64_t plane_descriptor(std::uint32_t address, int plane_bytes) {
  constexpr std::uint64_t kGroupBytes = 128;
  return address >> 4 | std::uint64_t(plane_bytes >> 4) << 16 | (kGroupBytes >> 4) << 32;
}

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
/// Waits until at most `kPending` committed groups are in flight.
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving a use of these sums across a `wgmma_begin` or `wgmma_wait`.
template <int kCount>
__device__ inline void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kCount>
__device__ inline void pin(std::uint32_t (&operands)[kCount][4]) {
#pragma unroll
  for (auto& words : operands)
    asm volatile("" : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])::"memory");
}

/// Warpgroups of a block trade registers: one must shrink before another can grow.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// clang-format off
// The instruction names each of its sums, so its operand lists are spelled out once per width. The descriptors pose
// as outputs, which makes them %0 and %1 at every width.
#define TAPCONV_NAMES_16 "%2,%3,%4,%5,%6,%7,%8,%9"
#define TAPCONV_NAMES_32 TAPCONV_NAMES_16 ",%10,%11,%12,%13,%14,%15,%16,%17"
#define TAPCONV_NAMES_64 TAPCONV_NAMES_32 ",%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33"
#define TAPCONV_NAMES_96 TAPCONV_NAMES_64 ",%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49"
#define TAPCONV_NAMES_128 TAPCONV_NAMES_96 ",%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65"
#define TAPCONV_NAMES_256 TAPCONV_NAMES_128                                          \
  ",%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81"                 \
  ",%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97"                 \
  ",%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113"   \
  ",%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129"

#define TAPCONV_SUMS_4(at) "+f"(sums[at]), "+f"(sums[(at) + 1]), "+f"(sums[(at) + 2]), "+f"(sums[(at) + 3])
#define TAPCONV_COLUMNS_16(at) TAPCONV_SUMS_4(at), TAPCONV_SUMS_4((at) + 4)
#define TAPCONV_COLUMNS_32(at) TAPCONV_COLUMNS_16(at), TAPCONV_COLUMNS_16((at) + 8)
#define TAPCONV_COLUMNS_64(at) TAPCONV_COLUMNS_32(at), TAPCONV_COLUMNS_32((at) + 16)
#define TAPCONV_COLUMNS_96(at) TAPCONV_COLUMNS_64(at), TAPCONV_COLUMNS_32((at) + 32)
#define TAPCONV_COLUMNS_128(at) TAPCONV_COLUMNS_64(at), TAPCONV_COLUMNS_64((at) + 32)
#define TAPCONV_COLUMNS_256(at) TAPCONV_COLUMNS_128(at), TAPCONV_COLUMNS_128((at) + 64)

#define TAPCONV_WGMMA(width, types, layout)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width types             \
               " {" TAPCONV_NAMES_##width "}, %0, %1, 1, 1, 1" layout ";"   \
               : "+l"(a), "+l"(b), TAPCONV_COLUMNS_##width(0))

#define TAPCONV_WGMMA_16(width, types)                                              \
  if constexpr (kTransposeA && kTransposeB) TAPCONV_WGMMA(width, types, ", 1, 1");  \
  if constexpr (kTransposeA && !kTransposeB) TAPCONV_WGMMA(width, types, ", 1, 0"); \
  if constexpr (!kTransposeA && kTransposeB) TAPCONV_WGMMA(width, types, ", 0, 1"); \
  if constexpr (!kTransposeA && !kTransposeB) TAPCONV_WGMMA(width, types, ", 0, 0")

#define TAPCONV_DEFINE_WGMMA(width)                                                           \
  template <detail::Math kMath, bool kTransposeA, bool kTransposeB>                           \
  __device__ inline void wgmma(float(&sums)[(width) / 2], std::uint64_t a, std::uint64_t b) { \
    if constexpr (kMath == detail::Math::kFloat16) {                                          \
      TAPCONV_WGMMA_16(width, "k16.f32.f16.f16");                                             \
    } else if constexpr (kMath == detail::Math::kBFloat16) {                                  \
      TAPCONV_WGMMA_16(width, "k16.f32.bf16.bf16");                                           \
    } else {                                                                                  \
      static_assert(kMath == detail::Math::kTf32 && !kTransposeA && !kTransposeB,             \
                    "wgmma transposes 16-bit operands only");                                 \
      TAPCONV_WGMMA(width, "k8.f32.tf32.tf32", "");                                           \
    }                                                                                         \
  }

// sums[64 x width] += a[64 x 32 bytes] * b[width x 32 bytes], asynchronously.
TAPCONV_DEFINE_WGMMA(16)
TAPCONV_DEFINE_WGMMA(32)
TAPCONV_DEFINE_WGMMA(64)
TAPCONV_DEFINE_WGMMA(96)
TAPCONV_DEFINE_WGMMA(128)
TAPCONV_DEFINE_WGMMA(256)

// The wgmma whose `a` is in registers, laid out as for `mma`. Its four words are the operands after the sums.
#define TAPCONV_WGMMA_HELD(width, types, words, layout)                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width types                              \
               " {" TAPCONV_NAMES_##width "}, {" words "}, %1, 1, 1, 1" layout ";"           \
               : "=r"(unused), "+l"(b), TAPCONV_COLUMNS_##width(0)                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))

#define TAPCONV_DEFINE_WGMMA_HELD(width, words)                                                           \
  template <detail::Math kMath>                                                                           \
  __device__ inline void wgmma(float(&sums)[(width) / 2], const std::uint32_t(&a)[4], std::uint64_t b) {  \
    int unused;                                                                                           \
    if constexpr (kMath == detail::Math::kFloat16) {                                                      \
      TAPCONV_WGMMA_HELD(width, "k16.f32.f16.f16", words, ", 0");                                         \
    } else if constexpr (kMath == detail::Math::kBFloat16) {                                              \
      TAPCONV_WGMMA_HELD(width, "k16.f32.bf16.bf16", words, ", 0");                                       \
    } else {                                                                                              \
      TAPCONV_WGMMA_HELD(width, "k8.f32.tf32.tf32", words, "");                                           \
    }                                                                                                     \
  }

TAPCONV_DEFINE_WGMMA_HELD(16, "%10,%11,%12,%13")
TAPCONV_DEFINE_WGMMA_HELD(32, "%18,%19,%20,%21")
TAPCONV_DEFINE_WGMMA_HELD(64, "%34,%35,%36,%37")
TAPCONV_DEFINE_WGMMA_HELD(128, "%66,%67,%68,%69")
TAPCONV_DEFINE_WGMMA_HELD(256, "%130,%131,%132,%133")
// clang-format on

}  // namespace tapconv::cuda::ptx
