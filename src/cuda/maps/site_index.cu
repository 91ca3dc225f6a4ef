#include "cuda/maps/site_index.cuh"

#include <array>

#include "cuda/support/sync_grid.cuh"

namespace tapconv::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr unsigned kNone = ~0U;
constexpr int kClaimed = 32, kFollows = 64;

/// An index, and what only its building needs.
struct Draft {
  SiteIndex index;
  unsigned* homes = nullptr;  ///< Each row's entry, or `kNone`.
  /// Each row's bit there, `kClaimed` if it was the first to use the entry, and `kFollows` if it is known to repeat.
  std::uint8_t* bits = nullptr;
  unsigned* places = nullptr;  ///< How many of `index.rows` have been given out.
};

/// Calls `body(i)` for each `i` below `count`, and beyond to a whole block.
template <class Body>
__device__ void spread(std::int64_t count, Body body) {
  for (std::int64_t first = blockIdx.x * kThreads; first < count; first += gridDim.x * kThreads)
    body(first + threadIdx.x);
}

__device__ void clear(const Draft& draft) {
  const SiteIndex& index = draft.index;
  spread(index.capacity, [&](std::int64_t i) {
    if (i < index.capacity) index.entries[i] = {};
    if (i < index.sites.count) index.rows[i] = kNone;
    if (i == 0) *draft.places = *index.repeat_count = 0;
  });
}

/// The lowest lane that has the same cell, and so no higher a row, whose atomics can stand for this lane's. Atomics on
/// one address run one at a time, but matching is slow too, so it is tried only where two neighbouring lanes agree.
__device__ int leader_of(std::int64_t cell) {
  if (!__any_sync(kWholeWarp, cell == __shfl_xor_sync(kWholeWarp, cell, 1))) return static_cast<int>(threadIdx.x % 32);
  return __ffs(__match_any_sync(kWholeWarp, cell)) - 1;
}

__device__ void mark_cells(const Draft& draft) {
  const SiteIndex& index = draft.index;
  const int count = index.sites.used();
  spread(count, [&](std::int64_t row) {
    const detail::Site site = index.sites[row];
    const int leader = leader_of(site.cell);
    const bool leads = leader == threadIdx.x % 32;
    const int bit = SiteIndex::bit_of(site.position);
    const unsigned long long brick = index.brick_of(site.cell, bit);
    unsigned home = kNone;
    int claim = 0;
    for (unsigned at = index.home(brick); leads && site.cell >= 0; at = index.after(at)) {
      const unsigned long long found = atomicCAS(&index.entries[at].brick, IndexEntry::kFree, brick);
      if (found != IndexEntry::kFree && found != brick) continue;
      if (found == IndexEntry::kFree) claim = kClaimed;
      home = at;
      atomicAnd(&index.entries[at].cells.vacant, ~(1U << bit));
      break;
    }
    home = __shfl_sync(kWholeWarp, home, leader);
    if (row >= count) return;
    draft.homes[row] = home;
    draft.bits[row] = bit | (leads ? claim : kFollows);
  });
}

/// Gives each entry room for its rows. Where that room lies varies from run to run, but no look-up's answer does.
__device__ void allot_places(const Draft& draft) {
  const SiteIndex& index = draft.index;
  __shared__ unsigned places, first_place;
  const int count = index.sites.used();
  spread(count, [&](std::int64_t row) {
    const unsigned at = row < count ? draft.homes[row] : kNone;
    const bool claimed = row < count && (draft.bits[row] & kClaimed) != 0;
    const int cells = claimed ? __popc(~index.entries[at].cells.vacant) : 0;
    if (threadIdx.x == 0) places = 0;
    __syncthreads();
    const unsigned offset = claimed ? atomicAdd(&places, cells) : 0;
    const int rows = __syncthreads_count(at != kNone);
    if (threadIdx.x == 0) {
      first_place = atomicAdd(draft.places, places);
      atomicAdd(index.repeat_count, rows - static_cast<int>(places));  // Repeats are rows minus occupied cells.
    }
    __syncthreads();
    if (claimed) index.entries[at].cells.first = first_place + offset;
  });
}

