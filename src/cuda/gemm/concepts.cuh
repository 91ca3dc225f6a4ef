// The contract between a pipeline and a kind of addressing.
//
// A pipeline is a template over a tile, to which each kind of addressing adds its `Problem`, `Job`, `Loader` and
// `Accumulator`. These concepts say what those must do. They are kept plain, for the sake of older versions of nvcc.
#pragma once

#include <concepts>
#include <cstdint>

#include "cuda/gemm/tile.cuh"

namespace tapconv::cuda {

/// A job is one tile of results, or one split's share of its sum. It is made from its number, which is below
/// `problem.jobs`.
template <class Job, class Problem>
concept TileJob = requires(const Problem& problem, int index, const Job& job) {
  { problem.jobs } -> std::convertible_to<int>;
  Job(problem, index);
  { job.split } -> std::convertible_to<int>;
};

/// Each of `kLoadThreads` threads has a loader, which fills the stages of a job. It works in two steps, which lets a
/// pipeline read a map ahead of the rows that it names. A lone warp issues an instruction only every few cycles, so
/// both steps are kept short and free of branches.
template <class Loader, class Problem, class Job>
concept StageLoader = requires(Loader& loader, const Problem& problem, int thread, const Job& job,
                               const typename Loader::Step& step, std::uint32_t stage) {
  Loader(problem, thread);
  loader.start(job);
  // `next` finds what the job's next stage holds. After the job's last stage, it gives steps with no live slab.
  { loader.next() } -> std::same_as<typename Loader::Step>;
  // A warp's `live` words, joined by OR, are the stage's flags.
  { step.live } -> std::convertible_to<unsigned>;
  // `copy` starts the step's copies into the stage at this address in shared memory.
  loader.copy(step, stage);
};

/// A loader whose `copy` can be divided by operand, as a block of eight warps in the sm80 pipeline does.
template <class Loader>
concept DivisibleLoader = requires(const Loader& loader, const typename Loader::Step& step, std::uint32_t stage) {
  loader.copy_gathered(step, stage);
  loader.copy_dense(step, stage);
};

/// What the producer of the sm90 pipeline needs of a loader besides.
template <class Loader>
concept ProducerLoader = requires(const Loader& loader, int warp, const typename Loader::Step& step,
                                  std::uint32_t stage, std::uint32_t barrier) {
  // `tma_load` starts the step's TMA loads, if it has any, and has `barrier` expect their bytes.
  loader.tma_load(warp, step, stage, barrier);
};

/// And what it needs to stay a step ahead of its copies, from one job into the next.
template <class Loader, class Job>
concept LookAheadLoader = requires(const Loader& loader, const Job& job) {
  // `done` says whether `next` has given the job's last stage.
  { loader.done() } -> std::same_as<bool>;
  // `announce` may prefetch for the job that follows the current one.
  loader.announce(job);
};

/// An accumulator holds a warp's sums for 16 rows of a tile, from row `top` and column `left` on, in the layout that
/// accumulator.cuh describes.
template <class Accumulator, class Problem, class Job, class Sums>
concept WarpAccumulator = std::same_as<decltype(Accumulator::sums), Sums> &&
    requires(Accumulator& accumulator, const Problem& problem, const Job& job, int top, int left) {
  // `start` sets the sums to the bias, or to zero.
  accumulator.start(problem, job, top, left);
  // `store` applies the epilogue and writes the results. The whole warp calls it.
  accumulator.store(problem, job, top, left);
};

/// A tile whose jobs can be summed in accumulators of `kColumns`.
template <class Tile, int kColumns>
concept AccumulatingTile = TileJob<typename Tile::Job, typename Tile::Problem> &&
                           WarpAccumulator < typename Tile::template Accumulator<kColumns>,
typename Tile::Problem, typename Tile::Job, typename Tile::ElementAccumulator[kColumns / 2] > ;

/// A tile whose operands pass through stages in shared memory.
template <class Tile>
concept StagedTile = StageLoader<typename Tile::Loader, typename Tile::Problem, typename Tile::Job>;

}  // namespace tapconv::cuda
