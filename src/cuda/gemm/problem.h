// The arguments of the GEMM kernels, and the one way to launch each kind.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/divisor.h"
#include "core/generic/activation.h"
#include "core/window.h"
#include "cuda/maps/map.h"
#include "cuda/plan/plan.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

using detail::Addressing;
using detail::Divisor;
using detail::kLineBytes;
using detail::Math;
using detail::Window;

/// A chunk is the unit of every copy: what one thread moves with one instruction.
inline constexpr int kChunkBytes = 16;

__host__ __device__ inline bool lies_on_chunk(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % kChunkBytes == 0;
}

/// A row-major matrix. Each row has a part for each group, which starts on a chunk and is padded with zeros to whole
/// chunks.
struct Matrix {
  const std::byte* data = nullptr;
  int group_bytes = 0;
  int row_bytes = 0;

  [[nodiscard]] constexpr int chunks() const { return group_bytes / kChunkBytes; }
  [[nodiscard]] constexpr const std::byte* group(int index) const { return data + std::int64_t{group_bytes} * index; }
};

/// The matrix [slots, taps * channels] of the rows that a table names, for each group. An implicit GEMM reads it
/// through the table and never stores it.
struct Gathered {
  Table table;
  Repeats repeats;  ///< Empty unless the table is an adjoint's.
  Matrix source;
};

/// The public `Epilogue`, with the bias, as kernels take it. A matrix with null `data` is absent. Where a kernel reads
/// the caller's array in place, as it does a dense layer's residual, only `data` is set.
struct DeviceEpilogue {
  Matrix bias, residual;
  detail::Activator activator;
};

/// Whether an activation takes more than an instruction or two.
constexpr bool is_costly(const detail::Activator& activator) {
  bool costly = false;
  activator.visit<false>([&](auto /*activate*/) { costly = true; });
  return costly;
}

/// The epilogue of a dense layer's forward pass, with its bias and residual in place.
inline DeviceEpilogue epilogue_of(const detail::DenseCall& call) {
  const std::optional<View>& residual = call.epilogue.residual;
  return {{static_cast<const std::byte*>(call.bias)},
          {residual ? static_cast<const std::byte*>(residual->data) : nullptr},
          detail::Activator(call.epilogue)};
}

/// Where a product's sums go: a matrix of the output's type or, if `wide`, of the sums' type, one for each split.
struct Results {
  void* data = nullptr;
  bool wide = false;
  std::int64_t pitch = 0;        ///< Elements from one row to the next.
  std::int64_t split_pitch = 0;  ///< Elements from one split's matrix to the next.
  bool channels_first = false;   ///< Whether a dense layer's features go to [samples, pitch, cells] instead.
};

/// The implicit GEMM of a convolution (see `Product`), without its map. The fields' offsets decide how the
/// compiler groups its loads of them, so a change here can move the registers and spills of every kernel.
struct Problem {
  Matrix source;  ///< The rows that the map names.
  int taps = 0;
  int groups = 1;
  /// The operand that is not gathered. For `kFeatures` it is the weights [groups * width, taps * channels], in which a
  /// "row" is one tap's channels. For `kWgrad` it is the output's gradient [rows, groups * width].
  Matrix dense;
  /// For an input's gradient, `dense` may instead be the layer's weights as they lie, [channels, taps * width], and
  /// `mirrored` reverses their taps. See `Variant::transposes_weights`.
  bool transposed = false, mirrored = false;
  int width = 0;            ///< The GEMM's N: the columns of one group's results.
  DeviceEpilogue epilogue;  ///< Only for features. The first split adds the bias and any residual.
  /// [rows, groups * width] for features; [groups * width, taps * channels] for a weight gradient.
  Results results;
  bool pdl_skip_wait = false;  ///< As in `Launch`.

  // Set by `multiply`.
  Divisor tiles_across, group_count, tiles_down, splits, chunks;
  int jobs = 0;
  bool tapered = false;  ///< Whether later splits of a sparse weight gradient are shorter, so that all end together.
  bool by_split = false, clustered = false;  ///< The plan's `regrouped` and `clustered`.
  bool near = false;      ///< Whether rows are so short that they are better read through the L1 cache.
  bool uses_tma = false;  ///< Whether TMA loads `dense`, through `tensor_map`.
  int first_split = 0;    ///< Of this launch, in a chain.
  CUtensorMap tensor_map{};
};

struct SparseProblem : Problem {
  Table table;
  Repeats repeats;
  const void* norm = nullptr;  ///< The data of `Epilogue::norm`. Every part multiplies by it, and the first adds.
  /// If set, each math warp of the grid adds to its own part of these: see `Moments`.
  float* moments = nullptr;
  void* carry = nullptr;  ///< Only for a `Plan::chained` product: see sparse/carried_sums.cuh.
  int run_jobs = 0;       ///< Set by `multiply`: the jobs of features for each run of slots.
  int rows = 0;           ///< Those of the results. Only the pointwise kernel reads this.
};

/// What `multiply` makes of a `SparseProblem` for the pointwise kernel, whose rows TMA loads too.
struct PointwiseProblem : SparseProblem {
  CUtensorMap source_map{};
};

struct DenseProblem : Problem {
  Window window;
  bool source_rounded = false;  ///< Whether a float32 `source` holds TF32 values.
};

Math math_for(DType dtype, bool allow_tf32);

/// The most math warps that a launch for these features has.
std::int64_t warps_of(const Queue& queue, const detail::Plan& plan, const SparseProblem& problem);

void multiply(const Queue& queue, const detail::Plan& plan, Math math, SparseProblem& problem);
void multiply(const Queue& queue, const detail::Plan& plan, Math math, DenseProblem& problem);
/// Runs the plan's kernel on a problem of its kind, which has this many jobs. A kernel that keeps its weights needs
/// room for them.
void launch(const Queue& queue, const detail::Plan& plan, Math math, int jobs, void* problem, int weight_bytes = 0,
            bool pdl_skip_wait = false);

/// Makes a TMA tensor map whose boxes are `lines` swizzled lines. `extent` starts with the contiguous axis, and `pitch`
/// has the other two axes' strides in bytes.
CUtensorMap make_tensor_map(const void* data, int element_bytes, const std::array<cuuint64_t, 3>& extent,
                            const std::array<cuuint64_t, 2>& pitch, int lines);

/// One instantiation of a pipeline.
struct Kernel {
  const void* function = nullptr;
  int threads = 0;
  int shared_bytes = 0;
};

/// Each of these finds a kernel, and is defined in the folder of its addressing. `variant` indexes `kVariants`.
Kernel sparse_sm90_kernel(int variant, Math math);
Kernel sparse_sm80_kernel(int variant, Math math);
Kernel resident_kernel(int variant, Math math);
Kernel pointwise_kernel(int variant, Math math);
Kernel dense_sm90_kernel(int variant, Math math);
Kernel dense_sm80_kernel(int variant, Math math);
Kernel tiled_sm90_kernel(int variant, Math math);
Kernel tiled_sm80_kernel(int variant, Math math);

}  // namespace tapconv::cuda
