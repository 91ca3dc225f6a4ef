// The parts from which a pipeline makes the implicit GEMM of a dense convolution.
#pragma once

#include "cuda/gemm/accumulator.cuh"
#include "cuda/gemm/dense/loaders.cuh"

namespace tapconv::cuda {

/// An accumulator of the output, which has its channels first or last.
template <class Tile, int kColumns>
struct DenseAccumulator : FeatureAccumulator<Tile, kColumns> {
  using Output = typename Tile::ElementOutput;

  __device__ void start(const DenseProblem& problem, const ConvJob<Tile>& job, int /*top*/, int left) {
    this->start_from_bias(problem, job, left);
  }

  __device__ void store(const DenseProblem& problem, const ConvJob<Tile>& job, int top, int left) {
    // A residual or a costly activation would spill registers here, so those are left to `SplitKReduction`.
    apply_epilogue<Activations::kCheap>(problem.epilogue.activator, this->sums);
    const Window& window = problem.window;
    const Results& results = problem.results;
    int down = job.down;
    const Window::Phase& phase = window.phases[window.phase_count.take(down)];
    const auto place = [&](unsigned row) { return window.result(phase, down * Tile::kBlockM + top + row); };
    const int column = job.group * problem.width + job.left + left;
    const int columns = problem.width - job.left - left;

    const auto plane = [&](Window::Place at) {
      Output* sample = static_cast<Output*>(results.data) + (at.sample * results.pitch + column) * window.result_cells;
      return at.cell >= 0 ? sample + at.cell : nullptr;
    };

    if constexpr (sizeof(Output) == 2) {
      const bool in_chunks = window.axes[0].spacing * window.axes[1].spacing * window.axes[2].spacing == 1 &&
                             window.result_cells % 8 == 0 && lies_on_chunk(results.data);
      if (results.channels_first && in_chunks) {
        return this->store_columns(plane(place(threadIdx.x % 2 * 8)), window.result_cells, columns);
      }
    }
    const Window::Place upper = place(threadIdx.x % 32 / 4);
    const Window::Place lower = place(threadIdx.x % 32 / 4 + 8);
    if (results.channels_first) return this->store_apart({plane(upper), plane(lower)}, window.result_cells, columns);
    const auto row = [&](Window::Place at) { return at.cell >= 0 ? at.sample * window.result_cells + at.cell : -1; };
    this->store_rows(results, job.split * results.split_pitch + column, {row(upper), row(lower)}, columns);
  }
};

template <int kVariant, Math kMath>
struct DenseTile : Tile<kVariant, kMath> {
  using Base = Tile<kVariant, kMath>;
  static constexpr Addressing kAddressing = Addressing::kDense;

  using Problem = DenseProblem;
  using Job = ConvJob<Base>;
  using Loader = std::conditional_t<Base::kTransposed, DenseWgradLoader<Base>, DenseFeatureLoader<Base>>;
  template <int kColumns>
  using Accumulator =
      std::conditional_t<Base::kTransposed, WgradAccumulator<Base, kColumns>, DenseAccumulator<Base, kColumns>>;
};

}  // namespace tapconv::cuda
