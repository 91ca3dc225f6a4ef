// The warp-specialised pipeline for Hopper. A producer warpgroup loads stages into a ring, with cp.async and TMA, and
// the math warpgroups multiply them with wgmma. A persistent block runs many jobs, and its producer runs ahead into the
// next job while the last one is being stored.
#pragma once

#include "cuda/gemm/cluster_sum.cuh"
#include "cuda/gemm/registry.cuh"
#include "cuda/gemm/tf32.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tapconv::cuda::sm90 {

/// The ring of stages in shared memory. Behind the stages lie each one's two mbarriers and its header, which holds its
/// flags. `full` completes when the producer's copies have landed and it has written the header; `empty` completes when
/// every math warp of the cluster has finished with the stage.
template <class Tile>
class Ring {
  static constexpr int kControlBytes = 24;

 public:
  static constexpr int kFullArrivals = (Tile::kMixed ? 2 : 1) * kLoadThreads + 1;
  static constexpr int kBytes = Tile::kStages * (Tile::kStageBytes + kControlBytes);

  __device__ explicit Ring(void* shared) : base_(ptx::keep(__cvta_generic_to_shared(shared))) {
    if (threadIdx.x < Tile::kStages) {
      ptx::barrier_init(control(threadIdx.x), kFullArrivals);
      ptx::barrier_init(control(threadIdx.x) + 8, Tile::kCluster * Tile::kMathWarpgroups * kWarpgroupThreads / 32);
    }
    ptx::fence_async_proxy();
    Tile::kCluster == 1 ? __syncthreads() : ptx::sync_cluster();
  }

  [[nodiscard]] __device__ std::uint32_t stages() const { return base_; }
  [[nodiscard]] __device__ std::uint32_t stage() const { return base_ + index_ * Tile::kStageBytes; }
  [[nodiscard]] __device__ std::uint32_t full() const { return control(index_); }
  [[nodiscard]] __device__ std::uint32_t empty() const { return control(index_) + 8; }
  [[nodiscard]] __device__ std::uint32_t header() const { return control(index_) + 16; }

  __device__ void wait_until_full() const { ptx::barrier_wait(full(), lap_); }
  __device__ void wait_until_empty() const { ptx::barrier_wait(empty(), lap_ ^ 1); }
  __device__ void advance() {
    if (++index_ < Tile::kStages) return;
    index_ = 0;
    lap_ ^= 1;
  }

 private:
  [[nodiscard]] __device__ std::uint32_t control(int index) const {
    return base_ + Tile::kStages * Tile::kStageBytes + index * kControlBytes;
  }

  std::uint32_t base_;
  int index_ = 0, lap_ = 0;
};

/// This block's job in a round.
template <class Tile>
__device__ int job_in(int round) {
  return dealt(round, blockIdx.x / Tile::kCluster, gridDim.x / Tile::kCluster);
}

template <class Tile, class Step>
__device__ __forceinline__ void fill_stage(const typename Tile::Loader& loader, const Step& step, bool last,
                                           Ring<Tile>& ring, int warp) {
  unsigned header = __reduce_or_sync(kWholeWarp, step.live) | (last ? kLastStage : 0);
  if constexpr (Tile::kTransposesWeights) header |= loader.has_transposed_weights() ? kBTransposed : 0;
  ring.wait_until_empty();
  loader.tma_load(warp, step, ring.stage(), ring.full());
  if (threadIdx.x % kLoadThreads == kLoadThreads - 1) {
    ptx::store_shared(ring.header(), header);
    ptx::barrier_arrive(ring.full());
  }
  loader.copy(step, ring.stage());
  ptx::barrier_arrive_after_copies(ring.full());
  // Some of the tiled loader's copies may be ordinary stores, which only an ordinary arrival publishes.
  if constexpr (Tile::kMixed) ptx::barrier_arrive_as_warp(ring.full(), 32);
  ring.advance();
}

