// The parts from which a pipeline makes the tiled product.
#pragma once

#include "cuda/gemm/accumulator.cuh"
#include "cuda/gemm/tiled/loader.cuh"

namespace tapconv::cuda {

template <class Tile, int kColumns>
struct TiledAccumulator : FeatureAccumulator<Tile, kColumns> {
  using Output = typename Tile::ElementOutput;
  using Sum = typename Tile::ElementAccumulator;

  __device__ void start(const TiledProblem& problem, const TiledJob<Tile>& job, int top, int /*left*/) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(job, top, half);
      const auto* biases = reinterpret_cast<const Output*>(problem.epilogue.bias.data);
      const Sum bias = biases != nullptr && row >= 0 && job.split == 0 ? static_cast<Sum>(biases[row]) : 0;
#pragma unroll
      for (int i = 2 * half; i < kColumns / 2; i += 4) this->sums[i] = this->sums[i + 1] = bias;
    }
  }

  __device__ void store(const TiledProblem& problem, const TiledJob<Tile>& job, int top, int left) {
    apply_epilogue(problem.epilogue, this->sums, [&](const Matrix& residual) {
      if (job.split == 0) add_residual(problem, residual, job, top, left);
    });
    if (problem.parts != nullptr) return store_part(problem, job, top, left);
    const Piece piece = load(problem.c()[std::int64_t{job.rows.cut} * problem.widths + job.columns.cut]);
    Output* first = reinterpret_cast<Output*>(piece.data) + job.sample * problem.c_sample_pitch +
                    (job.columns.first + left) * piece.element_pitch;
    const int rows[2] = {row_of(job, top, 0), row_of(job, top, 1)};
    const int columns = job.columns.extent - left;
    if (piece.in_chunks) return this->store_rows({.data = first, .pitch = piece.line_pitch}, 0, rows, columns);
    const auto start = [&](int row) { return row >= 0 ? first + row * piece.line_pitch : nullptr; };
    this->store_apart({start(rows[0]), start(rows[1])}, piece.element_pitch, columns);
  }

 private:
  __device__ void add_residual(const TiledProblem& problem, const Matrix& residual, const TiledJob<Tile>& job, int top,
                               int left) {
    const int column = left + static_cast<int>(threadIdx.x % 4 * 2);
    const int own = job.columns.extent - column;
    const Output* first = reinterpret_cast<const Output*>(residual.data) + job.sample * problem.c_sample_pitch +
                          job.columns.first + column;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = row_of(job, top, half);
      if (row < 0) continue;
      const Output* from = first + row * problem.c()->line_pitch;
#pragma unroll
      for (int n = 0; n < kColumns; n += 8) {
        // The residual may be aligned to no more than its element, so a pair takes two loads.
        this->sums[n / 2 + 2 * half] += static_cast<Sum>(n < own ? from[n] : Output{});
        this->sums[n / 2 + 2 * half + 1] += static_cast<Sum>(n < own ? from[n + 1] : Output{});
      }
    }
  }

  __device__ void store_part(const TiledProblem& problem, const TiledJob<Tile>& job, int top, int left) const {
    const std::int64_t part = std::int64_t{job.sample} * problem.splits.value + job.split;
    const std::int64_t row =
        (part * problem.tiles_down + problem.row_cuts()[job.rows.cut].first) * Tile::kClusterDown * Tile::kBlockM;
    const std::int64_t column = std::int64_t{problem.column_cuts()[job.columns.cut].first} * Tile::kBlockN;
    const std::int64_t pitch = std::int64_t{problem.tiles_across} * Tile::kBlockN;
    this->store_wide(
        static_cast<Sum*>(problem.parts) + row * pitch + column + job.columns.first + left + threadIdx.x % 4 * 2, pitch,
        {row_of(job, top, 0), row_of(job, top, 1)}, kColumns);
  }

  /// This lane's row of the piece in one half of the accumulator, or -1.
  __device__ static int row_of(const TiledJob<Tile>& job, int top, int half) {
    const int row = top + static_cast<int>(threadIdx.x % 32 / 4) + 8 * half;
    return row < job.rows.extent ? job.rows.first + row : -1;
  }
};

template <int kVariant, Math kMath>
struct TiledTile : Tile<kVariant, kMath> {
  using Base = Tile<kVariant, kMath>;
  static constexpr Addressing kAddressing = Addressing::kTiled;

  using Problem = TiledProblem;
  using Job = TiledJob<Base>;
  using Loader = TiledLoader<Base>;
  template <int kColumns>
  using Accumulator = TiledAccumulator<Base, kColumns>;
};

}  // namespace tapconv::cuda
