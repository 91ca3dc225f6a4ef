// Builds submanifold maps by merging. A tap adds a constant to the cell number, so with the rows sorted by cell its
// targets are sorted too, and one pass over the occupied cells finds them all.

#include "cpu/map.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <optional>
#include <utility>

#include "cpu/sort.h"

namespace tapconv::cpu {
namespace {

using detail::Axes;
using detail::Grid;
using detail::Stencil;

/// A site's key is its cell plus one, which leaves zero for rows outside the grid.
constexpr std::int64_t kOutside = 0;

/// The distinct sites inside the grid, in order.
class Directory {
 public:
  /// So many keys larger than any target follow the last, so that a search needs no test for the end.
  static constexpr int kSentinels = 4;

  Directory(const Context& context, const SortedRows& sorted, std::int64_t rows)
      : keys_(context, rows + kSentinels), starts_(context, rows + 1), order_(sorted.rows.data()) {
    std::int64_t previous = kOutside;
    for (std::int32_t place = 0; place < rows; ++place) {
      keys_[size_] = sorted.keys[place];
      starts_[size_] = place;
      size_ += sorted.keys[place] != previous ? 1 : 0;
      previous = sorted.keys[place];
    }
    std::fill_n(&keys_[size_], kSentinels, std::numeric_limits<std::int64_t>::max());
    starts_[size_] = static_cast<std::int32_t>(rows);
  }

  [[nodiscard]] const std::int64_t* keys() const { return keys_.data(); }
  [[nodiscard]] bool has_repeats() const { return starts_[size_] - starts_[0] > size_; }
  /// The first entry whose key is not less than `key`.
  [[nodiscard]] std::int64_t find(std::int64_t key) const {
    return std::lower_bound(keys(), keys() + size_, key) - keys();
  }
  /// The rows at an entry's site, lowest first.
  [[nodiscard]] std::span<const std::int32_t> rows(std::int32_t entry) const {
    return {order_ + starts_[entry], order_ + starts_[entry + 1]};
  }

 private:
  Storage<std::int64_t> keys_;
  Storage<std::int32_t> starts_;  ///< Where each site's rows begin in the sorted order.
  const std::int32_t* order_;
  std::int64_t size_ = 0;
};

/// Where a tap lies from the centre.
struct Step {
  Axes along{};
  /// What it adds to a key. Empty if it is longer than the grid, when that number could overflow.
  std::optional<std::int64_t> cells;
};

std::vector<Step> steps_of(const Stencil& stencil, const Grid& grid) {
  std::vector<Step> steps(stencil.taps());
  for (int tap = 0; tap < stencil.taps(); ++tap) {
    Step& step = steps[tap];
    step.cells = 0;
    std::int64_t stride = 1;
    for (int axis = kMaxDimensions - 1, rest = tap; axis >= 0; rest /= stencil.size[axis--]) {
      step.along[axis] = stencil.offset(axis, rest % stencil.size[axis]);
      if (std::abs(step.along[axis]) >= grid.extent[axis]) step.cells.reset();
      if (step.cells) *step.cells += step.along[axis] * stride;
      stride *= grid.extent[axis];
    }
  }
  return steps;
}

/// Finds the neighbours of one tile's rows, tap by tap.
class Search {
 public:
  /// The row in `slot` has the directory's `entry` for a neighbour.
  struct Hit {
    std::int32_t slot;
    std::int32_t entry;
  };

  /// `corner` is the first tap's step, which is the longest on every axis.
  Search(const Directory& directory, const Grid& grid, const Axes& corner, const View& coords,
         std::span<const std::int32_t> rows)
      : directory_(directory), grid_(grid), size_(static_cast<int>(rows.size())) {
    const auto coords_of = [&](int slot) { return coords.as<const std::int32_t>() + rows[slot] * coords.shape[1]; };
    for (int slot = 0; slot < size_; ++slot) __builtin_prefetch(coords_of(slot));
    const Axes opposite{-corner[0], -corner[1], -corner[2], -corner[3]};
    for (int slot = 0; slot < size_; ++slot) {
      const detail::Site site = grid.locate(coords_of(slot));
      keys_[slot] = site.cell + 1;
      positions_[slot] = site.position;
      near_edge_[slot] = !stays_inside(slot, corner) || !stays_inside(slot, opposite);
    }
  }

  /// The result lasts until the next call.
  std::span<const Hit> neighbours(const Step& step) {
    if (!step.cells) return {};
    const std::int64_t cells = *step.cells;
    if (cursor_step_ != cells) seek(cells);
    cursor_step_ = cells + 1;

    // Whether a neighbour exists is unpredictable, so nothing here branches on it.
    const std::int64_t* keys = directory_.keys();
    std::size_t count = 0;
    for (int slot = 0, size = size_; slot < size; ++slot) {
      const std::int32_t entry = cursors_[slot];
      int found = keys[entry] == keys_[slot] + cells ? 1 : 0;
      cursors_[slot] = entry + found;
      // A step over the edge wraps around to the key of an unrelated cell.
      if (near_edge_[slot] && !stays_inside(slot, step.along)) found = 0;
      hits_[count] = {slot, entry};
      count += found;
    }
    return {hits_.data(), count};
  }

 private:
  [[nodiscard]] bool stays_inside(int slot, const Axes& step) const {
    for (int axis = 0; axis < kMaxDimensions; ++axis) {
      const std::int32_t position = positions_[slot][axis] + step[axis];
      if (position < 0 || position >= grid_.extent[axis]) return false;
    }
    return keys_[slot] != kOutside;
  }

