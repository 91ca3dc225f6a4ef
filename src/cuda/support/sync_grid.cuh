#pragma once

#include <cooperative_groups.h>

namespace tapconv::cuda {

/// Waits for all threads of a cooperative launch. A grid of one block uses the block's barrier, which saves a
/// microsecond.
__device__ inline void sync_grid() { gridDim.x == 1 ? __syncthreads() : cooperative_groups::this_grid().sync(); }

}  // namespace tapconv::cuda
