#include "cuda/conv/depthwise.h"

#include "cuda/conv/channel_sums.cuh"
#include "cuda/conv/patch_stream.cuh"
#include "cuda/plan/describe.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/epilogue.cuh"
#include "cuda/support/operands.h"
#include "cuda/support/sums.h"

namespace tapconv::cuda {
namespace {

template <class Reader>
constexpr bool kIsPatch = std::is_same_v<Reader, PatchReader>;

/// The weights of a small kernel, which each block transposes into its shared memory.
template <class Element>
struct NearWeights {
  const Element* data;  ///< [channels, taps]
  bool mirrored;

  /// Returns a function from a tap to this thread's chunk of its weights, which may be called after the block's next
  /// barrier.
  __device__ auto load(const Bands& bands, int band, int channels, int taps) const {
    constexpr int kSize = Vector<Element>::kSize;
    __shared__ Vector<Element> by_tap[1 + Patch::kMostTaps][kLineChunks];
    const int width = bands.team_size * kSize;
    // A thread keeps to one channel, and all of its loads are in flight together.
    constexpr int kTurns = ceil_div(1 + Patch::kMostTaps, Queue::kThreads / (kLineChunks * kSize));
    const int own = static_cast<int>(threadIdx.x) & (width - 1);
    const int channel = band * width + own;
    const auto tap_of = [&](int turn) { return bands.teams((turn * Queue::kThreads + threadIdx.x) / kSize) - 1; };
    Element values[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int tap = tap_of(turn);
      const bool present = lies_within(tap, taps) && channel < channels;
      values[turn] = present ? data[channel * taps + (mirrored ? taps - 1 - tap : tap)] : Element{};
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (tap_of(turn) < taps) by_tap[1 + tap_of(turn)][own / kSize].values[own % kSize] = values[turn];
    }
    const std::uint32_t first = ptx::keep_own(__cvta_generic_to_shared(&by_tap[1][bands.lane()]));
    return [first](int tap) { return *static_cast<const uint4*>(__cvta_shared_to_generic(first + tap * kLineBytes)); };
  }
};

/// The weights of a large kernel, which stay in global memory and have been transposed to [taps, channels].
struct FarWeights {
  Matrix by_tap;

