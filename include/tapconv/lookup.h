// Finding rows, for a `RowTable` to read.
//
// Points are [P, 1 + D], int32, float32 or float64: the sample's index, then the position. Cell i covers [i, i + 1).
// Of the rows at one site, the lowest is found. A `batch_size` above every site's sample index makes a search faster.
// Bad arguments throw `std::invalid_argument` before any work starts.
#pragma once

#include <cstdint>
#include <optional>

#include "tapconv/context.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"

namespace tapconv {

/// Writes int32 `rows` [P, 1]: the row at the cell that holds each position divided by `scale`, or -1.
void find_rows(const Context& context, const Sites& sites, const View& points, const Shape& scale, const View& rows,
               std::optional<std::int64_t> batch_size = {});

/// Writes int32 `rows` and float32 or float64 `weights`, both [P, 2^D], that interpolate linearly between the cell
/// centres around each point. Corners that are absent or have no weight get row -1; the others' weights add up to one.
void find_corners(const Context& context, const Sites& sites, const View& points, const View& rows, const View& weights,
                  std::optional<std::int64_t> batch_size = {});

struct PrunedSites {
  Array coords;  ///< int32 [M, 1 + D], in their original order.
  Array rows;    ///< int32 [M, 1]: the input row of each kept site.
};

/// The sites whose entry in the int32 mask `keep` [rows] is not zero. On a GPU this waits for the stream, once.
PrunedSites prune_sites(const Context& context, const Sites& sites, const View& keep);

}  // namespace tapconv
