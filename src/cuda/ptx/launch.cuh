// Programmatic dependent launch (PDL): on Hopper, a kernel's launch can overlap the end of the kernel before it.
#pragma once

namespace tapconv::cuda::ptx {

/// Every kernel that a `Queue` launches with PDL calls this before it touches global memory. It waits until the earlier
/// kernels are done, unless `pdl_skip_wait`, and then lets the next kernel start and run as far as its own such call.
///
/// PTX makes earlier kernels' writes visible only to a grid that waits here. So a kernel that skips the wait may read
/// only what was complete at the last `Queue::pdl_fence`.
__device__ inline void pdl_wait_and_trigger(bool pdl_skip_wait = false) {
#if __CUDA_ARCH__ >= 900
  if (!pdl_skip_wait) asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// The wait alone: for a kernel that has skipped it until now, or whose launch has `pdl_waits`.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// A kernel that skipped its wait ends with this, so that a later kernel that waits for it waits for the earlier ones
/// too.
__device__ inline void pdl_wait_before_exit() {
  if (blockIdx.x + 1 == gridDim.x) pdl_wait();
}

}  // namespace tapconv::cuda::ptx