/// A tiled product has no map to read ahead. Starting a stage's TMA loads takes a warp longer than a narrow tile's
/// products take, so the warps take such stages in turn.
template <class Tile>
__device__ __forceinline__ void fill_tiled(const typename Tile::Problem& problem, typename Tile::Loader& loader,
                                           Ring<Tile>& ring, int warp) {
  constexpr unsigned kWarps = kLoadThreads / 32;
  static_assert(Tile::kStages >= int{kWarps}, "a warp must wait in each lap, or it could mistake a barrier's phase");
  unsigned turn = warp;
  for (int round = 0; job_in<Tile>(round) < job_count<Tile>(problem); ++round) {
    loader.start(typename Tile::Job(problem, job_in<Tile>(round)));
    loader.for_each_stage([&](const auto& step, bool last) {
      if ((step.live & kTmaOnly) == 0) return fill_stage(loader, step, last, ring, warp);
      if (turn++ % kWarps == 0) {
        ring.wait_until_empty();
        for (const int operand : {0, 1}) loader.tma_load(operand, step, ring.stage(), ring.full());
        const unsigned header = step.live | (last ? kLastStage : 0) | loader.alike() << kAlikeShift;
        if (threadIdx.x % 32 == 0) ptx::store_shared(ring.header(), header);
        ptx::barrier_arrive_as_warp(ring.full(), Ring<Tile>::kFullArrivals);
      }
      ring.advance();
    });
  }
}

template <class Tile>
__device__ __forceinline__ void fill_looking_ahead(const typename Tile::Problem& problem, typename Tile::Loader& loader,
                                                   Ring<Tile>& ring, int warp) {
  using Job = typename Tile::Job;
  using Step = decltype(loader.next());
  static_assert(LookAheadLoader<typename Tile::Loader, Job>);
  int round = 0;
  bool started = false;
  // Each iteration reads the map for one stage and copies the stage before it, so the first has nothing to copy.
  const auto turn = [&](const Step& step, Step& following) {
    const bool last = loader.done();
    const bool more = !last || job_in<Tile>(round) < job_count<Tile>(problem);
    if (last && more) [[unlikely]] {
      loader.start(Job(problem, job_in<Tile>(round)));
      if (job_in<Tile>(++round) < job_count<Tile>(problem)) loader.announce(Job(problem, job_in<Tile>(round)));
    }
    following = loader.next();
    if (std::exchange(started, true)) fill_stage(loader, step, last, ring, warp);
    return more;
  };
  Step even, odd;
  if constexpr (Tile::kAddressing == Addressing::kSparse && !Tile::kTransposed) {
    // The two steps swap roles, because assigning one to the other would wait for its loads from the table.
    while (turn(even, odd) && turn(odd, even)) {
    }
  } else {
    while (turn(even, odd)) even = odd;
  }
}

template <class Tile>
__device__ void load_stages(const typename Tile::Problem& problem, Ring<Tile> ring, int thread) {
  typename Tile::Loader loader(problem, thread);
  const int warp = __shfl_sync(kWholeWarp, thread / 32, 0);
  if constexpr (Tile::kAddressing == Addressing::kTiled) {
    fill_tiled(problem, loader, ring, warp);
  } else {
    fill_looking_ahead(problem, loader, ring, warp);
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  if constexpr (Tile::kClustersSplits) {
    if (problem.clustered) await_adding_in_cluster();
  }
}

/// Starts one commit group of wgmmas. A group must not span a branch, or the compiler breaks it up.
template <class Tile, bool kTransposeA, bool kTransposeB>
__device__ void multiply_slab(float (&sums)[Tile::kBlockN / 2], std::uint32_t stage, int slab) {
  const auto offset = [](bool transposed, int slice) {
    return slice * (transposed ? Tile::kPanelBytes : kLineBytes) / kSlices >> 4;
  };
  // In a cluster, an address's higher bits name the block.
  if constexpr (Tile::kCluster > 1 || Tile::kClustersSplits) stage %= 1 << 18;
  const std::uint64_t a = ptx::matrix_descriptor(stage + slab * Tile::kSlabBytes, Tile::kPanelBytes);
  const std::uint64_t b = ptx::matrix_descriptor(stage + Tile::kABytes, Tile::kPanelBytes);
  ptx::wgmma_begin();
#pragma unroll
  for (int slice = 0; slice < kSlices; ++slice) {
    ptx::wgmma<Tile::kMath, kTransposeA, kTransposeB>(sums, a + offset(kTransposeA, slice),
                                                      b + offset(kTransposeB, slice));
  }
  ptx::wgmma_commit();
}

/// The slices in one commit group of `multiply_rounded`: fewer where the accumulators leave few registers for operand
/// A.
template <class Tile>
inline constexpr int kGroupSlices = Tile::kBlockN >= 96 || Tile::kBlocks > 2 ? 1 : 2;

/// `multiply_slab` for rows that are yet to be rounded to TF32, from `first_slice` on. The rows pass through registers
/// to be rounded. The weights arrive rounded already.
template <class Tile>
__device__ void multiply_rounded(float (&sums)[Tile::kBlockN / 2], std::uint32_t stage, int slab, int first_slice) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int line = static_cast<int>(threadIdx.x % kWarpgroupThreads) / 32 * 16 + lane % 16;
  const std::uint32_t own = stage + slab * Tile::kSlabBytes + swizzled(line, lane / 16);
  std::uint32_t a[kGroupSlices<Tile>][4];
#pragma unroll
  for (int i = 0; i < kGroupSlices<Tile>; ++i) {
    ptx::load_matrices<false>(a[i], own ^ (first_slice + i) * kLineBytes / kSlices);
    round_for_tf32(a[i]);
  }
  const std::uint64_t b = ptx::matrix_descriptor(stage + Tile::kABytes, Tile::kPanelBytes);
  ptx::pin(a);
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kGroupSlices<Tile>; ++i) {
    ptx::wgmma<Tile::kMath>(sums, a[i], b + ((first_slice + i) * kLineBytes / kSlices >> 4));
  }
  ptx::wgmma_commit();
}

