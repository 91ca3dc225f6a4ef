// Kernels in which a thread keeps to one chunk of channels and strides down the rows, and their sums over those rows.
//
// Such a kernel has phases. Each block sums a part of the rows, then a warp adds the parts of each channel, and then
// the blocks write the result. The order is fixed, and so are the bits.
#pragma once

#include <bit>

#include "cuda/norm/chunks.cuh"
#include "cuda/support/sync_grid.cuh"

namespace tapconv::cuda::norm {

/// The division of a matrix of chunks among blocks of `across` by `down` threads. Any other threads idle.
struct Columns {
  std::int64_t rows;
  int channels, chunks, tiles, across, down, parts;

  Columns(const Queue& queue, const Shape& shape, int chunk_size)
      : rows(shape[0]),
        channels(static_cast<int>(shape[1])),
        chunks(channels / chunk_size),
        tiles(ceil_div(chunks, 32)),
        across(ceil_div(chunks, tiles)),
        down(Queue::kThreads / across),
        parts(static_cast<int>(
            std::clamp<std::int64_t>(ceil_div<std::int64_t>(rows, std::int64_t{down} * kMinRowsPerThread), 1,
                                     std::max(queue.chip().multiprocessors * kBlocksPerMultiprocessor / tiles, 1)))) {}

  static constexpr int kMinRowsPerThread = 4;
  static constexpr int kBlocksPerMultiprocessor = 2;

  [[nodiscard]] Launch launch() const { return {tiles * parts, Queue::kThreads}; }
  /// The size of [2, channels, parts], in which the blocks leave their sums.
  [[nodiscard]] std::int64_t part_sums() const { return std::int64_t{2} * channels * parts; }

  /// The parts take turns at `down` rows each.
  __device__ int rows_in(int part) const {
    const int round = parts * down;
    return static_cast<int>(rows) / round * down + min(max(static_cast<int>(rows) % round - part * down, 0), down);
  }
};

/// A thread's place among `Columns`.
template <class Chunk>
struct Column {
  using Sum = typename Chunk::Sum;
  using Values = typename Chunk::Values;

  const Columns& all;
  int part = blockIdx.x / all.tiles;
  int y = threadIdx.x / all.across;
  int x = threadIdx.x % all.across;
  bool active = y < all.down && blockIdx.x % all.tiles * all.across + x < all.chunks;
  int chunk = active ? blockIdx.x % all.tiles * all.across + x : 0;

  /// Calls `use(index, load(row, index))` for each of the thread's chunks. `kAhead` loads are in flight at once.
  /// Going `kUpwards` it starts with the rows that an earlier phase has left in the cache.
  template <int kAhead, bool kUpwards = false, class Load, class Use>
  __device__ void for_each(Load load, Use use) const {
    const std::int64_t step = all.parts * all.down;
    for (std::int64_t row = active ? part * all.down + y : all.rows; row < all.rows; row += kAhead * step) {
      const auto row_at = [&](int i) { return kUpwards ? all.rows - 1 - row - i * step : row + i * step; };
      decltype(load(0, 0)) loaded[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (row + i * step < all.rows) loaded[i] = load(row_at(i), row_at(i) * all.chunks + chunk);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (row + i * step < all.rows) use(row_at(i) * all.chunks + chunk, loaded[i]);
      }
    }
  }

  /// The sums over the block's threads that share this chunk. Every thread of the block must call it.
  __device__ Values sum_down(Values values) const {
    __shared__ Sum cells[Chunk::kSize][Queue::kThreads];
    for (int height = all.down; height > 1;) {
      const int kept = (height + 1) / 2;
      if (y >= kept && y < height) {
#pragma unroll
        for (int i = 0; i < Chunk::kSize; ++i) cells[i][threadIdx.x] = values[i];
      }
      __syncthreads();
      if (y + kept < height) {
#pragma unroll
        for (int i = 0; i < Chunk::kSize; ++i) values[i] += cells[i][threadIdx.x + kept * all.across];
      }
      height = kept;
    }
    if (y == 0) {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) cells[i][x] = values[i];
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) values[i] = cells[i][x];
    __syncthreads();
    return values;
  }

  /// Leaves the block's result as the first or the second of its `part_sums`.
  __device__ void store_part(Sum* part_sums, int which, const Values& values) const {
    if (!active || y != 0) return;
    Sum* to = part_sums + (std::int64_t{which} * all.channels + chunk * Chunk::kSize) * all.parts + part;
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) to[i * all.parts] = values[i];
  }
};

