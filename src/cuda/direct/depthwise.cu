#include "cuda/direct/depthwise.h"

#include "cuda/direct/elements.cuh"
#include "cuda/direct/operands.h"
#include "cuda/direct/run_readers.cuh"
#include "cuda/direct/sums.h"

namespace tapconv::cuda {
namespace {

/// While one block waits for its patch, the other computes.
constexpr int kResidentBlocks = 2;

/// One chunk's channels, as sums.
template <class Element>
struct Sums {
  static constexpr int kSize = Vector<Element>::kSize;
  SumOf<Element> values[kSize];

  __device__ static Sums from(const uint4& chunk) {
    Sums sums;
    if constexpr (std::is_same_v<Element, nv_bfloat16>) {
      const std::uint32_t pairs[] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
      for (int i = 0; i < kSize; ++i)
        sums.values[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & ~0xffffU);
    } else {
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums.values[i] = reinterpret_cast<const Element*>(&chunk)[i];
    }
    return sums;
  }

  __device__ void add_product(const Sums& a, const Sums& b) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] += a.values[i] * b.values[i];
  }

  /// Writes the first `count`, or all.
  __device__ void store(Element* to, int count) const {
    Vector<Element> rounded;
#pragma unroll
    for (int i = 0; i < kSize; ++i) rounded.values[i] = values[i];
    if (count >= kSize && reinterpret_cast<std::uintptr_t>(to) % kChunkBytes == 0) {
      *reinterpret_cast<Vector<Element>*>(to) = rounded;
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i < count) to[i] = rounded.values[i];
    }
  }
};

/// A block sums one band of one run. A thread's slots share its weights, [taps, channels].
template <class Element>
__global__ void __launch_bounds__(Queue::kThreads, kResidentBlocks)
    convolve_channels(const __grid_constant__ Gathered gathered, Bands bands, int capacity, Matrix weight, Matrix bias,
                      int channels, Element* to) {
  using Sum = Sums<Element>;
  const int run = static_cast<int>(blockIdx.x / bands.count);
  const int chunk = static_cast<int>(blockIdx.x % bands.count) * bands.team_size + bands.lane();
  const Column inputs(gathered.source, chunk);
  const Column weights(weight, chunk);
  const uint4 start = bias.data != nullptr ? __ldg(Column(bias, chunk).at(0)) : uint4{};

  const auto convolve = [&](const auto& reader) {
    for (int slot = bands.teams(threadIdx.x) * kTeamSlots; slot < kRunSlots;
         slot += bands.teams(Queue::kThreads) * kTeamSlots) {
      Sum sums[kTeamSlots];
#pragma unroll
      for (Sum& sum : sums) sum = Sum::from(start);
      reader.for_each_tap(slot, [&](int tap, const Quad& quad) {
        const Sum factor = Sum::from(__ldg(weights.at(tap)));
#pragma unroll
        for (int i = 0; i < kTeamSlots; ++i) sums[i].add_product(factor, Sum::from(quad[i]));
      });
      const SlotRows outputs = reader.outputs(slot);
      const int first = chunk * Sum::kSize;
#pragma unroll
      for (int i = 0; i < kTeamSlots; ++i) {
        if (outputs.at[i] >= 0) sums[i].store(to + std::int64_t{outputs.at[i]} * channels + first, channels - first);
      }
    }
  };
  extern __shared__ __align__(16) std::byte shared[];
  if (const PatchReader patch(shared, bands, capacity); patch.try_load(gathered, run, inputs)) {
    convolve(patch);
  } else {
    convolve(TableReader(gathered, run, inputs));
  }
}

/// In a weight gradient the warps of a crew read the same slots, and each takes every `kCrewWarps`-th tap.
constexpr int kCrewWarps = 4;
constexpr int kCrews = Queue::kThreads / 32 / kCrewWarps;
constexpr int kWarpTaps = ceil_div(Patch::kMostTaps, kCrewWarps);
constexpr int kBlockTaps = kWarpTaps * kCrewWarps;

