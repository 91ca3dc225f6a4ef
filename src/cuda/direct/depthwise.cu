#include "cuda/direct/depthwise.h"

#include <bit>

#include "cuda/direct/elements.cuh"
#include "cuda/direct/operands.h"
#include "cuda/direct/sums.h"
#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {
namespace {

/// Channels are cut into bands of up to one cache line. A team has a thread for each chunk of a band.
struct Bands {
  int team_size, count;

  explicit Bands(int chunks)
      : team_size(std::min<int>(std::bit_ceil<unsigned>(chunks), kLineChunks)), count(ceil_div(chunks, team_size)) {}

  [[nodiscard]] constexpr int teams() const { return Queue::kThreads / team_size; }
  [[nodiscard]] __device__ int team() const { return static_cast<int>(threadIdx.x) >> (__ffs(team_size) - 1); }
  [[nodiscard]] __device__ int chunk(int band) const { return band * team_size + (threadIdx.x & (team_size - 1)); }
};

/// One chunk's channels, as sums.
template <class Element>
struct alignas(kChunkBytes) Sums {
  static constexpr int kSize = Vector<Element>::kSize;
  SumOf<Element> values[kSize];

  __device__ static Sums from(const uint4& chunk) {
    Sums sums;
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums.values[i] = reinterpret_cast<const Element*>(&chunk)[i];
    return sums;
  }

  __device__ void add_product(const Sums& a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += a.values[i] * b.values[i];
  }
};

/// One thread's chunk of each row of a matrix.
struct Column {
  const std::byte* data;
  int row_bytes;

  __device__ Column(const Matrix& matrix, int chunk)
      : data(ptx::keep(matrix.data + chunk * kChunkBytes)), row_bytes(matrix.row_bytes) {}

