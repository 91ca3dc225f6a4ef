// The forward pass, and the input gradient, which is a forward pass over the transposed map and weights.
//
// A task owns one tile and one block of output columns. It adds each tap's pairs to sums that stay in cache, and then
// rounds and writes every row once. So no two tasks share a sum, and the thread count cannot change a bit.

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/matrix.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace tapconv::cpu {
namespace {

enum class Direction : std::uint8_t { kForward, kTransposed };

/// One [depth, columns] matrix per tap, in the order that tasks read them: by block of columns, tap, block of depth
/// and panel. Columns are padded with zeros to whole vectors.
template <class T>
class PackedWeights {
 public:
  PackedWeights(const Context& context, const Microkernels<T>& kernels, const Matrix<T>& weight, int taps,
                std::int64_t depth, std::int64_t columns, Direction direction)
      : kernels_(kernels), taps_(taps), depth_(depth), values_(context, taps * depth * padded(columns)) {
    // Waking a thread costs more than packing a few small taps.
    constexpr std::int64_t kPieceValues = 32768;
    const std::int64_t piece = ceil_div(kPieceValues, depth * std::min(columns, kBlockColumns));
    for_each_piece(context, ceil_div(columns, kBlockColumns) * taps, piece, [&](Range range) {
      for (std::int64_t index = range.begin; index < range.end; ++index) {
        const Range block_columns = Range::piece(index / taps, kBlockColumns, columns);
        for (std::int64_t step = 0; step * kBlockDepth < depth; ++step) {
          pack(weight, direction, static_cast<int>(index % taps), Range::piece(step, kBlockDepth, depth),
               block_columns);
        }
      }
    });
  }

  [[nodiscard]] std::int64_t padded(std::int64_t columns) const {
    return round_up<std::int64_t>(columns, kernels_.lanes);
  }

  [[nodiscard]] T* block(int tap, Range channels, Range columns) const {
    return &values_[columns.begin * taps_ * depth_ + (tap * depth_ + channels.begin) * padded(columns.size())];
  }

 private:
  /// `weight` has a row for each output channel and tap.
  void pack(const Matrix<T>& weight, Direction direction, int tap, Range channels, Range columns) const {
    T* panel = block(tap, channels, columns);
    for (std::int64_t first = columns.begin; first < columns.end; first += kernels_.panel_width) {
      const Range part{first, std::min(first + kernels_.panel_width, columns.end)};
      const std::int64_t width = padded(part.size());
      if (width > part.size()) std::fill_n(panel, channels.size() * width, T{0});
      if (direction == Direction::kForward) {
        std::array<T, kBlockDepth> stage;
        for (std::int64_t column = 0; column < part.size(); ++column) {
          const T* values = weight.read((part.begin + column) * taps_ + tap, channels, stage.data());
          for (std::int64_t channel = 0; channel < channels.size(); ++channel) {
            panel[channel * width + column] = values[channel];
          }
        }
      } else {
        for (std::int64_t channel = 0; channel < channels.size(); ++channel) {
          weight.load((channels.begin + channel) * taps_ + tap, part, panel + channel * width);
        }
      }
      panel += channels.size() * width;
    }
  }

  const Microkernels<T>& kernels_;
  int taps_;
  std::int64_t depth_;
  Storage<T> values_;
};

template <class T>
void convolve(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels, const TiledMap& map,
              Direction direction, const View& input_view, const View& weight_view, const std::optional<View>& bias,
              const View& output_view) {
  const Tiling& tiles = direction == Direction::kForward ? map.forward : map.adjoint.value();
  if (tiles.tile_count() == 0) return;
  const Matrix<T> input(input_view, simd);
  const Matrix<T> output(output_view, simd);
  const int taps = map.taps();
  const std::int64_t depth = input.columns();
  const PackedWeights<T> weights(context, kernels, {weight_view, simd}, taps, depth, output.columns(), direction);

  std::vector<T> initial(weights.padded(output.columns()));
  if (bias) Matrix<T>(*bias, simd).load(0, {0, output.columns()}, initial.data());

  const std::int64_t tasks = ceil_div(output.columns(), kBlockColumns) * tiles.tile_count();
  const Workspace<T> workspace(context, worker_count(context, tasks), output.columns(), depth);
  for_each_task(context, tasks, [&](std::int64_t task, int worker) {
    // Successive tasks take successive tiles, which share their weights and many of their input rows.
    const std::int64_t tile = task % tiles.tile_count();
    const Range columns = Range::piece(task / tiles.tile_count(), kBlockColumns, output.columns());
    const std::span<const std::int32_t> rows = tiles.rows_of(tile);
    const Block<T> sums = workspace.tile(worker, weights.padded(columns.size()));

    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      std::copy_n(&initial[columns.begin], sums.columns, sums.data + slot * sums.stride);
    }
    for (std::int64_t step = 0; step * kBlockDepth < depth; ++step) {
      const Range channels = Range::piece(step, kBlockDepth, depth);
      for (int tap = 0; tap < taps; ++tap) {
        const T* block = weights.block(tap, channels, columns);
        workspace.for_each_batch(worker, tiles.pairs(tile, tap), input, channels,
                                 [&](const Batch<T>& batch) { kernels.multiply(batch, block, sums); });
      }
    }
    for (const std::int32_t row : rows) output.prefetch(row, columns);
    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      output.store(rows[slot], columns, sums.data + slot * sums.stride);
    }
  });
}

}  // namespace

void conv(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& input,
          const View& weight, const std::optional<View>& bias, const View& output) {
  with_microkernels(simd, input.dtype, [&](const auto& kernels) {
    convolve(context, simd, kernels, map, Direction::kForward, input, weight, bias, output);
  });
}

void conv_input_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& output_grad,
                     const View& weight, const View& input_grad) {
  with_microkernels(simd, output_grad.dtype, [&](const auto& kernels) {
    convolve(context, simd, kernels, map, Direction::kTransposed, output_grad, weight, std::nullopt, input_grad);
  });
}

}  // namespace tapconv::cpu
