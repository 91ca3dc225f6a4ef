// Running sums over the threads of a warp, and of a block of 32 warps.
#pragma once

#include "cuda/support/runtime.h"

namespace tapconv::cuda {

/// The sum of the values of the lanes up to this one.
__device__ inline int warp_inclusive_sum(int sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  return sum;
}

/// The sum of the values of the threads before this one.
__device__ inline int block_exclusive_sum(int value, int (&warp_sums)[32]) {
  const int sum = warp_inclusive_sum(value);
  if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  return sum - value +
         __reduce_add_sync(kWholeWarp, threadIdx.x % 32 < threadIdx.x / 32 ? warp_sums[threadIdx.x % 32] : 0);
}

}  // namespace tapconv::cuda
