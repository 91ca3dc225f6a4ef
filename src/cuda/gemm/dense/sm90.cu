#include "cuda/gemm/dense/parts.cuh"
#include "cuda/gemm/sm90.cuh"

namespace tapconv::cuda {

Kernel dense_sm90_kernel(int variant, Math math) { return find_kernel<sm90::Pipeline, DenseTile>(variant, math); }

}  // namespace tapconv::cuda
