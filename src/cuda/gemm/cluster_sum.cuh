// Split-K within a cluster: a tile's splits are the cluster's blocks, and add up their sums through distributed shared
// memory. That spares a small layer the partial sums in global memory and the launch that reduces them.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

/// The tile's accumulators, of 16 rows each, are dealt among the blocks. A block writes those that it does not own over
/// its own stages, and their owners fetch them. Writing into another block's stages would be as safe, but racecheck
/// reports it.
template <class Tile>
class ClusterSum {
  static constexpr int kSums = Tile::kBlockN / 2;
  static constexpr int kAccumulatorBytes = 32 * kSums * sizeof(float);
  static_assert(Tile::kBlockM / 16 * kAccumulatorBytes <= Tile::kStages * Tile::kStageBytes);

 public:
  /// Serves the accumulator whose first row is `top`, in the block that runs this `split`.
  __device__ ClusterSum(std::uint32_t stages, int splits, int split, int top)
      : splits_(splits),
        split_(split),
        own_((top / 16 & (splits - 1)) == split),
        place_(stages + top / 16 * kAccumulatorBytes + threadIdx.x % 32 * sizeof(float4)) {}

  [[nodiscard]] __device__ bool is_own() const { return own_; }

  __device__ void leave(const float (&sums)[kSums]) const {
    auto* to = static_cast<float4*>(__cvta_shared_to_generic(place_));
#pragma unroll
    for (int i = 0; i < kSums; i += 4) to[32 * i / 4] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
  }

  __device__ void fetch(float (&sums)[kSums]) const {
#pragma unroll 1
    for (int step = 1; step < splits_; ++step) {
      const std::uint32_t from = ptx::address_in(split_ ^ step, place_);
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        const float4 part = ptx::load_in_cluster(from + 32 * i * sizeof(float));
        sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
      }
    }
  }

 private:
  int splits_, split_;
  bool own_;
  std::uint32_t place_;
};

/// Returns a bit for each of the warp's accumulators that another block owns. The warp's other accumulators then hold
/// whole sums.
template <class Tile, class Accumulator, int kAccumulators, class Top>
__device__ __forceinline__ unsigned add_in_cluster(Accumulator (&accumulators)[kAccumulators], Top top,
                                                   std::uint32_t stages, int splits, int split) {
  const auto sum = [&](int i) { return ClusterSum<Tile>(stages, splits, split, ptx::keep(top(i))); };
  unsigned taken = 0;
  ptx::sync_cluster();
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) {
    if (!sum(i).is_own()) sum(i).leave(accumulators[i].sums), taken |= 1 << i;
  }
  ptx::sync_cluster();
#pragma unroll
  for (int i = 0; i < kAccumulators; ++i) {
    if (sum(i).is_own()) sum(i).fetch(accumulators[i].sums);
  }
  ptx::sync_cluster();  // No block may end while another reads from it.
  return taken;
}

/// The producer's threads, which have no accumulators, call this to join the three barriers of `add_in_cluster`.
__device__ inline void await_adding_in_cluster() { ptx::sync_cluster(), ptx::sync_cluster(), ptx::sync_cluster(); }

}  // namespace tapconv::cuda
