// Builds maps: index the sites, sort and group the rows by their taps, put costly runs first, and write the table.
// Looking taps up twice is cheaper than storing a table in row order and permuting it.

#include <array>
#include <span>
#include <utility>

#include "cuda/maps/halving.cuh"
#include "cuda/maps/map.h"
#include "cuda/maps/patches.h"
#include "cuda/maps/short_sort.h"
#include "cuda/maps/sort.h"
#include "cuda/maps/walks.cuh"
#include "cuda/plan/row_order.h"
#include "cuda/ptx/launch.cuh"

namespace tapconv::cuda {
namespace {

using detail::RowOrder;
using detail::Stencil;

constexpr int kRunWarps = kRunSlots / 32;
static_assert(kRunSlots == Queue::kThreads, "a block fills one run");
/// Grouping makes most tiles cheaper and a few costlier. A layer with fewer rows than this takes as long as its
/// costliest tile, so its rows are not grouped.
constexpr int kFewestGrouped = 24000;

/// One direction of a map, and everything that goes into building it.
struct Side {
  SiteIndex own;    ///< The sites that fill the slots. Without entries, repeats go unnoticed.
  SiteIndex other;  ///< The sites that the slots read.
  Stencil stencil;
  RowOrder order;
  int slots = 0;
  int own_tap = -1;
  int fewest_ordered = 0;  ///< With fewer rows and no repeats, each slot has the row of its own number.

  // The table.
  int *inputs = nullptr, *outputs = nullptr, *depths = nullptr;
  std::uint32_t* masks = nullptr;
  Patch* patches = nullptr;
  int* patch_ranking = nullptr;

  // The sorted rows. A repeat's key is `repeat_flag` plus the lowest row at its site, so repeats come last, by site.
  // Grouping replaces the other keys by their masks.
  int* rows = nullptr;
  std::uint32_t* keys = nullptr;
  Repeats::Spans spans;
  Crowds crowds;
  int* run_costs = nullptr;
  int* sorted_count = nullptr;

  [[nodiscard]] constexpr int count() const { return own.sites.count; }
  [[nodiscard]] __device__ int used() const { return own.sites.used(); }
  [[nodiscard]] constexpr int stretches() const { return ceil_div(slots / kRunSlots, Halving::kRows / kRunSlots); }
  [[nodiscard]] constexpr std::uint32_t repeat_flag() const { return 1U << order.key_bits; }
  /// The unsorted keys borrow the table's memory, which is free because the table is written last.
  [[nodiscard]] __host__ __device__ std::uint32_t* unsorted_keys() const {
    return reinterpret_cast<std::uint32_t*>(inputs);
  }
  /// If the keys lose bits of the rows' masks, the masks borrow the table's memory too. A table with so many taps has
  /// room for both.
  [[nodiscard]] __device__ std::uint32_t* unsorted_masks() const { return unsorted_keys() + slots; }
  [[nodiscard]] __device__ int repeat_count() const { return own.entries != nullptr ? *own.repeat_count : 0; }
  [[nodiscard]] __device__ bool is_ordered() const { return used() >= fewest_ordered || repeat_count() > 0; }
  [[nodiscard]] bool may_be_ordered() const { return count() >= fewest_ordered || own.entries != nullptr; }
};

/// One side or two, which kernels work on together: a block for each run of either.
struct Sides {
  std::array<Side, 2> at;
  int count = 0;

