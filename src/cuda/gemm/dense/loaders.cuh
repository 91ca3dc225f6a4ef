// The loaders of the dense implicit GEMM, which compute their rows' numbers from a `Window`. The threads of a team read
// the same rows, so each thread computes one row and they share them by shuffles.
#pragma once

#include "cuda/gemm/copiers.cuh"

namespace tapconv::cuda {

__device__ inline Window::Row row_of_lane(const Window::Row& own, int lane) {
  const auto take = [&](std::uint32_t value) { return __shfl_sync(kWholeWarp, value, lane, kLineChunks); };
  return {take(own.source), take(own.low), take(own.high)};
}

template <class Tile>
class DenseFeatureLoader : public FeatureCopier<Tile> {
  using Base = FeatureCopier<Tile>;
  using Base::kTeamRows;
  static constexpr int kRows = Tile::kSlabs * kTeamRows;

 public:
  using typename Base::Step;

  __device__ DenseFeatureLoader(const DenseProblem& problem, int thread) : Base(problem, thread), problem_(problem) {}

  __device__ void start(const ConvJob<Tile>& job) {
    const Window& window = problem_.window;
    int down = job.down;
    const Window::Phase& phase = window.phases[window.phase_count.take(down)];
#pragma unroll
    for (int first = 0; first < kRows; first += kLineChunks) {
      const auto own = window.row(phase, down * Tile::kBlockM + (first + this->lane_) * kTeams + this->team_);
#pragma unroll
      for (int i = first; i < min(first + kLineChunks, kRows); ++i) rows_[i] = row_of_lane(own, i - first);
    }
    phase_ = phase;
    source_ = problem_.source.group(job.group);
    weight_row_ = job.group * problem_.width + job.left;
    const int steps = ceil_div<unsigned>(phase.tap_count * problem_.chunks.value, kLineChunks);
    step_ = split_start(problem_, steps, job.split);
    end_ = split_start(problem_, steps, job.split + 1);
  }

  __device__ void announce(const ConvJob<Tile>& /*job*/) const {}

  [[nodiscard]] __device__ bool done() const { return step_ >= end_; }

  __device__ Step next() {
    int index = step_ * kLineChunks + this->lane_;
    const int chunk = problem_.chunks.take(index);
    const Window::Tap tap = problem_.window.tap(phase_, index);
    Step step;
#pragma unroll
    for (int i = 0; i < kRows; ++i) step.rows[i / kTeamRows].at[i % kTeamRows] = problem_.window.source(rows_[i], tap);
    step.source = displaced(source_, chunk, kChunkBytes);
    step.weight_chunk = tap.index * problem_.chunks.value + chunk;
    step.weight_row = weight_row_;
    step.live = !done() && index < phase_.tap_count ? Tile::kAllSlabs : 0;
    ++step_;
    return step;
  }

 private:
  const DenseProblem& problem_;

  // The state of the current job.
  Window::Phase phase_;
  Window::Row rows_[kRows];
  const std::byte* source_ = nullptr;
  int weight_row_ = 0, step_ = 0, end_ = 0;
};

template <class Tile>
class DenseWgradLoader : public WgradCopier<Tile> {
  using Base = WgradCopier<Tile>;
  using Base::kPanels;
  using Base::kTeamRows;

 public:
  using typename Base::Step;

  __device__ DenseWgradLoader(const DenseProblem& problem, int thread) : Base(problem, thread), problem_(problem) {}

  __device__ void start(const ConvJob<Tile>& job) {
    const Window& window = problem_.window;
    this->aim(job,
              [&](int panel, int tap) { taps_[panel] = window.tap(window.phases[0], min(tap, problem_.taps - 1)); });
    const int steps = ceil_div<unsigned>(window.rows, Tile::kDepth);
    step_ = split_start(problem_, steps, job.split);
    end_ = split_start(problem_, steps, job.split + 1);
  }

  [[nodiscard]] __device__ bool done() const { return step_ >= end_; }

  __device__ Step next() {
    const Window& window = problem_.window;
    const unsigned first = static_cast<unsigned>(step_) * Tile::kDepth + this->team_;
    const Window::Row own = window.row(window.phases[0], static_cast<int>(first + this->lane_ * kTeams));
    Step step = this->aimed(done(), Tile::kAllSlabs);
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const Window::Row row = row_of_lane(own, i);
      const unsigned output = first + i * kTeams;
      step.outputs.at[i] = output < window.rows ? static_cast<int>(output) : -1;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) step.inputs[panel].at[i] = window.source(row, taps_[panel]);
    }
    ++step_;
    return step;
  }

 private:
  const DenseProblem& problem_;

  // The state of the current job.
  Window::Tap taps_[kPanels];
  int step_ = 0, end_ = 0;
};

}  // namespace tapconv::cuda
