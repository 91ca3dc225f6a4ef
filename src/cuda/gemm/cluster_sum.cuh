// Adds up a tile's splits, which are the blocks of one cluster, through their shared memory. That spares a small layer
// the parts in global memory and the launch that adds them.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

/// The tile's strips of 16 rows are dealt among the blocks. Each block gets the others' sums for its own, where its
/// stages were.
template <class Tile>
class ClusterSum {
  static constexpr int kSums = Tile::kWidth / 2;
  static constexpr int kStripBytes = 32 * kSums * sizeof(float);
  static_assert(Tile::kHeight / 16 % detail::kMostClusteredSplits == 0);
  static_assert(Tile::kHeight / 16 * kStripBytes <= Tile::kStages * Tile::kStageBytes);

 public:
  /// For the strip at `top`, in the block of this `split`.
  __device__ ClusterSum(std::uint32_t stages, int splits, int split, int top)
      : splits_(splits),
        split_(split),
        owner_(top / 16 & (splits - 1)),
        inbox_(stages + (top / 16 - owner_) * kStripBytes + threadIdx.x % 32 * sizeof(float4)) {}

  [[nodiscard]] __device__ bool is_own() const { return owner_ == split_; }

  __device__ void send(const float (&sums)[kSums]) const {
    const std::uint32_t to = ptx::address_in(owner_, inbox_ + split_ * kStripBytes);
#pragma unroll
    for (int i = 0; i < kSums; i += 4)
      ptx::store_in_cluster(to + 32 * i * sizeof(float), {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  }

  __device__ void receive(float (&sums)[kSums]) const {
#pragma unroll 1
    for (int step = 1; step < splits_; ++step) {
      const auto* from = static_cast<const float4*>(__cvta_shared_to_generic(inbox_ + (split_ ^ step) * kStripBytes));
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const float4 part = from[32 * i / 4];
        sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
      }
    }
  }

 private:
  int splits_, split_, owner_;
  std::uint32_t inbox_;
};

/// Returns a bit for each of the warp's strips that another block has taken. The others then hold whole sums. Threads
/// without strips must call `ptx::sync_cluster` twice instead.
template <class Tile, class Strip, int kStrips, class Top>
__device__ __forceinline__ unsigned add_in_cluster(Strip (&strips)[kStrips], Top top, std::uint32_t stages, int splits,
                                                   int split) {
  const auto sum = [&](int i) { return ClusterSum<Tile>(stages, splits, split, ptx::keep(top(i))); };
  unsigned sent = 0;
  ptx::sync_cluster();
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    if (!sum(i).is_own()) sum(i).send(strips[i].sums), sent |= 1 << i;
  }
  ptx::sync_cluster();
#pragma unroll
  for (int i = 0; i < kStrips; ++i) {
    if (sum(i).is_own()) sum(i).receive(strips[i].sums);
  }
  return sent;
}

}  // namespace tapconv::cuda
