// A tile's shape and types, and how one stage of it lies in shared memory.
//
// A stage holds operand A and then operand B, as 128-byte lines whose eight chunks are swizzled by the line's number.
//   Features: a line is one row's next 128 bytes of (tap, channel). A has `kBlockM` lines and B `kBlockN`,
//             unless B is transposed weights, which lie as in Wgrad.
//   Wgrad:    the sum runs over rows, so both operands arrive transposed. Each is cut into panels one line wide and
//             `kDepth` rows deep.
//   Tiled:    each operand lies as in Features or as in Wgrad, which may change from stage to stage.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <tuple>
#include <type_traits>

#include "cuda/gemm/problem.h"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

inline constexpr int kWarpgroupThreads = 128;
/// Threads that load a stage: 16 teams of 8, a team to a line and a thread to a chunk.
inline constexpr int kLoadThreads = 128;
inline constexpr int kLineChunks = kLineBytes / kChunkBytes;
inline constexpr int kTeams = kLoadThreads / kLineChunks;
inline constexpr int kTeamsBytes = kTeams * kLineBytes;
/// A matrix instruction consumes a quarter of a stage.
inline constexpr int kSlices = 4;

/// A stage's flags. The low four bits say which slabs are live, that is, have something to multiply; these follow them.
inline constexpr unsigned kLastStage = 1 << 4, kATransposed = 1 << 5, kBTransposed = 1 << 6;
/// TMA loads the whole stage, so the threads copy nothing.
inline constexpr unsigned kTmaOnly = 1 << 7;
/// The bits from here on count following stages that TMA loads too, and whose flags need no reading.
inline constexpr int kAlikeShift = 8;

template <int kVariant, Math kTileMath>
struct Tile {
  static constexpr int kIndex = kVariant;
  static constexpr Math kMath = kTileMath;
  /// The type of operands A and B in memory.
  using ElementOperand =
      std::tuple_element_t<static_cast<int>(kMath), std::tuple<half, nv_bfloat16, float, float, double>>;
  using ElementAccumulator = std::conditional_t<kMath == Math::kFloat64, double, float>;
  /// The type to which the sums are rounded, and that of the bias and the residual.
  using ElementOutput = ElementOperand;

  static constexpr int kBlockM = detail::kVariants[kVariant].block_m;
  static constexpr int kBlockN = detail::kVariants[kVariant].block_n;
  static constexpr int kStages = detail::kVariants[kVariant].stages;
  static constexpr int kBlocks = detail::kVariants[kVariant].blocks;
  static constexpr int kMathWarpgroups = detail::kVariants[kVariant].math_warpgroups;
  static constexpr int kCluster = detail::kVariants[kVariant].cluster;
  static constexpr int kClusterDown = detail::kVariants[kVariant].cluster_down();
  static constexpr int kClusterAcross = detail::kVariants[kVariant].cluster_across();
  static constexpr bool kTransposed = detail::kVariants[kVariant].product == detail::Product::kWgrad;
  /// Whether each stage's flags say which operands are transposed, in place of `kTransposed`.
  static constexpr bool kMixed = detail::kVariants[kVariant].addressing == Addressing::kTiled;
  /// Whether each stage's flags say if the weights are transposed.
  static constexpr bool kTransposesWeights = detail::kVariants[kVariant].transposes_weights(kMath);
  /// Whether the kernel rounds its operands to TF32, which the tensor cores would truncate. Rounding would cost sparse
  /// layers a seventh of their speed, and they use TF32 only when they are asked to.
  static constexpr bool kRoundsTf32 =
      kMath == Math::kTf32 && detail::kVariants[kVariant].addressing != Addressing::kSparse;
  static constexpr bool kClustersSplits = detail::kVariants[kVariant].clusters_splits();
  static constexpr bool kSumsMoments = detail::kVariants[kVariant].sums_moments(kMath);
  static constexpr bool kChains = detail::kVariants[kVariant].chains(kMath);