  __device__ auto load(const Bands& bands, int band, int /*channels*/, int /*taps*/) const {
    return [column = Column(by_tap, band * bands.team_size + bands.lane())](int tap) {
      return __ldg(column.at(max(tap, 0)));
    };
  }
};

/// A thread sums one chunk of its team's slots, which share its weights.
template <class Element, class Weights>
__global__ void __launch_bounds__(Queue::kThreads, PatchStream::kResidentBlocks)
    convolve_channels(const __grid_constant__ Gathered gathered, const __grid_constant__ StreamPlan plan,
                      Weights weights, const __grid_constant__ DeviceEpilogue epilogue, int channels, Element* to) {
  using Sum = Sums<Element>;
  const Bands& bands = plan.bands;
  const int band = static_cast<int>(blockIdx.x % bands.count);
  const int chunk = band * bands.team_size + bands.lane();
  const int team = bands.teams(threadIdx.x);
  const Column inputs(gathered.source, chunk);
  const PatchStream stream(gathered, plan, static_cast<int>(blockIdx.x / bands.count), inputs);
  ptx::pdl_wait_and_trigger();
  stream.start();
  const uint4 start = epilogue.bias.data != nullptr ? __ldg(Column(epilogue.bias, chunk).at(0)) : uint4{};
  const Element* results = ptx::keep(to + chunk * Sum::kSize);
  const bool in_chunks = channels % Sum::kSize == 0 && lies_on_chunk(to) && chunk < gathered.source.chunks();
  const auto weigh = weights.load(bands, band, channels, gathered.table.taps);

  // Returns false, having stored nothing, if `widen` may have spoilt the sums, which must then be made again.
  const auto convolve = [&](const auto& reader, auto widen) {
    const int slot = reader.first_slot(team);
    Sum sums[kTeamSlots];
#pragma unroll
    for (Sum& sum : sums) sum = Sum::from(start);
    reader.for_each_tap(slot, weigh, [&](const uint4& weight, const Quad& quad) {
      const Sum factor = widen(weight);
#pragma unroll
      for (int i = 0; i < kTeamSlots; ++i) sums[i].add_product(factor, widen(quad[i]));
    });
    if (__any_sync(kWholeWarp, widen.may_have_spoilt(sums))) return false;
    const SlotRows outputs = reader.outputs(slot);
    if (epilogue.residual.data != nullptr || epilogue.activator.kind != Activation::kNone) [[unlikely]] {
      SumOf<Element> all[kTeamSlots * Sum::kSize];
#pragma unroll
      for (int i = 0; i < kTeamSlots * Sum::kSize; ++i) all[i] = sums[i / Sum::kSize].values[i % Sum::kSize];
      apply_epilogue(epilogue, all, [&](const Matrix& residual) {
        const Quad rows = Column(residual, chunk)[outputs];
#pragma unroll
        for (int i = 0; i < kTeamSlots * Sum::kSize; ++i)
          all[i] += Sum::from(rows[i / Sum::kSize]).values[i % Sum::kSize];
      });
#pragma unroll
      for (int i = 0; i < kTeamSlots * Sum::kSize; ++i) sums[i / Sum::kSize].values[i % Sum::kSize] = all[i];
    }
    const auto store = [&](auto write) {
#pragma unroll
      for (int i = 0; i < kTeamSlots; ++i) {
        if (outputs.at[i] >= 0)
          write(sums[i], const_cast<Element*>(displaced(results, outputs.at[i], channels * sizeof(Element))));
      }
    };
    if (in_chunks) {
      store([](const Sum& sum, Element* row) { sum.store(row); });
    } else {
      store([&](const Sum& sum, Element* row) { sum.store_singly(row, channels - chunk * Sum::kSize); });
    }
    return true;
  };
  const FirstWiden<Element> widen;
  // `keep` tells the compiler that a warp is idle as a whole.
  const bool idle = ptx::keep(team) * kTeamSlots >= Patch::kSlots;
  stream.run([&]<class Reader>(const Reader& reader) {
    if (idle) return;
    if constexpr (kIsPatch<Reader> && sizeof(Element) == 2) {
      if (convolve(reader, widen)) return;
    }
    convolve(reader, Widen<Element>{});
  });
}

/// In a weight gradient the warps of a crew read the same slots, and each takes every `kCrewWarps`-th tap.
constexpr int kCrewWarps = 4;
constexpr int kCrews = Queue::kThreads / 32 / kCrewWarps;
constexpr int kWarpTaps = ceil_div(Patch::kMostTaps, kCrewWarps);
constexpr int kBlockTaps = kWarpTaps * kCrewWarps;
/// A bit for each of a warp's taps, from its first on. The gaps between the bits leave room for one bit for each of a
/// crew's turns at a patch.
constexpr unsigned kOwnTaps = ((1U << kBlockTaps) - 1) / ((1U << kCrewWarps) - 1);
static_assert(Patch::kSlots / kTeamSlots == 32 && kLineChunks / kCrews <= kCrewWarps);

template <class Element>
using TapSums = Sums<Element>[kBlockTaps][kCrews * 16];

/// The weights' gradient. A block sums `kBlockTaps` taps over its share of the patches, into a part [taps, chunks].
template <class Element>
__global__ void __launch_bounds__(Queue::kThreads, PatchStream::kResidentBlocks)
    correlate_channels(const __grid_constant__ Gathered gathered, const __grid_constant__ StreamPlan plan, Matrix grad,
                       Sums<Element>* parts) {
  using Sum = Sums<Element>;
  const Bands& bands = plan.bands;
  const int taps = gathered.table.taps;
  const int tap_groups = ceil_div(taps, kBlockTaps);
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
  const int crew = warp / kCrewWarps;
  const int block_tap = static_cast<int>(blockIdx.x % tap_groups) * kBlockTaps;
  const int first_tap = block_tap + (warp + crew) % kCrewWarps;
  const int chunk = static_cast<int>(blockIdx.x / tap_groups % bands.count) * bands.team_size + bands.lane();
  const int share = static_cast<int>(blockIdx.x / tap_groups / bands.count);
  const Column inputs(gathered.source, chunk);
  const Column grads(grad, chunk);

  const PatchStream stream(gathered, plan, share, inputs, &grads);
  ptx::pdl_wait_and_trigger();
  stream.start();

  Sum sums[kWarpTaps] = {};
  const auto correlate = [&](const auto& reader, auto widen) {
    const int step = bands.teams(kCrews * 32) * kTeamSlots;
    // Bit `own * kCrewWarps + turn` says whether any of the warp's slots in a turn has a tap. Lane `i` looks at team
    // `i`.
    const int warp_of_team = static_cast<int>(threadIdx.x % 32 << bands.team_bits) / 32;
    const unsigned of_team =
        warp_of_team % kCrews == crew && first_tap < taps ? reader.taps(first_tap, threadIdx.x % 32 * kTeamSlots) : 0;
    unsigned present = __reduce_or_sync(kWholeWarp, (of_team & kOwnTaps) << warp_of_team / kCrews);
    for (int first = bands.teams(crew * 32) * kTeamSlots; first < Patch::kSlots; first += step, present >>= 1) {
      const int slot = first + bands.teams(threadIdx.x % 32) * kTeamSlots;
      auto next = reader.find(first_tap, slot);
      const Quad packed = reader.grads(grads, slot);
      Sum factors[kTeamSlots];
#pragma unroll
      for (int i = 0; i < kTeamSlots; ++i) factors[i] = widen(packed[i]);
#pragma unroll
      for (int own = 0; own < kWarpTaps; ++own) {
        const auto found = next;
        if (own + 1 < kWarpTaps) next = reader.find(first_tap + (own + 1) * kCrewWarps, slot);
        if ((present >> own * kCrewWarps & 1) == 0) continue;
        const Quad quad = reader.inputs(found);
#pragma unroll
        for (int i = 0; i < kTeamSlots; ++i) sums[own].add_product(factors[i], widen(quad[i]));
      }
    }
  };
  const FirstWiden<Element> widen;
  stream.run([&]<class Reader>(const Reader& reader) {
    if constexpr (kIsPatch<Reader>) {
      correlate(reader, widen);
    } else {
      correlate(reader, Widen<Element>{});
    }
  });
  if (__syncthreads_or(widen.may_have_spoilt(sums))) {
#pragma unroll
    for (Sum& sum : sums) sum = {};
    for (int round = 0; round < stream.rounds(); ++round) {
      correlate(TableReader(gathered, stream.patch_in(round), inputs), Widen<Element>{});
    }
  }

  // Then each team adds up one tap, from half a warp of each crew. By now the patches have left the shared memory.
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<TapSums<Element>*>(memory);
#pragma unroll
  for (int own = 0; own < kWarpTaps; ++own) {
#pragma unroll
    for (auto& value : sums[own].values) value += __shfl_xor_sync(kWholeWarp, value, 16);
    if (threadIdx.x % 32 < 16)
      shared[first_tap - block_tap + own * kCrewWarps][crew * 16 + threadIdx.x % 16] = sums[own];
  }
  __syncthreads();
  const int tap = bands.teams(threadIdx.x);
  if (tap >= kBlockTaps || block_tap + tap >= taps || chunk >= grad.chunks()) return;
  Sum total{};
#pragma unroll 8
  for (int thread = bands.lane(); thread < kCrews * 16; thread += bands.team_size) {
#pragma unroll
    for (int i = 0; i < Sum::kSize; ++i) total.values[i] += shared[tap][thread].values[i];
  }
  parts[(share * std::int64_t{taps} + block_tap + tap) * grad.chunks() + chunk] = total;
}

/// `features` has a row for each of the table's outputs.
void log_launch(const Queue& queue, detail::Product product, const Table& table, const View& features, int splits) {
  queue.log([&] {
    const detail::ProductShape shape{.product = product,
                                     .math = math_for(features.dtype, false),
                                     .rows = features.shape[0],
                                     .taps = table.taps,
                                     .channels = 1,
                                     .width = 1,
                                     .groups = static_cast<int>(features.shape[1])};
    return describe(shape, table.patches != nullptr ? "depthwise/patches" : "depthwise/table", splits);
  });
}

}  // namespace

void depthwise(Queue& queue, const Gathered& gathered, const View& weight, bool mirrored,
               const DeviceEpilogue& epilogue, const View& result) {
  const StreamPlan plan = PatchStream::plan(queue.chip(), gathered, 1, (1 + Patch::kMostTaps) * kLineBytes);
  log_launch(queue, detail::Product::kFeatures, gathered.table, result, 1);
  with_element(result.dtype, [&]<class Element>(Element) {
    const auto launch = [&]<class Weights>(const Weights& weights) {
      queue.launch_as({plan.shares * plan.bands.count, Queue::kThreads, plan.shared_bytes},
                      convolve_channels<Element, Weights>, gathered, plan, weights, epilogue,
                      static_cast<int>(result.shape[1]), result.as<Element>());
    };
    if (gathered.table.taps <= Patch::kMostTaps) return launch(NearWeights<Element>{weight.as<Element>(), mirrored});
    launch(FarWeights{adjoint_weights(queue, weight, 1, mirrored)});
  });
}

void depthwise_weight_grad(Queue& queue, const Gathered& gathered, const View& output_grad, const View& weight_grad) {
  const int taps = gathered.table.taps;
  const int tap_groups = ceil_div(taps, kBlockTaps);
  const StreamPlan plan = PatchStream::plan(queue.chip(), gathered, tap_groups, 0);
  log_launch(queue, detail::Product::kWgrad, gathered.table, output_grad, plan.shares);
  const Matrix grad = as_matrix(queue, output_grad);
  with_element(output_grad.dtype, [&]<class Element>(Element) {
    auto* parts = queue.scratch<Sums<Element>>(std::int64_t{plan.shares} * taps * grad.chunks());
    const int shared_bytes = std::max<int>(plan.shared_bytes, sizeof(TapSums<Element>));
    queue.launch_as({plan.shares * plan.bands.count * tap_groups, Queue::kThreads, shared_bytes},
                    correlate_channels<Element>, gathered, plan, grad, parts);
    add_parts(queue, parts, plan.shares, grad.chunks() * Sums<Element>::kSize,
              {weight_grad.data, weight_grad.dtype, weight_grad.device, {taps, output_grad.shape[1]}}, {.cells = taps});
  });
}

}  // namespace tapconv::cuda