__device__ void place_rows(const Draft& draft) {
  const SiteIndex& index = draft.index;
  const int count = index.sites.used();
  spread(count, [&](std::int64_t row) {
    if (row >= count) return;
    const unsigned at = draft.homes[row];
    const int bits = draft.bits[row];
    if (at == kNone || (bits & kFollows) != 0) return;
    atomicMin(index.rows + index.entries[at].cells.place(bits % kClaimed), static_cast<unsigned>(row));
  });
}

enum Phase { kClear, kMark, kAllot, kPlace, kPhases };

/// Runs the phases from `first` to before `end`. More than one needs a cooperative launch.
__global__ void __launch_bounds__(kThreads, 2)
    fill_indexes(const __grid_constant__ std::array<Draft, 2> drafts, int first, int end) {
  for (int phase = first; phase < end; ++phase) {
    if (phase > first) sync_grid();
    for (const Draft& draft : drafts) {
      if (phase == kClear) clear(draft);
      if (phase == kMark) mark_cells(draft);
      if (phase == kAllot) allot_places(draft);
      if (phase == kPlace) place_rows(draft);
    }
  }
}

/// Lays out an index, and what its building needs.
Draft take_draft(Arena& arena, SiteIndex index) {
  const int count = index.sites.count;
  index.capacity = 2U * count + 1;
  index.entries = arena.take<IndexEntry>(index.capacity);
  index.rows = arena.take<unsigned>(count);
  index.repeat_count = arena.take<int>(1);
  return {index, arena.take<unsigned>(count), arena.take<std::uint8_t>(count), arena.take<unsigned>(1)};
}

void fill(Queue& queue, const std::array<Draft, 2>& drafts) {
  const int most_rows = std::max({drafts[0].index.sites.count, drafts[1].index.sites.count, 1});
  const int resident = queue.chip().threads / kThreads;  // The kernel's bounds leave registers for that many.
  const int blocks = std::min(ceil_div(most_rows, kThreads), queue.chip().multiprocessors * resident);
  if (queue.try_launch_together(fill_indexes, blocks, kThreads, 0, drafts, int{kClear}, int{kPhases})) return;
  for (int phase = kClear; phase < kPhases; ++phase) {
    queue.launch_as({blocks, kThreads}, fill_indexes, drafts, phase, phase + 1);
  }
}

struct KeptIndex {
  SiteIndex index;
  Buffer memory;
};

}  // namespace

std::array<SiteIndex, 2> index_sites(Queue& queue, const detail::SiteSet& first, const detail::SiteSet* second) {
  const std::array sets{&first, second};
  const auto kept = [&](int i) {
    return sets[i]->index != nullptr ? static_cast<const KeptIndex*>(sets[i]->index->get()) : nullptr;
  };
  const int count = second != nullptr ? 2 : 1;
  const std::array missing{kept(0) == nullptr, count == 2 && kept(1) == nullptr};
  std::array<Draft, 2> drafts{};
  Buffer memory;
  if (missing[0] || missing[1]) {
    memory = queue.scratch_arrays([&](Arena& arena) {
      for (int i = 0; i < count; ++i) {
        if (missing[i]) drafts[i] = take_draft(arena, {DeviceSites(*sets[i])});
      }
    });
    fill(queue, drafts);
  }
  std::array<SiteIndex, 2> indexes{};
  for (int i = 0; i < count; ++i) {
    indexes[i] = missing[i] ? drafts[i].index : kept(i)->index;
    indexes[i].sites = DeviceSites(*sets[i]);
    if (missing[i] && sets[i]->index != nullptr)
      *sets[i]->index = std::make_shared<KeptIndex>(KeptIndex{indexes[i], memory});
  }
  return indexes;
}

}  // namespace tapconv::cuda
