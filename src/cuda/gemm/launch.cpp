// Turns a plan into a launch.

#include <cudaTypedefs.h>

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/gemm/problem.h"

namespace tapconv::cuda {
namespace {

using detail::Pipeline;
using detail::Product;

/// Persistent blocks that run many unequal jobs drift apart, until they no longer share rows in the L2 cache. So a long
/// table is cut into several launches, each of which takes from this many slots to twice as many.
constexpr int kStretchSlots = 1 << 21;

/// Moves the start of a table on. Its `slots` remain as the pitch of its arrays.
void skip_slots(SparseProblem& problem, int slots) {
  problem.table.inputs += slots;
  problem.table.outputs += slots;
  if (problem.table.masks != nullptr) problem.table.masks += slots / kSlabRows;
  if (problem.repeats.depths != nullptr) problem.repeats.depths += slots / kSlabRows;
}

/// Cuts a product into jobs and launches it. `row_tiles` counts the tiles along M, and matters only for features.
void run(const Queue& queue, const detail::Plan& plan, Math math, Problem& problem, int row_tiles) {
  const detail::Variant& variant = detail::kVariants[plan.variant];
  const bool features = variant.product == Product::kFeatures;
  const auto fan_in_bytes = static_cast<cuuint64_t>(problem.taps) * problem.source.group_bytes;
  const cuuint64_t fan_in = fan_in_bytes / size_of(math);

  problem.tiles_across = Divisor(ceil_div(problem.width, variant.block_n));
  problem.group_count = Divisor(problem.groups);
  problem.tiles_down = Divisor(features ? row_tiles : static_cast<int>(ceil_div<cuuint64_t>(fan_in, variant.block_m)));
  problem.splits = Divisor(plan.splits);
  problem.chunks = Divisor(problem.source.chunks());
  // Every job has hundreds of bytes of results to itself, so no GPU's memory holds enough to overflow this.
  problem.jobs =
      problem.tiles_across.value * problem.groups * problem.tiles_down.value * (plan.chained ? 1 : plan.splits);
  // A TMA load cannot leap over the taps that a tile skips, so TMA needs every stage to lie within one tap.
  problem.uses_tma = variant.pipeline == Pipeline::kSm90 && features && problem.source.group_bytes % kLineBytes == 0;
  problem.near = variant.addressing == Addressing::kDense && problem.source.group_bytes < kLineBytes;
  problem.tapered = problem.jobs > queue.chip().multiprocessors * blocks_on(queue.chip(), variant);
  problem.by_split = plan.regrouped;
  problem.clustered = plan.clustered;
  if (problem.transposed) {
    const int size = size_of(math);
    const cuuint64_t columns = static_cast<cuuint64_t>(problem.taps) * problem.width;
    problem.tensor_map = make_tensor_map(problem.dense.data, size, {columns, fan_in / problem.taps, 1},
                                         {columns * size, columns * size}, kLineBytes / size);
  } else if (problem.uses_tma || variant.pipeline == Pipeline::kPointwise) {
    const cuuint64_t rows = static_cast<cuuint64_t>(problem.groups) * problem.width;
    problem.tensor_map = make_tensor_map(problem.dense.data, size_of(math), {fan_in, rows, 1},
                                         {fan_in_bytes, fan_in_bytes}, variant.block_n);
  }
  launch(queue, plan, math, problem.jobs, &problem, variant.resident_bytes(problem.taps, problem.source.group_bytes),
         problem.pdl_skip_wait);
}

int blocks_for(const Queue& queue, const detail::Plan& plan, int jobs) {
  const detail::Variant& variant = detail::kVariants[plan.variant];
  const int at_once = queue.chip().multiprocessors * variant.blocks / variant.cluster;
  return (plan.persistent ? std::min(jobs, at_once - at_once % plan.tiles_across) : jobs) * variant.cluster;
}

Kernel find_kernel(int index, Math math) {
  const detail::Variant& variant = detail::kVariants[index];
  const bool sm90 = variant.pipeline == Pipeline::kSm90;
  if (variant.pipeline == Pipeline::kResident) return resident_kernel(index, math);
  if (variant.pipeline == Pipeline::kPointwise) return pointwise_kernel(index, math);
  if (variant.addressing == Addressing::kSparse) return (sm90 ? sparse_sm90_kernel : sparse_sm80_kernel)(index, math);
  if (variant.addressing == Addressing::kDense) return (sm90 ? dense_sm90_kernel : dense_sm80_kernel)(index, math);
  return (sm90 ? tiled_sm90_kernel : tiled_sm80_kernel)(index, math);
}

}  // namespace

Math math_for(DType dtype, bool allow_tf32) {
  if (dtype == DType::kFloat16) return Math::kFloat16;
  if (dtype == DType::kBFloat16) return Math::kBFloat16;
  if (dtype == DType::kFloat64) return Math::kFloat64;
  return allow_tf32 ? Math::kTf32 : Math::kFloat32;
}

std::int64_t warps_of(const Queue& queue, const detail::Plan& plan, const SparseProblem& problem) {
  const detail::Variant& variant = detail::kVariants[plan.variant];
  const int jobs = problem.table.slots / variant.block_m * ceil_div(problem.width, variant.block_n) * problem.groups;
  return std::int64_t{blocks_for(queue, plan, jobs * plan.splits)} * variant.math_warpgroups * 4;
}

void multiply(const Queue& queue, const detail::Plan& plan, Math math, SparseProblem& problem) {
  const detail::Variant& variant = detail::kVariants[plan.variant];
  const int slots = problem.table.slots;
  problem.run_jobs =
      kRunSlots / variant.block_m * ceil_div(problem.width, variant.block_n) * problem.groups * plan.splits;
  if (variant.pipeline == Pipeline::kPointwise) {
    const Matrix& source = problem.source;
    const cuuint64_t channels = source.group_bytes / size_of(math), rows = problem.rows, pitch = source.row_bytes;
    PointwiseProblem pointwise{
        problem, make_tensor_map(source.data, size_of(math), {channels, rows, 1}, {pitch, pitch}, kSlabRows)};
    return run(queue, plan, math, pointwise, ceil_div(problem.rows, kSlabRows));
  }
  if (plan.chained) {
    // Each split starts while the one before it ends, and waits for that only in its epilogue.
    if (!problem.pdl_skip_wait) queue.pdl_fence();
    for (; problem.first_split < plan.splits; ++problem.first_split, problem.pdl_skip_wait = true)
      run(queue, plan, math, problem, slots / variant.block_m);
    return;
  }
  const bool drifts = plan.persistent && variant.product == Product::kFeatures && problem.table.used_rows == nullptr;
  const int stretches = drifts ? slots / kStretchSlots : 0;
  if (stretches <= 1) return run(queue, plan, math, problem, slots / variant.block_m);
  const int length = ceil_div(slots / kRunSlots, stretches) * kRunSlots;
  for (int left = slots; left > 0; left -= length) {
    run(queue, plan, math, problem, std::min(left, length) / variant.block_m);
    if (left > length) skip_slots(problem, length);
    problem.pdl_skip_wait = false;
  }
}

void multiply(const Queue& queue, const detail::Plan& plan, Math math, DenseProblem& problem) {
  const int tiles = (problem.window.rows - 1) / detail::kVariants[plan.variant].block_m + 1;
  run(queue, plan, math, problem, tiles * problem.window.phase_count.value);
}

void launch(const Queue& queue, const detail::Plan& plan, Math math, int jobs, void* problem, int weight_bytes,
            bool pdl_skip_wait) {
  const Kernel kernel = find_kernel(plan.variant, math);
  const detail::Variant& variant = detail::kVariants[plan.variant];
  const int blocks = blocks_for(queue, plan, jobs);
  const int shared_bytes = kernel.shared_bytes + weight_bytes;
  const int cluster = plan.clustered ? plan.splits : variant.cluster;
  queue.launch_blocks(kernel.function, {blocks, kernel.threads, shared_bytes, cluster, pdl_skip_wait}, &problem);
}

CUtensorMap make_tensor_map(const void* data, int element_bytes, const std::array<cuuint64_t, 3>& extent,
                            const std::array<cuuint64_t, 2>& pitch, int lines) {
  static const auto encode =
      reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(driver_function("cuTensorMapEncodeTiled"));
  const std::array<cuuint32_t, 3> box{static_cast<cuuint32_t>(kLineBytes / element_bytes),
                                      static_cast<cuuint32_t>(lines), 1};
  const std::array<cuuint32_t, 3> step{1, 1, 1};
  // The only four-byte type that TMA loads is TF32, and this data type makes TMA round it.
  const auto type = element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  CUtensorMap tensor_map{};
  const CUresult status = encode(&tensor_map, type, 3, const_cast<void*>(data), extent.data(), pitch.data(), box.data(),
                                 step.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  return tensor_map;
}

}  // namespace tapconv::cuda
