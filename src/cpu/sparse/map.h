// The CPU's map: tiles of nearby rows, each with a list of pairs per tap. Absent neighbours appear nowhere.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/backend.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"

namespace tapconv::cpu {

/// A tile's sums stay in the level 2 cache, and a row's place in its tile, its slot, fits a byte.
inline constexpr int kTileRows = 256;

/// Pairs of one tap: the tile's row in `slots[i]` reads the row `sources[i]`.
struct Pairs {
  const std::uint8_t* slots;
  const std::int32_t* sources;
  std::int64_t count;

  /// Up to `length` pairs from `first` on.
  [[nodiscard]] Pairs slice(std::int64_t first, std::int64_t length) const {
    return {slots + first, sources + first, std::min(length, count - first)};
  }
};

/// The pairs of all taps, one after another. Only the worker that finds them learns their number, so they live on
/// the heap and not with the context's allocator.
struct Tile {
  std::vector<std::uint8_t> slots;
  std::vector<std::int32_t> sources;
  std::vector<std::int64_t> starts{0};  ///< Where each tap begins, and then where the last ends.

  [[nodiscard]] int taps() const { return static_cast<int>(starts.size()) - 1; }
  [[nodiscard]] Pairs pairs(int tap) const {
    return {slots.data() + starts[tap], sources.data() + starts[tap], starts[tap + 1] - starts[tap]};
  }
};

/// The rows on one side of a map, cut into tiles, with the rows of the other side that each is paired with.
/// Every row lies in exactly one tile. Copies share their memory.
class Tiling {
 public:
  /// `order` has the `rows` sorted by cell, so that a tile reads the same few rows for all its taps.
  Tiling(Storage<std::int32_t> order, std::int64_t rows, std::vector<Tile> tiles)
      : order_(std::move(order)), rows_(rows), tiles_(std::make_shared<std::vector<Tile>>(std::move(tiles))) {}

  [[nodiscard]] std::int64_t tile_count() const { return std::ssize(*tiles_); }
  /// The row in each slot of a tile.
  [[nodiscard]] std::span<const std::int32_t> rows_of(std::int64_t tile) const {
    const Range range = Range::piece(tile, kTileRows, rows_);
    return {order_.data() + range.begin, order_.data() + range.end};
  }
  /// A tile's pairs under one tap, in ascending order of slot, and then of source.
  [[nodiscard]] Pairs pairs(std::int64_t tile, int tap) const {
    const Tile& lists = (*tiles_)[tile];
    return lists.pairs(mirrored_ ? lists.taps() - 1 - tap : tap);
  }
  [[nodiscard]] std::int64_t pair_count() const {
    std::int64_t count = 0;
    for (const Tile& tile : *tiles_) count += tile.starts.back();
    return count;
  }

  /// The same lists with the taps numbered backwards.
  [[nodiscard]] Tiling mirrored() const {
    Tiling tiling = *this;
    tiling.mirrored_ = !mirrored_;
    return tiling;
  }

 private:
  Storage<std::int32_t> order_;
  std::int64_t rows_;
  std::shared_ptr<const std::vector<Tile>> tiles_;
  bool mirrored_ = false;
};

struct TiledMap : detail::MapData {
  /// The output rows, and under each tap the input row that each reads. No slot recurs in a list.
  Tiling forward;
  /// The same pairs under the same taps, from the other side: the input rows, and the output rows that read each.
  /// A slot recurs in a list where an output site repeats. Present if the map is `reversible`.
  std::optional<Tiling> adjoint{};
  /// What `forward` and `adjoint` are in the transposed map, if there is one. Unless a site repeats, they share the
  /// lists of `adjoint` and `forward`.
  std::optional<Tiling> transposed_forward{}, transposed_adjoint{};

  [[nodiscard]] int taps() const { return static_cast<int>(kernel.volume()); }
};

/// `map` must be the CPU's.
inline const TiledMap& tiled(const detail::MapData& map) { return static_cast<const TiledMap&>(map); }

std::shared_ptr<const TiledMap> submanifold_map(const Context& context, const detail::SiteSet& sites,
                                                const detail::Stencil& stencil);

std::shared_ptr<const TiledMap> conv_map(const Context& context, const detail::SiteSet& input,
                                         const detail::SiteSet& output, const detail::Stencil& stencil,
                                         bool reversible);

/// `map` must be a reversible `conv_map`.
std::shared_ptr<const TiledMap> transpose(const TiledMap& map);

}  // namespace tapconv::cpu