/// A block sums one band of `kBlockTaps` taps over every `shares`-th run. Each crew writes a part, [channels, taps].
template <class Element>
__global__ void __launch_bounds__(Queue::kThreads, kResidentBlocks)
    correlate_channels(const __grid_constant__ Gathered gathered, Bands bands, int capacity, Matrix grad, int channels,
                       int shares, int part_pitch, SumOf<Element>* to) {
  using Sum = Sums<Element>;
  const int taps = gathered.table.taps;
  const int tap_groups = ceil_div(taps, kBlockTaps);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const int crew = warp / kCrewWarps;
  const int first_tap = static_cast<int>(blockIdx.x % tap_groups) * kBlockTaps + warp % kCrewWarps;
  const int chunk = static_cast<int>(blockIdx.x / tap_groups % bands.count) * bands.team_size + bands.lane();
  const int share = static_cast<int>(blockIdx.x / tap_groups / bands.count);
  const Column inputs(gathered.source, chunk);
  const Column grads(grad, chunk);

  Sum sums[kWarpTaps] = {};
  const auto correlate = [&](const auto& reader) {
    for (int slot = bands.teams(crew * 32 + threadIdx.x % 32) * kTeamSlots; slot < kRunSlots;
         slot += bands.teams(kCrews * 32) * kTeamSlots) {
      const unsigned present = first_tap < taps ? reader.taps(first_tap, slot) : 0;
      const Quad packed = reader.grads(grads, slot);
      Sum factors[kTeamSlots];
#pragma unroll
      for (int i = 0; i < kTeamSlots; ++i) factors[i] = Sum::from(packed[i]);
#pragma unroll
      for (int own = 0; own < kWarpTaps; ++own) {
        if ((present >> own * kCrewWarps & 1) == 0) continue;
        const Quad quad = reader.inputs(first_tap + own * kCrewWarps, slot);
#pragma unroll
        for (int i = 0; i < kTeamSlots; ++i) sums[own].add_product(factors[i], Sum::from(quad[i]));
      }
    }
  };
  extern __shared__ __align__(16) std::byte shared[];
  for (int run = share; run < gathered.table.slots / kRunSlots; run += shares) {
    if (const PatchReader patch(shared, bands, capacity); patch.try_load(gathered, run, inputs, &grads)) {
      correlate(patch);
    } else {
      correlate(TableReader(gathered, run, inputs));
    }
  }

  to += std::int64_t{share * kCrews + crew} * part_pitch;
  for (int distance = bands.team_size; distance < 32; distance *= 2) {
#pragma unroll
    for (Sum& sum : sums) {
#pragma unroll
      for (auto& value : sum.values) value += __shfl_xor_sync(kWholeWarp, value, distance);
    }
  }
  if (threadIdx.x % 32 >= bands.team_size) return;
#pragma unroll
  for (int own = 0; own < kWarpTaps; ++own) {
    const int tap = first_tap + own * kCrewWarps;
#pragma unroll
    for (int i = 0; i < Sum::kSize; ++i) {
      const int channel = chunk * Sum::kSize + i;
      if (tap < taps && channel < channels) to[channel * taps + tap] = sums[own].values[i];
    }
  }
}

/// The shared memory of a block that keeps `others` rows beside its patch.
struct Room {
  int capacity = 0;  ///< In rows of a patch.
  int bytes = 0;

  Room(const detail::Chip& chip, const Table& table, const Bands& bands, int others) {
    if (table.patches == nullptr) return;
    const int limit = chip.hopper ? 113 * 1024 : 99 * 1024;
    capacity = std::min((limit - PatchReader::bytes_for(others, bands)) / bands.bytes(), Patch::kMostRows);
    bytes = PatchReader::bytes_for(capacity + others, bands);
  }
};

}  // namespace

void depthwise(Queue& queue, const Gathered& gathered, const View& weight, bool mirrored,
               const std::optional<View>& bias, const View& result) {
  const Bands bands(gathered.source.chunks());
  const Room room(queue.chip(), gathered.table, bands, 0);
  const Matrix by_tap = adjoint_weights(queue, weight, 1, mirrored);
  const Matrix start = bias ? as_matrix(queue, *bias) : Matrix{};
  with_element(result.dtype, [&]<class Element>(Element) {
    queue.launch_with(room.bytes, convolve_channels<Element>, std::int64_t{gathered.table.slots} * bands.count,
                      gathered, bands, room.capacity, by_tap, start, static_cast<int>(result.shape[1]),
                      result.as<Element>());
  });
}

void depthwise_weight_grad(Queue& queue, const Gathered& gathered, const View& output_grad, const View& weight_grad) {
  const Table& table = gathered.table;
  const int channels = static_cast<int>(output_grad.shape[1]);
  const Matrix grad = as_matrix(queue, output_grad);
  const Bands bands(grad.chunks());
  const Room room(queue.chip(), table, bands, kRunSlots);
  const int blocks_per_share = bands.count * ceil_div(table.taps, kBlockTaps);
  const int shares =
      std::clamp(kResidentBlocks * queue.chip().multiprocessors / blocks_per_share, 1, table.slots / kRunSlots);
  const int pitch = round_up(channels * table.taps, 4);
  with_element(output_grad.dtype, [&]<class Element>(Element) {
    auto* parts = queue.scratch<SumOf<Element>>(std::int64_t{shares} * kCrews * pitch);
    queue.launch_with(room.bytes, correlate_channels<Element>,
                      std::int64_t{shares} * blocks_per_share * Queue::kThreads, gathered, bands, room.capacity, grad,
                      channels, shares, pitch, parts);
    add_parts(queue, parts, shares * kCrews, pitch,
              {weight_grad.data, weight_grad.dtype, weight_grad.device, {weight_grad.shape.volume()}});
  });
}

}  // namespace tapconv::cuda
