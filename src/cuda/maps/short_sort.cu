// Each block keeps its share of a list in registers. For each digit it ranks its keys, publishes how many it has of
// each value, waits for the grid, adds up what the others published, and scatters. Counts have 16 bits, and are
// handled in pairs.

#include "cuda/maps/short_sort.h"

#include <array>

#include "cuda/maps/block_sum.cuh"
#include "cuda/support/sync_grid.cuh"

namespace tapconv::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / 32;
constexpr int kMostDigitBits = 10;
constexpr int kBins = 1 << kMostDigitBits;
constexpr int kPairs = kBins / 2;
constexpr int kMostItems = 8;  // For each thread.
/// Blocks also add their counts to those of their team, so that none need read every other's.
constexpr int kTeamBlocks = 7;
static_assert(kTeamBlocks * kMostItems * kThreads < 1 << 16);

struct Share {
  SortList list;
  int first_block = 0, blocks = 0, teams = 0;
  std::array<uint2*, 2> buffers{};   ///< Key and index, between passes.
  unsigned* block_counts = nullptr;  ///< [blocks, pairs]
  unsigned* team_counts = nullptr;   ///< [passes, teams, pairs]
};

struct Sort {
  std::array<Share, 2> shares;
  int passes = 0, digit_bits = 0;
};

struct Shared {
  union {
    std::uint16_t bins[kBins];
    unsigned pairs[kPairs];
  } by_warp[kWarps];
  alignas(8) int starts[kBins];
  int warp_sums[kWarps];
};

/// Counts a key in its warp's bins, and returns how many of the warp's came before it in the same bin.
__device__ int rank_in_warp(unsigned digit, bool present, std::uint16_t (&bins)[kBins]) {
  unsigned peers = __ballot_sync(kWholeWarp, present);
#pragma unroll
  for (int bit = 0; bit < kMostDigitBits; ++bit) {
    const unsigned set = __ballot_sync(kWholeWarp, digit >> bit & 1);
    peers &= digit >> bit & 1 ? set : ~set;
  }
  const int earlier = __popc(peers & ((1U << threadIdx.x % 32) - 1));
  const int before = bins[digit];
  __syncwarp();
  if (present && earlier == 0) bins[digit] = before + __popc(peers);
  __syncwarp();
  return before + earlier;
}

/// Counts the keys in this thread's pair of bins: in all blocks, and in the blocks before a given one.
struct Tally {
  int2 all{}, before{};

