// Patches let channelwise work, which does little with each row, read it from memory once and not once for each tap.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/maps/map.h"

namespace tapconv::cuda {

/// One run of a table, told again in terms of the distinct rows that it names.
struct Patch {
  static constexpr int kMostTaps = 27;
  /// A run on a surface names about 410 rows, and one in a solid about 600.
  static constexpr int kMostRows = 640;
  static constexpr int kMaskSlots = 16;

  /// What a block keeps in shared memory. It has the run's slots in an order of its own, sorted by their taps.
  struct alignas(16) Index {
    std::array<std::uint32_t, kRunSlots / kMaskSlots> masks;
    std::array<int, kRunSlots> outputs;
    /// One more than the place in `rows`, or zero.
    std::array<std::array<std::uint16_t, kRunSlots>, kMostTaps> places;
  };

  Index index;
  std::array<int, kMostRows> rows;  ///< Padded with -1.
  int count;                        ///< Of the rows. If above `kMostRows`, nothing else is set.
};

/// Writes a patch for each run of a table of at most `Patch::kMostTaps` taps.
void make_patches(const Queue& queue, const Table& table, Patch* patches);

}  // namespace tapconv::cuda
