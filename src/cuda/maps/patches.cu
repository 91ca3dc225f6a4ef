#include "cuda/maps/patches.h"

#include <climits>

#include "cuda/maps/row_bits.cuh"

namespace tapconv::cuda {
namespace {

/// The rows that a block has met, hashed in shared memory.
struct RowSet {
  static constexpr int kBits = 10;
  static constexpr int kEntries = 1 << kBits;
  static_assert(Patch::kMostRows + Patch::kSlots < kEntries, "each thread may add one row to a set that is full");

  int rows[kEntries];
  std::uint16_t places[kEntries];
  int count;

  /// Adds a row and returns its entry. Its place in the patch varies from run to run, but no sum depends on that.
  __device__ int add(int row, Patch& patch, bool& full) {
    for (unsigned entry = row * 0x9e3779b1U >> (32 - kBits);; entry = (entry + 1) % kEntries) {
      const int found = atomicCAS(rows + entry, -1, row);
      if (found == -1) {
        const int place = atomicAdd(&count, 1);
        places[entry] = place;
        full = place >= Patch::kMostRows;
        if (!full) patch.list.rows[place] = row;
      }
      if (found == -1 || found == row) return static_cast<int>(entry);
    }
  }
};

/// The place of a key when its stretch of `kSize` is sorted. The keys must all differ.
template <int kSize>
__device__ int rank_among(const int (&keys)[Patch::kSlots], int place) {
  const int first = place / kSize * kSize;
  int rank = first;
#pragma unroll 8
  for (int i = 0; i < kSize; ++i) rank += keys[first + i] < keys[place] ? 1 : 0;
  return rank;
}

/// A warp's four teams take every tap that any of them has.
constexpr int kWarpSlots = 4 * Patch::kMaskSlots;

/// Finds each slot a place, such that a warp's slots have few taps. For each warp in turn, it drops the slots that have
/// the rarest tap, and then the rarest among those left, for as long as there are enough. One warp does this.
__device__ void group_for_warps(const std::uint32_t (&masks)[Patch::kSlots], int (&places)[Patch::kSlots]) {
  static_assert(Patch::kSlots == RowBits::kRows);
  const int lane = lane_index();
  RowBits unplaced = RowBits::by_tap({masks[lane], masks[32 + lane], masks[64 + lane], masks[96 + lane]});
  for (int first = 0; first < Patch::kSlots; first += kWarpSlots) {
    RowBits left = unplaced;
    for (int count = Patch::kSlots - first;;) {
      const unsigned rarest = __reduce_min_sync(kWholeWarp, left.count() > 0 ? left.count() * 32 + lane : ~0U);
      count -= static_cast<int>(rarest / 32);
      if (count < kWarpSlots) break;
      left = left.without(left.of_lane(static_cast<int>(rarest % 32)));
    }
    left = left.of_lane(RowBits::kEveryTap);
    unplaced = unplaced.without(RowBits::each([&](int word) {
      const bool taken = left.has_own(word) && left.before_own(word) < kWarpSlots;
      if (taken) places[32 * word + lane] = first + left.before_own(word);
      return __ballot_sync(kWholeWarp, taken);
    }));
  }
}

/// Finds this thread's slot a place in its team. Each stretch is sorted by whether a slot has more in
/// common with its first half or its second, and then the halves in turn. That groups better than sorting by the masks.
template <int kSize = kWarpSlots>
__device__ int group_by_taps(std::uint32_t mask, int place, std::uint32_t (&masks)[Patch::kSlots],
                             int (&keys)[Patch::kSlots]) {
  for (int turn = 0; turn < 2; ++turn) {
    masks[place] = mask;
    __syncthreads();
    const int first = place / kSize * kSize;
    int leaning = 0;
#pragma unroll 8
    for (int i = first; i < first + kSize / 2; ++i)
      leaning += __popc(mask & masks[i + kSize / 2]) - __popc(mask & masks[i]);
    keys[place] = leaning * Patch::kSlots + place;
    __syncthreads();
    place = rank_among<kSize>(keys, place);
  }
  if constexpr (kSize > 2 * Patch::kMaskSlots) return group_by_taps<kSize / 2>(mask, place, masks, keys);
  return place;
}

__global__ void __launch_bounds__(Patch::kSlots, 6)
    write_patches(Table table, const int* depths, Patch* patches, int* costs) {
  __shared__ RowSet set;
  __shared__ std::uint32_t masks[Patch::kSlots];
  __shared__ int keys[Patch::kSlots];
  Patch& patch = patches[blockIdx.x];
  const int own = static_cast<int>(threadIdx.x);
  const int slot = static_cast<int>(blockIdx.x) * Patch::kSlots + own;
  for (int entry = own; entry < RowSet::kEntries; entry += Patch::kSlots) set.rows[entry] = -1;
  if (own == 0) set.count = 1, patch.list.rows[0] = -1;

  int entries[Patch::kMostTaps];
  std::uint32_t mask = 0;
  bool full = false;
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) entries[tap] = tap < table.taps ? *table.at(tap, slot) : -1;
  __syncthreads();
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) {
    if (entries[tap] < 0 || full) continue;
    entries[tap] = set.add(entries[tap], patch, full);
    mask |= 1U << tap;
  }
  __syncthreads();
  if (own == 0) {
    patch.list.heading = {set.count, depths[slot / kSlabRows] | depths[slot / kSlabRows + 1], blockIdx.x};
    static_assert(Patch::kSlots == 2 * kSlabRows);
  }
  for (int place = set.count + own; place < Patch::kMostRows; place += Patch::kSlots) patch.list.rows[place] = -1;
  if (set.count > Patch::kMostRows) {
    patch.list.outputs[own] = -1;
    if (own == 0) costs[blockIdx.x] = INT_MAX - 1;
    return;
  }

