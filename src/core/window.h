// The map of a dense convolution, which is arithmetic: on each axis, `source = row * stride + start + tap * step`.
//
// An input gradient has the same form if its cells are taken in phases, one for each remainder by the layer's stride.
// Each phase has its own few taps, so no zeros are multiplied.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "core/dense_call.h"
#include "core/divisor.h"

namespace tapconv::detail {

struct Window {
  static constexpr int kMostPhases = 8;

  struct Axis {
    Divisor rows;
    int stride = 1, step = 1;
    int source_extent = 1, source_pitch = 0;  ///< Pitches are in cells.
    int spacing = 1;                          ///< The distance between the results of one phase.
    int result_extent = 1, result_pitch = 0;
    int tap_pitch = 0;  ///< How far a tap moves in the layer's kernel.
    int guard = 1;      ///< A power of two above every `tap * step`.
    int shift = 0;      ///< Where the axis has its field in a key.

    /// The distance to an edge, clamped to the range that a tap can cross.
    [[nodiscard]] constexpr std::uint32_t field(int distance) const {
      distance = distance < 0 ? 0 : distance;
      return static_cast<std::uint32_t>(distance > guard ? guard : distance) << shift;
    }
  };

  struct Phase {
    std::array<Divisor, kDenseAxes> taps;
    int tap_count = 0;  ///< The product of `taps`, or zero.
    int first_tap = 0;  ///< Its index in the layer's kernel.
    DenseAxes start{};
    DenseAxes offset{};  ///< The position of the first result.
  };

  /// Whether a tap lies in the padding is one test for all axes. A tap's key has a field for each, and adding it sets
  /// that field's guard bit in a row's `low` if it is past the near edge, and in `high` if it is past the far one.
  struct Row {
    std::uint32_t source = 0, low = 0, high = 0;
  };
  struct Tap {
    std::uint32_t distance = 0, key = 0;
    int index = 0;  ///< The tap's index in the layer's kernel.
  };
  /// A result. Its cell is negative if there is none.
  struct Place {
    int sample, cell;
  };

  std::array<Axis, kDenseAxes> axes;
  std::array<Phase, kMostPhases> phases;
  Divisor phase_count;
  int rows = 0;  ///< How many results one phase has, in all samples.
  int source_cells = 0, result_cells = 0;
  std::uint32_t guards = 0;

  [[nodiscard]] constexpr Row row(const Phase& phase, int index) const {
    const bool exists = static_cast<unsigned>(index) < static_cast<unsigned>(rows);
    Row row{0, guards, guards};
    for (int i = kDenseAxes - 1; i >= 0; --i) {
      const Axis& axis = axes[i];
      const int first = axis.rows.take(index) * axis.stride + phase.start[i];
      row.source += static_cast<std::uint32_t>(first) * axis.source_pitch;
      row.low -= axis.field(-first);
      row.high -= axis.field(axis.source_extent - first);
    }
    row.source += static_cast<std::uint32_t>(index) * source_cells;
    row.low = exists ? row.low : 0;
    return row;
  }

  [[nodiscard]] constexpr Tap tap(const Phase& phase, int index) const {
    Tap tap{0, 0, phase.first_tap};
    for (int i = kDenseAxes - 1; i >= 0; --i) {
      const int along = i == 0 ? index : phase.taps[i].take(index);
      const std::uint32_t reach = along * axes[i].step;
      tap.distance += reach * axes[i].source_pitch;
      tap.key += reach << axes[i].shift;
      tap.index += along * axes[i].tap_pitch;
    }
    return tap;
  }

  /// The cell that a row reads, counted through all samples, or -1.
  [[nodiscard]] constexpr int source(const Row& row, const Tap& tap) const {
    return ((~(row.low + tap.key) | (row.high + tap.key)) & guards) == 0 ? static_cast<int>(row.source + tap.distance)
                                                                         : -1;
  }

  [[nodiscard]] constexpr Place result(const Phase& phase, int index) const {
    bool exists = static_cast<unsigned>(index) < static_cast<unsigned>(rows);
    int cell = 0;
    for (int i = kDenseAxes - 1; i >= 0; --i) {
      const int position = axes[i].rows.take(index) * axes[i].spacing + phase.offset[i];
      exists &= position < axes[i].result_extent;
      cell += position * axes[i].result_pitch;
    }
    return {index, exists ? cell : -1};
  }
};

/// The forward pass's window, from the output's cells to the input's. It has one phase.
Window forward_window(const DenseShape& shape);
/// The input gradient's windows, from the input's cells to the output's. Their phases together cover every cell once.
std::vector<Window> adjoint_windows(const DenseShape& shape);

}  // namespace tapconv::detail
