#include "cuda/maps/pairs.h"

#include "cuda/ptx/launch.cuh"

namespace tapconv::cuda {
namespace {

/// Each stretch of this many slabs is packed on its own, which wastes half a slab and needs no scan over the table.
constexpr int kStretchSlabs = 32;
constexpr int kStretchSlots = kStretchSlabs * kSlabRows;
constexpr int kWarpSlots = 8 * 32;
static_assert(kStretchSlots == kWarpSlots * Queue::kThreads / 32 && kRunSlots % kWarpSlots == 0);

/// A block packs one tap of one stretch. The masks start as zeros.
__global__ void pack_stretches(Table table, int* inputs, int* outputs, std::uint32_t* masks) {
  __shared__ int counts[Queue::kThreads / 32];
  const int tap = static_cast<int>(blockIdx.x % table.taps);
  const int first = static_cast<int>(blockIdx.x / table.taps) * kStretchSlots;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int lane = static_cast<int>(threadIdx.x % 32);
  const bool inside = warp * kWarpSlots < table.slots - first;
  ptx::pdl_wait_and_trigger();

  int2 pairs[kWarpSlots / 32];
  int count = 0;
#pragma unroll
  for (int i = 0; i < kWarpSlots / 32; ++i) {
    const int slot = first + (inside ? warp * kWarpSlots + 32 * i + lane : 0);
    pairs[i] = inside ? int2{__ldg(table.at(tap, slot)), __ldg(table.outputs + slot)} : int2{-1, -1};
    count += pairs[i].x >= 0 ? 1 : 0;
  }
  counts[warp] = __reduce_add_sync(kWholeWarp, count);
  __syncthreads();
  int place = __reduce_add_sync(kWholeWarp, lane < warp ? counts[lane] : 0);
  const int total = __reduce_add_sync(kWholeWarp, lane < Queue::kThreads / 32 ? counts[lane] : 0);

  inputs += std::int64_t{tap} * table.slots + first;
  outputs += std::int64_t{tap} * table.slots + first;
#pragma unroll
  for (const int2& pair : pairs) {
    const unsigned present = __ballot_sync(kWholeWarp, pair.x >= 0);
    const int own = place + __popc(present & ((1U << lane) - 1));
    if (pair.x >= 0) inputs[own] = pair.x, outputs[own] = pair.y;
    place += __popc(present);
  }
  // Pads the pairs with -1 to a whole slab, and to one slab at least: a loader with nothing to do still reads the
  // first.
  const int gap = total + static_cast<int>(threadIdx.x);
  if (gap < round_up(max(total, 1), kSlabRows)) inputs[gap] = outputs[gap] = -1;
  if (static_cast<int>(threadIdx.x) * kSlabRows < total)
    atomicOr(masks + std::int64_t{tap / 32} * table.slabs() + first / kSlabRows + threadIdx.x, 1U << tap % 32);
}

}  // namespace

Table pack_pairs(Queue& queue, const Table& table) {
  const std::int64_t entries = std::int64_t{table.taps} * table.slots;
  const std::int64_t words = std::int64_t{table.words()} * table.slabs();
  int* inputs = nullptr;
  int* outputs = nullptr;
  std::uint32_t* masks = nullptr;
  queue.scratch_arrays([&](Arena& arena) {
    inputs = arena.take<int>(entries);
    outputs = arena.take<int>(entries);
    masks = arena.take<std::uint32_t>(words);
  });
  queue.fill(masks, 0, words * sizeof(std::uint32_t));
  const std::int64_t blocks = std::int64_t{table.taps} * ceil_div(table.slabs(), kStretchSlabs);
  queue.launch(pack_stretches, blocks * Queue::kThreads, table, inputs, outputs, masks);
  return {
      .inputs = inputs, .outputs = outputs, .masks = masks, .taps = table.taps, .slots = table.slots, .packed = true};
}

}  // namespace tapconv::cuda