  /// An absent row reads row 0, which is cheaper than a branch.
  __device__ uint4 operator[](int row) const {
    return __ldg(reinterpret_cast<const uint4*>(displaced(data, max(row, 0), row_bytes)));
  }
  __device__ void prefetch(int row) const { ptx::prefetch_l1(displaced(data, max(row, 0), row_bytes)); }
};

/// Writes [1 + taps, pitch] sums: the bias, and then the weights of each tap of the table.
template <class Element>
__global__ void widen_weights(const Element* weight, const Element* bias, int channels, int taps, bool mirrored,
                              int pitch, SumOf<Element>* to) {
  const int tap = static_cast<int>(thread_index() / pitch) - 1;
  const std::int64_t channel = thread_index() % pitch;
  if (tap >= taps) return;
  const Element* from = tap < 0 ? bias + channel : weight + channel * taps + (mirrored ? taps - 1 - tap : tap);
  to[thread_index()] = channel < channels && (tap >= 0 || bias != nullptr) ? static_cast<SumOf<Element>>(*from) : 0;
}

constexpr int kTeamSlots = 4;
/// How many taps' loads are in flight together.
constexpr int kBatch = 3;

/// A thread sums one chunk for `kTeamSlots` slots, which share its weights.
template <class Element>
__global__ void __launch_bounds__(Queue::kThreads, 3)
    convolve_channels(const __grid_constant__ Gathered gathered, Bands bands, const Sums<Element>* weights,
                      int channels, Element* to) {
  const auto& [table, repeats, source] = gathered;
  const std::int64_t first_slot = (std::int64_t{blockIdx.x / bands.count} * bands.teams() + bands.team()) * kTeamSlots;
  const int chunk = bands.chunk(blockIdx.x % bands.count);
  if (first_slot >= table.slots || chunk >= source.chunks()) return;
  const int slot = static_cast<int>(first_slot);
  const int slab = slot / kSlabRows;
  const Column from(source, chunk);
  const int* slots = table.inputs + slot;
  weights += chunk;

  Sums<Element> sums[kTeamSlots];
#pragma unroll
  for (auto& sum : sums) sum = *weights;
  const int depth = repeats.depths != nullptr ? repeats.depths[slab] : 0;
  for (int repeat = 0; repeat <= max(depth, 0); ++repeat) {
    for (int word = 0; word < table.words(); ++word) {
      unsigned taps = table.mask(word, slab) & repeats.taps(word, depth, repeat);
      if (const unsigned lane = threadIdx.x % 32; taps >> lane & 1) ptx::prefetch_l1(table.at(32 * word + lane, slot));
      // All of the rows are asked for at once, or each tap in turn would wait for memory.
      for (unsigned ahead = taps; ahead != 0;) {
        Pack<int, kTeamSlots> batch[kBatch];
#pragma unroll
        for (auto& rows : batch) {
          rows = rows.load(displaced(slots, 4 * (32 * word + __ffs(ahead != 0 ? ahead : taps) - 1), table.slots));
          ahead &= ahead - 1;
        }
#pragma unroll
        for (const auto& rows : batch) {
#pragma unroll
          for (const int row : rows.at) from.prefetch(row);
        }
      }
      for (; taps != 0; taps &= taps - 1) {
        const int tap = 32 * word + __ffs(taps) - 1;
        auto rows = Pack<int, kTeamSlots>::load(displaced(slots, 4 * tap, table.slots));
        if (repeat > 0) {
#pragma unroll
          for (int& row : rows.at) row = repeats.of(row, repeat - 1);
        }
        uint4 chunks[kTeamSlots];
#pragma unroll
        for (int i = 0; i < kTeamSlots; ++i) chunks[i] = from[rows.at[i]];
        const Sums<Element> weight = weights[(tap + 1) * source.chunks()];
#pragma unroll
        for (int i = 0; i < kTeamSlots; ++i) {
          if (rows.at[i] >= 0) sums[i].add_product(weight, Sums<Element>::from(chunks[i]));
        }
      }
    }
  }

  constexpr int kSize = Sums<Element>::kSize;
  const auto outputs = Pack<int, kTeamSlots>::load(table.outputs + slot);
  const bool aligned = channels % kSize == 0 && reinterpret_cast<std::uintptr_t>(to) % kChunkBytes == 0;
#pragma unroll
  for (int i = 0; i < kTeamSlots; ++i) {
    if (outputs.at[i] < 0) continue;
    Vector<Element> rounded;
#pragma unroll
    for (int j = 0; j < kSize; ++j) rounded.values[j] = sums[i].values[j];
    Element* row = to + std::int64_t{outputs.at[i]} * channels + chunk * kSize;
    if (aligned) {
      *reinterpret_cast<Vector<Element>*>(row) = rounded;
      continue;
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (chunk * kSize + j < channels) row[j] = rounded.values[j];
    }
  }
}

constexpr int kBlockTaps = 9;

/// A block sums one band of `kBlockTaps` taps over every `parts`-th run of slots, into its part's [channels, taps].
template <class Element>
__global__ void __launch_bounds__(Queue::kThreads, 2)
    correlate_channels(const __grid_constant__ Gathered gathered, Matrix grad, Bands bands, int channels, int parts,
                       int part_pitch, SumOf<Element>* to) {
  const auto& [table, repeats, source] = gathered;
  const int tap_groups = ceil_div(table.taps, kBlockTaps);
  const int first_tap = blockIdx.x % tap_groups * kBlockTaps;
  const int taps = min(table.taps - first_tap, kBlockTaps);
  const int band = blockIdx.x / tap_groups % bands.count;
  const int part = blockIdx.x / tap_groups / bands.count;
  const Column inputs(source, min(bands.chunk(band), source.chunks() - 1));
  const Column grads(grad, min(bands.chunk(band), source.chunks() - 1));

  Sums<Element> sums[kBlockTaps] = {};
  for (int run = part; run < table.slots / kRunSlots; run += parts) {
    if (const int line = threadIdx.x / 8; line <= taps && run + parts < table.slots / kRunSlots) {
      const int* next = line < taps ? table.at(first_tap + line, 0) : table.outputs;
      ptx::prefetch_l1(next + (run + parts) * kRunSlots + threadIdx.x % 8 * 32);
    }
    for (int slot = run * kRunSlots + bands.team() * kTeamSlots; slot < (run + 1) * kRunSlots;
         slot += bands.teams() * kTeamSlots) {
      for (const int row : Pack<int, kTeamSlots>::load(table.outputs + slot).at) grads.prefetch(row);
#pragma unroll kBatch
      for (int i = 0; i < taps; ++i) {
        for (const int row : Pack<int, kTeamSlots>::load(table.at(first_tap + i, slot)).at) inputs.prefetch(row);
      }
    }
    for (int slot = run * kRunSlots + bands.team(); slot < (run + 1) * kRunSlots; slot += bands.teams()) {
      const int output = __ldg(table.outputs + slot);
      const int* slots = table.at(first_tap, slot);
      const auto factor = Sums<Element>::from(grads[output]);
#pragma unroll
      for (int first = 0; first < kBlockTaps; first += kBatch) {
        int rows[kBatch];
        uint4 chunks[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          rows[i] = first + i < taps ? __ldg(displaced(slots, 4 * (first + i), table.slots)) : -1;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) chunks[i] = inputs[rows[i]];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (rows[i] >= 0) sums[first + i].add_product(factor, Sums<Element>::from(chunks[i]));
        }
      }
    }
  }