  static constexpr int kSlabs = kBlockM / kSlabRows;
  static constexpr unsigned kAllSlabs = (1 << kSlabs) - 1;
  static constexpr int kDepth = kLineBytes / sizeof(ElementOperand);
  static constexpr int kChunkElements = kChunkBytes / sizeof(ElementOperand);
  static constexpr int kSlabBytes = kSlabRows * kLineBytes;
  static constexpr int kPanelBytes = kDepth * kLineBytes;
  static constexpr int kABytes = kBlockM * kLineBytes;
  static constexpr int kBBytes = (kTransposed ? round_up(kBlockN, kDepth) : kBlockN) * kLineBytes;
  static constexpr int kStageBytes = kABytes + kBBytes;

  /// This block's place in its cluster.
  __device__ static int rank() { return static_cast<int>(blockIdx.x % kCluster); }

  static_assert(kBlockM % kSlabRows == 0 && kRunSlots % kBlockM == 0 && kBlockN % 16 == 0);
};

__device__ inline std::uint32_t swizzled(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line % 8)) * kChunkBytes;
}

/// Returns `base` moved on by `index * bytes` bytes. This PTX becomes one instruction, where plain C++ or `mad.wide`
/// may take up to five. A negative index gives nonsense.
template <class T>
__device__ inline const T* displaced(const T* base, int index, int bytes) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0; mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high;"
      "mov.b64 %0, {low, high}; }"
      : "+l"(base)
      : "r"(index), "r"(bytes));
  return base;
}

/// Calls `body(a, b)` with constants that say whether each operand of a stage is transposed.
template <class Tile, class Body>
__device__ void with_layouts(unsigned flags, Body body) {
  if constexpr (Tile::kMixed) {
    const auto with_b = [&](auto a) { flags& kBTransposed ? body(a, std::true_type{}) : body(a, std::false_type{}); };
    flags& kATransposed ? with_b(std::true_type{}) : with_b(std::false_type{});
  } else if constexpr (Tile::kTransposesWeights) {
    flags& kBTransposed ? body(std::false_type{}, std::true_type{}) : body(std::false_type{}, std::false_type{});
  } else {
    body(std::bool_constant<Tile::kTransposed>{}, std::bool_constant<Tile::kTransposed>{});
  }
}

/// One tile of a convolution's results, or one split's share of its sum.
template <class Tile>
struct ConvJob {
  int down, group, split = 0;
  int left;  ///< The tile's first column, within its group.

  __device__ ConvJob(const Problem& problem, int index) {
    // Jobs that read the same data get neighbouring numbers, so that they run together. Those are the splits of one
    // tile, unless each split has rows or weights of its own: then they are the tiles of one split.
    const bool by_split = Tile::kTransposed || problem.by_split;
    if (!by_split) split = problem.splits.take(index);
    left = problem.tiles_across.take(index) * Tile::kBlockN;
    group = problem.group_count.take(index);
    down = by_split ? problem.tiles_down.take(index) : index;
    if (by_split) split = Tile::kChains ? problem.first_split + index : index;
  }
};

/// How many jobs there are, without those that have only padding. A register for this would be one too many in some
/// kernels, so each call reads it anew.
template <class Tile>
__device__ int job_count(const typename Tile::Problem& problem) {
  if constexpr (Tile::kAddressing == Addressing::kSparse && !Tile::kTransposed) {
    if (problem.table.used_rows != nullptr)
      return runs_for(ptx::load_again(problem.table.used_rows)) * problem.run_jobs;
  }
  return problem.jobs;
}

/// The tile scheduler: the job that one of `count` takers (blocks, clusters or warpgroups) has in a round. Maps put
/// costly tiles first, so dealing them back and forth evens out the takers' work.
__device__ inline int dealt(int round, unsigned taker, unsigned count) {
  return static_cast<int>(round * count + (round % 2 == 0 ? taker : count - 1 - taker));
}

/// Where a split's share of `count` terms starts.
__device__ inline int split_start(const Problem& problem, int count, int split) {
  const int spare = problem.splits.take(count);
  return count * split + min(split, spare);
}

/// Values that one vector load reads.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Pack {
  T at[kCount];

  __device__ static Pack load(const T* from) {
    using Vector = std::conditional_t<kCount == 4, int4, std::conditional_t<kCount == 2, int2, int>>;
    const Vector vector = __ldg(reinterpret_cast<const Vector*>(from));
    return reinterpret_cast<const Pack&>(vector);
  }
};

}  // namespace tapconv::cuda
