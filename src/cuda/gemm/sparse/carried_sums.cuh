// The unrounded sums that one split of a chained product leaves to the next.
//
// Splits have different orders of the rows, so the sums are kept by row. A tile's part of a row is twice as long as its
// 16-bit results will be: the first half lies in their place, and the second at the same place in
// `SparseProblem::carry`.
#pragma once

#include "cuda/gemm/accumulator.cuh"

namespace tapconv::cuda {

/// Calls `visit(carried, first, second)` for this lane's sums, two at a time. `left` is the tile's first column.
template <int kCount, class Visit>
__device__ void for_each_carried(const SparseProblem& problem, float (&sums)[kCount], const int (&rows)[2], int left,
                                 Visit visit) {
  constexpr int kPairs = kCount / 8;  // This lane's, in one half of a row.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows[half] < 0) continue;
    const std::int64_t first = (rows[half] * problem.results.pitch + left) / 4 + threadIdx.x % 4;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      Pair<float>* row = static_cast<Pair<float>*>(i < kPairs ? problem.results.data : problem.carry) + first;
      visit(row[i % kPairs * 4], sums[4 * i + 2 * half], sums[4 * i + 2 * half + 1]);
    }
  }
}

template <int kCount>
__device__ void add_carried(const SparseProblem& problem, float (&sums)[kCount], const int (&rows)[2], int left) {
  for_each_carried(problem, sums, rows, left, [](Pair<float> carried, float& first, float& second) {
    first += carried.first;
    second += carried.second;
  });
  __syncwarp();  // The results overwrite what other lanes have read.
}

template <int kCount>
__device__ void store_carried(const SparseProblem& problem, float (&sums)[kCount], const int (&rows)[2], int left) {
  for_each_carried(problem, sums, rows, left, [](Pair<float>& carried, float first, float second) {
    carried = {first, second};
  });
}

}  // namespace tapconv::cuda
