// The copies that fill a stage of an implicit GEMM. The sparse and dense loaders derive from these classes, and only
// work out which rows to copy.
#pragma once

#include "cuda/gemm/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

/// One thread's place in a loader: its team, which copies a line, and its lane, which copies one chunk of that line.
class Copier {
 protected:
  __device__ explicit Copier(int thread)
      : team_(thread / kLineChunks), lane_(thread % kLineChunks), offset_(swizzled(team_, lane_)) {}

  const int team_, lane_;
  const std::uint32_t offset_;  ///< Of this thread's first chunk in a stage.
};

/// Copies the operands of `gathered rows * weights`: the forward pass, or the input's gradient.
///
/// The sum runs over taps and, within each, over its channels, a chunk at a time. Each thread of a team keeps its own
/// place in that sequence, so several narrow taps fold into one stage and no width needs padding beyond a chunk.
template <class Tile>
class FeatureCopier : public Copier {
 public:
  static constexpr int kTeamRows = kSlabRows / kTeams;

  struct Step {
    Pack<int, kTeamRows> rows[Tile::kSlabs];
    const std::byte* source;  ///< This thread's chunk of row 0.
    int weight_chunk;         ///< The same chunk's place in a row of the weights.
    int weight_row;           ///< The tile's first row of the weights.
    unsigned live;            ///< A bit for each slab that has this thread's tap.
  };

  __device__ FeatureCopier(const Problem& problem, int thread) : Copier(thread), problem_(problem) {}

  [[nodiscard]] __device__ bool has_transposed_weights() const { return problem_.transposed; }

  /// Starts the TMA load of the weights. In the sm90 pipeline every loading warp calls this before `copy`.
  __device__ void tma_load(int warp, const Step& step, std::uint32_t stage, std::uint32_t barrier) const {
    if (!problem_.uses_tma || warp != 0 || !ptx::is_elected()) return;
    if constexpr (Tile::kTransposesWeights) {
      if (problem_.transposed) return tma_load_transposed(step, stage, barrier);
    }
    ptx::tma_load(stage + Tile::kABytes, problem_.tensor_map,
                  {step.weight_chunk * Tile::kChunkElements, step.weight_row, 0}, Tile::kBBytes, barrier);
  }

  __device__ void copy(const Step& step, std::uint32_t stage) const {
    copy_gathered(step, stage);
    copy_dense(step, stage);
  }

  __device__ void copy_gathered(const Step& step, std::uint32_t stage) const {
    problem_.near ? copy_rows<true>(step, stage) : copy_rows<false>(step, stage);
  }

  __device__ void copy_dense(const Step& step, std::uint32_t stage) const {
    if (problem_.uses_tma) return;
    // Rows of the next group are harmless: they reach only sums that are never stored.
    const int row = step.weight_row + team_;
    const int rows = step.live != 0 ? problem_.groups * problem_.width - row : 0;
    const int pitch = problem_.taps * problem_.chunks.value;
    const uint4* weights =
        reinterpret_cast<const uint4*>(problem_.dense.data) + std::int64_t{pitch} * row + step.weight_chunk;
#pragma unroll
    for (int line = 0; line < Tile::kBlockN; line += kTeams) {
      ptx::copy16(stage + offset_ + Tile::kABytes + line * kLineBytes, displaced(weights, line * kChunkBytes, pitch),
                  line < rows);
    }
  }

 protected:
  template <bool kNear>
  __device__ void copy_rows(const Step& step, std::uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < Tile::kSlabs * kTeamRows; ++i) {
      const bool live = step.live & 1 << i / kTeamRows;
      const int row = step.rows[i / kTeamRows].at[i % kTeamRows];
      ptx::copy16<kNear>(stage + offset_ + i * kTeamsBytes, displaced(step.source, row, problem_.source.row_bytes),
                         live && row >= 0);
    }
  }

 private:
  /// A TMA load may reach into the next tap's columns, which is harmless: they feed only sums that are never stored.
  __device__ void tma_load_transposed(const Step& step, std::uint32_t stage, std::uint32_t barrier) const {
    int tap = step.weight_chunk;
    const int channel = problem_.chunks.take(tap) * Tile::kChunkElements;
    const int column = (problem_.mirrored ? problem_.taps - 1 - tap : tap) * problem_.width + step.weight_row;
#pragma unroll
    for (int panel = 0; panel < Tile::kBlockN / Tile::kDepth; ++panel) {
      ptx::tma_load(stage + Tile::kABytes + panel * Tile::kPanelBytes, problem_.tensor_map,
                    {column + panel * Tile::kDepth, channel, 0}, Tile::kPanelBytes, barrier);
    }
  }

  const Problem& problem_;
};

