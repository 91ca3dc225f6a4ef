// Kernels in which a thread keeps to one chunk of channels and strides down the rows, and their sums over those rows.
//
// Each block sums a part of the rows. A second kernel then adds the parts, with a warp for each channel. The order is
// fixed, and so are the bits.
#pragma once

#include <bit>

#include "cuda/norm/chunks.cuh"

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
  [[nodiscard]] Launch warp_per_channel() const { return {ceil_div(channels, Queue::kThreads / 32), Queue::kThreads}; }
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
  template <int kAhead, class Load, class Use>
  __device__ void for_each(Load load, Use use) const {
    const std::int64_t step = all.parts * all.down;
    for (std::int64_t row = active ? part * all.down + y : all.rows; row < all.rows; row += kAhead * step) {
      decltype(load(0, 0)) loaded[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (row + i * step < all.rows) loaded[i] = load(row + i * step, (row + i * step) * all.chunks + chunk);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (row + i * step < all.rows) use((row + i * step) * all.chunks + chunk, loaded[i]);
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

/// The sum of `term(part)` over all parts, by one warp.
template <class Term>
__device__ auto sum_parts(const Columns& columns, Term term) {
  decltype(term(0)) sum = 0;
#pragma unroll 4
  for (int part = threadIdx.x % 32; part < columns.parts; part += 32) sum += term(part);
  return sum_lanes(sum);
}

/// What the gradients need of a chunk: its normalised input, and the gradient of the activation's argument.
template <class Chunk>
struct Terms {
  typename Chunk::Values normalized, grad;
};

/// The parts of the bias's and the weight's gradients. `Backward` opens a `Reader` on a chunk of channels, which has
/// `load(row, index)` and makes `terms` of the result.
template <class Chunk, class Backward>
__global__ __launch_bounds__(Queue::kThreads,
                             Columns::kBlocksPerMultiprocessor) void sum_affine_grads(Columns columns,
                                                                                      Backward backward,
                                                                                      typename Chunk::Sum* part_sums) {
  ptx::pdl_wait_and_trigger();
  const Column<Chunk> column{columns};
  const typename Backward::Reader reader(backward, column.chunk);
  typename Chunk::Values bias{}, weight{};
  column.template for_each<3>([&](std::int64_t row, std::int64_t index) { return reader.load(row, index); },
                              [&](std::int64_t /*index*/, const auto& loaded) {
                                const Terms<Chunk> terms = reader.terms(loaded);
                                add(bias, terms.grad);
#pragma unroll
                                for (int i = 0; i < Chunk::kSize; ++i) weight[i] += terms.grad[i] * terms.normalized[i];
                              });
  column.store_part(part_sums, 0, column.sum_down(bias));
  column.store_part(part_sums, 1, column.sum_down(weight));
}

template <class Sum>
__global__ void finish_affine_grads(Columns columns, const Sum* part_sums, AnyArray bias_grad, AnyArray weight_grad,
                                    Sum* means) {
  ptx::pdl_wait_and_trigger();
  const std::int64_t channel = thread_index() / 32;
  if (channel >= columns.channels) return;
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

/// Stores the gradients of the bias and the weight. Returns both divided by the number of rows, as [2, channels].
template <class Chunk, class Backward, class Sum = typename Chunk::Sum>
const Sum* affine_grads(Queue& queue, const Columns& columns, const Backward& backward, const NormGrads& grads) {
  Sum* part_sums = queue.scratch<Sum>(columns.part_sums() + std::int64_t{2} * columns.channels);
  Sum* means = part_sums + columns.part_sums();
  queue.launch_as(columns.launch(), sum_affine_grads<Chunk, Backward>, columns, backward, part_sums);
  queue.launch_as(columns.warp_per_channel(), finish_affine_grads<Sum>, columns, part_sums, AnyArray(grads.bias),
                  AnyArray(grads.weight), means);
  return means;
}

}  // namespace tapconv::cuda::norm
