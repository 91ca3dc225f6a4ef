// Finding rows: at points, by a binary search of the sorted cells, and by a mask.
#pragma once

#include <array>
#include <cstdint>

#include "core/backend.h"
#include "core/generic/ordering.h"
#include "core/geometry.h"
#include "tapconv/lookup.h"

namespace tapconv::detail {

struct FindRows {
  static constexpr std::string_view kName = "find_rows";
  SiteSet sites;
  View points;
  Axes scale;
  View rows;
};

struct FindCorners {
  static constexpr std::string_view kName = "find_corners";
  SiteSet sites;
  View points, rows, weights;
};

struct Prune {
  static constexpr std::string_view kName = "prune_sites";
  using Result = PrunedSites;
  View coords, keep;
};

using LookupJobs = JobList<FindRows, FindCorners, Prune>;

/// Points, and the sites to look for them among. Doubles hold each type of point exactly.
struct Search {
  Sorted cells;
  Grid grid;
  const void* points;
  DType dtype;

  [[nodiscard]] constexpr double value(std::int64_t point, int column) const {
    const std::int64_t index = point * (1 + grid.dimensions) + column;
    if (dtype == DType::kInt32) return static_cast<const std::int32_t*>(points)[index];
    if (dtype == DType::kFloat32) return static_cast<const float*>(points)[index];
    return static_cast<const double*>(points)[index];
  }

  /// Rounds down. What no grid can hold, NaN included, becomes -1.
  static constexpr std::int64_t whole(double value) {
    return value >= 0 && value < 0x1p31 ? static_cast<std::int64_t>(value) : -1;
  }

  using Coords = std::array<std::int64_t, 1 + kMaxDimensions>;

  [[nodiscard]] constexpr int row_at(const Coords& coords) const {
    const std::int64_t cell = grid.locate(coords.data()).cell;
    return cell < 0 ? -1 : cells.find(cell);
  }
};

template <class Machine>
Search make_search(Machine& machine, const SiteSet& sites, const View& points) {
  return {sort_by_cell(machine, sites), sites.grid, points.data, points.dtype};
}

struct WriteRow {
  Search search;
  Axes scale;
  std::int32_t* rows;

  constexpr void operator()(std::int64_t point) const {
    const int dimensions = search.grid.dimensions;
    Search::Coords coords{Search::whole(search.value(point, 0))};
    for (int axis = 0; axis < dimensions; ++axis) {
      coords[1 + axis] = Search::whole(search.value(point, 1 + axis) / scale[kMaxDimensions - dimensions + axis]);
    }
    rows[point] = search.row_at(coords);
  }
};

template <class Machine>
void execute(Machine& machine, const FindRows& job) {
  machine.each(job.points.shape[0],
               WriteRow{make_search(machine, job.sites, job.points), job.scale, job.rows.as<std::int32_t>()});
}

/// Each step finds one corner of one point. Bit `axis` of a corner's number says whether it lies above the point on
/// that axis.
template <class Weight>
struct WriteCorner {
  Search search;
  std::int32_t* rows;
  Weight* weights;

  constexpr void operator()(std::int64_t step) const {
    const std::int64_t point = step >> search.grid.dimensions;
    Search::Coords coords{Search::whole(search.value(point, 0))};
    double weight = 1;
    for (int axis = 0; axis < search.grid.dimensions; ++axis) {
      const double shifted = search.value(point, 1 + axis) + 0.5;
      const std::int64_t above = Search::whole(shifted);
      const double fraction = shifted - static_cast<double>(above);
      const bool upper = (step >> axis & 1) != 0;
      coords[1 + axis] = upper ? above : above - 1;
      weight *= upper ? fraction : 1 - fraction;
    }
    // A corner without weight is left out, or its NaN would reach a point that lies exactly on another centre.
    const int row = static_cast<Weight>(weight) > 0 ? search.row_at(coords) : -1;
    rows[step] = row;
    weights[step] = row < 0 ? 0 : static_cast<Weight>(weight);
  }
};

template <class Weight>
struct Normalize {
  Weight* weights;
  int corners;

  constexpr void operator()(std::int64_t point) const {
    Weight* own = weights + point * corners;
    double total = 0;
    for (int corner = 0; corner < corners; ++corner) total += own[corner];
    if (total == 0) return;
    for (int corner = 0; corner < corners; ++corner) own[corner] = static_cast<Weight>(own[corner] / total);
  }
};

template <class Machine>
void execute(Machine& machine, const FindCorners& job) {
  const Search search = make_search(machine, job.sites, job.points);
  const auto write = [&]<class Weight>(Weight* weights) {
    machine.each(job.rows.shape.volume(), WriteCorner<Weight>{search, job.rows.as<std::int32_t>(), weights});
    machine.each(job.rows.shape[0], Normalize<Weight>{weights, static_cast<int>(job.rows.shape[1])});
  };
  if (job.weights.dtype == DType::kFloat64) return write(job.weights.as<double>());
  write(job.weights.as<float>());
}

struct IsKept {
  const std::int32_t* keep;

  constexpr bool operator()(std::int64_t row) const { return keep[row] != 0; }
};

struct CopySite {
  const std::int32_t* from;
  std::int64_t columns;
  std::int32_t *coords, *rows;

  constexpr void operator()(std::int64_t row, int place) const {
    for (int column = 0; column < columns; ++column) coords[place * columns + column] = from[row * columns + column];
    rows[place] = static_cast<std::int32_t>(row);
  }
};

template <class Machine>
PrunedSites execute(Machine& machine, const Prune& job) {
  PrunedSites result;
  const std::int64_t columns = job.coords.shape[1];
  compact(machine, static_cast<int>(job.coords.shape[0]), IsKept{job.keep.as<const std::int32_t>()}, [&](int kept) {
    result = {machine.array(DType::kInt32, {kept, columns}), machine.array(DType::kInt32, {kept, 1})};
    return CopySite{job.coords.as<const std::int32_t>(), columns, result.coords.view.as<std::int32_t>(),
                    result.rows.view.as<std::int32_t>()};
  });
  return result;
}

}  // namespace tapconv::detail
