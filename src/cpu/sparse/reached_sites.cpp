// Creates the sites that the inputs reach. A tile's cells under one tap are already sorted, so merging finds their
// union without a sort, and drops repeats long before all taps of all rows would be in memory.

#include <algorithm>
#include <utility>
#include <vector>

#include "core/check.h"
#include "cpu/sparse/directory.h"
#include "cpu/sparse/operations.h"
#include "cpu/sparse/reach.h"

namespace tapconv::cpu {
namespace {

/// A set of cells, in ascending order and without repeats.
using Cells = std::vector<std::int64_t>;

/// Merges neighbours, and then their results, until one set is left.
Cells unite(const Context& context, std::vector<Cells> sets) {
  const std::int64_t count = std::ssize(sets);
  for (std::int64_t gap = 1; gap < count; gap *= 2) {
    for_each_task(context, ceil_div(count - gap, 2 * gap), [&](std::int64_t pair, int /*worker*/) {
      Cells& merged = sets[2 * gap * pair];
      const Cells first = std::exchange(merged, {});
      const Cells second = std::move(sets[2 * gap * pair + gap]);
      merged.resize(first.size() + second.size());
      merged.erase(std::set_union(first.begin(), first.end(), second.begin(), second.end(), merged.begin()),
                   merged.end());
    });
  }
  return sets.empty() ? Cells{} : std::move(sets.front());
}

Cells cells_of(Reach reach) {
  std::vector<Cells> taps;
  reach.for_each_tap([&](std::span<const Reach::Target> targets) {
    Cells& cells = taps.emplace_back(targets.size());
    std::transform(targets.begin(), targets.end(), cells.begin(), [](Reach::Target target) { return target.cell; });
    cells.erase(std::unique(cells.begin(), cells.end()), cells.end());
  });
  // The tiles already occupy all threads, so this merge gets a default context, which has one thread.
  return unite(Context{}, std::move(taps));
}

}  // namespace

Array reached_sites(const Context& context, const detail::SiteSet& input, const detail::Grid& output_grid,
                    const detail::Stencil& stencil) {
  const Directory inputs(context, input);
  std::vector<Cells> tiles(ceil_div<std::int64_t>(inputs.row_count(), kTileRows));
  for_each_piece(context, inputs.row_count(), kTileRows, [&](Range places) {
    tiles[places.begin / kTileRows] = cells_of({inputs, places, stencil.reversed(), output_grid});
  });
  const Cells cells = unite(context, std::move(tiles));
  const std::int64_t rows = std::ssize(cells);
  detail::require(rows <= kMaxRows, "the layer reaches ", rows, " sites, but the limit is ", kMaxRows);

  constexpr std::int64_t kPieceRows = 8192;
  const int columns = 1 + output_grid.dimensions;
  Array coords = make_array(context, DType::kInt32, {rows, columns});
  for_each_piece(context, rows, kPieceRows, [&](Range range) {
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      output_grid.write_coords(cells[row], coords.view.as<std::int32_t>() + row * columns);
    }
  });
  return coords;
}

}  // namespace tapconv::cpu