template <class Tile>
__device__ void multiply_stages(const typename Tile::Problem& problem, Ring<Tile> ring, int warpgroup) {
  // The math warpgroups take alternate slabs, since neighbouring slabs tend to be skipped together.
  constexpr int kOwnSlabs = Tile::kSlabs / Tile::kMathWarpgroups;
  const auto slab = [&](int i) { return i * Tile::kMathWarpgroups + warpgroup; };
  const auto top = [&](int i) { return slab(i) * kSlabRows + threadIdx.x % kWarpgroupThreads / 32 * 16; };
  const unsigned own_slabs = (Tile::kMathWarpgroups == 1 ? 0b1111 : 0b0101) << warpgroup & Tile::kAllSlabs;
  // The lane's number is kept in a register, because reading it from `threadIdx` again would stall every stage.
  const auto lane = static_cast<int>(ptx::keep_own(threadIdx.x % 32));
  const auto release = [lane](std::uint32_t& empty) {
    if (empty != 0 && lane < Tile::kCluster)
      Tile::kCluster == 1 ? ptx::barrier_arrive(empty) : ptx::barrier_arrive_in(lane, empty);
    empty = 0;
  };

  for (int round = 0; job_in<Tile>(round) < job_count<Tile>(problem); ++round) {
    typename Tile::Job job(problem, job_in<Tile>(round));
    typename Tile::template Accumulator<Tile::kBlockN> accumulators[kOwnSlabs];
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      accumulators[i].start(problem, job, top(i), 0);
      ptx::pin(accumulators[i].sums);
    }

    // One slab's products stay in flight while the next stage is awaited, so each stage is released one iteration late.
    std::uint32_t header = 0;
    std::uint32_t previous = 0;
    do {
      ring.wait_until_full();
      // The lane that will release the stage reads its header. The shuffle tells the compiler that the branches on the
      // header are uniform.
      if (lane == Tile::rank()) ptx::load_shared(header, ring.header());
      header = __shfl_sync(kWholeWarp, header, Tile::rank());
      if (!Tile::kMixed || (header & kTmaOnly) == 0) ptx::fence_async_proxy();
#pragma unroll
      for (int i = 0; i < kOwnSlabs; ++i) {
        if ((header >> slab(i) & 1) == 0) continue;
        if constexpr (Tile::kRoundsTf32) {
          if (!problem.source_rounded) {
#pragma unroll
            for (int slice = 0; slice < kSlices; slice += kGroupSlices<Tile>) {
              multiply_rounded<Tile>(accumulators[i].sums, ring.stage(), slab(i), slice);
              ptx::wgmma_wait<1>();
              if (slice == 0) release(previous);
            }
            continue;
          }
        }
        with_layouts<Tile>(header, [&](auto a, auto b) {
          multiply_slab<Tile, a(), b()>(accumulators[i].sums, ring.stage(), slab(i));
        });
        ptx::wgmma_wait<1>();
        release(previous);
      }
      std::uint32_t current = ring.empty();
      if ((header & own_slabs) == 0) {
        release(current);
        ptx::wgmma_wait<0>();
        release(previous);
      }
      previous = current;
      ring.advance();
      if constexpr (Tile::kMixed) {
        // A narrow tile's products take less time than reading a header and branching on it.
        if ((header & own_slabs) != own_slabs) continue;
        with_layouts<Tile>(header, [&](auto a, auto b) {
#pragma unroll 1
          for (unsigned alike = header >> kAlikeShift; alike > 0; --alike, ring.advance()) {
            ring.wait_until_full();
#pragma unroll
            for (int i = 0; i < kOwnSlabs; ++i) {
              multiply_slab<Tile, a(), b()>(accumulators[i].sums, ring.stage(), slab(i));
              ptx::wgmma_wait<1>();
              release(previous);
            }
            previous = ring.empty();
          }
        });
      }
    } while ((header & kLastStage) == 0);
    ptx::wgmma_wait<0>();
    release(previous);

#pragma unroll
    for (auto& accumulator : accumulators) ptx::pin(accumulator.sums);
    // After a cluster's reduction, a block stores the accumulators that it owns as if it were the only split.
    unsigned taken = 0;
    if constexpr (Tile::kClustersSplits) {
      if (problem.clustered)
        taken =
            add_in_cluster<Tile>(accumulators, top, ring.stages(), problem.splits.value, std::exchange(job.split, 0));
    }
#pragma unroll
    for (int i = 0; i < kOwnSlabs; ++i) {
      if ((taken >> i & 1) == 0) accumulators[i].store(problem, job, top(i), 0);
    }
  }
}

