// Kernels in which a thread keeps to one chunk of channels and strides down the rows, and their sums over those rows.
//
// Such a kernel has two phases. Each block sums a part of the rows. Then each adds up all parts of its own channels,
// which is quicker than waiting for another to do so, and writes its rows. The order is fixed, and so are the bits.
#pragma once

#include "cuda/norm/chunks.cuh"
#include "cuda/support/sync_grid.cuh"

namespace tapconv::cuda::norm {

/// The division of a matrix of chunks among blocks of `across` by `down` threads. Any other threads idle.
struct Columns {
  static constexpr int kThreads = 512;
  /// Every block reads all sums of its tile, so wider tiles would take longer between the phases.
  static constexpr int kTileChannels = 64;
  static constexpr int kMinRowsPerThread = 2;

  int rows, channels, chunks, tiles, across, down, parts;
  int kept = 0;  ///< How many of its rows a thread keeps in shared memory from the first phase to the second.

  Columns(const Queue& queue, const Shape& shape, int chunk_size)
      : rows(static_cast<int>(shape[0])),
        channels(static_cast<int>(shape[1])),
        chunks(channels / chunk_size),
        tiles(ceil_div(channels, kTileChannels)),
        across(ceil_div(chunks, tiles)),
        down(kThreads / across),
        parts(std::clamp(rows / (down * kMinRowsPerThread), 1, std::max(queue.chip().multiprocessors / tiles, 1))) {}

  /// The size of [parts, 2, channels], in which the blocks leave their sums.
  [[nodiscard]] std::int64_t part_sums() const { return std::int64_t{2} * channels * parts; }

  /// The parts take turns at `down` rows each, so this many make a round.
  [[nodiscard]] constexpr int round() const { return parts * down; }
};

/// One of a thread's chunks.
struct Place {
  int turn, row;
  std::int64_t index;
};

/// A thread's place among `Columns`.
template <class Chunk>
struct Column {
  using Sum = typename Chunk::Sum;
  using Values = typename Chunk::Values;
  using Pair = std::array<Values, 2>;

  const Columns& all;
  int part = blockIdx.x / all.tiles;
  int first_chunk = blockIdx.x % all.tiles * all.across;
  int y = threadIdx.x / all.across;
  int x = threadIdx.x % all.across;
  bool active = y < all.down && first_chunk + x < all.chunks;
  int chunk = active ? first_chunk + x : 0;
  int whole_rounds = all.rows / all.round();
  int spare_rows = all.rows % all.round();
  int turns = active ? whole_rounds + (part * all.down + y < spare_rows ? 1 : 0) : 0;

  [[nodiscard]] __device__ int rows_in(int any_part) const {
    return whole_rounds * all.down + min(max(spare_rows - any_part * all.down, 0), all.down);
  }

  /// Whether this is the one thread that stores what belongs to its channels.
  [[nodiscard]] __device__ bool leads() const { return active && part == 0 && y == 0; }

  /// Calls `use(place, load(place))` for each of the thread's chunks. `kAhead` loads are in flight at once. Going
  /// `kUpwards` it starts with the rows that an earlier pass has left in the cache.
  template <int kAhead, bool kUpwards = false, class Load, class Use>
  __device__ void for_each(Load load, Use use) const {
    for (int first = 0; first < turns; first += kAhead) {
      const auto place = [&](int i) {
        const int turn = kUpwards ? turns - 1 - first - i : first + i;
        const int row = (turn * all.parts + part) * all.down + y;
        return Place{turn, row, std::int64_t{row} * all.chunks + chunk};
      };
      decltype(load(Place{})) loaded[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < turns) loaded[i] = load(place(i));
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < turns) use(place(i), loaded[i]);
      }
    }
  }

  /// Keeps a chunk of the array with this number for the second phase, if there is room.
  __device__ void keep(const Place& place, int array, const Chunk& value) const {
    if (place.turn < all.kept) value.copy_to(kept_chunk(place, array));
  }
  __device__ Chunk load_again(const Place& place, int array, const void* data) const {
    return Chunk::load(place.turn < all.kept ? kept_chunk(place, array) : static_cast<const Chunk*>(data) + place.index,
                       0);
  }

  /// The sums over the block's threads that share this chunk. Every thread of the block must call it.
  __device__ Values sum_down(Values values) const {
    constexpr int kLanes = Columns::kThreads / Columns::kTileChannels;
    __shared__ Sum cells[Chunk::kSize][Columns::kThreads + 1], totals[Columns::kTileChannels];
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) cells[i][threadIdx.x] = values[i];
    __syncthreads();
    const int channel = threadIdx.x / kLanes;
    Sum sum = 0;
