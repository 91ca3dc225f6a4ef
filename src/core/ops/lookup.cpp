// Validates searches for rows, and pruning.

#include "tapconv/lookup.h"

#include "core/check.h"
#include "core/check_sites.h"
#include "core/generic/lookup.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::check_apart;
using detail::check_array;
using detail::checked_int32_sites;
using detail::require;

/// Checks a search that finds `width` rows for each point.
void check_search(const detail::SiteSet& sites, const View& points, const Argument& rows, std::int64_t width) {
  const Argument coords{"coords", sites.coords};
  require(points.dtype == DType::kInt32 || points.dtype == DType::kFloat32 || points.dtype == DType::kFloat64,
          "points must be int32, float32 or float64, not ", points.dtype);
  detail::check_table({"points", points}, "1 + dimensions");
  check_array({"points", points}, points.dtype, {points.shape[0], sites.coords.shape[1]}, coords);
  check_array(rows, DType::kInt32, {points.shape[0], width}, coords);
  check_apart(rows, {"points", points});
  check_apart(rows, coords);
}

}  // namespace

void find_rows(const Context& context, const Sites& sites, const View& points, const Shape& scale, const View& rows,
               std::optional<std::int64_t> batch_size) {
  const detail::SiteSet checked = checked_int32_sites(sites, batch_size);
  require(scale.rank() == sites.grid.rank(), "the scale ", scale, " must have as many axes as the grid ", sites.grid);
  for (const std::int64_t factor : scale) {
    require(factor >= 1 && factor <= kMaxExtent, "the scale must be between 1 and ", kMaxExtent, ", not ", scale);
  }
  check_search(checked, points, {"rows", rows}, 1);
  detail::run(context, points.device, detail::FindRows{checked, points, detail::right_aligned(scale), rows});
}

void find_corners(const Context& context, const Sites& sites, const View& points, const View& rows, const View& weights,
                  std::optional<std::int64_t> batch_size) {
  const detail::SiteSet checked = checked_int32_sites(sites, batch_size);
  check_search(checked, points, {"rows", rows}, 1 << sites.grid.rank());
  require(weights.dtype == DType::kFloat32 || weights.dtype == DType::kFloat64,
          "weights must be float32 or float64, not ", weights.dtype);
  check_array({"weights", weights}, weights.dtype, rows.shape, {"rows", rows});
  for (const Argument& other : {Argument{"rows", rows}, {"points", points}, {"coords", sites.coords}}) {
    check_apart({"weights", weights}, other);
  }
  detail::run(context, points.device, detail::FindCorners{checked, points, rows, weights});
}

PrunedSites prune_sites(const Context& context, const Sites& sites, const View& keep) {
  const View coords = checked_int32_sites(sites, std::nullopt).coords;
  check_array({"keep", keep}, DType::kInt32, {coords.shape[0]}, {"coords", coords});
  return detail::run(context, coords.device, detail::Prune{coords, keep});
}

}  // namespace tapconv
