// Turns a plan into a launch.

#include <cudaTypedefs.h>

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/gemm/problem.h"

namespace tapconv::cuda {
namespace {

/// Describes the weights to the copy engine, in boxes of one line by the tile's width.
CUtensorMap weight_boxes(const Problem& problem, Math math, int tile_width) {
  // Looked up at run time, so that the library loads on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    if (function == nullptr) throw std::runtime_error("tapconv needs a driver for CUDA 12 or later");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const int size = size_of(math);
  const cuuint64_t pitch = static_cast<cuuint64_t>(problem.gathered.source.group_bytes) * problem.gathered.table.taps;
  const std::array<cuuint64_t, 2> extent{pitch / size, static_cast<cuuint64_t>(problem.groups * problem.width)};
  const std::array<cuuint32_t, 2> box{static_cast<cuuint32_t>(kLineBytes / size), static_cast<cuuint32_t>(tile_width)};
  const std::array<cuuint32_t, 2> step{1, 1};
  CUtensorMap boxes{};
  const CUresult status = encode(&boxes, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32, 2,
                                 const_cast<std::byte*>(problem.dense.data), extent.data(), &pitch, box.data(),
                                 step.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return boxes;
}

}  // namespace

void multiply(const Queue& queue, const detail::Plan& plan, Math math, Problem& problem) {
  const detail::Variant& variant = detail::kVariants[plan.variant];
  const bool sm90 = variant.pipeline == detail::Pipeline::kSm90;
  const bool features = variant.product == detail::Product::kFeatures;
  const Gathered& gathered = problem.gathered;
  const std::int64_t height =
      features ? gathered.table.slots : std::int64_t{gathered.table.taps} * gathered.source.group_bytes / size_of(math);

  problem.tiles_across = Divisor(ceil_div(problem.width, variant.width));
  problem.group_count = Divisor(problem.groups);
  problem.tiles_down = Divisor(static_cast<int>(ceil_div<std::int64_t>(height, variant.height)));
  problem.splits = Divisor(plan.splits);
  problem.chunks = Divisor(gathered.source.chunks());
  // Every job has hundreds of bytes of results to itself, so no GPU's memory holds enough to overflow this.
  problem.jobs = problem.tiles_across.value * problem.groups * problem.tiles_down.value * plan.splits;
  // A box cannot leap over the taps that a tile skips, so it must lie within one.
  problem.boxed = sm90 && features && gathered.source.group_bytes % kLineBytes == 0;
  if (problem.boxed) problem.boxes = weight_boxes(problem, math, variant.width);

  const Kernel kernel = sm90 ? sm90_kernel(plan.variant, math) : sm80_kernel(plan.variant, math);
  const int blocks =
      plan.persistent ? std::min(problem.jobs, queue.chip().multiprocessors * variant.blocks) : problem.jobs;
  std::array<void*, 1> arguments{&problem};
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize, kernel.shared_bytes));
  check(
      cudaLaunchKernel(kernel.function, blocks, kernel.threads, arguments.data(), kernel.shared_bytes, queue.stream()));
}

}  // namespace tapconv::cuda
