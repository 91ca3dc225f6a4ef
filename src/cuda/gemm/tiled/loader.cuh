// The loader of the tiled product. Each piece is copied in the layout that it has, and the stage's flags say which
// operands are transposed.
#pragma once

#include "cuda/gemm/copiers.cuh"
#include "cuda/gemm/tiled/pieces.cuh"

namespace tapconv::cuda {

template <class Tile>
struct TiledJob {
  Stretch rows, columns;
  int sample, split;

  /// Tiles go down each band of rows before they go across, so those that run together make a square. The tiles of
  /// a cluster lie in one cut of the rows, but each has its own cut of the columns.
  __device__ TiledJob(const TiledProblem& problem, unsigned index) {
    constexpr int kClusterM = Tile::kClusterDown * Tile::kBlockM;
    constexpr unsigned kBandTiles = 2048 / kClusterM;
    const unsigned clusters_across = static_cast<unsigned>(problem.tiles_across) / Tile::kClusterAcross;
    const unsigned tiles = problem.tiles_down * clusters_across;
    sample = static_cast<int>(index / tiles);
    split = problem.splits.take(sample);
    const unsigned band = index % tiles / clusters_across / kBandTiles * kBandTiles;
    const unsigned within = index % tiles - band * clusters_across;
    const unsigned band_tiles = min(problem.tiles_down - band, kBandTiles);
    rows = Stretch(problem.row_cuts(), problem.heights, static_cast<int>(band + within % band_tiles), kClusterM);
    rows.first += Tile::rank() % Tile::kClusterDown * Tile::kBlockM;
    rows.extent -= Tile::rank() % Tile::kClusterDown * Tile::kBlockM;
    const int across = static_cast<int>(within / band_tiles) * Tile::kClusterAcross + Tile::rank() / Tile::kClusterDown;
    columns = Stretch(problem.column_cuts(), problem.widths, across, Tile::kBlockN);
  }
};

template <class Tile>
class TiledLoader : public Copier {
  /// Elements are only moved, so their bits will do.
  using Bits =
      std::conditional_t<sizeof(typename Tile::ElementOperand) == 2, std::uint16_t, typename Tile::ElementOperand>;

 public:
  struct Operand {
    Piece piece;
    int first, extent;  ///< Along M for `a`, and along N for `b`.
    int sample;
  };
  struct Step {
    Operand a, b;
    int first, extent;  ///< Along K.
    unsigned live;
  };

  __device__ TiledLoader(const TiledProblem& problem, int thread) : Copier(thread), problem_(problem) {}

  __device__ void start(const TiledJob<Tile>& job) {
    step_.a = {{}, job.rows.first, job.rows.extent, 0};
    step_.b = {{}, job.columns.first, job.columns.extent, job.sample};
    row_cut_ = job.rows.cut;
    column_cut_ = job.columns.cut;
    int share = problem_.stages;
    const int spare = problem_.splits.take(share);
    stages_ = share + (job.split < spare ? 1 : 0);
    const int first = share * job.split + min(job.split, spare);
    const int cut = first == 0 ? 0 : Stretch(problem_.depth_cuts(), problem_.depths, first, Tile::kDepth).cut;
    open_cut(cut, first == 0 ? 0 : (first - problem_.depth_cuts()[cut].first) * Tile::kDepth);
  }

  [[nodiscard]] __device__ bool done() const { return stages_ == 0; }

  __device__ Step next() {
    const Step step = step_;
    stages_ = max(stages_ - 1, 0);
    if (step_.extent > Tile::kDepth && !done()) {
      step_.first += Tile::kDepth;
      step_.extent -= Tile::kDepth;
    } else {
      open_cut(depth_cut_ + 1, 0);
    }
    return step;
  }

  /// Calls `fill(step, last)` for each of the job's stages. Within a cut only the depth changes, so the inner loop is
  /// far shorter than one over `next`, which would take longer than a narrow tile's products.
  template <class Fill>
  __device__ void for_each_stage(Fill fill) {
    while (true) {
      do {
        stages_ = max(stages_ - 1, 0);
        fill(step_, done());
        step_.first += Tile::kDepth;
        step_.extent -= Tile::kDepth;
      } while (step_.extent > 0 && !done());
      if (done()) return;
      open_cut(depth_cut_ + 1, 0);
    }
  }

