// Finds the lowest row at a cell.
//
// Cells are hashed in bricks of 2 x 4 x 4 along the last three axes. A brick's entry says which of its cells are
// occupied and where their rows start, so a few probes answer for all of a kernel's taps, and absent ones cost nothing
// more.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/maps/lines.cuh"
#include "cuda/ptx/copy.cuh"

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
  [[nodiscard]] __device__ unsigned after(unsigned at) const { return min(at - 1, capacity - 1); }

  /// Probes for several bricks at once. One without sites is found wholly vacant, and so is any number with its top bit
  /// set. The index must be complete.
  template <std::size_t kCount>
  [[nodiscard]] __device__ std::array<Occupancy, kCount> find(
      const std::array<unsigned long long, kCount>& bricks) const {
    const IndexEntry* table = ptx::keep(entries);
    int found[kCount][4];  // The entries that the probes read, as words.
    unsigned at[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      at[i] = home(bricks[i]);
      ptx::load_global(found[i], table + at[i], static_cast<long long>(bricks[i]) >= 0, -1);
    }
    for (bool searching = true; searching;) {
      searching = false;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const bool taken = (found[i][1] >= 0) & ((found[i][0] != static_cast<int>(bricks[i])) |
                                                 (found[i][1] != static_cast<int>(bricks[i] >> 32)));
        at[i] = after(at[i]);
        ptx::reload_global(found[i], table + at[i], taken);
        searching |= taken;
      }
    }
    std::array<Occupancy, kCount> cells;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      cells[i] = {static_cast<unsigned>(found[i][2]), static_cast<unsigned>(found[i][3])};
    return cells;
  }

  /// Where the lowest row is kept for a site that is in the index.
  [[nodiscard]] __device__ unsigned* lowest(const detail::Site& site) const {
    const int bit = bit_of(site.position);
    return rows + find<1>({brick_of(site.cell, bit)})[0].place(bit);
  }
};

/// The indexes of one or two sets of sites, built together unless a set has kept its own. They last as long as the
/// queue. Rows outside the grid are left out.
std::array<SiteIndex, 2> index_sites(Queue& queue, const detail::SiteSet& first,
                                     const detail::SiteSet* second = nullptr);

}  // namespace tapconv::cuda
