// Validates a tiled product, drops its empty tiles and hands the rest to the device's back end.

#include "tapconv/tiled_matmul.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <utility>

#include "core/check.h"
#include "core/jobs.h"
#include "tapconv/sites.h"

namespace tapconv {
namespace {

using detail::require;

/// What messages call a tile.
struct TileName {
  const char* grid;
  std::size_t row, column;
};

std::string spell(const TileName& name) {
  return std::string(name.grid) + "[" + std::to_string(name.row) + "][" + std::to_string(name.column) + "]";
}

/// Equally spaced places in memory. All tiles have one dtype and are aligned to it, so addresses count elements.
struct Run {
  std::int64_t first, count, step;

  [[nodiscard]] std::int64_t last() const { return first + (count - 1) * step; }
  /// The index of the first place that is not below `address`.
  [[nodiscard]] std::int64_t index_from(std::int64_t address) const {
    return address <= first ? 0 : (address - first + step - 1) / step;
  }

  [[nodiscard]] bool meets(const Run& other) const {
    // The remainders by the other's step repeat after this many places.
    const std::int64_t period = other.step / std::gcd(step, other.step);
    const std::int64_t begin = index_from(other.first);
    const std::int64_t end = std::min({count, index_from(other.last() + 1), begin + period});
    for (std::int64_t index = begin; index < end; ++index) {
      if ((first + index * step - other.first) % other.step == 0) return true;
    }
    return false;
  }
};

/// The memory of a tile that is not empty: lines, each a row or a column.
struct Footprint {
  TileName name;
  bool written;
  Run starts;  ///< The first element of each line.
  Run line;    ///< The elements of the first line.

  [[nodiscard]] std::int64_t span() const { return line.last() - line.first; }
  [[nodiscard]] std::int64_t last() const { return starts.last() + span(); }
  [[nodiscard]] Run line_at(std::int64_t index) const {
    return {line.first + index * starts.step, line.count, line.step};
  }

  /// Whether any element is shared with a tile that begins no earlier.
  [[nodiscard]] bool meets(const Footprint& later) const {
    // Between blocks of one matrix, all lines have the same relative position, so the later tile's first line decides.
    const bool alike = starts.step == later.starts.step && span() < starts.step;
    for (std::int64_t i = 0; i < (alike ? 1 : later.starts.count); ++i) {
      const Run theirs = later.line_at(i);
      const std::int64_t end = std::min(starts.count, starts.index_from(theirs.last() + 1));
      for (std::int64_t j = starts.index_from(theirs.first - span()); j < end; ++j) {
        if (line_at(j).meets(theirs)) return true;
      }
    }
    return false;
  }
};

bool overlaps_itself(const MatrixView& tile) {
  if ((tile.rows > 1 && tile.row_stride == 0) || (tile.columns > 1 && tile.column_stride == 0)) return true;
  if (tile.rows == 1 || tile.columns == 1) return false;
  // The nearest two elements that share an address are the strides' least common multiple apart on each axis.
  const std::int64_t unit = std::gcd(tile.row_stride, tile.column_stride);
  return tile.column_stride / unit < tile.rows && tile.row_stride / unit < tile.columns;
}

Footprint footprint_of(const MatrixView& tile, const TileName& name, bool written) {
  const auto first = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(tile.data) / size_of(tile.dtype));
  const auto axis = [&](std::int64_t extent, std::int64_t stride) {
    return extent == 1 || stride == 0 ? Run{first, 1, 1} : Run{first, extent, stride};
  };
  const Run down = axis(tile.rows, tile.row_stride);
  const Run across = axis(tile.columns, tile.column_stride);
  const bool by_rows = down.count == 1 || (across.count > 1 && across.step <= down.step);
  return {name, written, by_rows ? down : across, by_rows ? across : down};
}

void check_apart(std::vector<Footprint>& footprints) {
  std::ranges::sort(footprints, {}, [](const Footprint& footprint) { return footprint.line.first; });
  for (auto first = footprints.begin(); first != footprints.end(); ++first) {
    for (auto later = first + 1; later != footprints.end() && later->line.first <= first->last(); ++later) {
      if (!first->written && !later->written) continue;
      require(!first->meets(*later), first->name, " overlaps ", later->name, " in memory");
    }
  }
}

void check_grid(const TileGrid& grid, const char* name) {
  require(!grid.empty() && !grid[0].empty(), name, " must have at least one tile");
  for (std::size_t row = 1; row < grid.size(); ++row) {
    require(grid[row].size() == grid[0].size(), name, "[", row, "] has ", grid[row].size(), " tiles, but ", name,
            "[0] has ", grid[0].size());
  }
}

void check_tile(const MatrixView& tile, const TileName& name, const MatrixView& first) {
  require(tile.device == first.device, name, " is on ", tile.device, ", but a[0][0] is on ", first.device);
  require(tile.dtype == first.dtype, name, " is ", tile.dtype, ", but a[0][0] is ", first.dtype);
  require(tile.rows >= 0 && tile.columns >= 0, name, " has a negative extent");
  if (tile.rows == 0 || tile.columns == 0) return;
  require(tile.row_stride >= 0 && tile.column_stride >= 0, name, " has a negative stride");
  if (tile.device.kind == Device::Kind::kMeta) return;
  require(tile.data != nullptr, name, " has null data");
  require(reinterpret_cast<std::uintptr_t>(tile.data) % size_of(tile.dtype) == 0, name, " is not aligned to its ",
          size_of(tile.dtype), "-byte elements");
}

/// A tile's extent along one axis of the product, and where that is.
struct Extent {
  TileName name;
  std::int64_t count;
  const char* unit;
};

Extent rows_of(const TileGrid& grid, TileName name) { return {name, grid[name.row][name.column].rows, " rows"}; }
Extent columns_of(const TileGrid& grid, TileName name) {
  return {name, grid[name.row][name.column].columns, " columns"};
}

void check_equal(const Extent& extent, const Extent& model) {
  require(extent.count == model.count, extent.name, " has ", extent.count, extent.unit, ", but ", model.name, " has ",
          model.count, model.unit);
}

/// The sum of `count` extents.
std::int64_t checked_total(std::size_t count, const auto& extent_at) {
  std::int64_t total = 0;
  for (std::size_t index = 0; index < count; ++index) {
    const Extent extent = extent_at(index);
    require(extent.count <= kMaxRows - total, "the tiles up to ", extent.name, " have more than the limit of ",
            kMaxRows, extent.unit);
    total += std::max<std::int64_t>(extent.count, 0);
  }
  return total;
}

/// The positive ones among `count` extents.
std::vector<int> positive_extents(std::size_t count, const auto& extent_at) {
  std::vector<int> extents;
  extents.reserve(count);
  for (std::size_t index = 0; index < count; ++index) {
    if (const std::int64_t extent = extent_at(index).count; extent > 0) extents.push_back(static_cast<int>(extent));
  }
  return extents;
}

auto heights_of(const TileGrid& a) {
  return [&a](std::size_t i) { return rows_of(a, {"a", i, 0}); };
}
auto widths_of(const TileGrid& b) {
  return [&b](std::size_t j) { return columns_of(b, {"b", 0, j}); };
}
auto depths_of(const TileGrid& a) {
  return [&a](std::size_t l) { return columns_of(a, {"a", 0, l}); };
}

}  // namespace

