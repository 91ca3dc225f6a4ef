// Moving data into, out of and ahead of shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace tapconv::cuda::ptx {

/// Hides how a value was made, so that it stays in a register and is not computed again at each use.
__device__ inline std::uint32_t keep(std::uint32_t value) { return __shfl_sync(0xffffffff, value, 0); }

/// `keep` for a value that differs from lane to lane.
__device__ inline std::uint32_t keep_own(std::uint32_t value) { return __shfl_xor_sync(0xffffffff, value, 0); }

template <class T>
__device__ inline const T* keep(const T* pointer) {
  asm("xor.b64 %0, %0, %1;" : "+l"(pointer) : "l"(std::uint64_t{blockIdx.z}));  // Grids here are flat: this is zero.
  return pointer;
}

/// A weaker `keep` that costs no instruction. It stops the compiler from folding a value's computation into its uses.
__device__ inline std::uint32_t opaque(std::uint32_t value) {
  asm("" : "+r"(value));
  return value;
}
__device__ inline std::uint64_t opaque(std::uint64_t value) {
  asm("" : "+l"(value));
  return value;
}

/// The bits of `set` where `mask` has ones, and those of `clear` elsewhere.
__device__ inline std::uint32_t blend(std::uint32_t mask, std::uint32_t set, std::uint32_t clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xca;" : "+r"(mask) : "r"(set), "r"(clear));
  return mask;
}

/// Adds to a pointer, in a way that the compiler cannot rearrange into longer arithmetic.
template <class T>
__device__ inline const T* advance(const T* pointer, std::int64_t elements) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(elements * std::int64_t{sizeof(T)}));
  return pointer;
}

/// The position of the highest set bit, or -1 if there is none. The compiler would take three more instructions.
__device__ inline int highest_bit(unsigned bits) {
  int place = 0;
  asm("bfind.u32 %0, %1;" : "=r"(place) : "r"(bits));
  return place;
}

/// Starts a cp.async of 16 bytes to shared memory. If not `present`, it writes zeros and never reads `from`. `kNear`
/// keeps the line in the L1 cache.
template <bool kNear = false>
__device__ inline void copy16(std::uint32_t to, const void* from, bool present) {
#define TAPCONV_COPY16(cache)                                                    \
  asm volatile("{ .reg .pred absent; setp.eq.b32 absent, %2, 0; cp.async." cache \
               ".shared.global [%0], [%1], 16, absent; }"                        \
               :                                                                 \
               : "r"(to), "l"(from), "r"(static_cast<int>(present)))
  if constexpr (kNear) {
    TAPCONV_COPY16("ca");
  } else {
    TAPCONV_COPY16("cg");
  }
#undef TAPCONV_COPY16
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits until at most `kPending` of this thread's committed groups are in flight.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// True in one lane of a whole warp, in a way that tells the compiler that only one lane goes on.
__device__ inline bool is_elected() {
  int elected = 0;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.b32 %0, 1, 0, chosen; }" : "=r"(elected));
  return elected != 0;
}

/// Starts a TMA load of the tensor map's box at `corner`, which has `bytes`. The phase of `barrier` cannot end until
/// the box has landed. In a cluster each block loads one such box and multicasts it to all.
template <int kCluster = 1>
__device__ inline void tma_load(std::uint32_t to, const CUtensorMap& from, int3 corner, int bytes,
                                std::uint32_t barrier) {
  asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(kCluster * bytes) : "memory");
#define TAPCONV_TMA_LOAD(modifier, blocks)                                                                 \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier      \
               " [%0], [%1, {%2, %3, %4}], [%5]" blocks ";"                                                \
               :                                                                                           \
               : "r"(to), "l"(&from), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(barrier), "h"(kAll) \
               : "memory")
  constexpr std::uint16_t kAll = (1 << kCluster) - 1;
  if constexpr (kCluster == 1) {
    TAPCONV_TMA_LOAD("", "");
  } else {
    TAPCONV_TMA_LOAD(".multicast::cluster", ", %6");
  }
#undef TAPCONV_TMA_LOAD
}

__device__ inline void prefetch_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
__device__ inline void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Loads words that no kernel is writing. If not `present`, it does nothing.
__device__ inline void reload_global(int (&to)[4], const void* from, bool present) {
  asm volatile(
      "{ .reg .pred present; setp.ne.b32 present, %5, 0; @present ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
      : "l"(from), "r"(static_cast<int>(present)));
}
/// Loads a word that no kernel is writing, here and not earlier.
__device__ inline int load_again(const int* from) {
  int value;
  asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(value) : "l"(from));
  return value;
}
/// Loads words that no kernel is writing. If not `present`, each word becomes `otherwise`.
__device__ inline void load_global(int (&to)[2], const void* from, bool present, int otherwise = 0) {
  to[0] = to[1] = otherwise;
  asm volatile("{ .reg .pred present; setp.ne.b32 present, %3, 0; @present ld.global.nc.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(to[0]), "+r"(to[1])
               : "l"(from), "r"(static_cast<int>(present)));
}
__device__ inline void load_global(int (&to)[4], const void* from, bool present, int otherwise = 0) {
  to[0] = to[1] = to[2] = to[3] = otherwise;
  reload_global(to, from, present);
}

/// The compiler breaks up a plain store of a chunk when it cannot prove the address's alignment.
__device__ inline void store_global(void* address, const uint4& value) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w));
}

/// Adds to a float without waiting for it. If not `present`, it does nothing.
__device__ inline void add_global(float* address, float value, bool present) {
  asm volatile("{ .reg .pred present; setp.ne.b32 present, %2, 0; @present red.global.add.f32 [%0], %1; }"
               :
               : "l"(address), "f"(value), "r"(static_cast<int>(present)));
}

__device__ inline void store_shared(std::uint32_t address, std::uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}
__device__ inline void store_shared(std::uint32_t address, const uint4& value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}
__device__ inline float4 load_in_cluster(std::uint32_t address) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address)
               : "memory");
  return value;
}
__device__ inline void load_shared(std::uint32_t& value, std::uint32_t address) {
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
}
__device__ inline void load_shared(double& value, std::uint32_t address) {
  asm volatile("ld.shared.f64 %0, [%1];" : "=d"(value) : "r"(address) : "memory");
}

}  // namespace tapconv::cuda::ptx
