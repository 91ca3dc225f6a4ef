// Loads the stages of `gathered rows, transposed * output gradient`.
//
// A tile covers a stretch of (tap, channel), so narrow layers share one load of the gradient among several taps. The
// sum runs over the slabs of the map that have any of those taps. See `FeatureLoader` for the interface.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

template <class Tile>
class WeightLoader {
  static constexpr int kTeamRows = Tile::kDepth / kTeams;
  static constexpr int kPanels = Tile::kHeight / Tile::kDepth;
  static constexpr int kTileChunks = kPanels * kLineChunks;
  static constexpr int kWidthChunks = Tile::kWidth * kLineChunks / Tile::kDepth;
  static_assert(kTileChunks <= 32, "a tile's taps must fit one word");

 public:
  struct Step {
    Rows<kTeamRows> inputs[kPanels];
    Rows<kTeamRows> outputs;
    int input_offset[kPanels];  ///< In bytes, within a row.
    int output_chunk;
    unsigned live;  ///< A bit for each slab of the tile that has something to multiply.
  };

  __device__ WeightLoader(const Problem& problem, int thread)
      : problem_(problem), team_(thread / kLineChunks), lane_(thread % kLineChunks) {}

  __device__ void start(const Job& job) {
    const int chunks = problem_.gathered.source.chunks();
    const int first_chunk = job.down * kTileChunks;
    first_tap_ = first_chunk / chunks;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int chunk = first_chunk + panel * kLineChunks + lane_;
      tap_[panel] = chunk / chunks;
      offset_[panel] = chunk % chunks * kChunkBytes;
    }
#pragma unroll
    for (int slab = 0; slab < Tile::kSlabs; ++slab) taps_of_[slab] = 0;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      taps_of_[slab_of(panel)] |= __reduce_or_sync(kWholeWarp, 1U << (tap_[panel] - first_tap_));
    }
    output_chunk_ = job.across * kWidthChunks + lane_;
    batch_ = Job::boundary(table().slabs(), job.split, problem_.splits) - 32;
    end_ = Job::boundary(table().slabs(), job.split + 1, problem_.splits);
    pending_ = 0;
    settle();
  }

  __device__ void announce(const Job& /*job*/) const {}

  [[nodiscard]] __device__ bool done() const { return pending_ == 0; }

  __device__ Step next() {
    const int index = __ffs(pending_) - 1;
    const int slot = (batch_ + index) * kSlabRows + depth_ + team_ * kTeamRows;
    Step step;
    step.live = done() ? 0 : __shfl_sync(kWholeWarp, live_, index);
    step.outputs = Rows<kTeamRows>::load(table().outputs + slot, !done());
    step.output_chunk = output_chunk_;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const bool present = (step.live >> slab_of(panel) & 1) && tap_[panel] < table().taps;
      step.inputs[panel] = Rows<kTeamRows>::load(table().at(tap_[panel], slot), present);
      step.input_offset[panel] = offset_[panel];
    }
    depth_ = done() ? 0 : (depth_ + Tile::kDepth) % kSlabRows;
    if (depth_ == 0) pending_ &= pending_ - 1;
    settle();
    return step;
  }

  __device__ void copy(const Step& step, std::uint32_t stage, std::uint32_t /*barrier*/ = 0) const {
    if (step.live == 0) return;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if ((step.live >> slab_of(panel) & 1) == 0) continue;
      copy_rows(stage + panel * Tile::kPanelBytes, problem_.gathered.source, step.inputs[panel],
                step.input_offset[panel]);
    }
    // Columns past the matrix keep whatever the stage held: they reach only sums that are never stored.
#pragma unroll
    for (int chunk = 0; chunk < kWidthChunks; chunk += kLineChunks) {
      if (chunk + lane_ >= kWidthChunks || step.output_chunk + chunk >= problem_.dense.chunks()) continue;
      copy_rows(stage + Tile::kABytes + chunk / kLineChunks * Tile::kPanelBytes, problem_.dense, step.outputs,
                (step.output_chunk + chunk) * kChunkBytes);
    }
  }

 private:
  [[nodiscard]] __device__ const Table& table() const { return problem_.gathered.table; }
  __device__ static constexpr int slab_of(int panel) { return panel * Tile::kDepth / kSlabRows; }

  __device__ void copy_rows(std::uint32_t panel, const Matrix& matrix, const Rows<kTeamRows>& rows, int offset) const {
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      ptx::copy16(panel + swizzled(team_ * kTeamRows + i, lane_),
                  matrix.data + offset + std::uint64_t{static_cast<unsigned>(rows.row[i])} * matrix.row_bytes,
                  rows.row[i] >= 0);
    }
  }

  /// Looks through the map, a lane to a slab, until a batch of 32 has work or none is left.
  __device__ void settle() {
    while (pending_ == 0 && batch_ + 32 < end_) {
      batch_ += 32;
      const int slab = batch_ + static_cast<int>(threadIdx.x % 32);
      const unsigned taps = slab < end_ ? taps_in(slab) : 0;
      live_ = 0;
      unsigned wanted = 0;
#pragma unroll
      for (int i = 0; i < Tile::kSlabs; ++i) {
        if (taps & taps_of_[i]) live_ |= 1 << i;
        wanted |= taps & taps_of_[i];
      }
      pending_ = __ballot_sync(kWholeWarp, live_ != 0);
      prefetch(slab, wanted);
    }
  }

  /// The slab's mask, shifted to start at the tile's first tap.
  [[nodiscard]] __device__ unsigned taps_in(int slab) const {
    const int word = first_tap_ / 32;
    const unsigned high = word + 1 < table().words() ? table().mask(word + 1, slab) : 0;
    return __funnelshift_r(table().mask(word, slab), high, first_tap_);
  }

  /// The four warps share the work: two halves of a slab, and two parities of tap.
  __device__ void prefetch(int slab, unsigned taps) const {
    const int warp = team_ / 4;
    const int slot = slab * kSlabRows + warp % 2 * (kSlabRows / 2);
    if (taps != 0 && warp < 2) ptx::prefetch_l2(table().outputs + slot);
    for (taps &= 0x55555555U << warp / 2; taps != 0; taps &= taps - 1) {
      ptx::prefetch_l2(table().at(first_tap_ + __ffs(taps) - 1, slot));
    }
  }

  const Problem& problem_;
  const int team_, lane_;
  int first_tap_ = 0;
  int tap_[kPanels] = {}, offset_[kPanels] = {};  // Of this thread's chunk in each panel.
  unsigned taps_of_[Tile::kSlabs] = {};           // Of each slab of the tile, counted from `first_tap_`.
  int output_chunk_ = 0;
  int batch_ = 0, end_ = 0;  // Slabs of the map.
  unsigned pending_ = 0;     // The batch's slabs that are still to come.
  unsigned live_ = 0;        // `Step::live` for this lane's slab of the batch.
  int depth_ = 0;            // Rows already loaded of the current slab.
};

}  // namespace tapconv::cuda
