#include "cuda/gemm/sm80.cuh"
#include "cuda/gemm/sparse/parts.cuh"

namespace tapconv::cuda {

Kernel sparse_sm80_kernel(int variant, Math math) { return find_kernel<sm80::Pipeline, SparseTile>(variant, math); }

}  // namespace tapconv::cuda
