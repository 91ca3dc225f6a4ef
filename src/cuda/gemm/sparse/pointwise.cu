// The pipeline for large pointwise layers on Hopper, in which each row reads only itself.
//
// Their sums are short, so a tile's epilogue takes as long as its products. A block therefore keeps one tile's width of
// the weights in shared memory, and TMA streams rows past them. Its math warpgroups take slabs in turn, so that one
// multiplies while the others activate and store.

#include "cuda/gemm/registry.cuh"
#include "cuda/gemm/sparse/parts.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tapconv::cuda {
namespace pointwise {

/// Shared memory holds a ring of stages, each with a line of a slab's rows, then the mbarriers, and then the weights. A
/// stage has a `full` barrier for each math warpgroup, since none sees the phases in which the stage was another's.
template <class Tile>
class Ring {
  static constexpr int kBarriers = Tile::kStages * (Tile::kMathWarpgroups + 1) + 1;

 public:
  static constexpr int kBytes = round_up(Tile::kStages * Tile::kSlabBytes + 8 * kBarriers, 1024);

  __device__ explicit Ring(void* shared) : base_(ptx::keep(__cvta_generic_to_shared(shared))) {
    if (threadIdx.x < kBarriers)
      ptx::barrier_init(barrier(threadIdx.x), threadIdx.x < Tile::kStages ? kWarpgroupThreads / 32 : 1);
    ptx::fence_async_proxy();
    __syncthreads();
  }

  [[nodiscard]] __device__ std::uint32_t stage(int index) const { return base_ + index * Tile::kSlabBytes; }
  [[nodiscard]] __device__ std::uint32_t empty(int index) const { return barrier(index); }
  [[nodiscard]] __device__ std::uint32_t full(int index, int warpgroup) const {
    return barrier((warpgroup + 1) * Tile::kStages + index);
  }
  [[nodiscard]] __device__ std::uint32_t weights(int line) const { return base_ + kBytes + line * Tile::kBBytes; }
  [[nodiscard]] __device__ std::uint32_t weights_full() const { return barrier(kBarriers - 1); }

 private:
  [[nodiscard]] __device__ std::uint32_t barrier(int index) const { return stage(Tile::kStages) + 8 * index; }

