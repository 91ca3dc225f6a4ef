// Builds submanifold maps by merging. A tap adds a constant to the cell number, so with the rows sorted by cell its
// targets are sorted too, and one pass over the occupied cells finds them all.

#include <array>
#include <cstdlib>
#include <optional>

#include "cpu/sparse/directory.h"
#include "cpu/sparse/map.h"
#include "cpu/sparse/tile_writer.h"

namespace tapconv::cpu {
namespace {

using detail::Axes;
using detail::Grid;
using detail::Stencil;

/// Where a tap lies from the centre.
struct Step {
  Axes along{};
  /// What the step adds to a key. Empty if the step is longer than the grid, since that number could overflow.
  std::optional<std::int64_t> cells;
};

std::vector<Step> steps_of(const Stencil& stencil, const Grid& grid) {
  std::vector<Step> steps(stencil.taps());
  for (int tap = 0; tap < stencil.taps(); ++tap) {
    Step& step = steps[tap];
    step.cells = 0;
    std::int64_t stride = 1;
    for (int axis = kMaxDimensions - 1, rest = tap; axis >= 0; rest /= stencil.size[axis--]) {
      step.along[axis] = stencil.source(axis, 0, rest % stencil.size[axis]);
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
  /// `corner` is the first tap's step, which is the longest on every axis.
  Search(const Directory& directory, const Axes& corner, Range places)
      : directory_(directory), grid_(directory.grid()), size_(static_cast<int>(places.size())) {
    const Axes opposite{-corner[0], -corner[1], -corner[2], -corner[3]};
    directory.for_each_site(places, [&](int slot, const detail::Site& site) {
      keys_[slot] = key_of(site.cell);
      positions_[slot] = site.position;
      near_edge_[slot] = !stays_inside(slot, corner) || !stays_inside(slot, opposite);
    });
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
    std::int64_t entry = directory_.find(keys_[0] + cells);
    for (int slot = 0; slot < size_; ++slot) {
      entry = directory_.find_from(entry, keys_[slot] + cells);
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

}  // namespace

std::shared_ptr<const TiledMap> submanifold_map(const Context& context, const detail::SiteSet& sites,
                                                const Stencil& stencil) {
  const Directory directory(context, sites);
  const std::vector<Step> steps = steps_of(stencil, sites.grid);
  const Side side = tile_side(context, directory, directory, true, [&](Range places, TileWriter& writer) {
    Search search(directory, steps.front().along, places);
    for (std::size_t tap = 0; tap < steps.size(); ++tap) {
      // The centre is probed as well, which carries the cursors over it.
      const std::span<const Hit> hits = search.neighbours(steps[tap]);
      if (tap == steps.size() / 2) {
        writer.add_centre();
      } else {
        writer.add_tap(hits);
      }
    }
  });
  const std::int64_t rows = directory.row_count();
  const detail::MapData data{sites.coords.device, rows, rows, stencil.shape(sites.grid.dimensions), true};
  // The adjoint is `readers` with its taps reversed, since a row's neighbour reaches it through the opposite tap.
  return std::make_shared<TiledMap>(TiledMap{data, side.reads, side.readers.mirrored()});
}

}  // namespace tapconv::cpu
