#include "cuda/gemm/sm80.cuh"
#include "cuda/gemm/tiled/parts.cuh"

namespace tapconv::cuda {

Kernel tiled_sm80_kernel(int variant, Math math) { return find_kernel<sm80::Pipeline, TiledTile>(variant, math); }

}  // namespace tapconv::cuda
