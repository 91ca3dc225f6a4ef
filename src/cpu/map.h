// The CPU's map: tiles of nearby rows, each with a list of pairs per tap. Absent neighbours appear nowhere.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/backend.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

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

  [[nodiscard]] Pairs pairs(int tap) const {
    return {slots.data() + starts[tap], sources.data() + starts[tap], starts[tap + 1] - starts[tap]};
  }
};

struct TiledMap : detail::MapData {
  /// The rows sorted by cell, so that a tile reads the same few input rows for all its taps.
  Storage<std::int32_t> order;
  std::vector<Tile> tiles;
  /// Empty unless a site repeats. See `transposed_tiles`.
  std::vector<Tile> transposed;

  [[nodiscard]] int taps() const { return static_cast<int>(kernel.volume()); }
  [[nodiscard]] std::int64_t tile_count() const { return static_cast<std::int64_t>(tiles.size()); }
  /// The row in each slot of a tile.
  [[nodiscard]] std::span<const std::int32_t> rows_of(std::int64_t tile) const {
    const Range range = Range::piece(tile, kTileRows, rows);
    return {order.data() + range.begin, order.data() + range.end};
  }
  /// Under `tap`, the rows that read each row through the mirrored tap, `taps() - 1 - tap`. Among distinct sites
  /// those are its own neighbours. Of a repeated site, the lowest row is read by every row of each neighbouring site,
  /// so its slot may recur in a list, and the other rows by themselves alone.
  [[nodiscard]] const std::vector<Tile>& transposed_tiles() const { return transposed.empty() ? tiles : transposed; }
};

std::shared_ptr<const TiledMap> submanifold_map(const Context& context, const View& coords, const detail::Grid& grid,
                                                const detail::Stencil& stencil);

}  // namespace tapconv::cpu
