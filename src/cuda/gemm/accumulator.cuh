// A warp's accumulators: how their sums start, and how they are stored.
//
// In every pipeline an accumulator has 16 rows by `kColumns`, in the layout of mma's C fragment. For every 8 columns a
// lane has four sums: columns 2 * (lane % 4) and the next, in row lane / 4 and then in the row 8 below.
#pragma once

#include <functional>

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/support/epilogue.cuh"

namespace tapconv::cuda {

template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T first, second;
};

template <class Output>
__device__ inline std::uint32_t round_pair(float first, float second) {
  if constexpr (std::is_same_v<Output, half>) {
    const half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

/// An accumulator of features, and the ways to store it. A store skips all but the first `columns`, and any row whose
/// number is negative or whose pointer is null. Each kind of addressing adds `start` and `store`.
template <class Tile, int kColumns>
struct FeatureAccumulator {
  using Output = typename Tile::ElementOutput;
  using Sum = typename Tile::ElementAccumulator;

  Sum sums[kColumns / 2];

  /// With `kBranches` a whole tile has loads of its own, which need no tests and so are in flight together.
  template <bool kBranches = false>
  __device__ void start_from_bias(const Problem& problem, const ConvJob<Tile>& job, int left) {
    const int column = job.left + left + threadIdx.x % 4 * 2;
    const int biased = problem.epilogue.bias.data != nullptr && job.split == 0 ? problem.width - column : 0;
    const Output* bias = reinterpret_cast<const Output*>(problem.epilogue.bias.group(job.group)) + column;
    using Word = std::conditional_t<kBranches, int, Pair<Output>>;
    Word words[kColumns / 8] = {};
    const auto load = [&](int columns) {
#pragma unroll
      for (int n = 0; n < kColumns; n += 8) {
        if (n < columns) words[n / 8] = *reinterpret_cast<const Word*>(bias + n);
      }
    };
    if (kBranches && biased > kColumns - 8) {
      load(kColumns);
    } else if (!kBranches || biased > 0) {
      load(biased);
    }
#pragma unroll
    for (int n = 0; n < kColumns; n += 8) {
      const auto pair = reinterpret_cast<const Pair<Output>&>(words[n / 8]);
      sums[n / 2] = sums[n / 2 + 2] = static_cast<Sum>(pair.first);
      sums[n / 2 + 1] = sums[n / 2 + 3] = static_cast<Sum>(pair.second);
    }
  }

  /// Adds the columns from `left` on of a group's 16-bit rows. Lanes load whole chunks, as `store_rounded` deals them,
  /// and many at once, so that their latencies overlap.
  __device__ void add_rows(const Matrix& matrix, int group, int left, const int (&rows)[2]) {
    constexpr int kRuns = kColumns / (8 * kRun);
    constexpr int kLoads = kRuns * kRun / 2;
    constexpr int kBatch = kLoads < 8 ? kLoads : Tile::kBlocks == 1 ? 8 : 4;
    const int lane = threadIdx.x % 4;
    const int byte = (left + lane % kRun * 8) * sizeof(Output);
#pragma unroll
    for (int first = 0; first < kLoads; first += kBatch) {
      int chunks[kBatch][4];
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const int row = i / kRuns + lane / kRun == 0 ? rows[0] : rows[1];
        const int offset = i % kRuns * kRun * kChunkBytes;
        ptx::load_global(chunks[i - first], displaced(matrix.group(group) + byte, row, matrix.row_bytes) + offset,
                         row >= 0 && offset < matrix.group_bytes - byte);
      }
      if (matrix.group_bytes == 0) return;  // Never. Without a branch, the compiler delays each load until its use.
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        transpose_among_four(chunks[i - first]);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto pair = reinterpret_cast<const Pair<Output>&>(chunks[i - first][j]);
          Sum* to = sums + place_of(i / kRuns, i % kRuns * 8 * kRun, j);
          to[0] += static_cast<Sum>(pair.first);
          to[1] += static_cast<Sum>(pair.second);
        }
      }
    }
  }

  /// Stores into contiguous rows. `first` is where the accumulator's first column lies in row 0.
  __device__ void store_rows(const Results& results, std::int64_t first, const int (&rows)[2], int columns) const {
    if constexpr (sizeof(Output) == 2) {
      if (std::uint16_t* start = static_cast<std::uint16_t*>(results.data) + first; !results.wide) {
        return is_whole(start, results, columns) ? store_rounded<true>(start, results.pitch, rows, columns)
                                                 : store_rounded<false>(start, results.pitch, rows, columns);
      }
    }
    Sum* start = static_cast<Sum*>(results.data) + first;
    if constexpr (std::is_same_v<Sum, float> && kColumns >= 128) {
      if (is_whole(start, results, columns)) return store_chunks(start, results.pitch, rows);
    }
    const int column = threadIdx.x % 4 * 2;
    store_wide(start + column, results.pitch, rows, columns - column);
  }

  /// `store_rows` of `activate(sum)`, so that the stores drain while later sums are activated. Returns false, and does
  /// nothing, unless the results are whole chunks of 16 bits.
  template <class Activate>
  __device__ bool try_store_activated(const Results& results, std::int64_t first, const int (&rows)[2], int columns,
                                      Activate activate) const {
    std::uint16_t* start = static_cast<std::uint16_t*>(results.data) + first;
    if (results.wide || !is_whole(start, results, columns)) return false;
    store_rounded<true>(start, results.pitch, rows, columns, activate);
    return true;
  }

  /// Stores 16-bit results whose columns lie in whole chunks, as with channels first. `first` is where the first column
  /// has the rows from `8 * (lane % 2)` on.
  __device__ void store_columns(Output* first, std::int64_t pitch, int columns) const {
    const int column = threadIdx.x % 32 / 4 + threadIdx.x % 4 / 2 * 8;
    columns = first != nullptr ? columns - column : 0;
    first += column * pitch;
#pragma unroll
    for (int n = 0; n < kColumns; n += 16, first += 16 * pitch) {
      std::uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = ptx::transpose_matrix(round_pair<Output>(sums[n / 2 + 2 * i], sums[n / 2 + 2 * i + 1]));
      }
      transpose_among_four(pairs);
      if (n < columns) ptx::store_global(first, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }

  /// Stores into any layout, an element at a time. `rows` point at the first column of this lane's two rows.
  __device__ void store_apart(Output* const (&rows)[2], std::int64_t pitch, int columns) const {
    const int column = threadIdx.x % 4 * 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = rows[half] != nullptr ? columns - column : 0;
      Output* to = rows[half] + column * pitch;
#pragma unroll
      for (int n = 0; n < kColumns; n += 8, to += 8 * pitch) {
        if (n < own) to[0] = sums[n / 2 + 2 * half];
        if (n + 1 < own) to[pitch] = sums[n / 2 + 2 * half + 1];
      }
    }
  }

  /// Stores the sums without rounding them. `first` is where this lane has its first column in row 0, and `own` counts
  /// the columns from there on.
  __device__ void store_wide(Sum* first, std::int64_t pitch, const int (&rows)[2], int own) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sum* to = first + rows[half] * pitch;
      const int columns = rows[half] >= 0 ? own : 0;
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

 private:
  /// The 16-bit chunks that the four lanes of a row hold side by side.
  static constexpr int kRun = kColumns % 32 == 0 ? 4 : 2;

  /// Where in `sums` the pair lies that is traded with lane `mate`, for the run of chunks from `column` on.
  __device__ static constexpr int place_of(int pass, int column, int mate) {
    return column / 2 + mate % kRun * 4 + 2 * (pass + mate / kRun);
  }

  template <class T>
  __device__ static bool is_whole(const T* start, const Results& results, int columns) {
    return columns >= kColumns && lies_on_chunk(start) && results.pitch * sizeof(T) % kChunkBytes == 0;
  }

  /// Stores floats in whole chunks. Neighbouring lanes trade pairs until each holds a chunk.
  __device__ void store_chunks(Sum* first, std::int64_t pitch, const int (&rows)[2]) const {
    const bool odd = threadIdx.x & 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Sum* to = first + rows[half] * pitch + (threadIdx.x & 2) * 2 + (odd ? 8 : 0);
#pragma unroll
      for (int n = 0; n < kColumns; n += 16) {
        const auto bits = [&](int i) { return __float_as_uint(sums[n / 2 + 2 * half + i]); };
        const uint4 own{bits(0), bits(1), bits(4), bits(5)};
        const std::uint32_t a = __shfl_xor_sync(kWholeWarp, odd ? own.x : own.z, 1);
        const std::uint32_t b = __shfl_xor_sync(kWholeWarp, odd ? own.y : own.w, 1);
        if (rows[half] >= 0)
          ptx::store_global(to + n, {odd ? a : own.x, odd ? b : own.y, odd ? own.z : a, odd ? own.w : b});
      }
    }
  }

  /// Rounds to 16 bits and stores. The four lanes of a row trade pairs until each holds a whole chunk. Wide
  /// accumulators deal out 32 columns of one row at a time; the narrowest deals out 16 columns of both rows. With
  /// `kWhole` all chunks exist and are aligned, so the store has no branches.
  template <bool kWhole, class Activate = std::identity>
  __device__ void store_rounded(std::uint16_t* first, std::int64_t pitch, const int (&rows)[2], int width,
                                Activate activate = {}) const {
    const int lane = threadIdx.x % 4;
    const int column = lane % kRun * 8;
#pragma unroll
    for (int pass = 0; pass < kRun / 2; ++pass) {
      const int row = pass + lane / kRun == 0 ? rows[0] : rows[1];
      std::uint16_t* to = first + row * pitch + column;
      const int columns = row >= 0 ? width - column : 0;
      const bool aligned = lies_on_chunk(to);
#pragma unroll
      for (int n = 0; n < kColumns; n += 8 * kRun) {
        std::uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Sum* pair = sums + place_of(pass, n, i);
          pairs[i] = round_pair<Output>(activate(pair[0]), activate(pair[1]));
        }
        transpose_among_four(pairs);
        if (kWhole ? row >= 0 : aligned && n + 8 <= columns) {
          ptx::store_global(to + n, {pairs[0], pairs[1], pairs[2], pairs[3]});
        } else if constexpr (!kWhole) {
          store_singly(to + n, pairs, min(columns - n, 8));
        }
      }
    }
  }

  template <class Word>
  __device__ static void transpose_among_four(Word (&values)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = threadIdx.x & bit;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const Word got = __shfl_xor_sync(kWholeWarp, upper ? values[i] : values[i + bit], bit);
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

/// An accumulator of the weights' gradient. Its rows are (tap, channel) and its columns output channels, so it is
/// stored transposed. The results are aligned to a chunk, and as wide as the gathered matrix.
template <class Tile, int kColumns>
struct WgradAccumulator {
  using Output = typename Tile::ElementOutput;
  using Sum = typename Tile::ElementAccumulator;

  Sum sums[kColumns / 2];

  __device__ void start(const Problem& /*problem*/, const ConvJob<Tile>& /*job*/, int /*top*/, int /*left*/) {
#pragma unroll
    for (Sum& sum : sums) sum = 0;
  }

  __device__ void store(const Problem& problem, const ConvJob<Tile>& job, int top, int left) const {
    top += job.down * Tile::kBlockM;
    left += job.left;
    if constexpr (sizeof(Output) == 2) {
      if (!problem.results.wide) return store_rounded(problem, job.group, top, left);
    }
    store_wide(problem, job, top + threadIdx.x % 32 / 4, left + threadIdx.x % 4 * 2);
  }

 private:
  __device__ void store_wide(const Problem& problem, const ConvJob<Tile>& job, int row, int column) const {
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
    Output* to = static_cast<Output*>(results.data) + (group * problem.width + column) * results.pitch + row;
    const bool inside[2] = {row < results.pitch, row + 8 < results.pitch};
#pragma unroll
    for (int n = 0; n < kColumns; n += 8, to += 8 * results.pitch) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Sum* pair = sums + n / 2 + 2 * half;
        const std::uint32_t transposed = ptx::transpose_matrix(round_pair<Output>(pair[0], pair[1]));
        if (inside[half] && column + n < problem.width) *reinterpret_cast<std::uint32_t*>(to + 8 * half) = transposed;
      }
    }
  }
};

}  // namespace tapconv::cuda
