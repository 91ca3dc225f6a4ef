// Hopper's mbarriers, and the cluster's barrier. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cstdint>

namespace tapconv::cuda::ptx {

__device__ inline void barrier_init(std::uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

/// Waits until the phase of this parity is over. A fresh barrier counts as having finished a phase of parity 1.
__device__ inline void barrier_wait(std::uint32_t barrier, int parity) {
  asm volatile("{ .reg .pred done; retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra retry; }"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

__device__ inline void barrier_arrive(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives `count` times, once the whole warp is here.
__device__ inline void barrier_arrive_as_warp(std::uint32_t barrier, int count) {
  __syncwarp();
  if (threadIdx.x % 32 == 0)
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

/// Arrives at the same barrier in a block of the cluster.
__device__ inline void barrier_arrive_in(int rank, std::uint32_t barrier) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
      :
      : "r"(barrier), "r"(rank)
      : "memory");
}

/// Arrives once this thread's earlier `copy16` calls have landed.
__device__ inline void barrier_arrive_after_copies(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

/// Maps a shared-memory address of this block to the same place in the cluster's block `rank`.
__device__ inline std::uint32_t address_in(int rank, std::uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

/// Waits for every thread of the cluster.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

/// Orders ordinary shared-memory writes before reads by the tensor cores and writes by TMA.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace tapconv::cuda::ptx