  [[nodiscard]] int runs() const { return at[0].slots / kRunSlots + (count == 2 ? at[1].slots / kRunSlots : 0); }
  [[nodiscard]] __device__ int which() const { return blockIdx.x >= at[0].slots / kRunSlots ? 1 : 0; }
  [[nodiscard]] __device__ const Side& mine() const { return at[which()]; }
  /// The side whose rows this thread's side reads.
  [[nodiscard]] __device__ const Side& opposite() const { return at[count - 1 - which()]; }
  /// This thread's number within its side.
  [[nodiscard]] __device__ int index() const {
    return static_cast<int>(blockIdx.x * kRunSlots - which() * at[0].slots + threadIdx.x);
  }
};

template <class Walk>
using Walks = std::array<Walk, 2>;

template <class Walk>
__device__ std::uint32_t key_bit(const RowOrder& order, int tap) {
  return Walk::kFewTaps ? order.bits[tap] : order.bit_of(tap);
}

template <class Walk>
__global__ void __launch_bounds__(kRunSlots, 4)
    make_keys(const __grid_constant__ Sides sides, const __grid_constant__ Walks<Walk> walks) {
  ptx::pdl_wait();
  const Side& side = sides.mine();
  const int row = sides.index();
  if (row >= side.count()) return;
  if (row == 0) {
    *side.crowds.counts = {};
    *side.sorted_count = side.is_ordered() ? side.used() : 0;
  }
  if (!side.is_ordered()) return;
  side.outputs[row] = row;
  if (row >= side.used()) {
    side.unsorted_keys()[row] = ~0U;  // A long sort takes the padding too, and must leave it last.
    return;
  }
  const detail::Site site = side.own.sites[row];
  const int lowest = side.repeat_count() > 0 && site.cell >= 0 ? static_cast<int>(*side.own.lowest(site)) : row;
  std::uint32_t mask = 0;
  const auto every = [](int /*tap*/) { return true; };
  const auto note = [&](int tap, bool found, int /*row*/) {
    mask |= key_bit<Walk>(side.order, tap) & (found ? ~0U : 0);
  };
  if (!side.order.by_place) walks[sides.which()].for_each_tap(side.other, site, every, note);
  side.unsorted_keys()[row] = lowest == row ? side.order.key(row, site, mask) : side.repeat_flag() | lowest;
  if (side.order.lost_bits > 0) side.unsorted_masks()[row] = mask;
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

/// Groups a stretch of the sorted rows, and finds each run's cost: the taps of its slabs. Also finds each row's
/// repeats, if there are any, and lists the crowds.
__global__ void __launch_bounds__(Halving::kThreads) group_rows(const __grid_constant__ Sides sides) {
  ptx::pdl_wait();
  const bool second = blockIdx.x >= sides.at[0].stretches();
  const Side& side = sides.at[second ? 1 : 0];
  if (!side.is_ordered()) return;
  const int first = (static_cast<int>(blockIdx.x) - (second ? sides.at[0].stretches() : 0)) * Halving::kRows;
  const int firsts = side.used() - side.repeat_count();
  const int count = side.order.by_place ? 0 : firsts - first;
  Halving::Rows rows;
#pragma unroll
  for (int item = 0; item < Halving::kThreadRows; ++item) {
    const int place = Halving::place(item);
    rows.taps[item] = place < count ? side.order.mask_of(side.keys[first + place]) : ~0U;
    rows.numbers[item] = place < count ? side.rows[first + place] : -1;
  }
  if (side.order.lost_bits > 0) {
#pragma unroll
    for (int item = 0; item < Halving::kThreadRows; ++item) {
      if (rows.numbers[item] >= 0) rows.taps[item] = side.unsorted_masks()[rows.numbers[item]];
    }
  }
  if (side.used() >= kFewestGrouped) Halving::reorder(rows, count);

  __shared__ int slab_costs[Halving::kRows / kSlabRows];
  std::uint32_t taps = 0;
#pragma unroll
  for (int item = 0; item < Halving::kThreadRows; ++item) {
    const int place = Halving::place(item);
    if (place < count) {
      side.keys[first + place] = rows.taps[item];
      side.rows[first + place] = rows.numbers[item];
      taps |= rows.taps[item];
    }
    if (item % 2 == 0) continue;
    const int cost = __popc(__reduce_or_sync(kWholeWarp, std::exchange(taps, 0)));
    if (threadIdx.x % 32 == 0) slab_costs[place / kSlabRows] = cost;
  }
  __syncthreads();
  const int run = first / kRunSlots + static_cast<int>(threadIdx.x);
  if (threadIdx.x < Halving::kRows / kRunSlots && run < side.slots / kRunSlots) {
    const int* costs = slab_costs + threadIdx.x * 4;
    side.run_costs[run] = costs[0] + costs[1] + costs[2] + costs[3];
  }

  if (side.repeat_count() == 0) return;
  for (int place = static_cast<int>(threadIdx.x); place < min(Halving::kRows, side.used() - first);
       place += Halving::kThreads) {
    const std::uint32_t key = side.repeat_flag() | (first + place);
    const int start = lower_bound(side.keys, firsts, side.used(), key);
    const Repeats::Span span{start, lower_bound(side.keys, start, side.used(), key + 1) - start};
    side.spans.starts[first + place] = start;
    if (first + place + 1 == side.used()) side.spans.starts[side.used()] = side.used();
    if (span.count > Crowds::kLargestSmall) {
      side.crowds.large(atomicAdd(&side.crowds.counts->large, 1)) = first + place;
    } else if (span.is_crowd()) {
      side.crowds.small(atomicAdd(&side.crowds.counts->small, 1)) = first + place;
    }
  }
}

/// Where a run goes when those of its window are sorted by falling cost. The whole block works it out.
__device__ int rank_run(const Side& side, int run) {
  constexpr int kMostRuns = 2048;  // A wider window is sorted in parts.
  const int* costs = side.run_costs;
  const int window_runs = min(side.order.window_rows.value / kRunSlots, kMostRuns);
  const int first = run / window_runs * window_runs;
  const int end = min(first + window_runs, side.slots / kRunSlots);
  const int own = __ldg(costs + run);
  int before = 0;
#pragma unroll 4
  for (int other = first + static_cast<int>(threadIdx.x); other < end; other += kRunSlots)
    before += __ldg(costs + other) + (other < run ? 1 : 0) > own ? 1 : 0;
  __shared__ int by_warp[kRunWarps];
  before = __reduce_add_sync(kWholeWarp, before);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = before;
  __syncthreads();
  return first + __reduce_add_sync(kWholeWarp, threadIdx.x % 32 < kRunWarps ? by_warp[threadIdx.x % 32] : 0);
}

/// The most extra passes of any row that this thread's slab reads. The thread must have written its slot.
__device__ int slab_depth(const Side& side, const Side& opposite, int slot) {
  if (opposite.repeat_count() == 0) return 0;
  int depth = 0;
  for (int tap = 0; tap < side.stencil.taps(); ++tap) {
    const int input = side.inputs[std::int64_t{tap} * side.slots + slot];
    if (input >= 0 && tap != side.own_tap) depth = max(depth, opposite.spans[input].passes());
  }
  return across_slab(__reduce_max_sync(kWholeWarp, depth), [](int a, int b) { return max(a, b); });
}

/// For a run that has only padding. Nothing reads the inputs of a slab without taps, except to make patches.
__device__ void leave_empty(const Side& side, int slot) {
  side.outputs[slot] = -1;
  if (slot % kSlabRows != 0) return;
  side.depths[slot / kSlabRows] = 0;
  for (int word = 0; 32 * word < side.stencil.taps(); ++word)
    side.masks[(std::int64_t{word} * side.slots + slot) / kSlabRows] = 0;
}

template <class Walk>
__global__ void __launch_bounds__(kRunSlots, 4)
    write_table(const __grid_constant__ Sides sides, const __grid_constant__ Walks<Walk> walks) {
  ptx::pdl_wait();
  const Side& side = sides.mine();
  const int place = sides.index();
  if (place == 0 && side.crowds.room > 0 && side.crowds.counts->small + side.crowds.counts->large == 0)
    side.crowds.none.raise();
  if (place / kRunSlots >= runs_for(side.used()) && !side.order.by_place) return leave_empty(side, place);
  const bool ordered = side.is_ordered();
  const int firsts = side.used() - side.repeat_count();
  const int repeat = place - round_up(firsts, kSlabRows);  // The repeats start on a slab of their own.
  int row = place >= firsts ? -1 : ordered ? side.rows[place] : place;
  if (repeat >= 0 && repeat < side.repeat_count()) row = side.rows[firsts + repeat];
  const detail::Site site = side.own.sites[row];
  const std::uint32_t key_mask = place < firsts && ordered && !side.order.by_place ? side.keys[place] : ~0U;

  const int slot = ordered ? rank_run(side, place / kRunSlots) * kRunSlots + place % kRunSlots : place;
  const bool leads_slab = slot % kSlabRows == 0;
  side.outputs[slot] = row;

  const int slots = side.slots;
  const int own_tap = side.own_tap;
  int* to = side.inputs + slot;
  std::uint32_t mask = 0;
  const auto write_mask = [&](int word) {
    const std::uint32_t of_slab = slab_union(std::exchange(mask, 0));
    if (leads_slab) side.masks[(std::int64_t{word} * slots + slot) / kSlabRows] = of_slab;
  };
  const auto possible = [&](int tap) { return (key_mask & key_bit<Walk>(side.order, tap)) != 0; };
  walks[sides.which()].for_each_tap(side.other, site, possible, [&](int tap, bool /*found*/, int input) {
    if (!Walk::kFewTaps && tap > 0 && tap % 32 == 0) write_mask(tap / 32 - 1);
    if (Walk::may_be_centre(tap) && tap == own_tap) input = row;
    *to = input;
    to += slots;
    if (input >= 0) mask |= 1U << (tap & 31);
  });
  write_mask(Walk::kFewTaps ? 0 : (side.stencil.taps() - 1) / 32);
  const int depth = slab_depth(side, sides.opposite(), slot);
  if (leads_slab) side.depths[slot / kSlabRows] = repeat >= 0 && row >= 0 ? -1 : depth;
}

Side make_side(const SiteIndex& own, const SiteIndex& other, const Stencil& stencil, const MapOptions& options,
               int own_tap = -1) {
  const int count = own.sites.count;
  return {own,
          other,
          stencil,
          RowOrder(stencil, own.sites.grid, count, Halving::kRows, options.channelwise, own_tap),
          count == 0 ? 0 : runs_for(count) * kRunSlots,
          own_tap,
          options.channelwise || options.pair_products <= 0
              ? 0
              : detail::fewest_ordered_rows(stencil.taps(), options.pair_products)};
}

Table table_of(const Side& side) {
  return {.inputs = side.inputs,
          .outputs = side.outputs,
          .masks = side.masks,
          .patches = side.patches,
          .patch_ranking = side.patch_ranking,
          .taps = side.stencil.taps(),
          .slots = side.slots,
          .used_rows = side.own.sites.used_rows};
}

/// `side` as the adjoint of the direction in which `other` fills the slots.
Adjoint adjoint_of(const Side& side, const Side& other) {
  return {table_of(side), {side.depths, other.spans, other.rows, side.own_tap}, other.crowds, side.own_tap >= 0};
}

void sort_rows(Queue& queue, std::span<const Side> sides) {
  std::array<SortList, 2> lists{};
  std::ranges::transform(sides, lists.begin(), [](const Side& side) {
    return SortList{side.unsorted_keys(),    side.keys,        side.rows, side.count(),
                    side.order.key_bits + 1, side.sorted_count};
  });
  if (try_short_sort(queue, lists)) return;
  for (const Side& side : sides) {
    sort_pairs(queue, side.unsorted_keys(), side.outputs, side.keys, side.rows, side.count(), side.order.key_bits + 1);
  }
}

template <class Walk>
void fill_tables(Queue& queue, const Sides& sides) {
  const auto walk = [](const Side& side) { return Walk(side.stencil, side.other.sites.grid); };
  const Walks<Walk> walks{walk(sides.at[0]), walk(sides.at[sides.count - 1])};
  const Launch by_run{.blocks = sides.runs(), .threads = kRunSlots, .pdl_waits = true};
  if (sides.at[0].may_be_ordered()) {
    queue.launch_as(by_run, make_keys<Walk>, sides, walks);
    sort_rows(queue, std::span(sides.at).first(sides.count));
    const int blocks = sides.at[0].stretches() + (sides.count == 2 ? sides.at[1].stretches() : 0);
    queue.launch_as({.blocks = blocks, .threads = Halving::kThreads, .pdl_waits = true}, group_rows, sides);
  }
  queue.launch_as(by_run, write_table<Walk>, sides, walks);
}

/// Builds the sides' tables, and returns the memory that they are in.
Buffer build(Queue& queue, Sides& sides) {
  const std::span<Side> list = std::span(sides.at).first(sides.count);
  Buffer memory = queue.allocate_arrays([&](Arena& arena) {
    for (Side& side : list) {
      const Table table = table_of(side);
      side.inputs = arena.take<int>(std::int64_t{table.taps} * table.slots);
      side.outputs = arena.take<int>(table.slots);
      side.masks = arena.take<std::uint32_t>(std::int64_t{table.words()} * table.slabs());
      if (side.order.by_place && table.taps <= Patch::kMostTaps) {
        const int patches = table.slots / Patch::kSlots;
        side.patches = arena.take<Patch>(patches);
        if (patches > queue.chip().multiprocessors && patches <= Patch::kMostRanked)
          side.patch_ranking = arena.take<int>(patches);
      }
      side.depths = arena.take<int>(table.slabs());
      side.rows = arena.take<int>(side.count());
      side.spans.starts = arena.take<int>(side.own.entries != nullptr ? side.count() + 1 : 0);
      side.crowds.room = side.own.entries != nullptr ? side.count() / Repeats::kSmallestCrowd : 0;
      side.crowds.rows = arena.take<int>(side.crowds.room);
      side.crowds.counts = arena.take<Crowds::Counts>(1);
    }
  });
  queue.scratch_arrays([&](Arena& arena) {
    for (Side& side : list) {
      side.keys = arena.take<std::uint32_t>(side.count());
      side.run_costs = arena.take<int>(side.slots / kRunSlots);
      side.sorted_count = arena.take<int>(1);
    }
  });
  for (Side& side : list) side.crowds.none = side.crowds.room > 0 ? Signal(queue) : Signal();
  if (!std::ranges::all_of(list, suits_box_walk, &Side::stencil)) {
    fill_tables<LineWalk>(queue, sides);
  } else {
    list[0].stencil.taps() == 27 ? fill_tables<BoxWalk<true>>(queue, sides) : fill_tables<BoxWalk<false>>(queue, sides);
  }
  for (const Side& side : list) {
    if (side.patches != nullptr) make_patches(queue, table_of(side), side.depths, side.patches, side.patch_ranking);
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

__global__ void write_identity(const __grid_constant__ Side side) {
  const auto slot = static_cast<int>(thread_index());
  side.outputs[slot] = slot < side.used() ? slot : -1;
  if (slot % kSlabRows != 0) return;
  side.masks[slot / kSlabRows] = slot < side.used() ? 1 : 0;
  side.depths[slot / kSlabRows] = 0;
}

/// `build` for a submanifold kernel of one tap, through which every row reads itself, wherever its site is.
Buffer build_identity(Queue& queue, Side& side) {
  Buffer memory = queue.allocate_arrays([&](Arena& arena) {
    side.inputs = side.outputs = arena.take<int>(side.slots);
    side.masks = arena.take<std::uint32_t>(side.slots / kSlabRows);
    side.depths = arena.take<int>(side.slots / kSlabRows);
  });
  queue.launch(write_identity, side.slots, side);
  return memory;
}

}  // namespace

std::shared_ptr<const DeviceMap> submanifold_map(Queue& queue, const detail::SiteSet& sites, const Stencil& stencil,
                                                 const MapOptions& options) {
  const bool is_identity = stencil.taps() == 1 && !options.channelwise;
  const SiteIndex index = is_identity ? SiteIndex{DeviceSites(sites)} : index_sites(queue, sites)[0];
  Sides sides{{make_side(index, index, stencil, options, stencil.taps() / 2)}, 1};
  Side& side = sides.at[0];
  Buffer memory = is_identity ? build_identity(queue, side) : build(queue, sides);
  const auto map = make_map(queue, side, std::move(memory));
  map->submanifold = true;
  map->identity = is_identity;
  map->adjoint = adjoint_of(side, side);
  return map;
}

std::shared_ptr<const DeviceMap> conv_map(Queue& queue, const detail::SiteSet& input, const detail::SiteSet& output,
                                          const Stencil& stencil, const MapOptions& options) {
  auto [inputs, outputs] = index_sites(queue, input, options.reversible ? &output : nullptr);
  outputs.sites = DeviceSites(output);
  Sides sides{{make_side(outputs, inputs, stencil, options), make_side(inputs, outputs, stencil.reversed(), options)},
              options.reversible ? 2 : 1};
  auto& [forward, backward] = sides.at;
  Buffer memory = build(queue, sides);
  const auto map = make_map(queue, forward, std::move(memory));
  map->reversible = options.reversible;
  if (options.reversible) {
    map->adjoint = adjoint_of(backward, forward);
    map->transposed_adjoint = adjoint_of(forward, backward);
  }
  return map;
}

std::shared_ptr<const DeviceMap> transpose(const DeviceMap& map) {
  auto result = std::make_shared<DeviceMap>(map);
  std::swap(result->input_rows, result->output_rows);
  result->table = map.adjoint.table;
  std::swap(result->adjoint, result->transposed_adjoint);
  return result;
}

}  // namespace tapconv::cuda
