// Builds a submanifold map: index the sites, sort the rows by their taps, put costly runs first, and write the table.
// Looking taps up twice is cheaper than storing a table in row order and permuting it.

#include "core/row_order.h"
#include "cuda/maps/map.h"
#include "cuda/maps/site_index.cuh"
#include "cuda/maps/sort.h"

namespace tapconv::cuda {
namespace {

using detail::RowOrder;
using detail::Stencil;

constexpr int kRunSlabs = kRunSlots / kSlabRows;
static_assert(kRunSlots == Queue::kThreads, "a block fills one run");

__global__ void make_keys(SiteIndex index, Stencil stencil, const __grid_constant__ RowOrder order, std::uint32_t* keys,
                          int* rows, int* repeats) {
  if (thread_index() >= index.count) return;
  const int row = static_cast<int>(thread_index());
  std::uint32_t mask = 0;
  int lowest = row;
  int run = 0;
  int run_end = order.taps_per_bit;
  index.for_each_tap(stencil, index.site(row), [&](int tap, const unsigned* found) {
    if (tap == run_end) ++run, run_end += order.taps_per_bit;
    if (found == nullptr) return;
    mask |= order.bits[run];
    if (tap == stencil.taps() / 2) lowest = static_cast<int>(*found);
  });
  if (lowest != row) atomicAdd(repeats, 1);
  keys[row] = lowest == row ? order.key(row, mask) : Repeats::kFlag | lowest;
  rows[row] = row;
}

/// A warp adds up the taps of one run's slabs.
__global__ void cost_runs(const std::uint32_t* keys, int count, int runs, int* costs) {
  const std::int64_t run = thread_index() / 32;
  if (run >= runs) return;
  const auto mask_at = [&](std::int64_t place) { return place < count ? RowOrder::mask_of(keys[place]) : 0; };
  int cost = 0;
#pragma unroll
  for (int slab = 0; slab < kRunSlabs; ++slab) {
    const std::int64_t place = run * kRunSlots + slab * kSlabRows + threadIdx.x % 32;
    cost += __popc(__reduce_or_sync(kWholeWarp, mask_at(place) | mask_at(place + 32)));
  }
  if (threadIdx.x % 32 == 0) costs[run] = cost;
}

/// Where this block's run goes when those of its window are sorted by falling cost.
__device__ int rank_run(const int* costs, int window_runs) {
  const int run = static_cast<int>(blockIdx.x);
  const int first = run / window_runs * window_runs;
  const int end = min(first + window_runs, static_cast<int>(gridDim.x));
  int rank = first;
  for (int batch = first; batch < end; batch += kRunSlots) {
    const int other = batch + static_cast<int>(threadIdx.x);
    rank += __syncthreads_count(other < end && costs[other] + (other < run ? 1 : 0) > costs[run]);
  }
  return rank;
}

struct Destination {
  int *inputs, *outputs;
  std::uint32_t* masks;
  std::uint8_t* repeats_in_slab;
};

__global__ void write_table(SiteIndex index, Stencil stencil, Repeats repeats, const int* costs, int window_runs,
                            Destination to) {
  // The repeats start on a slab of their own.
  const int place = static_cast<int>(thread_index());
  const int firsts = index.count - *repeats.count;
  const int repeat = place - round_up(firsts, kSlabRows);
  int row = place < firsts ? repeats.rows[place] : -1;
  if (repeat >= 0 && repeat < *repeats.count) row = repeats.rows[firsts + repeat];
  const detail::Site site = index.site(row);

  const std::int64_t slots = std::int64_t{gridDim.x} * kRunSlots;
  const int slot = rank_run(costs, window_runs) * kRunSlots + static_cast<int>(threadIdx.x);
  const bool leads_slab = slot % kSlabRows == 0;
  to.outputs[slot] = row;
  if (leads_slab) to.repeats_in_slab[slot / kSlabRows] = repeat >= 0;

  __shared__ std::uint32_t warp_masks[kRunSlots / 32];
  std::uint32_t mask = 0;
  index.for_each_tap(stencil, site, [&](int tap, const unsigned* found) {
    int input = found != nullptr ? static_cast<int>(*found) : -1;
    if (tap == stencil.taps() / 2) input = row;
    to.inputs[tap * slots + slot] = input;
    if (input >= 0) mask |= 1U << tap % 32;
    if (tap % 32 != 31 && tap + 1 != stencil.taps()) return;
    const int warp = static_cast<int>(threadIdx.x / 32);
    mask = __reduce_or_sync(kWholeWarp, mask);
    if (threadIdx.x % 32 == 0) warp_masks[warp] = mask;
    __syncthreads();
    if (leads_slab) to.masks[(tap / 32 * slots + slot) / kSlabRows] = warp_masks[warp] | warp_masks[warp + 1];
    __syncthreads();
    mask = 0;
  });
}

}  // namespace

std::shared_ptr<const DeviceMap> submanifold_map(Queue& queue, const View& coords, const detail::Grid& grid,
                                                 const Stencil& stencil) {
  const int count = static_cast<int>(coords.shape[0]);
  auto map = std::make_shared<DeviceMap>();
  map->device = queue.device();
  map->rows = count;
  map->kernel = stencil.shape(grid.dimensions);
  if (count == 0) return map;

  Table& table = map->table;
  table.taps = stencil.taps();
  table.slots = round_up(count + kSlabRows - 1, kRunSlots);
  const int runs = table.slots / kRunSlots;

  Arena kept;
  const auto inputs = kept.add<int>(std::int64_t{table.taps} * table.slots);
  const auto outputs = kept.add<int>(table.slots);
  const auto masks = kept.add<std::uint32_t>(std::int64_t{table.words()} * table.slabs());
  const auto repeat_count = kept.add<int>(1);
  const auto repeats_in_slab = kept.add<std::uint8_t>(table.slabs());
  const auto sorted_rows = kept.add<int>(count);
  const auto sorted_keys = kept.add<std::uint32_t>(count);
  map->memory = queue.allocate(kept.bytes());
  void* memory = map->memory.get();
  const Destination to{inputs.in(memory), outputs.in(memory), masks.in(memory), repeats_in_slab.in(memory)};
  table.inputs = to.inputs;
  table.outputs = to.outputs;
  table.masks = to.masks;
  map->repeats = {repeat_count.in(memory), to.repeats_in_slab, sorted_rows.in(memory), sorted_keys.in(memory)};

  // The unsorted keys and rows borrow the table, which is written last.
  auto* keys = reinterpret_cast<std::uint32_t*>(to.inputs);
  int* rows = to.outputs;
  int* costs = queue.scratch<int>(runs);
  const RowOrder order(stencil, count, kRunSlots);
  const SiteIndex index = build_index(queue, coords, grid);
  queue.fill(repeat_count.in(memory), 0, sizeof(int));
  queue.launch(make_keys, count, index, stencil, order, keys, rows, repeat_count.in(memory));
  sort_pairs(queue, keys, rows, sorted_keys.in(memory), sorted_rows.in(memory), count, 32);
  queue.launch(cost_runs, std::int64_t{runs} * 32, sorted_keys.in(memory), count, runs, costs);
  queue.launch(write_table, table.slots, index, stencil, map->repeats, costs, order.window_rows / kRunSlots, to);
  return map;
}

}  // namespace tapconv::cuda
