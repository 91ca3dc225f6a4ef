// Sites as kernels read them, and the lines of cells that a stencil reads.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

template <class Index>
__device__ detail::Site locate(const detail::Grid& grid, const Index* coords, std::int64_t row) {
  if (sizeof(Index) != 4 || grid.dimensions != 3 || reinterpret_cast<std::uintptr_t>(coords) % sizeof(int4) != 0) {
    return grid.locate(coords + row * (1 + grid.dimensions));
  }
  // The usual case takes one load, not four.
  const int4 vector = __ldg(reinterpret_cast<const int4*>(coords) + row);
  const int values[4] = {vector.x, vector.y, vector.z, vector.w};
  return detail::Grid{3, grid.extent, grid.samples}.locate(values);
}

struct DeviceSites {
  const int* coords = nullptr;
  int count = 0;
  detail::Grid grid;
  const int* used_rows = nullptr;

  DeviceSites() = default;
  explicit DeviceSites(const detail::SiteSet& sites)
      : coords(sites.coords.as<int>()),
        count(static_cast<int>(sites.coords.shape[0])),
        grid(sites.grid),
        used_rows(sites.used_rows) {}

  /// `count` without any padding.
  [[nodiscard]] __device__ int used() const { return used_rows != nullptr ? __ldg(used_rows) : count; }

  /// A row that does not exist lies outside the grid.
  __device__ detail::Site operator[](std::int64_t row) const {
    return row < 0 || row >= count ? detail::Site{} : locate(grid, coords, row);
  }
};

/// The first place from `first` to `end` whose value is at least `wanted`, or `end`. The values ascend.
template <class T>
__device__ int lower_bound(const T* values, int first, int end, T wanted) {
  while (first < end) {
    const int middle = first + (end - first) / 2;
    if (values[middle] < wanted) {
      first = middle + 1;
    } else {
      end = middle;
    }
  }
  return first;
}

/// A stencil's taps come in lines along the last axis. Calls `visit(cell, x, y)` for each in turn, with the first cell
/// of the line of `grid` that it reads from `site`, or with -1, and with its position on the two axes before.
template <class Visit>
__device__ void for_each_line(const detail::Stencil& stencil, const detail::Grid& grid, const detail::Site& site,
                              Visit visit) {
  // Moves from a cell's number on the axes so far to its number on one more.
  const auto step = [&](std::int64_t cell, int axis, int index) -> std::int64_t {
    const int position = stencil.source(axis, site.position[axis], index);
    return cell >= 0 && lies_within(position, grid.extent[axis]) ? (cell + position) * grid.extent[axis + 1] : -1;
  };
  const std::int64_t sample = site.sample < grid.samples ? std::int64_t{site.sample} * grid.extent[0] : -1;
#pragma unroll 1
  for (int i = 0; i < stencil.size[0]; ++i) {
    const std::int64_t volume = step(sample, 0, i);
#pragma unroll 1
    for (int j = 0; j < stencil.size[1]; ++j) {
      const std::int64_t plane = step(volume, 1, j);
#pragma unroll 1
      for (int k = 0; k < stencil.size[2]; ++k) {
        visit(step(plane, 2, k), stencil.source(1, site.position[1], j), stencil.source(2, site.position[2], k));
      }
    }
  }
}

}  // namespace tapconv::cuda
