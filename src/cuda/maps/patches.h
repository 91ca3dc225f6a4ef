// Patches let channelwise work, which does little with each row, read it from memory once and not once for each tap.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/maps/map.h"

namespace tapconv::cuda {

/// Consecutive slots of a table, with their inputs renumbered as places in a list of the distinct rows that they read.
struct Patch {
  static constexpr int kSlots = 128;
  static constexpr int kMostTaps = 28;
  /// A patch on a surface names about 240 rows, and one in a solid about 360.
  static constexpr int kMostRows = 448;
  static constexpr int kMaskSlots = 4;
  /// The most patches that are ranked by cost. With more, the blocks' shares even out anyway, and the patches are
  /// better taken in their own order, in which neighbours share rows.
  static constexpr int kMostRanked = 2048;

  struct alignas(16) Heading {
    int count;        ///< The number of the list's rows. Above `kMostRows`, kernels read the table instead.
    int has_repeats;  ///< Whether an adjoint must visit repeats, which also takes the table.
    std::int64_t number;
  };

  /// What a block needs to fetch the patch's rows.
  struct List {
    Heading heading;
    std::array<int, kSlots> outputs;
    std::array<int, kMostRows> rows;  ///< The first is -1, and so are any after the last.
  };

  /// What a block needs to use the fetched rows. The slots are in an order of the patch's own, which groups like taps.
  struct alignas(16) Index {
    std::array<std::uint32_t, kSlots / kMaskSlots> masks;
    /// Which mask each team takes. They are sorted by their number of taps, with the upper half reversed, which evens
    /// out the schedulers: warps 4 apart share one.
    std::array<std::uint8_t, kSlots / kMaskSlots> turns;
    std::array<int, kSlots> outputs;
    /// For each tap and slot, the row's place in `List::rows`. A first line of zeros stands for no tap.
    std::array<std::array<std::uint16_t, kSlots>, 1 + kMostTaps> places;
  };

  List list;
  Index index;
};

/// Writes the patches of a table of at most `Patch::kMostTaps` taps, and their `ranking` unless that is null.
void make_patches(Queue& queue, const Table& table, const int* depths, Patch* patches, int* ranking);

}  // namespace tapconv::cuda
