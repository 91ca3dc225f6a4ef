// The multistage pipeline, for every chip but Hopper, and for true float32 and float64 on Hopper too. A block of four
// warps runs one job. All of them load with cp.async, a few stages ahead, and all multiply with mma.sync.
#pragma once

#include "cuda/gemm/registry.cuh"
#include "cuda/gemm/tf32.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/mma.cuh"

namespace tapconv::cuda::sm80 {

/// 16 rows of an operand by one slice of a stage. Register `i` holds rows from `8 * (i % 2)` on, and half `i / 2` of
/// the slice: an A operand as it is, or two B operands of 8 rows.
template <class Tile>
struct Fragment {
  static constexpr int kSize = sizeof(typename Tile::ElementOperand);
  static constexpr int kSliceDepth = Tile::kDepth / kSlices;

  std::conditional_t<kSize == 8, double[2], std::uint32_t[4]> values;

  /// `flag` says whether this operand is transposed, in a tile where that varies from stage to stage.
  __device__ void load(std::uint32_t operand, int top, int slice, bool flag) {
    const bool transposed = Tile::kMixed ? flag : Tile::kTransposed;
    const int lane = threadIdx.x % 32;
    const auto at = [&](int row, int depth) {
      return operand + offset(top + row, slice * kSliceDepth + depth, transposed);
    };
    if constexpr (kSize == 8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::load_shared(values[i], at(8 * i + lane / 4, lane % 4));
    } else if (!transposed) {
      ptx::load_matrices<false>(values, at(lane % 16, lane / 16 * kSliceDepth / 2));
    } else if constexpr (kSize == 2) {
      ptx::load_matrices<true>(values, at(lane & 8, lane % 8 + lane / 16 * 8));
    } else {
      // Two transposed operands may walk the slice in any order that they share, so they take one without bank
      // conflicts.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_shared(values[i],
                         at(i % 2 * 8 + lane / 4, Tile::kMixed ? lane % 4 + i / 2 * 4 : lane % 4 * 2 + i / 2));
      }
    }
    if constexpr (Tile::kRoundsTf32) round_for_tf32(values);
  }

 private:
  __device__ static std::uint32_t offset(unsigned row, unsigned depth, bool transposed) {
    const unsigned panel = transposed ? row / Tile::kDepth : 0;
    const unsigned byte = (transposed ? row % Tile::kDepth : depth) * kSize;
    return panel * Tile::kPanelBytes + swizzled(transposed ? depth : row, byte / kChunkBytes) + byte % kChunkBytes;
  }
};

