// Overlapping a kernel's launch with the end of the one before it, on Hopper.
#pragma once

namespace tapconv::cuda::ptx {

/// Every kernel that an overlapping `Queue` launches calls this before it touches global memory. It waits until the
/// earlier kernels are done, unless this one runs `beside` them, and then lets the next one start as far as this call.
///
/// PTX makes earlier kernels' writes visible only to a grid that waits here. So a kernel beside others reads only what
/// was complete before the first of them started: see `Queue::settle`.
__device__ inline void follow_earlier_kernels(bool beside = false) {
#if __CUDA_ARCH__ >= 900
  if (!beside) asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// A kernel that may run beside others ends with this, so that whatever follows it follows them too.
__device__ inline void outlast_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  if (blockIdx.x + 1 == gridDim.x) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace tapconv::cuda::ptx