Shape tiled_output_shape(const TileGrid& a, const TileGrid& b) {
  check_grid(a, "a");
  check_grid(b, "b");
  require(a[0].size() == b.size(), "a has ", a[0].size(), " columns of tiles, but b has ", b.size(), " rows of tiles");
  checked_total(b.size(), depths_of(a));
  return {checked_total(a.size(), heights_of(a)), checked_total(b[0].size(), widths_of(b))};
}

void tiled_matmul(const Context& context, const TileGrid& a, const TileGrid& b, const TileGrid& c,
                  const KernelOptions& options) {
  const Shape product = tiled_output_shape(a, b);
  check_grid(c, "out");
  require(c.size() == a.size() && c[0].size() == b[0].size(), "out must have ", a.size(), " by ", b[0].size(),
          " tiles, not ", c.size(), " by ", c[0].size());
  const MatrixView& first = a[0][0];
  detail::check_floating("a[0][0]", first.dtype);

  const auto height = heights_of(a);
  const auto width = widths_of(b);
  const auto depth = depths_of(a);
  const std::vector<int> heights = positive_extents(a.size(), height);
  const std::vector<int> widths = positive_extents(b[0].size(), width);
  const std::vector<int> depths = positive_extents(b.size(), depth);

  std::vector<Footprint> footprints;
  footprints.reserve(b.size() * (a.size() + b[0].size()) + a.size() * b[0].size());
  const auto filled_tiles = [&](const TileGrid& grid, const char* name, const auto& rows, const auto& columns,
                                bool written) {
    std::vector<detail::Strided> tiles;
    tiles.reserve(grid.size() * grid[0].size());
    for (std::size_t row = 0; row < grid.size(); ++row) {
      for (std::size_t column = 0; column < grid[0].size(); ++column) {
        const MatrixView& tile = grid[row][column];
        const TileName tile_name{name, row, column};
        check_tile(tile, tile_name, first);
        check_equal(rows_of(grid, tile_name), rows(row));
        check_equal(columns_of(grid, tile_name), columns(column));
        if (tile.rows == 0 || tile.columns == 0) continue;
        require(!written || !overlaps_itself(tile), tile_name, " has elements that share an address: its strides are ",
                tile.row_stride, " and ", tile.column_stride);
        tiles.push_back({tile.data, tile.row_stride, tile.column_stride});
        footprints.push_back(footprint_of(tile, tile_name, written));
      }
    }
    return tiles;
  };
  const std::vector<detail::Strided> a_tiles = filled_tiles(a, "a", height, depth, false);
  const std::vector<detail::Strided> b_tiles = filled_tiles(b, "b", depth, width, false);
  const std::vector<detail::Strided> c_tiles = filled_tiles(c, "out", height, width, true);
  if (first.device.kind != Device::Kind::kMeta) check_apart(footprints);
  detail::check_kernel_choice(first.device, options.kernel, options.splits);

  if (product.volume() == 0) return;
  const detail::Method method{first.dtype, first.device, options.allow_tf32, options.kernel, options.splits};
  detail::run(context, first.device, detail::TiledMatmul{{method, heights, widths, depths, a_tiles, b_tiles, c_tiles}});
}

}  // namespace tapconv