  // A thread for each channel of the band adds up the teams.
  constexpr int kSize = Sums<Element>::kSize;
  __shared__ Sums<Element> shared[Queue::kThreads];
  const int channel = band * bands.team_size * kSize + static_cast<int>(threadIdx.x);
#pragma unroll
  for (int i = 0; i < kBlockTaps; ++i) {
    shared[threadIdx.x] = sums[i];
    __syncthreads();
    if (i < taps && threadIdx.x < bands.team_size * kSize && channel < channels) {
      SumOf<Element> total = 0;
      for (int j = threadIdx.x / kSize; j < Queue::kThreads; j += bands.team_size)
        total += shared[j].values[threadIdx.x % kSize];
      to[std::int64_t{part} * part_pitch + channel * table.taps + first_tap + i] = total;
    }
    __syncthreads();
  }
}

}  // namespace

void depthwise(Queue& queue, const Gathered& gathered, const View& weight, bool mirrored,
               const std::optional<View>& bias, const View& result) {
  const Table& table = gathered.table;
  const int channels = static_cast<int>(result.shape[1]);
  const Bands bands(gathered.source.chunks());
  with_element(result.dtype, [&]<class Element>(Element) {
    const int pitch = gathered.source.chunks() * Sums<Element>::kSize;
    const std::int64_t count = std::int64_t{1 + table.taps} * pitch;
    auto* weights = queue.scratch<SumOf<Element>>(count);
    queue.launch(widen_weights<Element>, count, weight.as<Element>(), bias ? bias->as<Element>() : nullptr, channels,
                 table.taps, mirrored, pitch, weights);
    const std::int64_t blocks = std::int64_t{ceil_div(table.slots, bands.teams() * kTeamSlots)} * bands.count;
    queue.launch(convolve_channels<Element>, blocks * Queue::kThreads, gathered, bands,
                 reinterpret_cast<const Sums<Element>*>(weights), channels, result.as<Element>());
  });
}

void depthwise_weight_grad(Queue& queue, const Gathered& gathered, const View& output_grad, const View& weight_grad) {
  const Table& table = gathered.table;
  const int channels = static_cast<int>(output_grad.shape[1]);
  const Matrix grad = as_matrix(queue, output_grad);
  const Bands bands(grad.chunks());
  const int blocks_per_part = bands.count * ceil_div(table.taps, kBlockTaps);
  const int parts = std::clamp(2 * queue.chip().multiprocessors / blocks_per_part, 1, table.slots / kRunSlots);
  const int pitch = round_up(channels * table.taps, 4);
  with_element(output_grad.dtype, [&]<class Element>(Element) {
    auto* sums = queue.scratch<SumOf<Element>>(std::int64_t{parts} * pitch);
    queue.launch(correlate_channels<Element>, std::int64_t{parts} * blocks_per_part * Queue::kThreads, gathered, grad,
                 bands, channels, parts, pitch, sums);
    add_parts(queue, sums, parts, pitch,
              {weight_grad.data, weight_grad.dtype, weight_grad.device, {weight_grad.shape.volume()}});
  });
}

}  // namespace tapconv::cuda
