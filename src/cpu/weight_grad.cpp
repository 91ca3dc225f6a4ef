// The weight gradient: for each tap, the sum over its pairs of input row times output-gradient row.
//
// The tiles are divided into splits, each of which sums into its own copy of the gradient, and the copies are then
// added in order. The number of splits follows from the shapes alone, so the thread count cannot change a bit.

#include <algorithm>
#include <array>

#include "cpu/matrix.h"
#include "cpu/operations.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace tapconv::cpu {
namespace {

/// Enough splits to keep many threads busy, as long as clearing and adding their copies stays cheap.
std::int64_t split_count(std::int64_t tiles, std::int64_t copy_bytes) {
  constexpr std::int64_t kMaxSplits = 64;
  constexpr std::int64_t kMinTilesPerSplit = 16;
  constexpr std::int64_t kMaxBytes = std::int64_t{16} << 20;
  return std::max<std::int64_t>(1, std::min({kMaxSplits, tiles / kMinTilesPerSplit, kMaxBytes / copy_bytes}));
}

template <class T>
class WeightGradient {
 public:
  WeightGradient(const Context& context, const Microkernels<T>& kernels, const TiledMap& map, const Matrix<T>& input,
                 const Matrix<T>& output_grad)
      : context_(context),
        kernels_(kernels),
        map_(map),
        input_(input),
        output_grad_(output_grad),
        copy_size_(map.taps() * input.columns() * padded(output_grad.columns())),
        splits_(split_count(map.forward.tile_count(), copy_size_ * sizeof(T))),
        copies_(context, splits_ * copy_size_) {}

  void accumulate() const {
    const std::int64_t depth_blocks = ceil_div(input_.columns(), kBlockDepth);
    const std::int64_t blocks = column_blocks() * depth_blocks;
    // Taps have separate sums, so they may be divided by thread count. Each group loads the tiles again, though.
    constexpr std::int64_t kTasksPerThread = 4;
    const std::int64_t wanted = context_.threads > 1 ? kTasksPerThread * context_.threads : 1;
    const std::int64_t groups = std::min<std::int64_t>(map_.taps(), ceil_div(wanted, splits_ * blocks));

    const std::int64_t tasks = splits_ * blocks * groups;
    const Workspace<T> workspace(context_, worker_count(context_, tasks), output_grad_.columns(), input_.columns());
    for_each_task(context_, tasks, [&](std::int64_t task, int worker) {
      const std::int64_t block = task / groups % blocks;
      accumulate(workspace, worker, task / groups / blocks, Range::share(task % groups, groups, map_.taps()),
                 Range::piece(block % depth_blocks, kBlockDepth, input_.columns()),
                 Range::piece(block / depth_blocks, kBlockColumns, output_grad_.columns()));
    });
  }

  /// `weight_grad` has a row for each output channel and tap.
  void write(const Matrix<T>& weight_grad) const {
    for_each_task(context_, column_blocks() * map_.taps(), [&](std::int64_t task, int /*worker*/) {
      const Range columns = Range::piece(task / map_.taps(), kBlockColumns, output_grad_.columns());
      for (std::int64_t step = 0; step * kBlockDepth < input_.columns(); ++step) {
        write(weight_grad, task % map_.taps(), Range::piece(step, kBlockDepth, input_.columns()), columns);
      }
    });
  }

 private:
  [[nodiscard]] std::int64_t padded(std::int64_t columns) const {
    return round_up<std::int64_t>(columns, kernels_.lanes);
  }
  [[nodiscard]] std::int64_t column_blocks() const { return ceil_div(output_grad_.columns(), kBlockColumns); }

  /// The copies are laid out by split, block of output channels, tap, input channel and output channel.
  [[nodiscard]] Block<T> sums(std::int64_t split, std::int64_t tap, Range channels, Range columns) const {
    const std::int64_t depth = input_.columns();
    const std::int64_t width = padded(columns.size());
    T* block = &copies_[split * copy_size_ + columns.begin * map_.taps() * depth];
    return {block + (tap * depth + channels.begin) * width, static_cast<int>(width), width};
  }

  void accumulate(const Workspace<T>& workspace, int worker, std::int64_t split, Range taps, Range channels,
                  Range columns) const {
    const Block<T> grads = workspace.tile(worker, padded(columns.size()));
    for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
      std::fill_n(sums(split, tap, channels, columns).data, channels.size() * grads.columns, T{0});
    }
    const Range tiles = Range::share(split, splits_, map_.forward.tile_count());
    for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
      for (const std::int32_t row : map_.forward.rows_of(tile)) output_grad_.prefetch(row, columns);
      T* values = grads.data;
      for (const std::int32_t row : map_.forward.rows_of(tile)) {
        output_grad_.load(row, columns, values);
        std::fill(values + columns.size(), values + grads.columns, T{0});
        values += grads.stride;
      }
      for (std::int64_t tap = taps.begin; tap < taps.end; ++tap) {
        const Block<T> tap_sums = sums(split, tap, channels, columns);
        workspace.for_each_batch(worker, map_.forward.pairs(tile, static_cast<int>(tap)), input_, channels,
                                 [&](const Batch<T>& batch) { kernels_.correlate(batch, grads, tap_sums); });
      }
    }
  }

  void write(const Matrix<T>& weight_grad, std::int64_t tap, Range channels, Range columns) const {
    const Block<T> total = sums(0, tap, channels, columns);
    for (std::int64_t split = 1; split < splits_; ++split) {
      const T* copy = sums(split, tap, channels, columns).data;
      for (std::int64_t i = 0; i < channels.size() * total.stride; ++i) total.data[i] += copy[i];
    }
    std::array<T, kBlockDepth> row;
    for (std::int64_t column = 0; column < columns.size(); ++column) {
      for (std::int64_t channel = 0; channel < channels.size(); ++channel) {
        row[channel] = total.data[channel * total.stride + column];
      }
      weight_grad.store((columns.begin + column) * map_.taps() + tap, channels, row.data());
    }
  }

  const Context& context_;
  const Microkernels<T>& kernels_;
  const TiledMap& map_;
  Matrix<T> input_;
  Matrix<T> output_grad_;
  std::int64_t copy_size_;
  std::int64_t splits_;
  Storage<T> copies_;
};

}  // namespace

void conv_weight_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& input,
                      const View& output_grad, const View& weight_grad) {
  with_microkernels(simd, input.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    const WeightGradient<T> gradient(context, kernels, map, {input, simd}, {output_grad, simd});
    gradient.accumulate();
    gradient.write({weight_grad, simd});
  });
}

}  // namespace tapconv::cpu
