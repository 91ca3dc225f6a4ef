#include "cuda/conv/repeat_sums.h"

#include "cuda/conv/channel_sums.cuh"
#include "cuda/gemm/tf32.cuh"
#include "cuda/ptx/launch.cuh"

namespace tapconv::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / 32;

/// The leading bits of a sum: as many as one tensor-core operand can hold.
template <class Element>
__device__ Element leading_part(SumOf<Element> sum) {
  if (!isfinite(sum)) return Element{};
  if constexpr (std::is_same_v<Element, double>) {
    return sum;
  } else if constexpr (std::is_same_v<Element, float>) {
    return __uint_as_float(__float_as_uint(sum) & kTf32Bits);
  } else if constexpr (std::is_same_v<Element, half>) {
    return __float2half_rz(sum);
  } else {
    return __float2bfloat16_rz(sum);
  }
}

/// One site's sum over `kChunks` neighbouring chunks of its repeats. The threads that share it take turns at the rows.
template <class Element, int kChunks>
class SiteSum {
  using Sum = Sums<Element>;

 public:
  [[nodiscard]] __device__ static int tasks_per_site(const Matrix& source) {
    return ceil_div(source.row_bytes / kChunkBytes, kChunks);
  }

  /// Sums this thread's share of the site's rows, and then leaves the whole warp's sum in each lane.
  __device__ SiteSum(const Repeats& repeats, const Matrix& source, int row, int task, int thread, int threads)
      : span_(repeats.spans[row]), byte_((task * kChunks + thread % kChunks) * kChunkBytes), pitch_(source.row_bytes) {
    constexpr int kBatch = 8;
    const int step = threads / kChunks;
    for (std::int64_t first = thread / kChunks; first < span_.count && byte_ < pitch_; first += kBatch * step) {
      uint4 chunks[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step >= span_.count) continue;
        const std::int64_t repeat = repeats.rows[span_.first + first + i * step];
        chunks[i] = *reinterpret_cast<const uint4*>(source.data + repeat * pitch_ + byte_);
      }
      Sum batch{};
#pragma unroll
      for (const uint4& chunk : chunks) batch.add(Sum::from(chunk));
      sum_.add(batch);
    }
    for (int distance = kChunks; distance < 32; distance *= 2) {
#pragma unroll
      for (auto& value : sum_.values) value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
  }

  /// Leaves the sum of all warps in the block's first threads.
  __device__ void add_warps() {
    __shared__ Sum by_warp[kWarps][kChunks];
    if (threadIdx.x % 32 < kChunks) by_warp[threadIdx.x / 32][threadIdx.x % 32] = sum_;
    __syncthreads();
    for (int warp = 1; warp < kWarps && threadIdx.x < kChunks; ++warp) sum_.add(by_warp[warp][threadIdx.x]);
    __syncthreads();
  }

  /// Stores the sum as several terms. Each holds the leading bits of what is left, and the last holds the rest.
  __device__ void store_terms(std::byte* terms) {
    std::byte* to = terms + std::int64_t{span_.first_term()} * pitch_ + byte_;
    for (int left = byte_ < pitch_ ? span_.passes() : 0; left > 0; --left, to += pitch_) {
      Vector<Element> term;
#pragma unroll
      for (int i = 0; i < Sum::kSize; ++i) {
        term.values[i] = left == 1 ? static_cast<Element>(sum_.values[i]) : leading_part<Element>(sum_.values[i]);
        sum_.values[i] -= static_cast<SumOf<Element>>(term.values[i]);
      }
      *reinterpret_cast<Vector<Element>*>(to) = term;
    }
  }

 private:
  Repeats::Span span_;
  int byte_, pitch_;
  Sum sum_{};
};

/// A whole block takes a sector of each large crowd's rows, and a warp a cache line of each small one's.
template <class Element>
__global__ void __launch_bounds__(kThreads)
    sum_crowds(const __grid_constant__ Repeats repeats, Crowds crowds, Matrix source, std::byte* terms) {
  ptx::pdl_wait_and_trigger();
  const int thread = static_cast<int>(threadIdx.x);

  using Large = SiteSum<Element, 2>;
  std::int64_t tasks = Large::tasks_per_site(source);
  for (std::int64_t task = blockIdx.x; task < tasks * crowds.counts->large; task += gridDim.x) {
    Large sum(repeats, source, crowds.large(task / tasks), static_cast<int>(task % tasks), thread, kThreads);
    sum.add_warps();
    if (thread < 2) sum.store_terms(terms);
  }

  using Small = SiteSum<Element, 8>;
  tasks = Small::tasks_per_site(source);
  for (std::int64_t task = thread / 32 * gridDim.x + blockIdx.x; task < tasks * crowds.counts->small;
       task += gridDim.x * kWarps) {
    Small sum(repeats, source, crowds.small(task / tasks), static_cast<int>(task % tasks), thread % 32, 32);
    if (thread % 32 < 8) sum.store_terms(terms);
  }
}

}  // namespace

Repeats sum_repeats(Queue& queue, const Adjoint& adjoint, const Matrix& source, std::int64_t rows, DType dtype) {
  Repeats repeats = adjoint.repeats;
  const Crowds& crowds = adjoint.crowds;
  if (crowds.room == 0 || crowds.none.is_raised()) return repeats;
  std::byte* terms = queue.scratch(rows / Repeats::kRowsPerTerm * source.row_bytes);
  repeats.terms_offset = reinterpret_cast<std::intptr_t>(terms) - reinterpret_cast<std::intptr_t>(source.data);
  with_element(dtype, [&]<class Element>(Element) {
    // The grid is small: this kernel mostly has nothing to do, and more blocks would keep its neighbours from
    // overlapping it by PDL.
    queue.launch_as({std::max(queue.chip().multiprocessors / 2, 1), kThreads}, sum_crowds<Element>, repeats, crowds,
                    source, terms);
  });
  return repeats;
}

}  // namespace tapconv::cuda
