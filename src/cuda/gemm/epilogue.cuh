// Starts a warp's sums, and stores them.
//
// Both pipelines hold sums in strips of 16 rows by `kColumns`. For every 8 columns a lane has four: columns
// 2 * (lane % 4) and the next, in row lane / 4 and then in the row 8 below.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/mma.cuh"

namespace tapconv::cuda {

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first, second;
};

template <class Element>
__device__ inline std::uint32_t round_pair(float first, float second) {
  if constexpr (std::is_same_v<Element, half>) {
    const half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

/// A strip of the output: sums start from the bias, and each row goes to the one that its slot stands for.
template <class Tile, int kColumns>
struct FeatureStrip {
  using Element = typename Tile::Element;
  using Sum = typename Tile::Sum;

  Sum sums[kColumns / 2];
  int rows[2];

  /// `top` and `left` place the strip in its tile.
  __device__ void start(const Problem& problem, const Job<Tile>& job, int top, int left) {
    const int* outputs = problem.gathered.table.outputs + job.down * Tile::kHeight;
    rows[0] = __ldg(outputs + slot_of_line(top + threadIdx.x % 32 / 4));
    rows[1] = __ldg(outputs + slot_of_line(top + threadIdx.x % 32 / 4 + 8));
    const int column = job.left + left + threadIdx.x % 4 * 2;
    const int biased = problem.bias.data != nullptr && job.split == 0 ? problem.width - column : 0;
    const Element* bias = reinterpret_cast<const Element*>(problem.bias.group(job.group)) + column;
#pragma unroll
    for (int n = 0; n < kColumns; n += 8) {
      Pair<Element> pair{};
      if (n < biased) pair = *reinterpret_cast<const Pair<Element>*>(bias + n);
      sums[n / 2] = sums[n / 2 + 2] = static_cast<Sum>(pair.first);
      sums[n / 2 + 1] = sums[n / 2 + 3] = static_cast<Sum>(pair.second);
    }
  }

  __device__ void store(const Problem& problem, const Job<Tile>& job, int /*top*/, int left) const {
    const int column = job.left + left;
    if constexpr (sizeof(Element) == 2) {
      if (!problem.results.wide) return store_rounded(problem, job.group, column);
    }
    store_wide(problem, job, column + threadIdx.x % 4 * 2);
  }

 private:
  __device__ void store_wide(const Problem& problem, const Job<Tile>& job, int column) const {
    const Results& results = problem.results;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sum* to = static_cast<Sum*>(results.data) + job.split * results.split_pitch + rows[half] * results.pitch +
                job.group * problem.width + column;
      const int columns = rows[half] >= 0 ? problem.width - column : 0;
      const bool aligned = reinterpret_cast<std::uintptr_t>(to) % sizeof(Pair<Sum>) == 0;
#pragma unroll
      for (int n = 0; n < kColumns; n += 8) {
        const Sum* pair = sums + n / 2 + 2 * half;
        if (aligned && n + 1 < columns) {
          *reinterpret_cast<Pair<Sum>*>(to + n) = {pair[0], pair[1]};
        } else {
          if (n < columns) to[n] = pair[0];
          if (n + 1 < columns) to[n + 1] = pair[1];
        }
      }
    }
  }

  /// The four lanes of a row trade pairs until each holds a whole chunk. Wide strips deal out 32 columns of one row
  /// at a time; the narrowest deals out 16 columns of both.
  __device__ void store_rounded(const Problem& problem, int group, int left) const {
    constexpr int kRun = kColumns % 32 == 0 ? 4 : 2;  // Chunks side by side.
    const int lane = threadIdx.x % 4;
    const int column = left + lane % kRun * 8;
#pragma unroll
    for (int pass = 0; pass < kRun / 2; ++pass) {
      const int row = pass + lane / kRun == 0 ? rows[0] : rows[1];
      auto* to = static_cast<std::uint16_t*>(problem.results.data) + row * problem.results.pitch +
                 group * problem.width + column;
      const int columns = row >= 0 ? problem.width - column : 0;
      const bool aligned = reinterpret_cast<std::uintptr_t>(to) % kChunkBytes == 0;
#pragma unroll
      for (int n = 0; n < kColumns; n += 8 * kRun) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Sum* pair = sums + n / 2 + i % kRun * 4 + 2 * (pass + i / kRun);
          pairs[i] = round_pair<Element>(pair[0], pair[1]);
        }
        transpose_among_four(pairs);
        if (aligned && n + 8 <= columns) {
          *reinterpret_cast<uint4*>(to + n) = {pairs[0], pairs[1], pairs[2], pairs[3]};
        } else {
          store_singly(to + n, pairs, min(columns - n, 8));
        }
      }
    }
  }

  __device__ static void transpose_among_four(std::uint32_t (&values)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = threadIdx.x & bit;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const std::uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? values[i] : values[i + bit], bit);
        values[i] = upper ? got : values[i];
        values[i + bit] = upper ? values[i + bit] : got;
      }
    }
  }

  __device__ static void store_singly(std::uint16_t* to, std::uint32_t (&pairs)[4], int count) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      to[i] = pairs[0];
