// The innermost loops, which simd.cpp provides once per instruction set.
//
// Only plain data belongs here. An inline function that simd.cpp used would be compiled with AVX-512, and the linker
// could hand that copy to callers on every machine.
#pragma once

#include <cstdint>

namespace tapconv::detail {
struct Activator;
}

namespace tapconv::cpu {

/// A batch of one tap's pairs, as the microkernels read it: pair `i` joins `sources[i]` to slot `slots[i]`.
template <class T>
struct Batch {
  const T* const* sources;  ///< Each points to `depth` channels of a row.
  const std::uint8_t* slots;
  int count;
  int depth;
};

/// Rows of `columns` values, `stride` apart. `columns` is a multiple of the lane count, and `stride` no less.
template <class T>
struct Block {
  T* data;
  int columns;
  std::int64_t stride;
};

/// Rows that lie `stride` apart.
template <class T>
struct Rows {
  T* data;
  std::int64_t stride;
};

/// Staged cells of a dense array. A step is a channel and tap, and its vector `v` is at `offsets[step] + starts[v]`.
template <class T>
struct Window {
  const T* values;
  const std::int32_t* offsets;
  int steps;
  const std::int32_t* starts;
  int vectors;
};

/// Result cells of a channels-last pass that have the same taps inside the source. A cell's tap reads the channels that
/// begin at the sum of their `source` offsets.
struct Region {
  struct Cell {
    std::int64_t source, result;
  };
  struct Tap {
    std::int64_t source, index;
  };

  const Cell* cells;
  int cell_count;
  const Tap* taps;
  int tap_count;
};

/// The channels that are multiplied at once in each cell of a region.
template <class T>
struct Sweep {
  const T* source;
  int depth;
  Rows<const T> weights;  ///< A row of [depth, columns] for each of the kernel's taps.
  int columns;            ///< A multiple of the lane count, and at most the panel width.
  const T* initial;       ///< If given, it replaces each cell's old results.
  T* result;
};

template <class T>
struct Microkernels {
  int lanes;        ///< Values per vector.
  int panel_width;  ///< Columns that are summed in registers together.

  /// tile[slot, :] += source * weights, for each pair in turn. A slot may recur.
  /// `weights` is [depth, tile.columns], stored as one row-major panel after another; the last may be narrower.
  void (*multiply)(const Batch<T>& batch, const T* weights, const Block<T>& tile);

  /// sums[channel, :] += source[channel] * tile[slot, :], over all pairs. Both blocks have the same columns.
  void (*correlate)(const Batch<T>& batch, const Block<T>& tile, const Block<T>& sums);

  // The next two kernels are depthwise: they take each channel alone, and touch no padding. The tile's rows lie
  // `stride` apart.

  /// tile[slot, channel] += source[channel] * weights[channel], for each pair in turn. A slot may recur.
  void (*multiply_channels)(const Batch<T>& batch, const T* weights, T* tile, std::int64_t stride);

  /// sums[channel] += source[channel] * tile[slot, channel], over all pairs.
  void (*correlate_channels)(const Batch<T>& batch, T* sums, const T* tile, std::int64_t stride);

  /// The vectorised part of `apply_epilogue`: all of it but the activations that call the maths library.
  void (*epilogue)(const T* sums, const T* bias, const T* residual, const detail::Activator& activator, int count,
                   T* results);

  // The next two kernels are for dense layers. Their vectors run across cells, so they serve any number of `rows`,
  // which are result channels.

  /// sums[row, v] += weights[row, step] * window[step, v], over all steps. If given, `initial[row]` replaces the old
  /// sums.
  void (*slide)(const Window<T>& window, int rows, Rows<const T> weights, const T* initial, Rows<T> sums);

  /// sums[row, step] += grads[row, v] * window[step, v], over all vectors and lanes. Where the bytes of `mask`, which
  /// is laid out like a row of `grads`, are clear rather than set, the window counts as zero.
  void (*correlate_window)(const Window<T>& window, const std::uint8_t* mask, int rows, Rows<T> grads, Rows<T> sums);

  // The next two kernels are for channels-last dense layers. Their vectors run across result channels.

  /// result[cell, column] += source[cell, tap, channel] * weights[tap, channel, column], over all taps and channels.
  void (*sweep)(const Region& region, const Sweep<T>& operands);

  /// The depthwise form: result[cell, column] += source[cell, tap, column] * weights[tap, column], over all taps.
  void (*sweep_channels)(const Region& region, const Sweep<T>& operands);
};

/// Between a 16-bit format and float32. Narrowing rounds to nearest, ties to even.
struct Converter {
  void (*widen)(const std::uint16_t* from, std::int64_t count, float* to);
  void (*narrow)(const float* from, std::int64_t count, std::uint16_t* to);
};

struct InstructionSet {
  Microkernels<float> float32;
  Microkernels<double> float64;
  Converter float16;
  Converter bfloat16;
};

namespace baseline {
extern const InstructionSet kInstructionSet;
}
namespace avx2 {
extern const InstructionSet kInstructionSet;
}
namespace avx512 {
extern const InstructionSet kInstructionSet;
}

}  // namespace tapconv::cpu
