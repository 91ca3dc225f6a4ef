// Loads the stages of a product of pieces. Each piece arrives as it lies, and the stage says which are transposed.
#pragma once

#include "cuda/gemm/copiers.cuh"
#include "cuda/gemm/tiled/problem.h"

namespace tapconv::cuda {

/// Field by field, or the compiler would copy it byte by byte.
__device__ inline Piece load(const Piece& piece) {
  return {piece.data, piece.line_pitch, piece.element_pitch, piece.boxes, piece.transposed, piece.in_chunks};
}

/// A tile's place on one axis.
struct Stretch {
  int cut;     ///< Which pieces it lies in.
  int first;   ///< Within those.
  int extent;  ///< From there to their end.

  Stretch() = default;
  __device__ Stretch(const Cut* cuts, int count, int tile, int size) : cut(0) {
    for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
      if (cut + step < count && cuts[cut + step].first <= tile) cut += step;
    }
    first = (tile - cuts[cut].first) * size;
    extent = cuts[cut].extent - first;
  }
};

template <class Tile>
struct TiledJob {
  Stretch rows, columns;
  int sample;

  /// Tiles go down each band of rows before they go across, so those that run together make a square.
  __device__ TiledJob(const TiledProblem& problem, unsigned index) {
    constexpr int kHeight = Tile::kCluster * Tile::kHeight;
    constexpr unsigned kBandTiles = 2048 / kHeight;
    const unsigned tiles = problem.tiles_down * problem.tiles_across;
    sample = static_cast<int>(index / tiles);
    const unsigned band = index % tiles / problem.tiles_across / kBandTiles * kBandTiles;
    const unsigned within = index % tiles - band * problem.tiles_across;
    const unsigned height = min(problem.tiles_down - band, kBandTiles);
    rows = Stretch(problem.row_cuts(), problem.heights, static_cast<int>(band + within % height), kHeight);
    rows.first += Tile::rank() * Tile::kHeight;
    rows.extent -= Tile::rank() * Tile::kHeight;
    columns = Stretch(problem.column_cuts(), problem.widths, static_cast<int>(within / height), Tile::kWidth);
  }
};

template <class Tile>
class TiledLoader : public Copier {
  /// Elements are only moved, so their bits will do.
  using Bits = std::conditional_t<sizeof(typename Tile::Element) == 2, std::uint16_t, typename Tile::Element>;

 public:
  struct Operand {
    Piece piece;
    int first, extent;  ///< On the axis that is not summed over.
    int sample;
  };
  struct Step {
    Operand a, b;
    int first, extent;  ///< On the axis that is.
    unsigned live;
  };

  __device__ TiledLoader(const TiledProblem& problem, int thread) : Copier(thread), problem_(problem) {}

  __device__ void start(const TiledJob<Tile>& job) {
    step_.a = {{}, job.rows.first, job.rows.extent, 0};
    step_.b = {{}, job.columns.first, job.columns.extent, job.sample};
    row_cut_ = job.rows.cut;
    column_cut_ = job.columns.cut;
    depth_cut_ = 0;
    open_cut();
  }

  __device__ void announce(const TiledJob<Tile>& /*job*/) const {}

  [[nodiscard]] __device__ bool done() const { return depth_cut_ >= problem_.depths; }

  __device__ Step next() {
    const Step step = step_;
    if (step_.extent > Tile::kDepth) {
      step_.first += Tile::kDepth;
      step_.extent -= Tile::kDepth;
    } else if (!done()) {
      ++depth_cut_;
      open_cut();
    }
    return step;
  }

  __device__ void copy_box(int warp, const Step& step, std::uint32_t stage, std::uint32_t barrier) const {
    if (step.extent <= 0) return;
    if (warp == 0) copy_boxes<Tile::kHeight, 1>(step.a, step, stage, barrier);
    if (warp == 1) copy_boxes<Tile::kWidth, Tile::kCluster>(step.b, step, stage + Tile::kABytes, barrier);
  }

  __device__ void copy(const Step& step, std::uint32_t stage) const {
    if (step.extent <= 0) return;
    copy_lines<Tile::kHeight>(step.a, step, stage + offset_);
    copy_lines<Tile::kWidth>(step.b, step, stage + offset_ + Tile::kABytes);
  }