#pragma unroll
      for (int j = 0; j < 4; ++j) pairs[j] = __funnelshift_r(pairs[j], pairs[(j + 1) % 4], 16);
    }
  }
};

/// A strip of the weights' gradient. Its rows are (tap, channel) and its columns output channels, so it is stored
/// transposed. The results are aligned to a chunk, and as wide as the gathered matrix.
template <class Tile, int kColumns>
struct WeightStrip {
  using Element = typename Tile::Element;
  using Sum = typename Tile::Sum;

  Sum sums[kColumns / 2];

  __device__ void start(const Problem& /*problem*/, const Job<Tile>& /*job*/, int /*top*/, int /*left*/) {
#pragma unroll
    for (Sum& sum : sums) sum = 0;
  }

  __device__ void store(const Problem& problem, const Job<Tile>& job, int top, int left) const {
    top += job.down * Tile::kHeight;
    left += job.left;
    if constexpr (sizeof(Element) == 2) {
      if (!problem.results.wide) return store_rounded(problem, job.group, top, left);
    }
    store_wide(problem, job, top + threadIdx.x % 32 / 4, left + threadIdx.x % 4 * 2);
  }

 private:
  __device__ void store_wide(const Problem& problem, const Job<Tile>& job, int row, int column) const {
    const Results& results = problem.results;
    Sum* to = static_cast<Sum*>(results.data) + job.split * results.split_pitch +
              (job.group * problem.width + column) * results.pitch + row;
    const bool inside[2] = {row < results.pitch, row + 8 < results.pitch};
#pragma unroll
    for (int n = 0; n < kColumns; n += 8, to += 8 * results.pitch) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (inside[i / 2] && column + n + i % 2 < problem.width)
          to[i % 2 * results.pitch + i / 2 * 8] = sums[n / 2 + i];
      }
    }
  }

  __device__ void store_rounded(const Problem& problem, int group, int top, int left) const {
    const Results& results = problem.results;
    const int row = top + threadIdx.x % 4 * 2;
    const int column = left + threadIdx.x % 32 / 4;
    Element* to = static_cast<Element*>(results.data) + (group * problem.width + column) * results.pitch + row;
    const bool inside[2] = {row < results.pitch, row + 8 < results.pitch};
#pragma unroll
    for (int n = 0; n < kColumns; n += 8, to += 8 * results.pitch) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Sum* pair = sums + n / 2 + 2 * half;
        const std::uint32_t turned = ptx::transpose_matrix(round_pair<Element>(pair[0], pair[1]));
        if (inside[half] && column + n < problem.width) *reinterpret_cast<std::uint32_t*>(to + 8 * half) = turned;
      }
    }
  }
};

}  // namespace tapconv::cuda
