// Overlapping a kernel's launch with the end of the one before it, on Hopper.
#pragma once

namespace tapconv::cuda::ptx {

/// Every kernel that an overlapping `Queue` launches calls this before it touches global memory. It waits until the
/// earlier kernels are done, and then lets the next one start as far as this call.
__device__ inline void follow_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace tapconv::cuda::ptx