  std::uint32_t base_;
};

/// One thread loads everything. The grid is a whole number of tiles across, so all of a block's jobs share weights.
template <class Tile>
__device__ void load_stages(const PointwiseProblem& problem, const Ring<Tile>& ring, int lines) {
  const int left = typename Tile::Job(problem, blockIdx.x).left;
  for (int line = 0; line < lines; ++line) {
    ptx::tma_load(ring.weights(line), problem.tensor_map, {line * Tile::kDepth, left, 0}, Tile::kBBytes,
                  ring.weights_full());
  }
  ptx::barrier_arrive(ring.weights_full());

  int stage = 0, lap = 0, warpgroup = 0;
  for (int index = blockIdx.x; index < problem.jobs; index += gridDim.x) {
    const int top = typename Tile::Job(problem, index).down * kSlabRows;
    for (int line = 0; line < lines; ++line) {
      const std::uint32_t full = ring.full(stage, warpgroup);
      ptx::barrier_wait(ring.empty(stage), lap ^ 1);
      ptx::tma_load(ring.stage(stage), problem.source_map, {line * Tile::kDepth, top, 0}, Tile::kSlabBytes, full);
      ptx::barrier_arrive(full);
      if (++stage == Tile::kStages) stage = 0, lap ^= 1;
    }
    if (++warpgroup == Tile::kMathWarpgroups) warpgroup = 0;
  }
}

template <class Tile>
__device__ void multiply_stages(const PointwiseProblem& problem, const Ring<Tile>& ring, int lines, int warpgroup) {
  const auto release = [&](int stage) {
    if (threadIdx.x % 32 == 0) ptx::barrier_arrive(ring.empty(stage));
  };
  ptx::barrier_wait(ring.weights_full(), 0);
  unsigned phases = 0;  // A bit for each stage.
  int stage = warpgroup * lines % Tile::kStages;
  for (int index = warpgroup * gridDim.x + blockIdx.x; index < problem.jobs;
       index += Tile::kMathWarpgroups * gridDim.x) {
    const typename Tile::Job job(problem, index);
    typename Tile::template Accumulator<Tile::kBlockN> accumulator;
    accumulator.template start_from_bias<true>(problem, job, 0);
    ptx::pin(accumulator.sums);

    // One stage's products stay in flight while the next is awaited, so each stage is released one iteration late.
    int previous = 0;
    int line = 0;
    do {
      ptx::barrier_wait(ring.full(stage, warpgroup), static_cast<int>(phases >> stage & 1));
      phases ^= 1U << stage;
      const std::uint64_t a = ptx::matrix_descriptor(ring.stage(stage), Tile::kPanelBytes);
      const std::uint64_t b = ptx::matrix_descriptor(ring.weights(line), Tile::kPanelBytes);
      ptx::wgmma_begin();
#pragma unroll
      for (int byte = 0; byte < kLineBytes; byte += kLineBytes / kSlices)
        ptx::wgmma<Tile::kMath, false, false>(accumulator.sums, a + (byte >> 4), b + (byte >> 4));
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
      if (line > 0) release(previous);
      previous = std::exchange(stage, stage + 1 == Tile::kStages ? 0 : stage + 1);
    } while (++line < lines);
    ptx::wgmma_wait<0>();
    release(previous);
    ptx::pin(accumulator.sums);
    stage = (stage + (Tile::kMathWarpgroups - 1) * lines) % Tile::kStages;

    const int row = job.down * kSlabRows + static_cast<int>(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4);
    for (int half = 0; half < 2; ++half) accumulator.rows[half] = row + 8 * half < problem.rows ? row + 8 * half : -1;
    accumulator.store(problem, job, 0, 0);
  }
}

template <class Tile>
inline constexpr int kThreads = (Tile::kMathWarpgroups + 1) * kWarpgroupThreads;

template <class Tile>
__global__ void __launch_bounds__(kThreads<Tile>, 1) product(const __grid_constant__ PointwiseProblem problem) {
  static_assert(AccumulatingTile<Tile, Tile::kBlockN>);
  constexpr int kEven = 65536 / kThreads<Tile> / 8 * 8, kToLoad = 32;
  constexpr int kToMultiply = kEven + (kEven - kToLoad) / Tile::kMathWarpgroups / 8 * 8;

  extern __shared__ __align__(1024) std::byte shared[];
  const Ring<Tile> ring(shared);
  ptx::pdl_wait_and_trigger();
  const int lines = ceil_div(problem.source.group_bytes, kLineBytes);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  if (warp / 4 == Tile::kMathWarpgroups) {
    ptx::shrink_registers<kToLoad>();
    if (warp % 4 == 0 && ptx::is_elected()) load_stages<Tile>(problem, ring, lines);
  } else {
    ptx::grow_registers<kToMultiply>();
    multiply_stages<Tile>(problem, ring, lines, warp / 4);
  }
}

template <class Tile>
struct Pipeline {
  static constexpr detail::Pipeline kPipeline = detail::Pipeline::kPointwise;

  static Kernel kernel() {
    static_assert(Ring<Tile>::kBytes + detail::kMostPointwiseBytes <= 227 * 1024, "a block must fit a multiprocessor");
    return {reinterpret_cast<const void*>(product<Tile>), kThreads<Tile>, Ring<Tile>::kBytes};
  }
};

}  // namespace pointwise

Kernel pointwise_kernel(int variant, Math math) { return find_kernel<pointwise::Pipeline, SparseTile>(variant, math); }

}  // namespace tapconv::cuda