  masks[own] = mask;
  __syncthreads();
  if (own < 32) group_for_warps(masks, keys);
  __syncthreads();
  const int rank = group_by_taps(mask, keys[own], masks, keys);
  patch.index.places[0][own] = 0;
  patch.list.outputs[rank] = patch.index.outputs[rank] = table.outputs[slot];
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) {
    patch.index.places[1 + tap][rank] = entries[tap] < 0 ? 0 : set.places[entries[tap]];
  }

  constexpr int kTeams = Patch::kSlots / Patch::kMaskSlots;
  static_assert(kTeams == 32);
  masks[rank] = mask;
  __syncthreads();
  if (own >= kTeams) return;
  mask = 0;
  for (int i = 0; i < Patch::kMaskSlots; ++i) mask |= masks[own * Patch::kMaskSlots + i];
  patch.index.masks[own] = mask;
  // Each of a warp's taps costs as much as fetching 14 rows.
  std::uint32_t of_warp = mask | __shfl_xor_sync(kWholeWarp, mask, 1);
  of_warp |= __shfl_xor_sync(kWholeWarp, of_warp, 2);
  const int taps = __reduce_add_sync(kWholeWarp, __popc(of_warp)) / 4;
  if (own == 0) costs[blockIdx.x] = 14 * taps + set.count;

  keys[own] = __popc(mask) * kTeams + own;
  __syncwarp();
  const int turn = rank_among<kTeams>(keys, own);
  patch.index.turns[turn < kTeams / 2 ? turn : kTeams * 3 / 2 - 1 - turn] = own;
}

/// A warp finds one patch's place.
__global__ void rank_patches(const int* costs, int count, int* ranking) {
  const auto patch = static_cast<int>(thread_index() / 32);
  if (patch >= count) return;
  int before = 0;
#pragma unroll 8
  for (int other = static_cast<int>(threadIdx.x % 32); other < count; other += 32)
    before += costs[other] + (other < patch ? 1 : 0) > costs[patch] ? 1 : 0;
  before = __reduce_add_sync(kWholeWarp, before);
  if (threadIdx.x % 32 == 0) ranking[before] = patch;
}

}  // namespace

void make_patches(Queue& queue, const Table& table, const int* depths, Patch* patches, int* ranking) {
  const int count = table.slots / Patch::kSlots;
  int* costs = queue.scratch<int>(count);
  queue.launch_as({count, Patch::kSlots}, write_patches, table, depths, patches, costs);
  if (ranking != nullptr) queue.launch(rank_patches, 32 * count, costs, count, ranking);
}

}  // namespace tapconv::cuda