  __device__ Tally(const Share& share, int pass, int block, bool has_pair) {
    if (!has_pair) return;
    const int team = block / kTeamBlocks;
    unsigned mates[kTeamBlocks];
#pragma unroll
    for (int i = 0; i < kTeamBlocks; ++i) {
      const int mate = team * kTeamBlocks + i;
      mates[i] = mate < share.blocks ? __ldcg(share.block_counts + mate * kPairs + threadIdx.x) : 0;
    }
    constexpr int kBatch = 10;
    for (int first = 0; first < share.teams; first += kBatch) {
      unsigned teams[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned* counts = share.team_counts + (pass * share.teams + first + i) * kPairs;
        teams[i] = first + i < share.teams && first + i != team ? __ldcg(counts + threadIdx.x) : 0;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add(teams[i], first + i < team);
    }
#pragma unroll
    for (int i = 0; i < kTeamBlocks; ++i) add(mates[i], team * kTeamBlocks + i < block);
  }

  __device__ void add(unsigned pair, bool earlier) {
    all.x += pair & 0xffff, all.y += pair >> 16;
    if (earlier) before.x += pair & 0xffff, before.y += pair >> 16;
  }
};

__global__ void __launch_bounds__(kThreads, 1) sort_lists(const __grid_constant__ Sort sort) {
  extern __shared__ __align__(16) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Share& share = sort.shares[blockIdx.x >= sort.shares[0].blocks ? 1 : 0];
  const SortList& list = share.list;
  const int block = static_cast<int>(blockIdx.x) - share.first_block;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const auto keys_in = [](const Share& any) { return any.blocks > 0 ? __ldg(any.list.used) : 0; };
  if (keys_in(sort.shares[0]) + keys_in(sort.shares[1]) == 0) return;
  const int keys = keys_in(share);
  const int items = ceil_div(keys, share.blocks * kThreads);
  const int first = (block * kWarps + warp) * items * 32 + static_cast<int>(threadIdx.x % 32);
  const auto present = [&](int item) { return item < items && first + 32 * item < keys; };
  const int bins = 1 << sort.digit_bits;
  const bool has_pair = 2 * threadIdx.x < bins;
  const auto team_count = [&](int pass) {
    return share.team_counts + (pass * share.teams + block / kTeamBlocks) * kPairs + threadIdx.x;
  };
  const bool in_teams = sort.shares[0].teams > 1 || sort.shares[1].teams > 1;
  if (in_teams && has_pair && block % kTeamBlocks == 0) {
    for (int pass = 0; pass < sort.passes; ++pass) *team_count(pass) = 0;
  }

  for (int pass = 0; pass < sort.passes; ++pass) {
    const auto digit = [&](const uint2& pair) { return pair.x >> pass * sort.digit_bits & (bins - 1); };
    uint2 pairs[kMostItems] = {};
    int ranks[kMostItems] = {};
#pragma unroll
    for (int item = 0; item < kMostItems; ++item) {
      const int index = first + 32 * item;
      if (present(item))
        pairs[item] =
            pass == 0 ? uint2{list.keys[index], static_cast<unsigned>(index)} : __ldcg(share.buffers[pass % 2] + index);
    }
    auto& own_bins = shared.by_warp[warp].bins;
    for (int bin = static_cast<int>(threadIdx.x % 32 * 8); bin < bins; bin += 32 * 8)
      reinterpret_cast<uint4&>(own_bins[bin]) = {};
    __syncwarp();
#pragma unroll
    for (int item = 0; item < kMostItems; ++item) {
      if (item < items) ranks[item] = rank_in_warp(digit(pairs[item]), present(item), own_bins);
    }
    pass == 0 && in_teams ? sync_grid() : __syncthreads();

    if (has_pair) {
      unsigned count = 0;
#pragma unroll
      for (auto& of_warp : shared.by_warp) count += std::exchange(of_warp.pairs[threadIdx.x], count);
      share.block_counts[block * kPairs + threadIdx.x] = count;
      if (in_teams && count != 0) atomicAdd(team_count(pass), count);
    }
    sync_grid();

    const auto [all, before] = Tally(share, pass, block, has_pair);
    const int start = block_exclusive_sum(all.x + all.y, shared.warp_sums);
    if (has_pair) reinterpret_cast<int2*>(shared.starts)[threadIdx.x] = {start + before.x, start + all.x + before.y};
    __syncthreads();

    const bool last = pass + 1 == sort.passes;
#pragma unroll
    for (int item = 0; item < kMostItems; ++item) {
      if (!present(item)) continue;
      const int place = shared.starts[digit(pairs[item])] + own_bins[digit(pairs[item])] + ranks[item];
      if (last) {
        list.sorted_keys[place] = pairs[item].x;
        list.sorted_indices[place] = static_cast<int>(pairs[item].y);
      } else {
        share.buffers[1 - pass % 2][place] = pairs[item];
      }
    }
    if (!last) sync_grid();
  }
}

}  // namespace

bool try_short_sort(Queue& queue, std::span<const SortList> lists) {
  std::int64_t keys = 0;
  int bits = 1;
  for (const SortList& list : lists) keys += list.count, bits = std::max(bits, list.bits);
  if (keys == 0) return true;
  // Rounding up the blocks of two lists may take one more block, so one multiprocessor is kept spare. A few thousand
  // keys are sorted faster by one block than by two.
  const std::int64_t items = ceil_div<std::int64_t>(
      keys, (keys <= 4 * kThreads ? 1 : std::max(queue.chip().multiprocessors - 1, 1)) * kThreads);
  if (items > kMostItems) return false;
  Sort sort;
  sort.passes = ceil_div(bits, kMostDigitBits);
  sort.digit_bits = ceil_div(bits, sort.passes);

  int blocks = 0;
  for (std::size_t i = 0; i < lists.size(); ++i) {
    const int own = ceil_div(lists[i].count, static_cast<int>(items) * kThreads);
    sort.shares[i] = {lists[i], blocks, own, ceil_div(own, kTeamBlocks)};
    blocks += own;
  }
  queue.scratch_arrays([&](Arena& arena) {
    for (Share& share : sort.shares) {
      for (uint2*& buffer : share.buffers) buffer = arena.take<uint2>(share.list.count);
      share.block_counts = arena.take<unsigned>(std::int64_t{share.blocks} * kPairs);
      share.team_counts = arena.take<unsigned>(std::int64_t{sort.passes} * share.teams * kPairs);
    }
  });
  queue.allow_shared_memory(reinterpret_cast<const void*>(sort_lists));
  return queue.try_launch_together(sort_lists, blocks, kThreads, sizeof(Shared), sort);
}

}  // namespace tapconv::cuda
