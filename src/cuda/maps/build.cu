// Builds maps: index the sites, sort the rows by their taps, put costly runs first, and write the table.
// Looking taps up twice is cheaper than storing a table in row order and permuting it.

#include <array>
#include <span>
#include <utility>

#include "core/row_order.h"
#include "cuda/maps/map.h"
#include "cuda/maps/site_index.cuh"
#include "cuda/maps/sort.h"

namespace tapconv::cuda {
namespace {

using detail::RowOrder;
using detail::Stencil;

constexpr int kRunWarps = kRunSlots / 32;
static_assert(kRunSlots == Queue::kThreads, "a block fills one run");

/// One direction of a map, and everything that goes into building it.
struct Side {
  SiteIndex own;    ///< The sites that fill the slots. Without entries, repeats go unnoticed.
  SiteIndex other;  ///< The sites that they read.
  Stencil stencil;
  RowOrder order;
  int slots;
  int own_tap = -1;

  // The table.
  int *inputs = nullptr, *outputs = nullptr, *depths = nullptr;
  std::uint32_t* masks = nullptr;

  // The sorted rows. A repeat's key is `repeat_flag` plus the lowest row at its site, so repeats come last, by site.
  int* rows = nullptr;
  std::uint32_t* keys = nullptr;
  int* repeat_count = nullptr;
  Repeats::Span* spans = nullptr;
  int* run_costs = nullptr;

