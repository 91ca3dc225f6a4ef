// Each block keeps its share of a list in registers. For each digit it ranks its keys, publishes how many it has of
// each value, waits for the grid, adds up what the others published, and scatters.

#include "cuda/maps/short_sort.h"

#include <cooperative_groups.h>

#include <array>

namespace tapconv::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / 32;
constexpr int kDigitBits = 10;
constexpr int kBins = 1 << kDigitBits;
constexpr int kMostItems = 6;  // For each thread.
constexpr int kReaders = 8;    // Teams that read the blocks' counts, eight to a thread.
constexpr int kLongestList = 400000;
static_assert(kBins == kThreads, "a thread looks after one bin");

struct Share {
  SortList list;
  int first_block = 0, blocks = 0;
  std::array<uint2*, 2> buffers{};  ///< Key and index, between passes.
};

struct Sort {
  std::array<Share, 2> shares;
  int items = 0, passes = 0;
  std::uint16_t* counts = nullptr;  ///< [blocks, bins]
};

struct Shared {
  std::uint16_t by_warp[kWarps][kBins];
  alignas(16) int sums[kReaders][kBins];
  int warp_sums[kWarps];
};

__device__ int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

__device__ int block_exclusive_sum(int value, int (&warp_sums)[kWarps]) {
  const int sum = warp_inclusive_sum(value);
  if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  return sum - value +
         __reduce_add_sync(kWholeWarp, threadIdx.x % 32 < threadIdx.x / 32 ? warp_sums[threadIdx.x % 32] : 0);
}

/// Counts a key in its warp's bins, and returns how many of the warp's came before it in the same bin.
__device__ int rank_in_warp(unsigned digit, bool present, std::uint16_t (&bins)[kBins]) {
  unsigned peers = __ballot_sync(kWholeWarp, present);
#pragma unroll
  for (int bit = 0; bit < kDigitBits; ++bit) {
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

/// How many keys of this thread's bin there are in all blocks, and in those before `own`.
__device__ int2 add_counts(const std::uint16_t* counts, int blocks, int own, Shared& shared) {
  const int reader = static_cast<int>(threadIdx.x / (kThreads / kReaders));
  const int first = static_cast<int>(threadIdx.x % (kThreads / kReaders) * 8);
  int sums[2][8] = {};
#pragma unroll 4
  for (int block = reader; block < blocks; block += kReaders) {
    const uint4 packed = __ldcg(reinterpret_cast<const uint4*>(counts + block * kBins + first));
    const unsigned pairs[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int count = static_cast<int>(pairs[i / 2] >> i % 2 * 16 & 0xffff);
      sums[0][i] += count;
      sums[1][i] += block < own ? count : 0;
    }
  }
  int totals[2] = {};
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) shared.sums[reader][first + i] = sums[kind][i];
    __syncthreads();
#pragma unroll
    for (const auto& bins : shared.sums) totals[kind] += bins[threadIdx.x];
  }
  return {totals[0], totals[1]};
}

__global__ void __launch_bounds__(kThreads, 1) sort_lists(const __grid_constant__ Sort sort) {
  extern __shared__ __align__(16) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Share& share = sort.shares[blockIdx.x >= sort.shares[0].blocks ? 1 : 0];
  const SortList& list = share.list;
  const int block = static_cast<int>(blockIdx.x) - share.first_block;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int bin = static_cast<int>(threadIdx.x);
  const int first = (block * kWarps + warp) * sort.items * 32 + static_cast<int>(threadIdx.x % 32);
  const auto present = [&](int item) { return item < sort.items && first + 32 * item < list.count; };

  for (int pass = 0; pass < sort.passes; ++pass) {
    const auto digit = [&](const uint2& pair) { return pair.x >> pass * kDigitBits & (kBins - 1); };
    uint2 pairs[kMostItems] = {};
    int ranks[kMostItems] = {};
#pragma unroll
    for (int item = 0; item < kMostItems; ++item) {
      const int index = first + 32 * item;
      if (present(item))
        pairs[item] =
            pass == 0 ? uint2{list.keys[index], static_cast<unsigned>(index)} : __ldcg(share.buffers[pass % 2] + index);
    }
#pragma unroll
    for (int i = 0; i < kBins * 2; i += 32 * 16)
      reinterpret_cast<uint4*>(shared.by_warp[warp])[i / 16 + threadIdx.x % 32] = {};
    __syncwarp();
#pragma unroll
    for (int item = 0; item < kMostItems; ++item) {
      if (item < sort.items) ranks[item] = rank_in_warp(digit(pairs[item]), present(item), shared.by_warp[warp]);
    }
    __syncthreads();

    int count = 0;
#pragma unroll
    for (auto& bins : shared.by_warp) {
      const int in_warp = bins[bin];
      bins[bin] = count;
      count += in_warp;
    }
    sort.counts[blockIdx.x * kBins + bin] = count;
    cooperative_groups::this_grid().sync();

    const auto [total, in_earlier_blocks] =
        add_counts(sort.counts + share.first_block * kBins, share.blocks, block, shared);
    auto& starts = shared.sums[0];
    starts[bin] = block_exclusive_sum(total, shared.warp_sums) + in_earlier_blocks;
    __syncthreads();

    const bool last = pass + 1 == sort.passes;
#pragma unroll
    for (int item = 0; item < kMostItems; ++item) {
      if (!present(item)) continue;
      const int place = starts[digit(pairs[item])] + shared.by_warp[warp][digit(pairs[item])] + ranks[item];
      if (last) {
        list.sorted_keys[place] = pairs[item].x;
        list.sorted_indices[place] = static_cast<int>(pairs[item].y);
      } else {
        share.buffers[1 - pass % 2][place] = pairs[item];
      }
    }
    if (!last) cooperative_groups::this_grid().sync();
  }
}

}  // namespace

bool try_short_sort(Queue& queue, std::span<const SortList> lists) {
  Sort sort;
  std::int64_t keys = 0;
  for (const SortList& list : lists) {
    if (list.count > kLongestList) return false;
    keys += list.count;
    sort.passes = std::max(sort.passes, ceil_div(list.bits, kDigitBits));
  }
  if (keys == 0) return true;
  // Every block reads every other's counts, so it pays to give each a few keys. Two lists may leave one block to spare.
  const std::int64_t items =
      std::max<std::int64_t>(ceil_div<std::int64_t>(keys, std::max(queue.chip().multiprocessors - 1, 1) * kThreads),
                             keys > 32 * kThreads ? 3 : 1);
  if (items > kMostItems) return false;
  sort.items = static_cast<int>(items);

  int blocks = 0;
  for (std::size_t i = 0; i < lists.size(); ++i) {
    sort.shares[i] = {lists[i], blocks, ceil_div(lists[i].count, sort.items * kThreads)};
    blocks += sort.shares[i].blocks;
  }
  queue.scratch_arrays([&](Arena& arena) {
    sort.counts = arena.take<std::uint16_t>(std::int64_t{blocks} * kBins);
    for (Share& share : sort.shares) {
      for (uint2*& buffer : share.buffers) buffer = arena.take<uint2>(share.list.count);
    }
  });
  queue.allow_shared_memory(reinterpret_cast<const void*>(sort_lists));
  return queue.try_launch_together(sort_lists, blocks, kThreads, sizeof(Shared), sort);
}

}  // namespace tapconv::cuda