/// sums[16 x 16] += a * b
template <class Tile>
__device__ inline void multiply_fragments(typename Tile::ElementAccumulator* sums, const Fragment<Tile>& a,
                                          const Fragment<Tile>& b) {
#pragma unroll
  for (int n = 0; n < 2; ++n, sums += 4) {
    if constexpr (Tile::kMath == Math::kFloat64) {
      ptx::mma(sums, a.values[0], b.values[n]);
      ptx::mma(sums + 2, a.values[1], b.values[n]);
    } else if constexpr (Tile::kMath == Math::kFloat32) {
      std::uint32_t a_high[4], a_low[4], b_high[4], b_low[4];
      split_for_tf32(a.values, a_high, a_low);
      split_for_tf32(b.values, b_high, b_low);
      // Tensor cores truncate as they add, which would bias a long sum. So they add one slice, from zero.
      float part[4] = {};
      ptx::mma<Math::kTf32>(part, a_low, b_high[n], b_high[n + 2]);
      ptx::mma<Math::kTf32>(part, a_high, b_low[n], b_low[n + 2]);
      ptx::mma<Math::kTf32>(part, a_high, b_high[n], b_high[n + 2]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    } else {
      ptx::mma<Tile::kMath>(sums, a.values, b.values[n], b.values[n + 2]);
    }
  }
}

/// A warp's share of the tile, which lies within one slab.
template <class Tile>
class WarpTile {
  using Problem = typename Tile::Problem;
  using Job = typename Tile::Job;
  static constexpr int kWarpsAcross = Tile::kBlockN >= 128 ? 2 : 1;
  static constexpr int kColumns = Tile::kBlockN / kWarpsAcross;
  static constexpr int kAccumulators = Tile::kBlockM * kWarpsAcross / 4 / 16;
  // True float32 takes three products for each slice, which is work enough for one iteration without unrolling.
  static constexpr int kUnroll = Tile::kMath == Math::kFloat32 ? 1 : kSlices;
  static_assert(AccumulatingTile<Tile, kColumns>);

 public:
  __device__ WarpTile(const Problem& problem, const Job& job)
      : top_(threadIdx.x / 32 / kWarpsAcross * kAccumulators * 16), left_(threadIdx.x / 32 % kWarpsAcross * kColumns) {
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) accumulators_[i].start(problem, job, top_ + 16 * i, left_);
  }

  __device__ void multiply(std::uint32_t stage, unsigned flags) {
    if ((flags >> top_ / kSlabRows & 1) == 0) return;
#pragma unroll kUnroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Fragment<Tile> a[kAccumulators];
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) a[i].load(stage, top_ + 16 * i, slice, flags & kATransposed);
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        Fragment<Tile> b;
        b.load(stage + Tile::kABytes, left_ + n, slice, flags & kBTransposed);
#pragma unroll
        for (int i = 0; i < kAccumulators; ++i) multiply_fragments(accumulators_[i].sums + n / 2, a[i], b);
      }
    }
  }

  __device__ void store(const Problem& problem, const Job& job) {
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) accumulators_[i].store(problem, job, top_ + 16 * i, left_);
  }

 private:
  const int top_, left_;
  typename Tile::template Accumulator<kColumns> accumulators_[kAccumulators];
};

template <class Tile>
__global__ void __launch_bounds__(kLoadThreads, Tile::kBlocks)
    product(const __grid_constant__ typename Tile::Problem problem) {
  static_assert(StagedTile<Tile>);
  extern __shared__ __align__(1024) std::byte shared[];
  const auto base = ptx::keep(__cvta_generic_to_shared(shared));
  ptx::pdl_wait_and_trigger(pdl_skips_wait<Tile>(problem));
  if constexpr (Tile::kAddressing == Addressing::kSparse) {
    if (blockIdx.x >= job_count<Tile>(problem)) return;
  }
  const typename Tile::Job job(problem, blockIdx.x);
  typename Tile::Loader loader(problem, threadIdx.x);
  loader.start(job);
  auto step = loader.next();
  WarpTile<Tile> tile(problem, job);

  // Each iteration loads one stage and multiplies the oldest. `live` queues their flags, a byte to a stage; it empties
  // only at the end, since every step of a job has a live slab.
  unsigned live = 0;
  int index = 0;
  do {
    ptx::wait_for_copies<Tile::kStages - 2>();
    __syncthreads();  // The oldest stage has landed, and the one before it is free.
    loader.copy(step, base + index * Tile::kStageBytes);
    ptx::commit_copies();
    live |= __reduce_or_sync(kWholeWarp, step.live) << 8 * (Tile::kStages - 1);
    step = loader.next();
    index = index + 1 == Tile::kStages ? 0 : index + 1;
    tile.multiply(base + index * Tile::kStageBytes, live);
    live >>= 8;
  } while (live != 0);
  tile.store(problem, job);
  ptx::wait_for_copies<0>();
  if (pdl_skips_wait<Tile>(problem)) ptx::pdl_wait_before_exit();
}

template <class Tile>
struct Pipeline {
  static constexpr detail::Pipeline kPipeline = detail::Pipeline::kSm80;

  static Kernel kernel() {
    constexpr int kBytes = Tile::kStages * Tile::kStageBytes;
    static_assert(kBytes <= 99 * 1024, "the smallest chips allow a block 99 KB");
    return {reinterpret_cast<const void*>(product<Tile>), kLoadThreads, kBytes};
  }
};

}  // namespace tapconv::cuda::sm80
