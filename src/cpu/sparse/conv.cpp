// The forward pass, and the input gradient, which is a forward pass over the map's adjoint with transposed weights.
//
// A task owns one tile and one block of output columns. It adds each tap's pairs to sums that stay in cache, and then
// rounds and writes every row once. So no two tasks share a sum, and the thread count cannot change a bit.

#include <algorithm>
#include <array>

#include "cpu/runtime/parallel.h"
#include "cpu/runtime/workspace.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/groups.h"
#include "cpu/sparse/operations.h"
#include "cpu/sparse/output.h"

namespace tapconv::cpu {
namespace {

enum class Direction : std::uint8_t { kForward, kTransposed };

/// One [depth, columns] matrix per group and tap, in the order that tasks read them. Each step is stored panel by
/// panel.
template <class T>
class PackedWeights {
 public:
  PackedWeights(const Context& context, const Microkernels<T>& kernels, const Matrix<T>& weight, const Groups& groups,
                Direction direction)
      : kernels_(kernels), groups_(groups), values_(context, groups.weight_count()) {
    // Waking a thread costs more than packing a few small taps.
    constexpr std::int64_t kPieceValues = 32768;
    const std::int64_t piece = ceil_div(kPieceValues, groups.depth * std::min(groups.columns, kBlockColumns));
    for_each_piece(context, groups.block_count() * groups.taps, piece, [&](Range range) {
      for (std::int64_t index = range.begin; index < range.end; ++index) {
        for (std::int64_t step = 0; step < groups.step_count(); ++step) {
          pack(weight, direction, groups.block(index / groups.taps), index % groups.taps, groups.step(step));
        }
      }
    });
  }

  [[nodiscard]] T* panels(ColumnBlock block, std::int64_t tap, Range step) const {
    return &values_[groups_.weight_offset(block, tap, step)];
  }

 private:
  /// `weight` has a row for each output channel and tap.
  void pack(const Matrix<T>& weight, Direction direction, ColumnBlock block, std::int64_t tap, Range step) const {
    T* panel = panels(block, tap, step);
    for (std::int64_t first = block.columns.begin; first < block.columns.end; first += kernels_.panel_width) {
      const Range part{first, std::min(first + kernels_.panel_width, block.columns.end)};
      const std::int64_t width = groups_.padded(part.size());
      if (width > part.size()) std::fill_n(panel, step.size() * width, T{0});
      if (direction == Direction::kForward) {
        const Range outputs = groups_.columns_of({block.group, part});
        std::array<T, kBlockDepth> stage;
        for (std::int64_t column = 0; column < part.size(); ++column) {
          const T* values = weight.read((outputs.begin + column) * groups_.taps + tap, step, stage.data());
          for (std::int64_t channel = 0; channel < step.size(); ++channel) {
            panel[channel * width + column] = values[channel];
          }
        }
      } else {
        const Range outputs = groups_.channels_of(block, step);
        for (std::int64_t channel = 0; channel < step.size(); ++channel) {
          weight.load((outputs.begin + channel) * groups_.taps + tap, part, panel + channel * width);
        }
      }
      panel += step.size() * width;
    }
  }

  const Microkernels<T>& kernels_;
  Groups groups_;
  Storage<T> values_;
};

template <class T>
void convolve(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels, const TiledMap& map,
              Direction direction, int group_count, const View& input_view, const View& weight_view,
              const std::optional<View>& bias, const View& output_view, const Epilogue& epilogue) {
  const Tiling& tiles = direction == Direction::kForward ? map.forward : map.adjoint.value();
  if (tiles.tile_count() == 0) return;
  const Matrix<T> input(input_view, simd);
  const Output<T> output(simd, kernels, output_view, bias, epilogue);
  const Groups groups{group_count, input.columns() / group_count, output.columns() / group_count, map.taps(),
                      kernels.lanes};
  const PackedWeights<T> weights(context, kernels, {weight_view, simd}, groups, direction);

  const std::int64_t tasks = groups.block_count() * tiles.tile_count();
  const Workspace<T> workspace(context, worker_count(context, tasks), groups.columns, groups.depth);
  for_each_task(context, tasks, [&](std::int64_t task, int worker) {
    // Successive tasks take successive tiles, which share their weights and many of their input rows.
    const std::int64_t tile = task % tiles.tile_count();
    const ColumnBlock block = groups.block(task / tiles.tile_count());
    const Range columns = groups.columns_of(block);
    const std::span<const std::int32_t> rows = tiles.rows_of(tile);
    const Block<T> sums = workspace.tile(worker, groups.padded(columns.size()));

    std::fill_n(sums.data, rows.size() * sums.stride, T{0});
    for (std::int64_t index = 0; index < groups.step_count(); ++index) {
      const Range step = groups.step(index);
      for (int tap = 0; tap < groups.taps; ++tap) {
        if (index == 0) {  // Each tap prefetches a few output rows, which arrive while the products are summed.
          const Range slots = Range::share(tap, groups.taps, std::ssize(rows));
          for (const std::int32_t row : rows.subspan(slots.begin, slots.size())) output.prefetch(row, columns);
        }
        const T* panels = weights.panels(block, tap, step);
        workspace.for_each_batch(worker, tiles.pairs(tile, tap), input, groups.channels_of(block, step),
                                 [&](const Batch<T>& batch) { kernels.multiply(batch, panels, sums); });
      }
    }
    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      output.store(rows[slot], columns, sums.data + slot * sums.stride);
    }
  });
}

}  // namespace

void conv(const Context& context, const InstructionSet& simd, const TiledMap& map, int groups, const View& input,
          const View& weight, const std::optional<View>& bias, const View& output, const Epilogue& epilogue) {
  with_microkernels(simd, input.dtype, [&](const auto& kernels) {
    convolve(context, simd, kernels, map, Direction::kForward, groups, input, weight, bias, output, epilogue);
  });
}

void conv_input_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, int groups,
                     const View& output_grad, const View& weight, const View& input_grad,
                     const std::optional<View>& addend) {
  with_microkernels(simd, output_grad.dtype, [&](const auto& kernels) {
    convolve(context, simd, kernels, map, Direction::kTransposed, groups, output_grad, weight, std::nullopt, input_grad,
             {.residual = addend});
  });
}

}  // namespace tapconv::cpu