  /// Within `for_each_stage`: how many of the following stages have this one's flags, and are not the job's last.
  [[nodiscard]] __device__ unsigned alike() const {
    return max(min(stages_ - 1, (step_.extent - 1) / Tile::kDepth), 0);
  }

  __device__ void tma_load(int warp, const Step& step, std::uint32_t stage, std::uint32_t barrier) const {
    if (step.extent <= 0) return;
    if (warp == 0) tma_load_operand<Tile::kBlockM, Tile::kClusterAcross>(step.a, step, stage, barrier);
    if (warp == 1) tma_load_operand<Tile::kBlockN, Tile::kClusterDown>(step.b, step, stage + Tile::kABytes, barrier);
  }

  __device__ void copy(const Step& step, std::uint32_t stage) const {
    if (step.extent <= 0) return;
    copy_lines<Tile::kBlockM>(step.a, step, stage + offset_);
    copy_lines<Tile::kBlockN>(step.b, step, stage + offset_ + Tile::kABytes);
  }

 private:
  /// Moves to a depth within a cut.
  __device__ void open_cut(int cut, int depth) {
    step_.live = 0;
    step_.extent = 0;
    if (done()) return;
    depth_cut_ = cut;
    step_.a.piece = load(problem_.a()[std::int64_t{row_cut_} * problem_.depths + depth_cut_]);
    step_.b.piece = load(problem_.b()[std::int64_t{depth_cut_} * problem_.widths + column_cut_]);
    step_.first = depth;
    step_.extent = problem_.depth_cuts()[depth_cut_].extent - depth;
    const unsigned slabs = (1U << min(ceil_div(max(step_.a.extent, 0), kSlabRows), Tile::kSlabs)) - 1;
    step_.live = slabs | (step_.a.piece.transposed ? kATransposed : 0) | (step_.b.piece.transposed ? kBTransposed : 0);
    if (step_.a.piece.tensor_map >= 0 && step_.b.piece.tensor_map >= 0) step_.live |= kTmaOnly;
  }

  /// `kCluster` blocks share the operand, and each fetches its part.
  template <int kLines, int kCluster>
  __device__ void tma_load_operand(const Operand& operand, const Step& step, std::uint32_t to,
                                   std::uint32_t barrier) const {
    constexpr int kShare = kLines / kCluster;
    static_assert(kShare % Tile::kDepth == 0, "a share of a transposed operand is whole panels");
    if (operand.piece.tensor_map < 0 || !ptx::is_elected()) return;
    const auto& tensor_map = reinterpret_cast<const CUtensorMap&>(problem_.space[operand.piece.tensor_map]);
    const int skipped = kCluster == 1 ? 0 : Tile::rank() * kShare;
    const int first = operand.first + skipped;
    to += skipped * kLineBytes;
    if (!operand.piece.transposed) {
      return ptx::tma_load<kCluster>(to, tensor_map, {step.first, first, operand.sample}, kShare * kLineBytes, barrier);
    }
#pragma unroll
    for (int line = 0; line < kShare; line += Tile::kDepth) {
      ptx::tma_load<kCluster>(to + line * kLineBytes, tensor_map, {first + line, step.first, operand.sample},
                              Tile::kPanelBytes, barrier);
    }
  }

  template <int kLines>
  __device__ void copy_lines(const Operand& operand, const Step& step, std::uint32_t to) const {
    const Piece& piece = operand.piece;
    if (piece.tensor_map >= 0) return;
    const bool transposed = piece.transposed;
    const int inner = lane_ * Tile::kChunkElements;
    const int lines = (transposed ? step.extent : operand.extent) - team_;
    const int elements = (transposed ? operand.extent : step.extent) - inner;
    const Bits* first = reinterpret_cast<const Bits*>(piece.data) + operand.sample * problem_.b_sample_pitch +
                        ((transposed ? step.first : operand.first) + team_) * piece.line_pitch +
                        ((transposed ? operand.first : step.first) + inner) * piece.element_pitch;
    // Calls `move(to, from, how many elements there are)` for this thread's chunk of the stage's line `i`.
    const auto at_line = [&](unsigned i, auto move) {
      const int line = static_cast<int>(transposed ? i % Tile::kDepth : i);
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
  int row_cut_ = 0, column_cut_ = 0, depth_cut_ = 0;
  int stages_ = 0;  // The stages that the job has left.
};

}  // namespace tapconv::cuda
