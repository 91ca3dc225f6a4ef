#include "cuda/gemm/sm90.cuh"
#include "cuda/gemm/sparse/parts.cuh"

namespace tapconv::cuda {

Kernel sparse_sm90_kernel(int variant, Math math) { return find_kernel<sm90::Pipeline, SparseTile>(variant, math); }

}  // namespace tapconv::cuda
