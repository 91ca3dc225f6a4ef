// Grids and kernels as plain values that the CPU and the GPU both read.
// Both always have four axes: fewer dimensions take the last ones, and the rest have extent 1.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>

#include "tapconv/sites.h"

namespace tapconv::detail {

template <class T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}
template <class T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

using Axes = std::array<std::int32_t, kMaxDimensions>;

/// A row's place in its grid. `cell` numbers all samples' cells in lexicographic order, and is -1 outside the grid.
struct Site {
  std::int64_t cell = -1;
  Axes position{};
  std::int32_t sample = -1;
};

struct Grid {
  int dimensions = 0;
  Axes extent{1, 1, 1, 1};
  std::int64_t samples = 0;  ///< Sample indices lie below this, which keeps every cell below `kMaxCells`.

  [[nodiscard]] constexpr std::int64_t cells() const { return samples * extent[0] * extent[1] * extent[2] * extent[3]; }

  /// Reads one row of coordinates.
  template <class Index>
  [[nodiscard]] constexpr Site locate(const Index* coords) const {
    if (coords[0] < 0 || coords[0] >= samples) return {};
    Site site{coords[0], {}, static_cast<std::int32_t>(coords[0])};
    for (int axis = 0; axis < kMaxDimensions; ++axis) {
      const int column = axis + 1 - (kMaxDimensions - dimensions);
      const Index value = column > 0 ? coords[column] : 0;
      if (value < 0 || value >= extent[axis]) return {};
      site.position[axis] = static_cast<std::int32_t>(value);
      site.cell = site.cell * extent[axis] + value;
    }
    return site;
  }

  /// Writes the row of coordinates that lies in `cell`.
  constexpr void write_coords(std::int64_t cell, std::int32_t* coords) const {
    for (int axis = kMaxDimensions - 1; axis >= 0; --axis) {
      const int column = axis + 1 - (kMaxDimensions - dimensions);
      if (column <= 0) break;
      coords[column] = static_cast<std::int32_t>(cell % extent[axis]);
      cell /= extent[axis];
    }
    coords[0] = static_cast<std::int32_t>(cell);
  }
};

/// A checked `Geometry`, on four axes. Validation keeps the sums below within an int, for any position in its grid.
struct Stencil {
  Axes size{1, 1, 1, 1};
  Axes dilation{1, 1, 1, 1};
  Axes stride{1, 1, 1, 1};
  Axes padding{0, 0, 0, 0};
  bool transposed = false;

  [[nodiscard]] constexpr int taps() const { return size[0] * size[1] * size[2] * size[3]; }
  /// The input position that an output `position` reads through the tap with this index on `axis`. It is negative if
  /// there is none, and may lie beyond the grid.
  [[nodiscard]] constexpr int source(int axis, int position, int index) const {
    const int shift = index * dilation[axis] - padding[axis];
    if (!transposed) return position * stride[axis] + shift;
    const int scaled = position - shift;
    // Division is slow on a GPU, so the common strides avoid it.
    if (const int halving = stride[axis] - 1; halving <= 1) return (scaled & halving) == 0 ? scaled >> halving : -1;
    return scaled >= 0 && scaled % stride[axis] == 0 ? scaled / stride[axis] : -1;
  }
  /// The most taps through which one output position has a `source`.
  [[nodiscard]] constexpr int most_sources() const {
    int count = 1;
    for (int axis = 0; axis < kMaxDimensions; ++axis) {
      const int period = stride[axis] / std::gcd(stride[axis], dilation[axis]);
      count *= transposed ? ceil_div(size[axis], period) : size[axis];
    }
    return count;
  }
  /// The stencil of the same pairs, with inputs and outputs exchanged.
  [[nodiscard]] constexpr Stencil reversed() const { return {size, dilation, stride, padding, !transposed}; }
  /// The kernel's extents without the axes that were added.
  [[nodiscard]] Shape shape(int dimensions) const {
    std::array<std::int64_t, kMaxDimensions> wide{size[0], size[1], size[2], size[3]};
    return Shape(std::span(wide).last(dimensions));
  }
};

}  // namespace tapconv::detail
