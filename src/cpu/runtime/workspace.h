// How the passes cut their work to fit the caches, and the memory that one worker needs for a piece of it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/runtime/memory.h"
#include "cpu/simd/matrix.h"
#include "cpu/simd/simd.h"
#include "cpu/sparse/map.h"

namespace tapconv::cpu {

/// Channels of the tile's side of a layer per piece of work. A multiple of every panel width.
inline constexpr std::int64_t kBlockColumns = 128;
/// Channels of the gathered side per piece of work.
inline constexpr std::int64_t kBlockDepth = 256;
/// Pairs per call of a microkernel. A multiple of the rows that it sums at once.
inline constexpr int kBatchPairs = 72;

/// A weight gradient divides its tiles into splits, each of which sums into its own copy. This returns enough splits to
/// keep many threads busy, as long as clearing and adding the copies stays cheap.
inline std::int64_t split_count(std::int64_t tiles, std::int64_t copy_bytes) {
  constexpr std::int64_t kMaxSplits = 64;
  constexpr std::int64_t kMinTilesPerSplit = 16;
  constexpr std::int64_t kMaxBytes = std::int64_t{16} << 20;
  return std::max<std::int64_t>(1, std::min({kMaxSplits, tiles / kMinTilesPerSplit, kMaxBytes / copy_bytes}));
}

/// Each worker's block of tile rows, and its stage for gathered rows that must be converted.
template <class T>
class Workspace {
 public:
  Workspace(const Context& context, int workers, std::int64_t columns, std::int64_t depth)
      : tile_stride_(spread_stride(std::min(columns, kBlockColumns), sizeof(T))),
        stage_stride_(spread_stride(std::min(depth, kBlockDepth), sizeof(T))),
        worker_stride_(kTileRows * tile_stride_ + kBatchPairs * stage_stride_),
        memory_(context, workers * worker_stride_) {}

  [[nodiscard]] Block<T> tile(int worker, std::int64_t columns) const {
    return {&memory_[worker * worker_stride_], static_cast<int>(columns), tile_stride_};
  }

  /// Calls `body` with batches of `pairs`, whose sources are these `channels` of rows of `matrix`.
  template <class Body>
  void for_each_batch(int worker, const Pairs& pairs, const Matrix<T>& matrix, Range channels, const Body& body) const {
    T* stage = &memory_[worker * worker_stride_ + kTileRows * tile_stride_];
    std::array<const T*, kBatchPairs> sources;
    for (std::int64_t first = 0; first < pairs.count; first += kBatchPairs) {
      const Pairs batch = pairs.slice(first, kBatchPairs);
      if (matrix.converts()) {
        for (int i = 0; i < batch.count; ++i) matrix.prefetch(batch.sources[i], channels);
        for (int i = 0; i < batch.count; ++i) {
          sources[i] = matrix.read(batch.sources[i], channels, stage + i * stage_stride_);
        }
      } else {
        for (int i = 0; i < batch.count; ++i) {
          sources[i] = matrix.values(batch.sources[i], channels.begin);
          __builtin_prefetch(sources[i]);
        }
      }
      body(Batch<T>{sources.data(), batch.slots, static_cast<int>(batch.count), static_cast<int>(channels.size())});
    }
  }

 private:
  std::int64_t tile_stride_;
  std::int64_t stage_stride_;
  std::int64_t worker_stride_;
  Storage<T> memory_;
};

}  // namespace tapconv::cpu
