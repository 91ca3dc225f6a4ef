// The parts from which a pipeline makes the implicit GEMM of a sparse convolution.
#pragma once

#include "cuda/gemm/accumulator.cuh"
#include "cuda/gemm/sparse/carried_sums.cuh"
#include "cuda/gemm/sparse/feature_loader.cuh"
#include "cuda/gemm/sparse/moments.cuh"
#include "cuda/gemm/sparse/wgrad_loader.cuh"
#include "cuda/ptx/launch.cuh"

namespace tapconv::cuda {

/// An accumulator of the output. Each of its rows is scattered to the output row that its slot stands for.
template <class Tile, int kColumns>
struct SparseAccumulator : FeatureAccumulator<Tile, kColumns> {
  int rows[2];

  __device__ void start(const SparseProblem& problem, const ConvJob<Tile>& job, int top, int left) {
    const int* outputs = problem.table.outputs + job.down * Tile::kBlockM;
    if (problem.table.regrouped) outputs += std::int64_t{job.split} * problem.table.slots;
    rows[0] = __ldg(outputs + slot_of_line(top + threadIdx.x % 32 / 4));
    rows[1] = __ldg(outputs + slot_of_line(top + threadIdx.x % 32 / 4 + 8));
    this->template start_from_bias<kLoadsChunks>(problem, job, left);
  }

  __device__ void store(const SparseProblem& problem, const ConvJob<Tile>& job, int /*top*/, int left) {
    left += job.left;
    int part = job.split;
    if constexpr (Tile::kChains) {
      if (problem.carry != nullptr) {
        const int column = job.group * problem.width + left;
        if (job.split > 0) ptx::pdl_wait(), add_carried(problem, this->sums, rows, column);
        if (job.split + 1 < problem.splits.value) return store_carried(problem, this->sums, rows, column);
        part = 0;
      }
    }
    if (problem.norm != nullptr) normalize(problem, part == 0, left);
    if (problem.epilogue.residual.data != nullptr && part == 0) add_residual(problem, job.group, left);
    const std::int64_t first = part * problem.results.split_pitch + job.group * problem.width + left;
    const detail::Activator& activator = problem.epilogue.activator;
    if constexpr (kLoadsChunks && kColumns >= 128) {
      const auto silu = [](float sum) { return sum * ptx::quick_sigmoid(sum); };
      if (activator.kind == Activation::kSilu &&
          this->try_store_activated(problem.results, first, rows, problem.width - left, silu))
        return;
    }
    apply_epilogue<kIsHalf ? Activations::kQuickSilu : Activations::kAll>(activator, this->sums);
    if constexpr (Tile::kSumsMoments) {
      if (problem.moments != nullptr) [[unlikely]] {
        const int pitch = problem.groups * problem.width;
        const std::int64_t warp = blockIdx.x * (4 * Tile::kMathWarpgroups) + threadIdx.x / 32;
        add_moments<Tile>(this->sums, rows, problem.moments + 2 * warp * pitch + first, pitch, problem.width - left);
      }
    }
    this->store_rows(problem.results, first, rows, problem.width - left);
  }

 private:
  static constexpr bool kIsHalf = sizeof(typename Tile::ElementOutput) == 2;
  /// The other pipelines have too few registers for this, and more warps to hide their loads.
  static constexpr bool kLoadsChunks = kIsHalf && detail::kVariants[Tile::kIndex].has_producer();

  __device__ void normalize(const SparseProblem& problem, bool adds, int left) {
    using Sum = typename Tile::ElementAccumulator;
    const int column = left + threadIdx.x % 4 * 2;
    const auto* pairs = static_cast<const Pair<Sum>*>(problem.norm) + column;
    if constexpr (kLoadsChunks) {
      if (adds && left + kColumns <= problem.width && lies_on_chunk(problem.norm)) {
#pragma unroll
        for (int n = 0; n < kColumns; n += 8) {
          const auto two = *reinterpret_cast<const Pair<Pair<Sum>>*>(pairs + n);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const auto [factor, addend] = i % 2 == 0 ? two.first : two.second;
            this->sums[n / 2 + i] = fma(this->sums[n / 2 + i], factor, addend);
          }
        }
        return;
      }
    }
#pragma unroll
    for (int n = 0; n < kColumns; n += 8) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (n + i >= problem.width - column) continue;
        const auto [factor, addend] = pairs[n + i];
        this->sums[n / 2 + i] = fma(this->sums[n / 2 + i], factor, adds ? addend : Sum{});
        this->sums[n / 2 + 2 + i] = fma(this->sums[n / 2 + 2 + i], factor, adds ? addend : Sum{});
      }
    }
  }

  __device__ void add_residual(const SparseProblem& problem, int group, int left) {
    using Output = typename Tile::ElementOutput;
    const Matrix& residual = problem.epilogue.residual;
    if constexpr (kLoadsChunks) return this->add_rows(residual, group, left, rows);
    const int column = left + threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (kColumns > 128 && rows[half] < 0)
        continue;  // Without a branch, both halves' loads would crowd the registers.
      const auto* from =
          reinterpret_cast<const Output*>(displaced(residual.group(group), rows[half], residual.row_bytes));
      const int columns = rows[half] >= 0 ? problem.width - column : 0;
#pragma unroll
      for (int n = 0; n < kColumns; n += 8) {
        Pair<Output> pair{};
        if (n < columns) pair = *reinterpret_cast<const Pair<Output>*>(from + column + n);
        this->sums[n / 2 + 2 * half] += static_cast<typename Tile::ElementAccumulator>(pair.first);
        this->sums[n / 2 + 2 * half + 1] += static_cast<typename Tile::ElementAccumulator>(pair.second);
      }
    }
  }
};

template <int kVariant, Math kMath>
struct SparseTile : Tile<kVariant, kMath> {
  using Base = Tile<kVariant, kMath>;
  static constexpr Addressing kAddressing = Addressing::kSparse;

  using Problem = SparseProblem;
  using Job = ConvJob<Base>;
  using Loader = std::conditional_t<Base::kTransposed, SparseWgradLoader<Base>, SparseFeatureLoader<Base>>;
  template <int kColumns>
  using Accumulator =
      std::conditional_t<Base::kTransposed, WgradAccumulator<Base, kColumns>, SparseAccumulator<Base, kColumns>>;
};

}  // namespace tapconv::cuda
