// Maps as the GPU stores them.
//
// Rows are dealt into slots, in an order that puts rows with the same taps side by side. 64 slots make a slab, which
// has one mask: the taps that any of its rows has. A row whose site also belongs to a lower row is a repeat. Repeats
// have slabs of their own, because no other row reads them and so their gradient is the centre tap's alone.
#pragma once

#include <cstdint>
#include <memory>

#include "core/backend.h"
#include "core/variants.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

using detail::kSlabRows;
/// Slots come in runs of this many, which every tile height divides.
inline constexpr int kRunSlots = 256;

/// What a matrix product needs of a map.
struct Table {
  const int* inputs = nullptr;           ///< [taps, slots]: the row to read, or -1.
  const int* outputs = nullptr;          ///< [slots]: the slot's own row, or -1.
  const std::uint32_t* masks = nullptr;  ///< [words, slabs]: one bit a tap. If null, every slab has every tap.
  int taps = 0;
  int slots = 0;

  [[nodiscard]] constexpr int slabs() const { return slots / kSlabRows; }
  [[nodiscard]] constexpr int words() const { return (taps + 31) / 32; }
  [[nodiscard]] constexpr const int* at(int tap, int slot) const { return inputs + std::int64_t{tap} * slots + slot; }
  [[nodiscard]] constexpr std::uint32_t mask(int word, int slab) const {
    if (masks != nullptr) return masks[std::int64_t{word} * slabs() + slab];
    return taps - 32 * word >= 32 ? ~0U : (1U << (taps - 32 * word)) - 1;
  }
};

/// Where the repeats are. Only the GPU knows how many there are.
struct Repeats {
  static constexpr std::uint32_t kFlag = 1U << 31;

  const int* count = nullptr;
  const std::uint8_t* in_slab = nullptr;  ///< [slabs]: whether the slab holds repeats.
  const int* rows = nullptr;              ///< [rows]: the last `count` are the repeats, by site and then ascending.
  const std::uint32_t* keys = nullptr;    ///< [rows]: beside each repeat, `kFlag` plus the lowest row at its site.
};

struct DeviceMap : detail::MapData {
  Table table;
  Repeats repeats;
  Buffer memory;
};

detail::SiteSurvey survey(Queue& queue, const View& coords, const detail::Grid& grid);
std::shared_ptr<const DeviceMap> submanifold_map(Queue& queue, const View& coords, const detail::Grid& grid,
                                                 const detail::Stencil& stencil);
std::int64_t count_pairs(Queue& queue, const Table& table);

}  // namespace tapconv::cuda
