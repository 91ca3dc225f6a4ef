// The weight gradient: for each tap, the sum over its pairs of input row times output-gradient row.
//
// The tiles are divided into splits, each of which sums into its own copy of the gradient, and the copies are then
// added in order. The number of splits follows from the shapes alone, so the thread count cannot change a bit.

#include <algorithm>
#include <array>

#include "cpu/runtime/parallel.h"
#include "cpu/runtime/workspace.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/groups.h"
#include "cpu/sparse/operations.h"

namespace tapconv::cpu {
namespace {

template <class T>
class WeightGradient {
 public:
  WeightGradient(const Context& context, const Microkernels<T>& kernels, const TiledMap& map, int groups,
                 const Matrix<T>& input, const Matrix<T>& output_grad)
      : context_(context),
        kernels_(kernels),
        tiles_(map.forward),
        input_(input),
        output_grad_(output_grad),
        groups_{groups, input.columns() / groups, output_grad.columns() / groups, map.taps(), kernels.lanes},
        splits_(split_count(tiles_.tile_count(), groups_.weight_count() * sizeof(T))),
        copies_(context, splits_ * groups_.weight_count()) {}

  void accumulate() const {
    const std::int64_t steps = groups_.step_count();
    const std::int64_t pieces = groups_.block_count() * steps;
    // Taps have separate sums, so they may be divided by thread count. The cost is that each share of the taps loads
    // the tiles again.
    constexpr std::int64_t kTasksPerThread = 4;
    const std::int64_t wanted = context_.threads > 1 ? kTasksPerThread * context_.threads : 1;
    const std::int64_t shares = std::min<std::int64_t>(groups_.taps, ceil_div(wanted, splits_ * pieces));

    const std::int64_t tasks = splits_ * pieces * shares;
    const Workspace<T> workspace(context_, worker_count(context_, tasks), groups_.columns, groups_.depth);
    for_each_task(context_, tasks, [&](std::int64_t task, int worker) {
      const std::int64_t piece = task / shares % pieces;
      accumulate(workspace, worker, task / shares / pieces, groups_.block(piece / steps),
                 Range::share(task % shares, shares, groups_.taps), groups_.step(piece % steps));
    });
  }

  /// `weight_grad` has a row for each output channel and tap.
  void write(const Matrix<T>& weight_grad) const {
    for_each_task(context_, groups_.block_count() * groups_.taps, [&](std::int64_t task, int /*worker*/) {
      for (std::int64_t step = 0; step < groups_.step_count(); ++step) {
        write(weight_grad, groups_.block(task / groups_.taps), task % groups_.taps, groups_.step(step));
      }
    });
  }

 private:
  [[nodiscard]] Block<T> sums(std::int64_t split, ColumnBlock block, std::int64_t tap, Range step) const {
    const std::int64_t width = groups_.padded(block.columns.size());
    return {&copies_[split * groups_.weight_count() + groups_.weight_offset(block, tap, step)], static_cast<int>(width),
            width};
  }

  void accumulate(const Workspace<T>& workspace, int worker, std::int64_t split, ColumnBlock block, Range taps,
                  Range step) const {
    const Range columns = groups_.columns_of(block);
    const Block<T> grads = workspace.tile(worker, groups_.padded(columns.size()));
    for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
      std::fill_n(sums(split, block, tap, step).data, step.size() * grads.columns, T{0});
    }
    const Range tiles = Range::share(split, splits_, tiles_.tile_count());
    for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      for (const std::int32_t row : tiles_.rows_of(tile)) output_grad_.prefetch(row, columns);
      T* values = grads.data;
      for (const std::int32_t row : tiles_.rows_of(tile)) {
        output_grad_.load(row, columns, values);
        std::fill(values + columns.size(), values + grads.columns, T{0});
        values += grads.stride;
      }
      for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
        const Block<T> tap_sums = sums(split, block, tap, step);
        workspace.for_each_batch(worker, tiles_.pairs(tile, static_cast<int>(tap)), input_,
                                 groups_.channels_of(block, step),
                                 [&](const Batch<T>& batch) { kernels_.correlate(batch, grads, tap_sums); });
      }
    }
  }

  void write(const Matrix<T>& weight_grad, ColumnBlock block, std::int64_t tap, Range step) const {
    const Block<T> total = sums(0, block, tap, step);
    for (std::int64_t split = 1; split < splits_; ++split) {
      const T* copy = sums(split, block, tap, step).data;
      for (std::int64_t i = 0; i < step.size() * total.stride; ++i) total.data[i] += copy[i];
    }
    const Range columns = groups_.columns_of(block);
    std::array<T, kBlockDepth> row;
    for (std::int64_t column = 0; column < columns.size(); ++column) {
      for (std::int64_t channel = 0; channel < step.size(); ++channel) {
        row[channel] = total.data[channel * total.stride + column];
      }
      weight_grad.store((columns.begin + column) * groups_.taps + tap, step, row.data());
    }
  }

  const Context& context_;
  const Microkernels<T>& kernels_;
  const Tiling& tiles_;
  Matrix<T> input_;
  Matrix<T> output_grad_;
  Groups groups_;
  std::int64_t splits_;
  Storage<T> copies_;
};

}  // namespace

void conv_weight_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, int groups,
                      const View& input, const View& output_grad, const View& weight_grad) {
  with_microkernels(simd, input.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    const WeightGradient<T> gradient(context, kernels, map, groups, {input, simd}, {output_grad, simd});
    gradient.accumulate();
    gradient.write({weight_grad, simd});
  });
}

}  // namespace tapconv::cpu
