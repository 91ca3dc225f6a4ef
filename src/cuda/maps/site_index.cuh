// Finds the lowest row at a cell.
//
// Cells are hashed in strips of 32 along the last axis. A strip's entry says which of its cells are occupied and where
// their rows start, so the taps of one line of a kernel usually cost one probe together, and absent ones nothing more.
#pragma once

#include <cstdint>

#include "core/geometry.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

/// Every field starts as all ones, so that one fill clears an index.
struct alignas(16) IndexEntry {
  static constexpr unsigned long long kFree = ~0ULL;

  unsigned long long strip;
  unsigned vacant;  ///< A bit for each cell without a row.
  unsigned first;   ///< Where in `SiteIndex::rows` the occupied cells start.

  [[nodiscard]] __device__ bool has(std::int64_t cell) const { return (vacant >> (cell & 31) & 1) == 0; }
  [[nodiscard]] __device__ unsigned place(std::int64_t cell) const {
    return first + __popc(~vacant & ((1U << (cell & 31)) - 1));
  }
};

struct SiteIndex {
  const int* coords;
  int count;
  detail::Grid grid;
  IndexEntry* entries;  ///< Open addressing, at most half full.
  unsigned capacity;
  unsigned* rows;

  [[nodiscard]] __device__ detail::Site site(std::int64_t row) const {
    return row >= 0 && row < count ? grid.locate(coords + row * (1 + grid.dimensions)) : detail::Site{};
  }

  [[nodiscard]] __device__ unsigned home(unsigned long long strip) const {
    constexpr unsigned long long kGolden = 0x9e3779b97f4a7c15;
    strip *= kGolden;
    return __umulhi((strip ^ strip >> 32) * kGolden >> 32, capacity);
  }
  [[nodiscard]] __device__ unsigned after(unsigned at) const { return at + 1 == capacity ? 0 : at + 1; }

  /// The entry of the cell's strip, which is wholly vacant if the strip has no site.
  [[nodiscard]] __device__ IndexEntry find(std::int64_t cell) const {
    const unsigned long long strip = cell >> 5;
    for (unsigned at = home(strip);; at = after(at)) {
      const IndexEntry entry = entries[at];
      if (entry.strip == strip || entry.strip == IndexEntry::kFree) return entry;
    }
  }

  /// Calls `visit(tap, row)` for every tap in turn, with a pointer to the row that it finds or with null.
  template <class Visit>
  __device__ void for_each_tap(const detail::Stencil& stencil, const detail::Site& site, Visit visit) const {
    // Moves from a cell's number on the axes so far to its number on one more; -1 stays -1.
    const auto step = [&](std::int64_t cell, int axis, int index) -> std::int64_t {
      const int position = site.position[axis] + stencil.offset(axis, index);
      return cell >= 0 && position >= 0 && position < grid.extent[axis] ? cell * grid.extent[axis] + position : -1;
    };
    IndexEntry entry{};
    std::int64_t strip = -1;
    int tap = 0;
    for (int i = 0; i < stencil.size[0]; ++i) {
      for (int j = 0; j < stencil.size[1]; ++j) {
        for (int k = 0; k < stencil.size[2]; ++k) {
          const std::int64_t line = step(step(step(site.sample, 0, i), 1, j), 2, k);
          for (int l = 0; l < stencil.size[3]; ++l) {
            const std::int64_t cell = step(line, 3, l);
            if (cell >= 0 && cell >> 5 != strip) {
              strip = cell >> 5;
              entry = find(cell);
            }
            visit(tap++, cell >= 0 && entry.has(cell) ? rows + entry.place(cell) : nullptr);
          }
        }
      }
    }
  }
};

/// The index lives in the queue's scratch memory. Rows outside the grid are left out.
SiteIndex build_index(Queue& queue, const View& coords, const detail::Grid& grid);

}  // namespace tapconv::cuda
