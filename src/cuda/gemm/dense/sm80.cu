#include "cuda/gemm/dense/parts.cuh"
#include "cuda/gemm/sm80.cuh"

namespace tapconv::cuda {

Kernel dense_sm80_kernel(int variant, Math math) { return find_kernel<sm80::Pipeline, DenseTile>(variant, math); }

}  // namespace tapconv::cuda
