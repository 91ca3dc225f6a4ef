// Maps as the GPU stores them.
//
// Rows are dealt into slots, in an order that puts rows with the same taps side by side. 64 slots make a slab, which
// has one mask: the taps that any of its rows has.
//
// An input gradient reads the table of the opposite direction. That is the exact adjoint except for repeats: rows
// whose site also belongs to a lower row. Nothing reads a repeat, so it must get no gradient, and repeats have slabs of
// their own to make that easy; but it does read, so the gradient must also visit the repeats of each row it finds.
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

struct Patch;

struct Table {
  const int* inputs = nullptr;           ///< [taps, slots]: the row to read, or -1.
  const int* outputs = nullptr;          ///< [slots]: the slot's own row, or -1.
  const std::uint32_t* masks = nullptr;  ///< [words, slabs]: one bit a tap. If null, every slab has every tap.
  const Patch* patches = nullptr;        ///< Only in a channelwise map of few taps.
  const int* patch_ranking = nullptr;    ///< Those by falling cost, if they are few.
  int taps = 0;
  int slots = 0;        ///< A whole number of runs; zero without rows.
  bool packed = false;  ///< Whether `outputs` is [taps, slots] too. Slabs then hold only the taps in their masks.
  /// Whether each split of a sum has its own taps and its own order of the rows. `outputs` is then [splits, slots], and
  /// `masks` has a word for each split.
  bool regrouped = false;

  [[nodiscard]] constexpr int slabs() const { return slots / kSlabRows; }
  [[nodiscard]] constexpr int words() const { return (taps + 31) / 32; }
  [[nodiscard]] constexpr const int* at(int tap, int slot) const { return inputs + std::int64_t{tap} * slots + slot; }
  [[nodiscard]] constexpr std::uint32_t mask(int word, int slab) const {
    if (masks != nullptr) return masks[std::int64_t{word} * slabs() + slab];
    return taps - 32 * word >= 32 ? ~0U : (1U << (taps - 32 * word)) - 1;
  }
  /// The slab's mask, shifted to start at a tap.
  [[nodiscard]] constexpr std::uint32_t mask_from(int tap, int slab) const {
    const int word = tap >> 5;
    const std::uint64_t high = word + 1 < words() ? mask(word + 1, slab) : 0;
    return static_cast<std::uint32_t>((high << 32 | mask(word, slab)) >> (tap & 31));
  }
};

/// What turns the opposite direction's table into an adjoint.
struct Repeats {
  struct alignas(8) Span {
    int first, count;
  };

  /// [slabs]: -1 if the slab holds repeats, else the most repeats that any row it names has.
  const int* depths = nullptr;
  /// For each row that the table can name, where its repeats are in `rows`. Read it only where a depth is positive.
  const Span* spans = nullptr;
  const int* rows = nullptr;
  /// In a submanifold map the centre tap, which joins every row to itself alone, repeat or not. Else -1.
  int own_tap = -1;

  /// Which taps of a mask word a slab of this depth reads on a pass: pass 0 for the rows that the table names, and one
  /// more for each of their repeats.
  [[nodiscard]] constexpr std::uint32_t taps(int word, int depth, int pass) const {
    const std::uint32_t own = own_tap >> 5 == word ? 1U << (own_tap & 31) : 0;
    return (pass == 0 ? own : 0) | (pass <= depth ? ~own : 0);
  }

  /// The row's repeat number `index`, in ascending order, or -1.
  [[nodiscard]] constexpr int of(int row, int index) const {
    // Both reads always happen, so that a GPU can overlap those of many rows.
    const Span span = spans[row < 0 ? 0 : row];
    const bool present = row >= 0 && index < span.count;
    const int repeat = rows[present ? span.first + index : 0];
    return present ? repeat : -1;
  }
};

/// For each input row, the output rows that read it.
struct Adjoint {
  Table table;
  Repeats repeats;
  /// A submanifold map is its own opposite with the taps in reverse order.
  bool mirrored = false;

  /// The convolution's tap that a tap of `table` stands for.
  [[nodiscard]] constexpr int forward_tap(int tap) const { return mirrored ? table.taps - 1 - tap : tap; }

  /// Calls `visit(forward tap, output row)` for each reader of the input row `table.outputs[slot]`, in a fixed order.
  template <class Visit>
  constexpr void for_each_reader(int slot, Visit visit) const {
    const int depth = repeats.depths[slot / kSlabRows];
    for (int tap = 0; tap < table.taps; ++tap) {
      const int row = *table.at(tap, slot);
      if (row < 0 || (depth < 0 && tap != repeats.own_tap)) continue;
      visit(forward_tap(tap), row);
      if (depth <= 0 || tap == repeats.own_tap) continue;
      const Repeats::Span span = repeats.spans[row];
      for (int i = 0; i < span.count; ++i) visit(forward_tap(tap), repeats.rows[span.first + i]);
    }
  }
};

struct DeviceMap : detail::MapData {
  Table table;
  Adjoint adjoint;             ///< Only if `reversible`.
  Repeats transposed_repeats;  ///< With `table`, the adjoint of the transposed map.
  Buffer memory;
};

inline const DeviceMap& device_map(const detail::MapData& map) { return static_cast<const DeviceMap&>(map); }

detail::SiteSurvey survey(Queue& queue, const View& coords, const detail::Grid& grid);
Array reached_sites(Queue& queue, const detail::SiteSet& input, const detail::Grid& output_grid,
                    const detail::Stencil& stencil);
std::shared_ptr<const DeviceMap> submanifold_map(Queue& queue, const detail::SiteSet& sites,
                                                 const detail::Stencil& stencil, const MapOptions& options);
std::shared_ptr<const DeviceMap> conv_map(Queue& queue, const detail::SiteSet& input, const detail::SiteSet& output,
                                          const detail::Stencil& stencil, const MapOptions& options);
std::shared_ptr<const DeviceMap> transpose(const DeviceMap& map);
std::int64_t count_pairs(Queue& queue, const Table& table);

}  // namespace tapconv::cuda
