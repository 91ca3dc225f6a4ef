// The multistage pipeline, for every chip but Hopper, and for true float32 and float64 on Hopper too. A block of four
// or eight warps runs one job. All of them load with cp.async, a stage or two ahead, and all multiply with mma.sync.
#pragma once

#include "cuda/gemm/registry.cuh"
#include "cuda/gemm/tf32.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/mma.cuh"

namespace tapconv::cuda::sm80 {

/// 16 rows of an operand by one slice of a stage, as four matrices of 8 rows by half a slice. Registers hold them in
/// the order that mma.sync wants, since any other would cost two moves for each product: for operand A by halves and
/// then rows, and for B by rows and then halves.
template <class Tile, bool kIsB>
struct Fragment {
  static constexpr int kSize = sizeof(typename Tile::ElementOperand);
  static constexpr int kSliceDepth = Tile::kDepth / kSlices;

  std::conditional_t<kSize == 8, double[2], std::uint32_t[4]> values;

  /// Loads the rows from `top + down` on, where `top` is a warp's first. `flag` says whether this operand is
  /// transposed, in a tile where that varies from stage to stage.
  __device__ void load(std::uint32_t operand, int top, int down, int slice, bool flag) {
    const bool transposed = Tile::kMixed ? flag : Tile::kTransposed;
    const int lane = threadIdx.x % 32;
    const auto at = [&](int row, int depth) {
      return operand + offset(top + down + row, slice * kSliceDepth + depth, transposed);
    };
    // The swizzle is an XOR, so all of a warp's ldmatrix addresses follow from its first by constants.
    if constexpr (kSize == 8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::load_shared(values[i], at(8 * i + lane / 4, lane % 4));
    } else if (!transposed) {
      const auto first =
          operand + offset(top + row_of(lane / 8) + lane % 8, half_of(lane / 8) * kSliceDepth / 2, false);
      ptx::load_matrices<false>(values, (first ^ slice * kSliceDepth * kSize) + down * kLineBytes);
    } else if constexpr (kSize == 2) {
      const auto first = operand + offset(top + row_of(lane / 8), half_of(lane / 8) * 8 + lane % 8, true);
      ptx::load_matrices<true>(values, (first ^ down * kSize) + slice * kSliceDepth * kLineBytes);
    } else {
      // Two transposed operands may walk the slice in any order that they share, so they take one without bank
      // conflicts.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_shared(
            values[i], at(row_of(i) + lane / 4, Tile::kMixed ? lane % 4 + half_of(i) * 4 : lane % 4 * 2 + half_of(i)));
      }
    }
    if constexpr (Tile::kRoundsTf32) round_for_tf32(values);
  }

 private:
  __device__ static int row_of(int matrix) { return (kIsB ? matrix / 2 : matrix % 2) * 8; }
  __device__ static int half_of(int matrix) { return kIsB ? matrix % 2 : matrix / 2; }

  __device__ static std::uint32_t offset(unsigned row, unsigned depth, bool transposed) {
    const unsigned panel = transposed ? row / Tile::kDepth : 0;
    const unsigned byte = (transposed ? row % Tile::kDepth : depth) * kSize;
    return panel * Tile::kPanelBytes + swizzled(transposed ? depth : row, byte / kChunkBytes) + byte % kChunkBytes;
  }
};

template <class Tile>
using FragmentA = Fragment<Tile, false>;
template <class Tile>
using FragmentB = Fragment<Tile, true>;

/// sums[16 x 16] += a * b
template <class Tile>
__device__ inline void multiply_fragments(typename Tile::ElementAccumulator* sums, const FragmentA<Tile>& a,
                                          const FragmentB<Tile>& b) {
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
      ptx::mma<Math::kTf32>(part, a_low, b_high[2 * n], b_high[2 * n + 1]);
      ptx::mma<Math::kTf32>(part, a_high, b_low[2 * n], b_low[2 * n + 1]);
      ptx::mma<Math::kTf32>(part, a_high, b_high[2 * n], b_high[2 * n + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] += part[i];
    } else {
      ptx::mma<Tile::kMath>(sums, a.values, b.values[2 * n], b.values[2 * n + 1]);
    }
  }
}

/// A warp's share of the tile, which lies within one slab.
template <class Tile>
class WarpTile {
  using Problem = typename Tile::Problem;
  using Job = typename Tile::Job;
  static constexpr int kWarpsAcross = std::max(Tile::kBlockN / 64, 1);
  static constexpr int kColumns = Tile::kBlockN / kWarpsAcross;
  static constexpr int kAccumulators = Tile::kBlockM * kWarpsAcross / (4 * Tile::kMathWarpgroups) / 16;
  // True float32 takes three products for each slice, which is work enough for one iteration without unrolling.
  static constexpr int kUnroll = Tile::kMath == Math::kFloat32 ? 1 : kSlices;
  static_assert(AccumulatingTile<Tile, kColumns>);
  static_assert(kColumns <= 64 || !(Tile::kTransposed || Tile::kMixed), "a warp's transposed columns lie in one panel");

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
      FragmentA<Tile> a[kAccumulators];
#pragma unroll
      for (int i = 0; i < kAccumulators; ++i) a[i].load(stage, top_, 16 * i, slice, flags & kATransposed);
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        FragmentB<Tile> b;
        b.load(stage + Tile::kABytes, left_, n, slice, flags & kBTransposed);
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

/// Of two warpgroups, each copies one operand.
template <class Tile, class Loader>
__device__ void copy_stage(const Loader& loader, const typename Loader::Step& step, std::uint32_t stage) {
  if constexpr (Tile::kMathWarpgroups == 1) {
    loader.copy(step, stage);
  } else {
    static_assert(Tile::kMathWarpgroups == 2 && DivisibleLoader<Loader>);
    threadIdx.x < kLoadThreads ? loader.copy_gathered(step, stage) : loader.copy_dense(step, stage);
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kMathWarpgroups* kWarpgroupThreads, Tile::kBlocks)
    product(const __grid_constant__ typename Tile::Problem problem) {
  static_assert(StagedTile<Tile>);
  extern __shared__ __align__(1024) std::byte shared[];
  const auto base = ptx::keep(__cvta_generic_to_shared(shared));
  ptx::pdl_wait_and_trigger(pdl_skips_wait<Tile>(problem));
  if constexpr (Tile::kAddressing == Addressing::kSparse) {
    if (blockIdx.x >= job_count<Tile>(problem)) return;
  }
  const typename Tile::Job job(problem, blockIdx.x);
  typename Tile::Loader loader(problem, threadIdx.x % kLoadThreads);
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
    copy_stage<Tile>(loader, step, base + index * Tile::kStageBytes);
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
    return {reinterpret_cast<const void*>(product<Tile>), Tile::kMathWarpgroups * kWarpgroupThreads, kBytes};
  }
};

}  // namespace tapconv::cuda::sm80