template <class Tile>
inline constexpr int kThreads = (Tile::kMathWarpgroups + 1) * kWarpgroupThreads;

/// Each thread's registers. If an even share cannot hold the sums, the producer gives up some of its own. That of
/// sparse features gives up all that it can, so that the epilogue has room for many loads at once.
template <class Tile>
struct Registers {
  static constexpr int kMath = Tile::kMathWarpgroups;
  static constexpr bool kSparseFeatures = Tile::kAddressing == Addressing::kSparse && !Tile::kTransposed;
  static constexpr int kEven = 65536 / (kThreads<Tile> * Tile::kBlocks) / 8 * 8;
  static constexpr int kFewestToLoad = 80;
  static constexpr int kFewestToMultiply = Tile::kSlabs / kMath * Tile::kBlockN / 2 + (Tile::kBlocks == 1 ? 56 : 40);

  static constexpr bool kTrade = kFewestToMultiply > kEven;
  static constexpr int kToMultiply =
      kSparseFeatures ? kEven + (kEven - kFewestToLoad) / kMath / 8 * 8 : kFewestToMultiply;
  static constexpr int kToLoad = kEven - (kToMultiply - kEven) * kMath;
};

template <class Tile>
__global__ void __launch_bounds__(kThreads<Tile>, Tile::kBlocks)
    product(const __grid_constant__ typename Tile::Problem problem) {
  static_assert(StagedTile<Tile> && AccumulatingTile<Tile, Tile::kBlockN>);
  static_assert(ProducerLoader<typename Tile::Loader>);
  using Share = Registers<Tile>;

  extern __shared__ __align__(1024) std::byte shared[];
  const Ring<Tile> ring(shared);
  ptx::pdl_wait_and_trigger(pdl_skips_wait<Tile>(problem));
  if constexpr (Tile::kAddressing == Addressing::kSparse) {
    if (job_in<Tile>(0) >= job_count<Tile>(problem)) return;  // The splits of a cluster leave together.
  }
  const int warpgroup = __shfl_sync(kWholeWarp, threadIdx.x / kWarpgroupThreads, 0);
  if (warpgroup == Tile::kMathWarpgroups) {
    if constexpr (Share::kTrade) ptx::shrink_registers<Share::kToLoad>();
    load_stages<Tile>(problem, ring, threadIdx.x % kWarpgroupThreads);
  } else {
    if constexpr (Share::kTrade) ptx::grow_registers<Share::kToMultiply>();
    multiply_stages<Tile>(problem, ring, warpgroup);
    if (pdl_skips_wait<Tile>(problem)) ptx::pdl_wait_before_exit();
  }
  // A block must not exit while the cluster's other blocks may still arrive at its barriers.
  if constexpr (Tile::kCluster > 1) ptx::sync_cluster();
}

template <class Tile>
struct Pipeline {
  static constexpr detail::Pipeline kPipeline = detail::Pipeline::kSm90;

  static Kernel kernel() {
    static_assert((Ring<Tile>::kBytes + 1024) * Tile::kBlocks <= 228 * 1024, "the blocks must fit a multiprocessor");
    return {reinterpret_cast<const void*>(product<Tile>), kThreads<Tile>, Ring<Tile>::kBytes};
  }
};

}  // namespace tapconv::cuda::sm90
