// Finds the lowest row at a cell.
//
// Cells are hashed in bricks of 2 x 4 x 4 along the last three axes. A brick's entry says which of its cells are
// occupied and where their rows start, so a few probes answer for all of a kernel's taps, and absent ones cost nothing
// more.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cuda/maps/lines.cuh"

namespace tapconv::cuda {

/// Which cells of a brick have rows, and where those are.
struct Occupancy {
  unsigned vacant = ~0U;  ///< A bit for each cell without a row.
  unsigned first = ~0U;   ///< Where in `SiteIndex::rows` the occupied cells start.

  [[nodiscard]] __device__ bool has(int bit) const { return (vacant >> bit & 1) == 0; }
  [[nodiscard]] __device__ unsigned place(int bit) const { return first + __popc(~vacant & ((1U << bit) - 1)); }
};

struct alignas(16) IndexEntry {
  static constexpr unsigned long long kFree = ~0ULL;

  unsigned long long brick = kFree;  ///< The number of its first cell.
  Occupancy cells;
};

/// A brick's extent on an axis after the first, less one.
__device__ constexpr int brick_mask(int axis) { return axis == 1 ? 1 : 3; }
/// What a position on that axis adds to a cell's bit in its brick.
__device__ constexpr int bit_share(int axis, int position) { return (position & brick_mask(axis)) << 2 * (3 - axis); }

struct SiteIndex {
  DeviceSites sites;
  IndexEntry* entries = nullptr;  ///< Open addressing, at most half full.
  unsigned capacity = 0;
  unsigned* rows = nullptr;
  int* repeat_count = nullptr;  ///< How many rows share their site with a lower one.

  __device__ static int bit_of(const detail::Axes& position) {
    return bit_share(1, position[1]) | bit_share(2, position[2]) | bit_share(3, position[3]);
  }
  /// The brick of the cell with this number and this bit.
  [[nodiscard]] __device__ unsigned long long brick_of(std::int64_t cell, int bit) const {
    return cell - ((bit >> 4) * std::int64_t{sites.grid.extent[2]} + (bit >> 2 & 3)) * sites.grid.extent[3] - (bit & 3);
  }

  [[nodiscard]] __device__ unsigned home(unsigned long long brick) const {
    unsigned hash = static_cast<unsigned>(brick) * 0x9e3779b1U + static_cast<unsigned>(brick >> 32) * 0xc2b2ae35U;
    hash = (hash ^ hash >> 15) * 0x85ebca6bU;
    return __umulhi(hash, capacity);
  }
  [[nodiscard]] __device__ unsigned after(unsigned at) const { return at + 1 == capacity ? 0 : at + 1; }

