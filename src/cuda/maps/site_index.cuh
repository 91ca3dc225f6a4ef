// Finds the lowest row at a cell.
//
// Cells are hashed in strips of 32 along the last axis. A strip's entry says which of its cells are occupied and where
// their rows start, so the taps of one line of a kernel usually cost one probe together, and absent ones nothing more.
#pragma once

#include <cstdint>
#include <span>

#include "cuda/maps/lines.cuh"

namespace tapconv::cuda {

/// Every field starts as all ones, so that one fill clears an index.
struct alignas(16) IndexEntry {
  static constexpr unsigned long long kFree = ~0ULL;

  unsigned long long strip = kFree;
  unsigned vacant = ~0U;  ///< A bit for each cell without a row.
  unsigned first = ~0U;   ///< Where in `SiteIndex::rows` the occupied cells start.

  [[nodiscard]] __device__ bool has(int position) const { return (vacant >> (position & 31) & 1) == 0; }
  [[nodiscard]] __device__ unsigned place(int position) const {
    return first + __popc(~vacant & ((1U << (position & 31)) - 1));
  }
};

struct SiteIndex {
  DeviceSites sites;
  IndexEntry* entries = nullptr;  ///< Open addressing, at most half full.
  unsigned capacity = 0;
  unsigned* rows = nullptr;
  int* repeat_count = nullptr;  ///< How many rows share their site with a lower one.

  /// A strip goes by the number of its first cell.
  __device__ static unsigned long long strip_of(const detail::Site& site) {
    return site.cell - (site.position[3] & 31);
  }

  [[nodiscard]] __device__ unsigned home(unsigned long long strip) const {
    unsigned hash = static_cast<unsigned>(strip) * 0x9e3779b1U + static_cast<unsigned>(strip >> 32) * 0xc2b2ae35U;
    hash = (hash ^ hash >> 15) * 0x85ebca6bU;
    return __umulhi(hash, capacity);
  }
  [[nodiscard]] __device__ unsigned after(unsigned at) const { return at + 1 == capacity ? 0 : at + 1; }

  /// A strip without sites is found wholly vacant.
  [[nodiscard]] __device__ IndexEntry find(unsigned long long strip) const {
    for (unsigned at = home(strip);; at = after(at)) {
      const IndexEntry entry = entries[at];
      if (entry.strip == strip || entry.strip == IndexEntry::kFree) return entry;
    }
  }

  /// Where the lowest row is kept for a site that is in the index.
  [[nodiscard]] __device__ unsigned* lowest(const detail::Site& site) const {
    return rows + find(strip_of(site)).place(site.position[3]);
  }

  /// Calls `visit(tap, row)` for every tap of an output site in turn, with a pointer to the row it finds or with null.
  /// Probes are the cost of a map, so a tap is looked for only if `possible(tap)`.
  template <class Possible, class Visit>
  __device__ void for_each_tap(const detail::Stencil& stencil, const detail::Site& site, Possible possible,
                               Visit visit) const {
    int tap = 0;
    for_each_line(stencil, sites.grid, site, [&](std::int64_t line) {
      IndexEntry entry;
      int strip = -1;
      for (int index = 0; index < stencil.size[3]; ++index) {
        const int position = stencil.source(3, site.position[3], index);
        const bool inside = possible(tap) && line >= 0 && lies_within(position, sites.grid.extent[3]);
        if (inside && (position & ~31) != strip) {
          strip = position & ~31;
          entry = find(line + strip);
        }
        visit(tap++, inside && entry.has(position) ? rows + entry.place(position) : nullptr);
      }
    });
  }
};

/// Builds one or two indexes, whose `sites` are set, in the queue's scratch memory. Rows outside the grid are left out.
void build_indexes(Queue& queue, std::span<SiteIndex> indexes);

}  // namespace tapconv::cuda