#pragma unroll 8
    for (int line = channel < all.across * Chunk::kSize ? threadIdx.x % kLanes : all.down; line < all.down;
         line += kLanes)
      sum += cells[channel % Chunk::kSize][line * all.across + channel / Chunk::kSize];
    sum = sum_lanes(sum, kLanes);
    if (threadIdx.x % kLanes == 0) totals[channel] = sum;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) values[i] = totals[x * Chunk::kSize + i];
    return values;
  }

  /// This thread's channels of one of the pairs in [count, 2, channels].
  __device__ Pair load_pair(const Sum* pairs, int index) const {
    const std::int64_t first = std::int64_t{2} * index * all.chunks + chunk;
    return {Wide::load(pairs, first).widened(), Wide::load(pairs, first + all.chunks).widened()};
  }

  /// Leaves the block's two sums in `part_sums`.
  __device__ void store_part(Sum* part_sums, const Pair& sums) const {
    if (!active || y != 0) return;
    const std::int64_t first = std::int64_t{2} * part * all.chunks + chunk;
    Wide::store(part_sums, first, sums[0]);
    Wide::store(part_sums, first + all.chunks, sums[1]);
  }

  /// The sums of `terms(index, pair)` over the pairs from `first` to `count` that the block's threads come to.
  template <class Terms>
  __device__ Pair sum_pairs(const Sum* pairs, int first, int step, int count, Terms terms) const {
    Pair sums{};
    for (int index = active ? first + y : count; index < count; index += 2 * step) {
      const bool has_second = index + step < count;
      const Pair loaded[] = {load_pair(pairs, index), load_pair(pairs, has_second ? index + step : index)};
      add(sums, terms(index, loaded[0]));
      if (has_second) add(sums, terms(index + step, loaded[1]));
    }
    return {sum_down(sums[0]), sum_down(sums[1])};
  }
  template <class Terms>
  __device__ Pair sum_parts(const Sum* part_sums, Terms terms) const {
    return sum_pairs(part_sums, 0, all.down, all.parts, terms);
  }

 private:
  using Wide = norm::Chunk<Sum, Chunk::kSize>;

  __device__ Chunk* kept_chunk(const Place& place, int array) const {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<Chunk*>(memory) + (array * all.kept + place.turn) * Columns::kThreads + threadIdx.x;
  }
};

/// The terms of a plain sum.
inline constexpr struct {
  template <class Pair>
  __device__ Pair operator()(int /*index*/, const Pair& pair) const {
    return pair;
  }
} kAsTheyAre{};

/// `Work` reads what both phases need with `open(column)`, and has `sum(column, opened)` and `finish(column, opened)`.
template <class Work>
__global__ void __launch_bounds__(Columns::kThreads, 1)
    run_phases(const __grid_constant__ Columns columns, const __grid_constant__ Work work, bool sums, bool finishes) {
  const typename Work::Column column{columns};
  ptx::pdl_wait_and_trigger();
  const auto opened = work.open(column);
  if (sums) work.sum(column, opened);
  if (sums && finishes) sync_grid();
  if (finishes) work.finish(column, opened);
}

/// In one launch if the GPU can hold all blocks, since a norm of few rows takes less time than its launches. The first
/// phase then keeps as much of `kept_bytes` for each chunk as there is room for.
template <class Work>
void launch_phases(const Queue& queue, const Columns& columns, const Work& work, bool sums, int kept_bytes = 0) {
  const Launch launch{columns.tiles * columns.parts, Columns::kThreads};
  if (sums) {
    // The rest is for the sums, and for the L1 cache, through which the loads in flight pass.
    const int room = queue.chip().shared_bytes_for(1) - 51 * 1024;
    const int turn_bytes = kept_bytes * Columns::kThreads;
    Columns keeping = columns;
    if (kept_bytes > 0) keeping.kept = std::min(room / turn_bytes, columns.rows / columns.round() + 1);
    queue.allow_shared_memory(reinterpret_cast<const void*>(run_phases<Work>));
    if (queue.try_launch_together(run_phases<Work>, launch.blocks, launch.threads, keeping.kept * turn_bytes, keeping,
                                  work, true, true))
      return;
    queue.launch_as(launch, run_phases<Work>, columns, work, true, false);
  }
  queue.launch_as(launch, run_phases<Work>, columns, work, false, true);
}

/// What the gradients need of a chunk: its normalised input, and the gradient of the activation's argument.
template <class Chunk>
struct Terms {
  typename Chunk::Values normalized, grad;
};

/// The gradients of the bias and the weight. A `reader` has `load(row, index)`, and makes `terms` of the result.
template <class Chunk, class Sum = typename Chunk::Sum>
struct AffineGrads {
  using Column = norm::Column<Chunk>;

  AnyArray bias_grad, weight_grad;
  Sum* part_sums;

  AffineGrads(Queue& queue, const Columns& columns, const NormGrads& grads)
      : bias_grad(grads.bias), weight_grad(grads.weight), part_sums(queue.scratch<Sum>(columns.part_sums())) {}

  /// Also calls `note(place, loaded, terms)`.
  template <class Reader, class Note>
  __device__ void sum(const Column& column, const Reader& reader, Note note) const {
    typename Chunk::Values bias{}, weight{};
    const auto load = [&](const Place& place) { return reader.load(place.row, place.index); };
    column.template for_each<3>(load, [&](const Place& place, const auto& loaded) {
      const Terms<Chunk> terms = reader.terms(loaded);
      note(place, loaded, terms);
      add(bias, terms.grad);
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) weight[i] += terms.grad[i] * terms.normalized[i];
    });
    column.store_part(part_sums, {column.sum_down(bias), column.sum_down(weight)});
  }

  /// Stores both gradients, and returns them.
  __device__ typename Column::Pair finish(const Column& column) const {
    const auto sums = column.sum_parts(part_sums, kAsTheyAre);
    if (column.leads()) bias_grad.store_singly(column.chunk, sums[0]), weight_grad.store_singly(column.chunk, sums[1]);
    return sums;
  }
};

}  // namespace tapconv::cuda::norm