  void seek(std::int64_t cells) {
    const std::int64_t* keys = directory_.keys();
    std::int64_t entry = directory_.find(keys_[0] + cells);
    for (int slot = 0; slot < size_; ++slot) {
      // The next target is rarely more than a few entries on, and counting those beats a loop's mispredicted exit.
      const std::int64_t target = keys_[slot] + cells;
      int behind = 0;
      do {
        behind = 0;
        for (int ahead = 0; ahead < Directory::kSentinels; ++ahead) behind += keys[entry + ahead] < target ? 1 : 0;
        entry += behind;
      } while (behind == Directory::kSentinels);
      cursors_[slot] = static_cast<std::int32_t>(entry);
    }
  }

  const Directory& directory_;
  const Grid& grid_;
  int size_;
  std::array<std::int64_t, kTileRows> keys_{};
  std::array<Axes, kTileRows> positions_{};
  std::array<bool, kTileRows> near_edge_{};
  /// Per slot, the first entry whose key is not less than the slot's plus `cursor_step_`. A probe leaves them right
  /// for the next cell, so an undilated kernel seeks only once per line of taps.
  std::array<std::int32_t, kTileRows> cursors_{};
  std::optional<std::int64_t> cursor_step_;
  std::array<Hit, kTileRows> hits_{};
};

/// Collects pairs in a draft that keeps its capacity from tile to tile, so that each tile is allocated once.
class alignas(kCacheLine) TileWriter {
 public:
  void add_centre(std::span<const std::int32_t> rows) {
    const auto [slots, sources] = add_tap(rows.size());
    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      slots[slot] = static_cast<std::uint8_t>(slot);
      sources[slot] = rows[slot];
    }
  }

  /// Each row reads the lowest row of its neighbour.
  void add_reads(std::span<const Search::Hit> hits, const Directory& directory) {
    const auto [slots, sources] = add_tap(hits.size());
    for (std::size_t i = 0; i < hits.size(); ++i) {
      slots[i] = static_cast<std::uint8_t>(hits[i].slot);
      sources[i] = directory.rows(hits[i].entry).front();
    }
  }

  /// A row for which `is_lowest(slot)` holds is read by all rows of its neighbour.
  template <class Predicate>
  void add_readers(std::span<const Search::Hit> hits, const Directory& directory, const Predicate& is_lowest) {
    for (const auto [slot, entry] : hits) {
      if (!is_lowest(slot)) continue;
      for (const std::int32_t row : directory.rows(entry)) {
        draft_.slots.push_back(static_cast<std::uint8_t>(slot));
        draft_.sources.push_back(row);
      }
    }
    draft_.starts.push_back(std::ssize(draft_.slots));
  }

  Tile finish() {
    Tile tile = draft_;
    draft_.slots.clear();
    draft_.sources.clear();
    draft_.starts.resize(1);
    return tile;
  }

 private:
  std::pair<std::uint8_t*, std::int32_t*> add_tap(std::size_t pairs) {
    const std::size_t start = draft_.slots.size();
    draft_.slots.resize(start + pairs);
    draft_.sources.resize(start + pairs);
    draft_.starts.push_back(std::ssize(draft_.slots));
    return {draft_.slots.data() + start, draft_.sources.data() + start};
  }

  Tile draft_;
};

SortedRows sort_sites(const Context& context, const View& coords, const Grid& grid) {
  constexpr std::int64_t kPieceRows = 16384;
  const std::int64_t rows = coords.shape[0];
  Storage<std::int64_t> keys(context, rows);
  for_each_piece(context, rows, kPieceRows, [&](Range range) {
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      keys[row] = grid.locate(coords.as<const std::int32_t>() + row * coords.shape[1]).cell + 1;
    }
  });
  return sort_rows(context, std::move(keys), rows);
}

}  // namespace

std::shared_ptr<const TiledMap> submanifold_map(const Context& context, const View& coords, const Grid& grid,
                                                const Stencil& stencil) {
  const std::int64_t rows = coords.shape[0];
  const SortedRows sorted = sort_sites(context, coords, grid);
  const Directory directory(context, sorted, rows);
  const std::vector<Step> steps = steps_of(stencil, grid);
  const bool repeats = directory.has_repeats();

  const std::int64_t tiles = ceil_div<std::int64_t>(rows, kTileRows);
  const auto map = std::make_shared<TiledMap>(TiledMap{{coords.device, rows, stencil.shape(grid.dimensions)},
                                                       sorted.rows,
                                                       std::vector<Tile>(tiles),
                                                       std::vector<Tile>(repeats ? tiles : 0)});
  std::vector<std::array<TileWriter, 2>> writers(worker_count(context, tiles));
  for_each_task(context, tiles, [&](std::int64_t tile, int worker) {
    const auto is_lowest = [&](int slot) {
      const std::int64_t place = tile * kTileRows + slot;
      return place == 0 || sorted.keys[place] != sorted.keys[place - 1];
    };
    auto& [forward, transposed] = writers[worker];
    Search search(directory, grid, steps.front().along, coords, map->rows_of(tile));
    for (std::size_t tap = 0; tap < steps.size(); ++tap) {
      // The centre is probed as well, which carries the cursors over it.
      const std::span<const Search::Hit> hits = search.neighbours(steps[tap]);
      if (tap == steps.size() / 2) {
        forward.add_centre(map->rows_of(tile));
        if (repeats) transposed.add_centre(map->rows_of(tile));
      } else {
        forward.add_reads(hits, directory);
        if (repeats) transposed.add_readers(hits, directory, is_lowest);
      }
    }
    map->tiles[tile] = forward.finish();
    if (repeats) map->transposed[tile] = transposed.finish();
  });
  return map;
}

}  // namespace tapconv::cpu
