// Maps as the GPU stores them.
//
// Rows are dealt into slots, in an order that puts rows with the same taps side by side. 64 slots make a slab, which
// has one mask: the taps that any of its rows has.
//
// An input gradient reads the table of the opposite direction. That is the exact adjoint except for repeats: rows whose
// site also belongs to a lower row. No output reads a repeat, so it must get no gradient, and repeats have slabs of
// their own to make that easy. But a repeat does read inputs, so the gradient must also visit the repeats of each row
// that it finds, in further passes. A site with many repeats is a crowd. A crowd's rows are summed first, and the
// passes read that sum.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include "core/jobs.h"
#include "cuda/plan/variants.h"
#include "cuda/support/runtime.h"
#include "cuda/support/signal.h"

namespace tapconv::cuda {

using detail::kSlabRows;
/// Slots come in runs of this many, which every tile's `block_m` divides.
inline constexpr int kRunSlots = 256;

/// Repeats start on a slab of their own, which may leave up to a slab's slots free.
constexpr int runs_for(int rows) { return static_cast<int>((0U + rows + kSlabRows - 1 + kRunSlots - 1) / kRunSlots); }

struct Patch;

struct Table {
  const int* inputs = nullptr;           ///< [taps, slots]: the row to read, or -1.
  const int* outputs = nullptr;          ///< [slots]: the slot's own row, or -1.
  const std::uint32_t* masks = nullptr;  ///< [words, slabs]: one bit a tap. If null, every slab has every tap.
  const Patch* patches = nullptr;        ///< Only in a channelwise map of few taps.
  const int* patch_ranking = nullptr;    ///< The patches' numbers by falling cost, if they are few.
  int taps = 0;
  int slots = 0;        ///< A whole number of runs; zero without rows.
  bool packed = false;  ///< Whether `outputs` is [taps, slots] too. Slabs then hold only the taps in their masks.
  /// Whether each split of a sum has its own taps and its own order of the rows. `outputs` is then [splits, slots], and
  /// `masks` has a word for each split.
  bool regrouped = false;
  /// If set, how many rows are not padding. They fill the first `runs_for` runs, and the other runs are empty.
  const int* used_rows = nullptr;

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

/// The repeats of the rows that a table names. With them, the opposite direction's table is an exact adjoint.
struct Repeats {
  /// A crowd's sum must not be rounded to the rows' dtype, so it is stored as several terms that add up to it. There is
  /// room for a term for every this many repeats, and a crowd is any site that has room for two.
  static constexpr int kRowsPerTerm = 6;
  static constexpr int kSmallestCrowd = 2 * kRowsPerTerm;

  struct Span {
    int first, count;

    [[nodiscard]] constexpr bool is_crowd() const { return count >= kSmallestCrowd; }
    [[nodiscard]] constexpr int first_term() const { return first / kRowsPerTerm; }
    /// The extra passes that the site takes: one for each repeat or, in a crowd, for each term. Two terms give the
    /// precision, and more give the range that float16 lacks.
    [[nodiscard]] constexpr int passes() const {
      return is_crowd() ? std::min(count / kRowsPerTerm, kSmallestCrowd + count / 16384) : count;
    }
  };

  /// Each row's span ends where the next row's starts.
  struct Spans {
    int* starts = nullptr;

    constexpr Span operator[](int row) const { return {starts[row], starts[row + 1] - starts[row]}; }
  };

  /// [slabs]: -1 if the slab holds repeats, else the most passes that any row it names has.
  const int* depths = nullptr;
  /// For each row that the table can name, where its repeats are in `rows`. Read it only where a depth is positive.
  Spans spans;
  const int* rows = nullptr;
  /// In a submanifold map the centre tap, which joins every row to itself alone, repeat or not. Else -1.
  int own_tap = -1;
  /// The bytes from the matrix that is gathered to its crowds' terms, whose rows are laid out alike. See `sum_repeats`.
  std::int64_t terms_offset = 0;