  [[nodiscard]] constexpr int count() const { return own.sites.count; }
  [[nodiscard]] constexpr std::uint32_t repeat_flag() const { return 1U << order.key_bits; }
};

__global__ void make_keys(const __grid_constant__ Side side, std::uint32_t* keys, int* rows) {
  if (thread_index() >= side.count()) return;
  const int row = static_cast<int>(thread_index());
  const detail::Site site = side.own.sites[row];
  const int lowest = side.own.entries != nullptr && site.cell >= 0 ? static_cast<int>(*side.own.lowest(site)) : row;
  std::uint32_t mask = 0;
  int run = 0;
  int run_end = side.order.taps_per_bit;
  side.other.for_each_tap(side.stencil, site, [&](int tap, const unsigned* found) {
    if (tap == run_end) ++run, run_end += side.order.taps_per_bit;
    if (found != nullptr) mask |= side.order.bits[run];
  });
  if (lowest != row) atomicAdd(side.repeat_count, 1);
  keys[row] = lowest == row ? side.order.key(row, site, mask) : side.repeat_flag() | lowest;
  rows[row] = row;
}

/// The first place, from `first` on, whose key is at least `key`.
__device__ int lower_bound(const Side& side, int first, std::uint32_t key) {
  for (int end = side.count(); first < end;) {
    const int middle = first + (end - first) / 2;
    if (side.keys[middle] < key) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

/// The result of `combine` over a slab's threads, given its results over each of their two warps.
template <class T, class Combine>
__device__ T across_slab(T of_warp, Combine combine) {
  __shared__ T values[kRunWarps];
  const unsigned warp = threadIdx.x / 32;
  if (threadIdx.x % 32 == 0) values[warp] = of_warp;
  __syncthreads();
  const T result = combine(values[warp], values[warp ^ 1]);
  __syncthreads();
  return result;
}

__device__ std::uint32_t slab_union(std::uint32_t mask) {
  return across_slab(__reduce_or_sync(kWholeWarp, mask), [](auto a, auto b) { return a | b; });
}

/// Reads the sorted keys for each run's cost, the taps of its slabs, and for each row's repeats if there are any.
__global__ void read_keys(const __grid_constant__ Side side) {
  const int index = static_cast<int>(thread_index());
  const bool costed = index < side.count() && !side.order.by_brick;
  const std::uint32_t taps = slab_union(costed ? side.order.mask_of(side.keys[index]) : 0);
  const int cost = __syncthreads_count(static_cast<int>(threadIdx.x % kSlabRows) < __popc(taps));
  if (threadIdx.x == 0) side.run_costs[blockIdx.x] = cost;

  if (index >= side.count() || *side.repeat_count == 0) return;
  const int first = lower_bound(side, side.count() - *side.repeat_count, side.repeat_flag() | index);
  side.spans[index] = {first, lower_bound(side, first, (side.repeat_flag() | index) + 1) - first};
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

__global__ void write_table(const __grid_constant__ Side side, const int* other_repeat_count,
                            const Repeats::Span* other_spans) {
  // The repeats start on a slab of their own.
  const int place = static_cast<int>(thread_index());
  const int firsts = side.count() - *side.repeat_count;
  const int repeat = place - round_up(firsts, kSlabRows);
  int row = place < firsts ? side.rows[place] : -1;
  if (repeat >= 0 && repeat < *side.repeat_count) row = side.rows[firsts + repeat];
  const detail::Site site = side.own.sites[row];

  const int slot = rank_run(side.run_costs, side.order.window_rows / kRunSlots) * kRunSlots + threadIdx.x;
  const bool leads_slab = slot % kSlabRows == 0;
  side.outputs[slot] = row;

  const bool others_repeat = *other_repeat_count > 0;
  const int last_tap = side.stencil.taps() - 1;
  int* to = side.inputs + slot;
  std::uint32_t mask = 0;
  int depth = 0;
  side.other.for_each_tap(side.stencil, site, [&](int tap, const unsigned* found) {
    int input = found != nullptr ? static_cast<int>(*found) : -1;
    if (tap == side.own_tap) {
      input = row;
    } else if (others_repeat && input >= 0) {
      depth = max(depth, other_spans[input].count);
    }
    *to = input;
    to += side.slots;
    if (input >= 0) mask |= 1U << (tap & 31);
    if ((tap & 31) != 31 && tap != last_tap) return;
    mask = slab_union(mask);
    if (leads_slab) side.masks[(std::int64_t{tap / 32} * side.slots + slot) / kSlabRows] = mask;
    mask = 0;
  });
  depth = across_slab(__reduce_max_sync(kWholeWarp, depth), [](int a, int b) { return max(a, b); });
  if (leads_slab) side.depths[slot / kSlabRows] = repeat >= 0 ? -1 : depth;
}

Side make_side(const SiteIndex& own, const SiteIndex& other, const Stencil& stencil, const MapOptions& options) {
  const int count = own.sites.count;
  return {own, other, stencil, RowOrder(stencil, count, kRunSlots, options.channelwise),
          count == 0 ? 0 : round_up(count + kSlabRows - 1, kRunSlots)};
}

Table table_of(const Side& side) { return {side.inputs, side.outputs, side.masks, side.stencil.taps(), side.slots}; }

Repeats repeats_of(const Side& side, const Side& other) { return {side.depths, other.spans, other.rows, side.own_tap}; }

/// Builds the sides' tables in one allocation. Each side reads the sites of the one at the other end of the list.
Buffer build(Queue& queue, std::span<Side> sides) {
  int* repeat_counts = nullptr;
  Buffer memory = queue.allocate_arrays([&](Arena& arena) {
    repeat_counts = arena.take<int>(2);
    for (Side& side : sides) {
      const Table table = table_of(side);
      side.inputs = arena.take<int>(std::int64_t{table.taps} * table.slots);
      side.outputs = arena.take<int>(table.slots);
      side.masks = arena.take<std::uint32_t>(std::int64_t{table.words()} * table.slabs());
      side.depths = arena.take<int>(table.slabs());
      side.rows = arena.take<int>(side.count());
      side.spans = arena.take<Repeats::Span>(side.own.entries != nullptr ? side.count() : 0);
    }
  });
  queue.fill(repeat_counts, 0, 2 * sizeof(int));

  for (Side& side : sides) {
    side.repeat_count = repeat_counts++;
    if (side.count() == 0) continue;
    queue.scratch_arrays([&](Arena& arena) {
      side.keys = arena.take<std::uint32_t>(side.count());
      side.run_costs = arena.take<int>(side.slots / kRunSlots);
    });
    // The unsorted keys and rows borrow the table, which is written last.
    auto* keys = reinterpret_cast<std::uint32_t*>(side.inputs);
    queue.launch(make_keys, side.count(), side, keys, side.outputs);
    sort_pairs(queue, keys, side.outputs, side.keys, side.rows, side.count(), side.order.key_bits + 1);
    queue.launch(read_keys, side.slots, side);
  }
  for (const Side& side : sides) {
    const Side& other = &side == &sides.front() ? sides.back() : sides.front();
    queue.launch(write_table, side.slots, side, other.repeat_count, other.spans);
  }
  return memory;
}

std::shared_ptr<DeviceMap> make_map(const Queue& queue, const Side& side, Buffer memory) {
  auto map = std::make_shared<DeviceMap>();
  map->device = queue.device();
  map->input_rows = side.other.sites.count;
  map->output_rows = side.count();
  map->kernel = side.stencil.shape(side.own.sites.grid.dimensions);
  map->table = table_of(side);
  map->memory = std::move(memory);
  return map;
}

}  // namespace

std::shared_ptr<const DeviceMap> submanifold_map(Queue& queue, const detail::SiteSet& sites, const Stencil& stencil,
                                                 const MapOptions& options) {
  const SiteIndex index = build_index(queue, DeviceSites(sites));
  Side side = make_side(index, index, stencil, options);
  side.own_tap = stencil.taps() / 2;
  Buffer memory = build(queue, {&side, 1});
  const auto map = make_map(queue, side, std::move(memory));
  map->submanifold = true;
  map->adjoint = {map->table, repeats_of(side, side), true};
  return map;
}

std::shared_ptr<const DeviceMap> conv_map(Queue& queue, const detail::SiteSet& input, const detail::SiteSet& output,
                                          const Stencil& stencil, const MapOptions& options) {
  const SiteIndex inputs = build_index(queue, DeviceSites(input));
  const SiteIndex outputs =
      options.reversible ? build_index(queue, DeviceSites(output)) : SiteIndex{DeviceSites(output)};
  std::array sides{make_side(outputs, inputs, stencil, options),
                   make_side(inputs, outputs, stencil.reversed(), options)};
  const auto& [forward, backward] = sides;
  Buffer memory = build(queue, std::span(sides).first(options.reversible ? 2 : 1));
  const auto map = make_map(queue, forward, std::move(memory));
  map->reversible = options.reversible;
  if (options.reversible) {
    map->adjoint = {table_of(backward), repeats_of(backward, forward)};
    map->transposed_repeats = repeats_of(forward, backward);
  }
  return map;
}

std::shared_ptr<const DeviceMap> transpose(const DeviceMap& map) {
  auto result = std::make_shared<DeviceMap>(map);
  std::swap(result->input_rows, result->output_rows);
  std::swap(result->table, result->adjoint.table);
  std::swap(result->transposed_repeats, result->adjoint.repeats);
  return result;
}

}  // namespace tapconv::cuda
