// What the pipelines need for a sparse convolution.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/sparse/feature_loader.cuh"
#include "cuda/gemm/sparse/weight_loader.cuh"

namespace tapconv::cuda {

/// A strip of the output. Each row goes to the one that its slot stands for.
template <class Tile, int kColumns>
struct SparseStrip : FeatureStrip<Tile, kColumns> {
  int rows[2];

  __device__ void start(const SparseProblem& problem, const ConvJob<Tile>& job, int top, int left) {
    const int* outputs = problem.table.outputs + job.down * Tile::kHeight;
    rows[0] = __ldg(outputs + slot_of_line(top + threadIdx.x % 32 / 4));
    rows[1] = __ldg(outputs + slot_of_line(top + threadIdx.x % 32 / 4 + 8));
    this->start_from_bias(problem, job, left);
  }

  __device__ void store(const SparseProblem& problem, const ConvJob<Tile>& job, int /*top*/, int left) const {
    left += job.left;
    const std::int64_t first = job.split * problem.results.split_pitch + job.group * problem.width + left;
    this->store_rows(problem.results, first, rows, problem.width - left);
  }
};

template <int kVariant, Math kMath>
struct SparseTile : Tile<kVariant, kMath> {
  using Base = Tile<kVariant, kMath>;
  static constexpr Addressing kAddressing = Addressing::kSparse;

  using Problem = SparseProblem;
  using Job = ConvJob<Base>;
  using Loader = std::conditional_t<Base::kTransposed, SparseWeightLoader<Base>, SparseFeatureLoader<Base>>;
  template <int kColumns>
  using Strip = std::conditional_t<Base::kTransposed, WeightStrip<Base, kColumns>, SparseStrip<Base, kColumns>>;
};

}  // namespace tapconv::cuda
