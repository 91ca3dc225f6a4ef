// Depthwise convolution. Tasks and splits are those of the matrix products, but vectors run across groups.
//
// Each input channel may feed several outputs, its multiples, which lie side by side in a row. To meet whole vectors of
// inputs, a tile keeps them in planes: first every group's first multiple, then every group's second, and so on.

#include "cpu/sparse/depthwise.h"

#include <algorithm>
#include <array>
#include <vector>

#include "cpu/runtime/parallel.h"
#include "cpu/runtime/workspace.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/output.h"

namespace tapconv::cpu {
namespace {

/// The most outputs to a group that these kernels take. With more, a block's planes would be narrower than a vector,
/// whereas one group's outputs fill a vector of the GEMM's microkernel.
constexpr std::int64_t kMaxMultiples = 15;

/// The output channels of some groups, as a tile keeps them.
struct Planes {
  Range outputs;
  std::int64_t count;

  [[nodiscard]] std::int64_t width() const { return outputs.size() / count; }
  /// The channels of the gathered rows that each plane meets.
  [[nodiscard]] Range gathered() const { return {outputs.begin / count, outputs.end / count}; }
  /// Calls `body(channel, place)` for each output channel, and its place in a row of planes.
  template <class Body>
  void for_each_channel(const Body& body) const {
    for (std::int64_t plane = 0, groups = width(); plane < count; ++plane) {
      for (std::int64_t group = 0; group < groups; ++group) body(group * count + plane, plane * groups + group);
    }
  }
};

template <class T>
class Depthwise {
 public:
  /// For `weight_grad`, `weight` is the result.
  Depthwise(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels, const TiledMap& map,
            std::int64_t groups, const View& weight)
      : context_(context),
        kernels_(kernels),
        map_(map),
        taps_(map.taps()),
        outputs_(weight.shape[0]),
        multiples_(outputs_ / groups),
        weight_({weight.data, weight.dtype, weight.device, {outputs_, taps_}}, simd) {}

  void forward(const Matrix<T>& input, const Output<T>& output) const {
    convolve(map_.forward, input, multiples_, [&](std::int32_t row, const Planes& planes, const T* sums) {
      Row values;
      planes.for_each_channel([&](auto channel, auto place) { values[channel] = sums[place]; });
      output.store(row, planes.outputs, values.data());
    });
  }

  /// The gathered rows have the output's channels here, so they make one plane, whose multiples are added at the end.
  void input_grad(const Matrix<T>& output_grad, const Matrix<T>& input_grad) const {
    convolve(map_.adjoint.value(), output_grad, 1, [&](std::int32_t row, const Planes& whole, const T* sums) {
      const Planes planes{whole.outputs, multiples_};
      Row values{};
      for (std::int64_t multiple = 0, groups = planes.width(); multiple < multiples_; ++multiple) {
        for (std::int64_t group = 0; group < groups; ++group) values[group] += sums[group * multiples_ + multiple];
      }
      input_grad.store(row, planes.gathered(), values.data());
    });
  }

  void weight_grad(const Matrix<T>& input, const Matrix<T>& output_grad) const {
    const std::int64_t copy_size = taps_ * outputs_;
    const std::int64_t splits = split_count(map_.forward.tile_count(), copy_size * sizeof(T));
    const Storage<T> copies(context_, splits * copy_size);
    std::fill_n(copies.data(), splits * copy_size, T{0});

    for_each_block(splits, multiples_,
                   [&](std::int64_t split, const Planes& planes, const Workspace<T>& workspace, int worker) {
                     const Block<T> grads = workspace.tile(worker, planes.outputs.size());
                     const Range tiles = Range::share(split, splits, map_.forward.tile_count());
                     for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
                       load(output_grad, map_.forward.rows_of(tile), planes, grads);
                       apply(kernels_.correlate_channels, map_.forward, tile, input, planes, &copies[split * copy_size],
                             workspace, worker);
                     }
                   });

    for (std::int64_t split = 1; split < splits; ++split) {
      for (std::int64_t i = 0; i < copy_size; ++i) copies[i] += copies[split * copy_size + i];
    }
    std::vector<T> row(taps_);
    for_each_output(multiples_, [&](std::int64_t output, std::int64_t place) {
      for (int tap = 0; tap < taps_; ++tap) row[tap] = copies[tap * outputs_ + place];
      weight_.store(output, {0, taps_}, row.data());
    });
  }

 private:
  using Row = std::array<T, kBlockColumns>;

  [[nodiscard]] std::int64_t block_width() const { return kBlockColumns / multiples_ * multiples_; }
  [[nodiscard]] std::int64_t block_count() const { return ceil_div(outputs_, block_width()); }
  [[nodiscard]] Planes block(std::int64_t index, std::int64_t planes) const {
    return {Range::piece(index, block_width(), outputs_), planes};
  }

