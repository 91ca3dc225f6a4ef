#include "core/check_sites.h"

#include <algorithm>

#include "core/check.h"

namespace tapconv::detail {

/// Every sample index that an int32 can hold lies below this.
constexpr std::int64_t kMaxSamples = std::int64_t{1} << 31;

Axes right_aligned(const Shape& shape, std::int32_t rest) {
  Axes axes{rest, rest, rest, rest};
  std::transform(shape.begin(), shape.end(), axes.end() - shape.rank(),
                 [](std::int64_t extent) { return static_cast<std::int32_t>(extent); });
  return axes;
}

std::int64_t check_grid(const Shape& grid, const char* name) {
  require(grid.rank() >= 1 && grid.rank() <= kMaxDimensions, name, " must have 1 to ", kMaxDimensions, " axes, not ",
          grid);
  for (const std::int64_t extent : grid) {
    require(extent >= 1 && extent <= kMaxExtent, name, "'s extents must be between 1 and ", kMaxExtent, ", not ", grid);
  }
  const std::int64_t samples_that_fit = std::min(kMaxSamples, kMaxCells / grid.volume());
  require(samples_that_fit > 0, name, " ", grid, " has more cells than the limit of ", kMaxCells);
  return samples_that_fit;
}

Grid checked_grid(const Shape& grid, std::optional<std::int64_t> batch_size) {
  const std::int64_t samples_that_fit = check_grid(grid);
  const std::int64_t samples = batch_size.value_or(samples_that_fit);
  require(samples >= 0, "batch_size must not be negative, but is ", samples);
  require(samples <= samples_that_fit, "batch_size is ", samples, ", but the limit for the grid ", grid, " is ",
          samples_that_fit);
  return {grid.rank(), right_aligned(grid), samples};
}

SiteSet checked_sites(const Sites& sites, std::optional<std::int64_t> batch_size) {
  const auto& [coords, grid] = sites;
  const SiteSet checked{coords, checked_grid(grid, batch_size)};
  check_table({"coords", coords}, "1 + dimensions");
  require(coords.shape[1] == 1 + grid.rank(), "coords has shape ", coords.shape, ", but the grid ", grid, " needs ",
          1 + grid.rank(), " columns: the sample's index, then the position");
  return checked;
}

SiteSet checked_int32_sites(const Sites& sites, std::optional<std::int64_t> batch_size) {
  require(sites.coords.dtype == DType::kInt32, "coords must be int32, not ", sites.coords.dtype);
  return checked_sites(sites, batch_size);
}

}  // namespace tapconv::detail