 private:
  __device__ void open_cut() {
    step_.live = 0;
    step_.extent = 0;
    if (done()) return;
    step_.a.piece = load(problem_.a()[std::int64_t{row_cut_} * problem_.depths + depth_cut_]);
    step_.b.piece = load(problem_.b()[std::int64_t{depth_cut_} * problem_.widths + column_cut_]);
    step_.first = 0;
    step_.extent = problem_.depth_cuts()[depth_cut_].extent;
    const unsigned slabs = (1U << min(ceil_div(max(step_.a.extent, 0), kSlabRows), Tile::kSlabs)) - 1;
    step_.live = slabs | (step_.a.piece.transposed ? kATransposed : 0) | (step_.b.piece.transposed ? kBTransposed : 0);
    if (step_.a.piece.boxes >= 0 && step_.b.piece.boxes >= 0) step_.live |= kAllBoxed;
  }

  /// `kCluster` blocks share the operand, and each fetches its part.
  template <int kLines, int kCluster>
  __device__ void copy_boxes(const Operand& operand, const Step& step, std::uint32_t to, std::uint32_t barrier) const {
    constexpr int kShare = kLines / kCluster;
    if (operand.piece.boxes < 0 || !ptx::is_elected()) return;
    const auto& boxes = reinterpret_cast<const CUtensorMap&>(problem_.space[operand.piece.boxes]);
    const int skipped = kCluster == 1 ? 0 : Tile::rank() * kShare;
    const int first = operand.first + skipped;
    to += skipped * kLineBytes;
    if (!operand.piece.transposed) {
      return ptx::copy_box<kCluster>(to, boxes, {step.first, first, operand.sample}, kShare * kLineBytes, barrier);
    }
#pragma unroll
    for (int line = 0; line < kShare; line += Tile::kDepth) {
      ptx::copy_box<kCluster>(to + line * kLineBytes, boxes, {first + line, step.first, operand.sample},
                              Tile::kPanelBytes, barrier);
    }
  }

  template <int kLines>
  __device__ void copy_lines(const Operand& operand, const Step& step, std::uint32_t to) const {
    const Piece& piece = operand.piece;
    if (piece.boxes >= 0) return;
    const bool turned = piece.transposed;
    const int inner = lane_ * Tile::kChunkElements;
    const int lines = (turned ? step.extent : operand.extent) - team_;
    const int elements = (turned ? operand.extent : step.extent) - inner;
    const Bits* first = reinterpret_cast<const Bits*>(piece.data) + operand.sample * problem_.b_sample_pitch +
                        ((turned ? step.first : operand.first) + team_) * piece.line_pitch +
                        ((turned ? operand.first : step.first) + inner) * piece.element_pitch;
    // Calls `move(to, from, how many elements there are)` for this thread's chunk of the stage's line `i`.
    const auto at_line = [&](unsigned i, auto move) {
      const int line = static_cast<int>(turned ? i % Tile::kDepth : i);
      const int element = static_cast<int>(i) - line;
      move(to + i * kLineBytes, first + line * piece.line_pitch + element * piece.element_pitch,
           line < lines ? min(max(elements - element, 0), Tile::kChunkElements) : 0);
    };

    if (piece.in_chunks) {
#pragma unroll 4
      for (int i = 0; i < kLines; i += kTeams) {
        at_line(i, [](std::uint32_t to, const Bits* from, int count) { ptx::copy16(to, from, count > 0); });
      }
      return;
    }
    constexpr int kBatch = kLines == 32 ? 2 : 4;  // Chunks whose loads are in flight together.
#pragma unroll 1
    for (int i = 0; i < kLines; i += kBatch * kTeams) {
      alignas(kChunkBytes) Bits chunks[kBatch][Tile::kChunkElements];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        at_line(i + j * kTeams, [&](std::uint32_t /*to*/, const Bits* from, int count) {
#pragma unroll
          for (int k = 0; k < Tile::kChunkElements; ++k) chunks[j][k] = k < count ? from[k * piece.element_pitch] : 0;
        });
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        ptx::store_shared(to + (i + j * kTeams) * kLineBytes, reinterpret_cast<const uint4&>(chunks[j]));
      }
    }
  }

  const TiledProblem& problem_;
  Step step_{};
  int row_cut_ = 0, column_cut_ = 0, depth_cut_ = problem_.depths;
};

}  // namespace tapconv::cuda
