// Turning what a search finds into tiles. The rule for repeated sites lives here.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "cpu/sparse/directory.h"
#include "cpu/sparse/map.h"

namespace tapconv::cpu {

/// The row in `slot` reaches the site with this `entry` in the other side's directory.
struct Hit {
  std::int32_t slot;
  std::int32_t entry;
};

/// One side of a map, paired in both ways that the rule for repeated sites needs.
struct Side {
  Tiling reads;    ///< Each row, with the lowest row of every site that it reaches.
  Tiling readers;  ///< The lowest row of each site, with all rows of every site that it reaches.
};

/// Collects one tile after another, tap by tap. Its drafts keep their capacity, so that each tile is allocated once.
class alignas(kCacheLine) TileWriter {
 public:
  /// The tiles hold the rows of `own`, and their sources are rows of `other`.
  TileWriter(const Directory& own, const Directory& other, bool with_readers)
      : own_(own), other_(other), with_readers_(with_readers) {}

  void start(Range places);
  void add_tap(std::span<const Hit> hits);
  /// A tap that pairs every row with itself.
  void add_centre();

  [[nodiscard]] const Tile& reads() const { return reads_; }
  [[nodiscard]] const Tile& readers() const { return readers_; }

 private:
  const Directory& own_;
  const Directory& other_;
  bool with_readers_;
  Range places_;
  Tile reads_, readers_;
};

/// Tiles the rows of `own`, with `search(places, writer)` adding every tap of each tile.
/// `Side::readers` is only meaningful `with_readers`.
template <class Search>
Side tile_side(const Context& context, const Directory& own, const Directory& other, bool with_readers,
               const Search& search) {
  const bool readers_differ = with_readers && (own.has_repeats() || other.has_repeats());
  const auto tiles = ceil_div<std::int64_t>(own.row_count(), kTileRows);
  std::vector<Tile> reads(tiles);
  std::vector<Tile> readers(readers_differ ? tiles : 0);
  std::vector<TileWriter> writers(worker_count(context, tiles), {own, other, readers_differ});
  for_each_task(context, tiles, [&](std::int64_t tile, int worker) {
    const Range places = Range::piece(tile, kTileRows, own.row_count());
    TileWriter& writer = writers[worker];
    writer.start(places);
    search(places, writer);
    reads[tile] = writer.reads();
    if (readers_differ) readers[tile] = writer.readers();
  });
  const Tiling tiling(own.order(), own.row_count(), std::move(reads));
  return {tiling, readers_differ ? Tiling(own.order(), own.row_count(), std::move(readers)) : tiling};
}

}  // namespace tapconv::cpu
