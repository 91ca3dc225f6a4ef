// A stable counting sort of each part's slots, by the Gray rank of the taps that they lack. Rows with all taps
// therefore come first.

#include "cuda/maps/regroup.h"

#include <utility>

#include "cuda/maps/block_sum.cuh"
#include "cuda/plan/row_order.h"
#include "cuda/ptx/launch.cuh"

namespace tapconv::cuda {
namespace {

using detail::kMostPartTaps;

constexpr int kThreads = 1024;
constexpr int kBins = 1 << kMostPartTaps;
constexpr int kMostBlocks = ceil_div(detail::kMostRegroupedRows + kSlabRows, kThreads);

/// A block takes one part of `kThreads` slots.
struct Regrouping {
  Table table;
  Repeats repeats;
  int parts = 0, blocks = 0;

  int* ranks = nullptr;   ///< [parts, slots]: how many earlier slots of the block have the same key.
  int* counts = nullptr;  ///< [parts, blocks, bins]

  int *inputs = nullptr, *outputs = nullptr, *depths = nullptr;
  std::uint32_t* masks = nullptr;
};

/// This thread's slot, as its part sees it.
struct Entry {
  int part, block, slot, first_tap, taps;
  bool inside;
  int depth = 0;
  int inputs[kMostPartTaps];
  std::uint32_t mask = 0;

  __device__ explicit Entry(const Regrouping& work)
      : part(static_cast<int>(blockIdx.x % work.parts)),
        block(static_cast<int>(blockIdx.x / work.parts)),
        slot(block * kThreads + static_cast<int>(threadIdx.x)),
        first_tap(work.table.taps * part / work.parts),
        taps(work.table.taps * (part + 1) / work.parts - first_tap),
        inside(slot < work.table.slots) {
    if (inside && work.repeats.depths != nullptr) depth = work.repeats.depths[slot / kSlabRows];
#pragma unroll
    for (int i = 0; i < kMostPartTaps; ++i) inputs[i] = inside && i < taps ? *work.table.at(first_tap + i, slot) : -1;
#pragma unroll
    for (int i = 0; i < kMostPartTaps; ++i) {
      // Regrouping mixes repeats with other rows, so it must itself drop the taps that an adjoint skips in a slab of
      // repeats.
      if (depth < 0 && first_tap + i != work.repeats.own_tap) inputs[i] = -1;
      mask |= inputs[i] >= 0 ? 1U << i : 0;
    }
  }

  [[nodiscard]] __device__ unsigned key() const { return detail::gray_rank(mask ^ ((1U << taps) - 1)); }
};

/// Ranks each slot among its block's slots of the same key. It also clears the new masks and depths.
__global__ void __launch_bounds__(kThreads) rank_slots(const __grid_constant__ Regrouping work) {
  __shared__ alignas(16) std::uint16_t by_warp[kThreads / 32][kBins];
  auto& own_bins = by_warp[threadIdx.x / 32];
  for (unsigned bin = threadIdx.x % 32 * 8; bin < kBins; bin += 32 * 8) reinterpret_cast<uint4&>(own_bins[bin]) = {};
  ptx::pdl_wait_and_trigger();
  const Entry entry(work);
  const unsigned key = entry.key();
  const unsigned peers = __match_any_sync(kWholeWarp, key);
  const int earlier = __popc(peers & ((1U << threadIdx.x % 32) - 1));
  __syncwarp();
  if (entry.inside && earlier == 0) own_bins[key] = __popc(peers);
  __syncthreads();
  if (threadIdx.x < kBins) {
    int count = 0;
#pragma unroll
    for (auto& bins : by_warp) count += std::exchange(bins[threadIdx.x], count);
    work.counts[(entry.part * work.blocks + entry.block) * kBins + threadIdx.x] = count;
  }
  __syncthreads();
  if (!entry.inside) return;
  const std::int64_t index = std::int64_t{entry.part} * work.table.slots + entry.slot;
  work.ranks[index] = own_bins[key] + earlier;
  if (entry.slot % kSlabRows != 0) return;
  work.masks[index / kSlabRows] = 0;
  if (entry.part == 0) work.depths[entry.slot / kSlabRows] = 0;
}

__global__ void __launch_bounds__(kThreads) move_slots(const __grid_constant__ Regrouping work) {
  __shared__ int warp_sums[kThreads / 32];
  __shared__ int starts[kBins];
  ptx::pdl_wait_and_trigger();
  const Entry entry(work);
  const std::int64_t part_start = std::int64_t{entry.part} * work.table.slots;
  const int rank = entry.inside ? work.ranks[part_start + entry.slot] : 0;
  const int output = entry.inside ? work.table.outputs[entry.slot] : -1;

  const int* counts = work.counts + entry.part * work.blocks * kBins;
  int all = 0, before = 0;
#pragma unroll
  for (int i = 0; i < kMostBlocks; ++i) {
    const int count = threadIdx.x < kBins && i < work.blocks ? counts[i * kBins + threadIdx.x] : 0;
    all += count;
    before += i < entry.block ? count : 0;
  }
  const int start = block_exclusive_sum(all, warp_sums);
  if (threadIdx.x < kBins) starts[threadIdx.x] = start + before;
  __syncthreads();
  if (!entry.inside) return;

  const int slot = starts[entry.key()] + rank;
  work.outputs[part_start + slot] = output;
#pragma unroll
  for (int i = 0; i < kMostPartTaps; ++i) {
    if (i < entry.taps) work.inputs[std::int64_t{entry.first_tap + i} * work.table.slots + slot] = entry.inputs[i];
  }
  // Slots of one key have the same mask, so only the first of them in a slab need add it.
  if (rank == 0 || slot % kSlabRows == 0)
    atomicOr(work.masks + (part_start + slot) / kSlabRows, entry.mask << entry.first_tap);
  if (entry.depth > 0) atomicMax(work.depths + slot / kSlabRows, entry.depth);
}

}  // namespace

Gathered regroup(Queue& queue, const Gathered& gathered, int parts) {
  const Table& table = gathered.table;
  Regrouping work{table, gathered.repeats, parts, ceil_div(table.slots, kThreads)};
  queue.scratch_arrays([&](Arena& arena) {
    work.ranks = arena.take<int>(std::int64_t{parts} * table.slots);
    work.counts = arena.take<int>(std::int64_t{parts} * work.blocks * kBins);
    work.inputs = arena.take<int>(std::int64_t{table.taps} * table.slots);
    work.outputs = arena.take<int>(std::int64_t{parts} * table.slots);
    work.depths = arena.take<int>(table.slabs());
    work.masks = arena.take<std::uint32_t>(std::int64_t{parts} * table.slabs());
  });
  queue.launch_as({parts * work.blocks, kThreads}, rank_slots, work);
  queue.launch_as({parts * work.blocks, kThreads}, move_slots, work);

  Gathered result = gathered;
  result.table = {.inputs = work.inputs,
                  .outputs = work.outputs,
                  .masks = work.masks,
                  .taps = table.taps,
                  .slots = table.slots,
                  .regrouped = true};
  if (gathered.repeats.depths != nullptr) result.repeats.depths = work.depths;
  return result;
}

}  // namespace tapconv::cuda