  /// Probes for several bricks at once. One without sites is found wholly vacant, and so is `kFree`.
  template <std::size_t kCount>
  [[nodiscard]] __device__ std::array<Occupancy, kCount> find(
      const std::array<unsigned long long, kCount>& bricks) const {
    std::array<IndexEntry, kCount> found;
    std::array<unsigned, kCount> at;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      at[i] = home(bricks[i]);
      if (bricks[i] != IndexEntry::kFree) found[i] = entries[at[i]];
    }
    for (bool searching = true; searching;) {
      searching = false;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (found[i].brick == bricks[i] || found[i].brick == IndexEntry::kFree) continue;
        at[i] = after(at[i]);
        found[i] = entries[at[i]];
        searching = true;
      }
    }
    std::array<Occupancy, kCount> cells;
#pragma unroll
    for (int i = 0; i < kCount; ++i) cells[i] = found[i].cells;
    return cells;
  }

  /// Where the lowest row is kept for a site that is in the index.
  [[nodiscard]] __device__ unsigned* lowest(const detail::Site& site) const {
    const int bit = bit_of(site.position);
    return rows + find<1>({brick_of(site.cell, bit)})[0].place(bit);
  }

  /// Calls `visit(tap, found, row)` for every tap of an output site in turn. The row is -1 unless found.
  /// Probes are the cost of a large kernel, so it looks for a tap only if `possible(tap)`.
  template <class Possible, class Visit>
  __device__ void for_each_tap(const detail::Stencil& stencil, const detail::Site& site, Possible possible,
                               Visit visit) const {
    if (stencil.is_compact()) return for_each_near_tap(stencil, site, visit);
    int tap = 0;
    for_each_line(stencil, sites.grid, site, [&](std::int64_t line, int x, int y) {
      const int line_bit = bit_share(1, x) | bit_share(2, y);
      Occupancy cells;
      int held = -1;
      for (int index = 0; index < stencil.size[3]; ++index) {
        const int position = stencil.source(3, site.position[3], index);
        const bool inside = possible(tap) && line >= 0 && lies_within(position, sites.grid.extent[3]);
        const int bit = line_bit | bit_share(3, position);
        if (inside && (position | brick_mask(3)) != held) {
          held = position | brick_mask(3);
          cells = find<1>({brick_of(line + position, bit)})[0];
        }
        const bool found = inside && cells.has(bit);
        visit(tap++, found, found ? static_cast<int>(__ldg(rows + cells.place(bit))) : -1);
      }
    });
  }

 private:
  /// What a compact kernel reads along one axis, which lies in two bricks at most.
  struct Reach {
    int start = INT32_MAX;             ///< Of the nearer brick.
    unsigned inside = 0, farther = 0;  ///< A bit for each tap.
    int shares[3];

    __device__ Reach(const detail::Stencil& stencil, int axis, int position, int extent) {
      int sources[3];
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        sources[i] = stencil.source(axis, position, i);
        shares[i] = bit_share(axis, sources[i]);
        if (i >= stencil.size[axis] || !lies_within(sources[i], extent)) continue;
        inside |= 1 << i;
        start = min(start, sources[i] & ~brick_mask(axis));
      }
#pragma unroll
      for (int i = 0; i < 3; ++i) farther |= (sources[i] & ~brick_mask(axis)) != start ? inside & 1 << i : 0;
    }
  };

  /// All probes, and then the loads of nine rows, are in flight together.
  template <class Visit>
  __device__ void for_each_near_tap(const detail::Stencil& stencil, const detail::Site& site, Visit visit) const {
    const detail::Axes& extent = sites.grid.extent;
    const Reach x(stencil, 1, site.position[1], extent[1]);
    const Reach y(stencil, 2, site.position[2], extent[2]);
    const Reach z(stencil, 3, site.position[3], extent[3]);
    const int volume = stencil.source(0, site.position[0], 0);
    const bool any = site.sample >= 0 && site.sample < sites.grid.samples && lies_within(volume, extent[0]) &&
                     x.inside != 0 && y.inside != 0 && z.inside != 0;
    const auto line = static_cast<unsigned long long>(extent[3]);
    const unsigned long long plane = line * extent[2];
    const unsigned long long corner =
        ((static_cast<unsigned long long>(site.sample) * extent[0] + volume) * extent[1] + x.start) * plane +
        y.start * line + z.start;
    const auto layer = [&](bool wanted, unsigned long long first) {
      const auto brick = [&](bool also, unsigned long long offset) {
        return wanted && also ? first + offset : IndexEntry::kFree;
      };
      return find<4>({brick(true, 0), brick(z.farther != 0, 4), brick(y.farther != 0, 4 * line),
                      brick(y.farther != 0 && z.farther != 0, 4 * line + 4)});
    };
    const auto near = layer(any, corner);
    const auto far = layer(any && x.farther != 0, corner + 2 * plane);

    const auto pick = [](unsigned second, Occupancy a, Occupancy b) {
      return Occupancy{second & 1 ? b.vacant : a.vacant, second & 1 ? b.first : a.first};
    };
    int tap = 0;
#pragma unroll 1
    for (int i = 0; i < stencil.size[1]; ++i) {
      const auto brick = [&](int which) { return pick(x.farther >> i, near[which], far[which]); };
      const int share = i == 0 ? x.shares[0] : i == 1 ? x.shares[1] : x.shares[2];
      bool found[9];
      int named[9];
#pragma unroll
      for (int n = 0; n < 9; ++n) {
        const int j = n / 3;
        const int k = n % 3;
        const Occupancy cells =
            pick(z.farther >> k, pick(y.farther >> j, brick(0), brick(2)), pick(y.farther >> j, brick(1), brick(3)));
        const int bit = share | y.shares[j] | z.shares[k];
        found[n] = (x.inside >> i & y.inside >> j & z.inside >> k & 1) != 0 && cells.has(bit);
        named[n] = found[n] ? static_cast<int>(__ldg(rows + cells.place(bit))) : -1;
      }
#pragma unroll
      for (int n = 0; n < 9; ++n) {
        if (n / 3 < stencil.size[2] && n % 3 < stencil.size[3]) visit(tap++, found[n], named[n]);
      }
    }
  }
};

/// Builds one or two indexes, whose `sites` are set, in the queue's scratch memory. Rows outside the grid are left out.
void build_indexes(Queue& queue, std::span<SiteIndex> indexes);

}  // namespace tapconv::cuda