/// Copies the operands of `gathered rows, transposed * output gradient`: the weights' gradient.
///
/// A tile covers a stretch of (tap, channel), so narrow layers share one load of the gradient among several taps. Lines
/// past the last tap or channel hold the last tap again, or zeros: they reach only sums that are never stored.
template <class Tile>
class WgradCopier : public Copier {
 public:
  static constexpr int kTeamRows = Tile::kDepth / kTeams;
  static constexpr int kPanels = Tile::kBlockM / Tile::kDepth;
  static constexpr bool kMayBeNear = detail::kVariants[Tile::kIndex].addressing == Addressing::kDense;
  static constexpr int kTileChunks = kPanels * kLineChunks;

  struct Step {
    Pack<int, kTeamRows> inputs[kPanels];
    Pack<int, kTeamRows> outputs;
    const std::byte* input_source[kPanels];  ///< This thread's chunk of row 0.
    const std::byte* output_source;
    int output_chunks;  ///< Chunks from this thread's first to the group's end.
    unsigned live;      ///< A bit for each slab of the tile that has something to multiply.
  };

  __device__ WgradCopier(const Problem& problem, int thread) : Copier(thread), problem_(problem) {}

  __device__ void announce(const ConvJob<Tile>& /*job*/) const {}
  __device__ void tma_load(int /*warp*/, const Step& /*step*/, std::uint32_t /*stage*/,
                           std::uint32_t /*barrier*/) const {}

  __device__ void copy(const Step& step, std::uint32_t stage) const {
    copy_gathered(step, stage);
    copy_dense(step, stage);
  }

  __device__ void copy_gathered(const Step& step, std::uint32_t stage) const {
    stage += offset_;
    const auto copy_inputs = [&](auto near) {
#pragma unroll
      for (int i = 0; i < kPanels * kTeamRows; ++i) {
        const int panel = i / kTeamRows;
        const int row = step.inputs[panel].at[i % kTeamRows];
        const bool live = step.live & 1 << slab_of(panel);
        ptx::copy16<near()>(stage + i * kTeamsBytes,
                            displaced(step.input_source[panel], row, problem_.source.row_bytes), live && row >= 0);
      }
    };
    kMayBeNear&& problem_.near ? copy_inputs(std::true_type{}) : copy_inputs(std::false_type{});
  }

  __device__ void copy_dense(const Step& step, std::uint32_t stage) const {
    constexpr int kWidthChunks = Tile::kBlockN / Tile::kChunkElements;
    stage += offset_;
    if (kWidthChunks < kLineChunks && lane_ >= kWidthChunks) return;
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const int row = step.outputs.at[i];
      const std::byte* from = displaced(step.output_source, row, problem_.dense.row_bytes);
#pragma unroll
      for (int chunk = 0; chunk < kWidthChunks; chunk += kLineChunks) {
        ptx::copy16(stage + Tile::kABytes + chunk / kLineChunks * Tile::kPanelBytes + i * kTeamsBytes,
                    from + chunk * kChunkBytes, chunk < step.output_chunks && row >= 0);
      }
    }
  }

 protected:
  __device__ static constexpr int slab_of(int panel) { return panel * Tile::kDepth / kSlabRows; }

  /// Finds this thread's channels in a job, and calls `note(panel, tap)` with its tap in each panel.
  template <class Note>
  __device__ void aim(const ConvJob<Tile>& job, Note note) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      int tap = job.down * kTileChunks + panel * kLineChunks + lane_;
      input_source_[panel] = problem_.source.group(job.group) + problem_.chunks.take(tap) * kChunkBytes;
      note(panel, tap);
    }
    const int chunk = job.left / Tile::kChunkElements + lane_;
    output_source_ = problem_.dense.group(job.group) + chunk * kChunkBytes;
    output_chunks_ = problem_.dense.chunks() - chunk;
  }

  /// Returns a step with all but its row numbers filled in.
  [[nodiscard]] __device__ Step aimed(bool done, unsigned live) const {
    Step step;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) step.input_source[panel] = input_source_[panel];
    step.output_source = output_source_;
    step.output_chunks = done ? 0 : output_chunks_;
    step.live = done ? 0 : live;
    return step;
  }

 private:
  const Problem& problem_;
  const std::byte* input_source_[kPanels] = {};
  const std::byte* output_source_ = nullptr;
  int output_chunks_ = 0;
};

}  // namespace tapconv::cuda