  /// Calls `body(output, place)` for each output channel, and its place in a row of all blocks' planes.
  template <class Body>
  void for_each_output(std::int64_t plane_count, const Body& body) const {
    for (std::int64_t index = 0; index < block_count(); ++index) {
      const Planes planes = block(index, plane_count);
      const std::int64_t first = planes.outputs.begin;
      planes.for_each_channel([&](auto channel, auto place) { body(first + channel, first + place); });
    }
  }

  /// Runs a task for each block and each of `parts`.
  template <class Body>
  void for_each_block(std::int64_t parts, std::int64_t plane_count, const Body& body) const {
    const std::int64_t tasks = parts * block_count();
    const Workspace<T> workspace(context_, worker_count(context_, tasks), outputs_, kBlockColumns);
    for_each_task(context_, tasks, [&](std::int64_t task, int worker) {
      body(task / block_count(), block(task % block_count(), plane_count), workspace, worker);
    });
  }

  /// Gives `kernel` every pair and plane of a tile. `weights` is [taps, outputs] in planes.
  template <class Kernel>
  void apply(Kernel kernel, const Tiling& tiles, std::int64_t tile, const Matrix<T>& source, const Planes& planes,
             T* weights, const Workspace<T>& workspace, int worker) const {
    const Block<T> rows = workspace.tile(worker, planes.outputs.size());
    for (int tap = 0; tap < taps_; ++tap) {
      workspace.for_each_batch(worker, tiles.pairs(tile, tap), source, planes.gathered(), [&](const Batch<T>& batch) {
        for (int first = 0; first < rows.columns; first += batch.depth) {
          kernel(batch, weights + tap * outputs_ + planes.outputs.begin + first, rows.data + first, rows.stride);
        }
      });
    }
  }

  /// Calls `finish(row, planes, sums)` for each row and block.
  template <class Finish>
  void convolve(const Tiling& tiles, const Matrix<T>& source, std::int64_t plane_count, const Finish& finish) const {
    const Storage<T> weights(context_, taps_ * outputs_);
    std::vector<T> stage(taps_);
    for_each_output(plane_count, [&](std::int64_t output, std::int64_t place) {
      const T* values = weight_.read(output, {0, taps_}, stage.data());
      for (int tap = 0; tap < taps_; ++tap) weights[tap * outputs_ + place] = values[tap];
    });

    for_each_block(tiles.tile_count(), plane_count,
                   [&](std::int64_t tile, const Planes& planes, const Workspace<T>& workspace, int worker) {
                     const std::span<const std::int32_t> rows = tiles.rows_of(tile);
                     const Block<T> sums = workspace.tile(worker, planes.outputs.size());
                     std::fill_n(sums.data, rows.size() * sums.stride, T{0});
                     apply(kernels_.multiply_channels, tiles, tile, source, planes, weights.data(), workspace, worker);
                     for (std::size_t slot = 0; slot < rows.size(); ++slot)
                       finish(rows[slot], planes, sums.data + slot * sums.stride);
                   });
  }

  static void load(const Matrix<T>& matrix, std::span<const std::int32_t> rows, const Planes& planes,
                   const Block<T>& tile) {
    for (const std::int32_t row : rows) matrix.prefetch(row, planes.outputs);
    Row stage;
    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      const T* from = matrix.read(rows[slot], planes.outputs, stage.data());
      T* to = tile.data + slot * tile.stride;
      planes.for_each_channel([&](auto channel, auto place) { to[place] = from[channel]; });
    }
  }

  const Context& context_;
  const Microkernels<T>& kernels_;
  const TiledMap& map_;
  int taps_;
  std::int64_t outputs_;
  std::int64_t multiples_;
  Matrix<T> weight_;  ///< [outputs, taps]
};

}  // namespace

bool is_depthwise(const View& weight, int groups) {
  return groups > 1 && weight.shape.back() == 1 && weight.shape[0] <= kMaxMultiples * groups;
}

void depthwise(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& input,
               const View& weight, const std::optional<View>& bias, const View& output, const Epilogue& epilogue) {
  with_microkernels(simd, input.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    Depthwise<T>(context, simd, kernels, map, input.shape[1], weight)
        .forward({input, simd}, {simd, kernels, output, bias, epilogue});
  });
}

void depthwise_input_grad(const Context& context, const InstructionSet& simd, const TiledMap& map,
                          const View& output_grad, const View& weight, const View& input_grad) {
  with_microkernels(simd, output_grad.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    Depthwise<T>(context, simd, kernels, map, input_grad.shape[1], weight)
        .input_grad({output_grad, simd}, {input_grad, simd});
  });
}

void depthwise_weight_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& input,
                           const View& output_grad, const View& weight_grad) {
  with_microkernels(simd, input.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    Depthwise<T>(context, simd, kernels, map, input.shape[1], weight_grad)
        .weight_grad({input, simd}, {output_grad, simd});
  });
}

}  // namespace tapconv::cpu
