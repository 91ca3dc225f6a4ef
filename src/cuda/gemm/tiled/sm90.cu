#include "cuda/gemm/sm90.cuh"
#include "cuda/gemm/tiled/parts.cuh"

namespace tapconv::cuda {

Kernel tiled_sm90_kernel(int variant, Math math) { return find_kernel<sm90::Pipeline, TiledTile>(variant, math); }

}  // namespace tapconv::cuda