  /// Which taps of a mask word a slab of this depth reads on a pass: pass 0 for the rows that the table names, and one
  /// more for each of their repeats.
  [[nodiscard]] constexpr std::uint32_t taps(int word, int depth, int pass) const {
    const std::uint32_t own = own_tap >> 5 == word ? 1U << (own_tap & 31) : 0;
    return (pass == 0 ? own : 0) | (pass <= depth ? ~own : 0);
  }

  /// What a pass after the first reads in place of a row: a repeat, a term, or null. `matrix` is the address that is
  /// wanted in row 0.
  [[nodiscard]] constexpr const std::byte* find(int row, int pass, const std::byte* matrix, int row_bytes) const {
    // Both reads always happen, so that a GPU can overlap those of many rows.
    const Span span = spans[row < 0 ? 0 : row];
    const bool present = row >= 0 && pass <= span.passes();
    const int repeat = rows[present ? span.first + pass - 1 : 0];
    const std::int64_t index = span.is_crowd() ? span.first_term() + pass - 1 : repeat;
    return present ? matrix + (span.is_crowd() ? terms_offset : 0) + index * row_bytes : nullptr;
  }
};

/// The lowest rows of the crowds, in no fixed order.
struct Crowds {
  static constexpr int kLargestSmall = 512;
  struct Counts {
    int small, large;
  };

  int* rows = nullptr;  ///< Small crowds from the start, and large ones from the end.
  int room = 0;
  Counts* counts = nullptr;
  Signal none;

  [[nodiscard]] constexpr int& small(std::int64_t index) const { return rows[index]; }
  [[nodiscard]] constexpr int& large(std::int64_t index) const { return rows[room - 1 - index]; }
};

/// For each input row, the output rows that read it.
struct Adjoint {
  Table table;
  Repeats repeats;
  Crowds crowds;
  /// A submanifold map is its own opposite with the taps in reverse order.
  bool mirrored = false;

  /// The convolution's tap that a tap of `table` stands for.
  [[nodiscard]] constexpr int forward_tap(int tap) const { return mirrored ? table.taps - 1 - tap : tap; }

  /// Calls `visit(forward tap, output row, its repeats)` for each tap of the input row `table.outputs[slot]`.
  template <class Visit>
  constexpr void for_each_tap(int slot, Visit visit) const {
    const int depth = repeats.depths[slot / kSlabRows];
    for (int tap = 0; tap < table.taps; ++tap) {
      const int row = *table.at(tap, slot);
      if (row < 0 || (depth < 0 && tap != repeats.own_tap)) continue;
      visit(forward_tap(tap), row, depth <= 0 || tap == repeats.own_tap ? Repeats::Span{} : repeats.spans[row]);
    }
  }
};

struct DeviceMap : detail::MapData {
  Table table;
  Adjoint adjoint;             ///< Set only if the map is `reversible`.
  Adjoint transposed_adjoint;  ///< The adjoint of the transposed map. Its table is `table`.
  bool identity = false;       ///< Whether there is one tap, through which each row reads itself.
  Buffer memory;
};

inline const DeviceMap& device_map(const detail::MapData& map) { return static_cast<const DeviceMap&>(map); }

detail::CoordsScan scan_coords(Queue& queue, const View& coords, const detail::Grid& grid, const detail::SiteSet* own);
detail::CoordsRange::Result coords_range(Queue& queue, const View& coords);
std::shared_ptr<const DeviceMap> submanifold_map(Queue& queue, const detail::SiteSet& sites,
                                                 const detail::Stencil& stencil, const MapOptions& options);
std::shared_ptr<const DeviceMap> conv_map(Queue& queue, const detail::SiteSet& input, const detail::SiteSet& output,
                                          const detail::Stencil& stencil, const MapOptions& options);
std::shared_ptr<const DeviceMap> transpose(const DeviceMap& map);
std::int64_t count_pairs(Queue& queue, const Table& table);

}  // namespace tapconv::cuda