enum Phase : std::uint8_t { kSum, kFinish, kWrite };

/// `Work` has a method for each phase: `sum(columns)`, `finish(columns, channel)` and `write(columns)`.
template <class Work>
__global__ __launch_bounds__(Queue::kThreads,
                             Columns::kBlocksPerMultiprocessor) void run_phases(const __grid_constant__ Columns columns,
                                                                                const __grid_constant__ Work work,
                                                                                Phase first, Phase last) {
  ptx::pdl_wait_and_trigger();
  if (first == kSum) work.sum(columns);
  if (first == kSum && last > kSum) sync_grid();
  if (first <= kFinish && last >= kFinish) {
    // Neighbouring channels go to different blocks, so that few channels still use many multiprocessors.
    const int warps = static_cast<int>(gridDim.x) * Queue::kThreads / 32;
    for (int channel = threadIdx.x / 32 * gridDim.x + blockIdx.x; channel < columns.channels; channel += warps) {
      work.finish(columns, channel);
    }
  }
  if (first < kWrite && last == kWrite) sync_grid();
  if (last == kWrite) work.write(columns);
}

/// In one launch if the GPU can hold all blocks, since a norm of few rows takes less time than its launches.
template <class Work>
void launch_phases(const Queue& queue, const Columns& columns, const Work& work, Phase first, Phase last) {
  const Launch launch = columns.launch();
  if (first < last &&
      queue.try_launch_together(run_phases<Work>, launch.blocks, launch.threads, 0, columns, work, first, last))
    return;
  for (int phase = first; phase <= last; ++phase) {
    queue.launch_as(launch, run_phases<Work>, columns, work, static_cast<Phase>(phase), static_cast<Phase>(phase));
  }
}

/// The sum of `term(part)` over all parts, by one warp.
template <class Term>
__device__ auto sum_parts(const Columns& columns, Term term) {
  decltype(term(0)) sum = 0;
#pragma unroll 9
  for (int part = threadIdx.x % 32; part < columns.parts; part += 32) sum += term(part);
  return sum_lanes(sum);
}

/// What the gradients need of a chunk: its normalised input, and the gradient of the activation's argument.
template <class Chunk>
struct Terms {
  typename Chunk::Values normalized, grad;
};

/// The gradients of the bias and the weight. `Backward` opens a `Reader` on a chunk of channels, which has
/// `load(row, index)` and makes `terms` of the result.
template <class Chunk, class Backward, class Sum = typename Chunk::Sum>
struct AffineGrads {
  Backward backward;
  AnyArray bias_grad, weight_grad;
  Sum* part_sums;
  Sum* means;  ///< [2, channels]: both gradients, divided by the number of rows.

  AffineGrads(Queue& queue, const Columns& columns, const Backward& backward, const NormGrads& grads)
      : backward(backward),
        bias_grad(grads.bias),
        weight_grad(grads.weight),
        part_sums(queue.scratch<Sum>(columns.part_sums() + std::int64_t{2} * columns.channels)),
        means(part_sums + columns.part_sums()) {}

  __device__ void sum(const Columns& columns) const {
    const Column<Chunk> column{columns};
    const typename Backward::Reader reader(backward, column.chunk);
    typename Chunk::Values bias{}, weight{};
    const auto load = [&](std::int64_t row, std::int64_t index) { return reader.load(row, index); };
    column.template for_each<3>(load, [&](std::int64_t /*index*/, const auto& loaded) {
      const Terms<Chunk> terms = reader.terms(loaded);
      add(bias, terms.grad);
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) weight[i] += terms.grad[i] * terms.normalized[i];
    });
    column.store_part(part_sums, 0, column.sum_down(bias));
    column.store_part(part_sums, 1, column.sum_down(weight));
  }

  __device__ void finish(const Columns& columns, std::int64_t channel) const {
    Sum sums[2];
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      const Sum* parts = part_sums + (which * columns.channels + channel) * columns.parts;
      sums[which] = sum_parts(columns, [&](int part) { return parts[part]; });
    }
    if (threadIdx.x % 32 != 0) return;
    bias_grad.store(channel, std::array{sums[0]});
    weight_grad.store(channel, std::array{sums[1]});
    means[channel] = sums[0] / columns.rows;
    means[columns.channels + channel] = sums[1] / columns.rows;
  }

  __device__ void write(const Columns& /*columns*/) const {}
};

}  // namespace tapconv::cuda::norm
