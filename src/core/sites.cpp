// Validates sites and kernels, and turns them into the geometry that back ends read.

#include "tapconv/sites.h"

#include <algorithm>

#include "core/backend.h"
#include "core/check.h"
#include "core/geometry.h"

namespace tapconv {
namespace {

using detail::refuse;
using detail::require;

/// Every sample index that an int32 can hold lies below this.
constexpr std::int64_t kMaxSamples = std::int64_t{1} << 31;

detail::Axes right_aligned(const Shape& shape) {
  detail::Axes axes{1, 1, 1, 1};
  std::transform(shape.begin(), shape.end(), axes.end() - shape.rank(),
                 [](std::int64_t extent) { return static_cast<std::int32_t>(extent); });
  return axes;
}

detail::Grid checked_grid(const Sites& sites, std::optional<std::int64_t> batch_size) {
  const auto& [coords, grid] = sites;
  const int dimensions = grid.rank();
  require(dimensions >= 1 && dimensions <= kMaxDimensions, "the grid must have 1 to ", kMaxDimensions, " axes, not ",
          grid);
  for (const std::int64_t extent : grid) {
    require(extent >= 1 && extent <= kMaxExtent, "the grid's extents must be between 1 and ", kMaxExtent, ", not ",
            grid);
  }
  const std::int64_t samples_that_fit = std::min(kMaxSamples, kMaxCells / grid.volume());
  require(samples_that_fit > 0, "the grid ", grid, " has more cells than the limit of ", kMaxCells);
  const std::int64_t samples = batch_size.value_or(samples_that_fit);
  require(samples >= 0, "batch_size must not be negative, but is ", samples);
  require(samples <= samples_that_fit, "batch_size is ", samples, ", but the limit for the grid ", grid, " is ",
          samples_that_fit);

  detail::check_table({"coords", coords}, "1 + dimensions");
  require(coords.shape[1] == 1 + dimensions, "coords has shape ", coords.shape, ", but the grid ", grid, " needs ",
          1 + dimensions, " columns: the sample's index, then the position");
  return {dimensions, right_aligned(grid), samples};
}

detail::Stencil checked_stencil(const Shape& kernel, const Shape& dilation, const Shape& grid) {
  require(kernel.rank() == grid.rank(), "the kernel ", kernel, " must have as many axes as the grid ", grid);
  require(dilation.rank() == grid.rank(), "the dilation ", dilation, " must have as many axes as the grid ", grid);
  for (const std::int64_t size : kernel) {
    require(size > 0 && size % 2 == 1, "a submanifold kernel must be positive and odd on every axis, not ", kernel);
  }
  require(kernel.volume() <= kMaxTaps, "the kernel ", kernel, " has more taps than the limit of ", kMaxTaps);
  for (int axis = 0; axis < kernel.rank(); ++axis) {
    require(dilation[axis] > 0, "the dilation must be positive on every axis, not ", dilation);
    require(dilation[axis] <= kMaxExtent && (kernel[axis] - 1) * dilation[axis] < kMaxExtent, "the kernel ", kernel,
            " with dilation ", dilation, " spans more cells than the limit of ", kMaxExtent);
  }
  return {right_aligned(kernel), right_aligned(dilation)};
}

[[noreturn]] void refuse_site(const detail::SiteSurvey& survey, const Shape& grid, std::int64_t samples,
                              bool batch_size_given) {
  const Shape site(std::span(survey.bad).first(1 + grid.rank()));
  const std::string row = "coords row " + std::to_string(survey.bad_row) + " is " + to_string(site) + ": ";
  for (int axis = 0; axis < grid.rank(); ++axis) {
    const std::int64_t position = site[1 + axis];
    require(position >= 0 && position < grid[axis], row, "position ", position, " on axis ", axis,
            " is outside the grid ", grid);
  }
  require(site[0] >= 0, row, "batch index ", site[0], " is negative");
  refuse(row, "batch index ", site[0], " is not below ",
         batch_size_given ? "the batch size " : "this grid's limit on the batch size, ", samples);
}

}  // namespace

Device Map::device() const { return data_->device; }
std::int64_t Map::rows() const { return data_->rows; }
Shape Map::kernel() const { return data_->kernel; }

std::int64_t check_sites(const Context& context, const Sites& sites, std::optional<std::int64_t> batch_size) {
  const View& coords = sites.coords;
  require(coords.dtype == DType::kInt32 || coords.dtype == DType::kInt64, "coords must be int32 or int64, not ",
          coords.dtype);
  const detail::Grid grid = checked_grid(sites, batch_size);
  const detail::SiteSurvey survey = detail::backend_for(coords.device).survey(context, coords, grid);
  if (survey.bad_row >= 0) refuse_site(survey, sites.grid, grid.samples, batch_size.has_value());
  return survey.batch_size;
}

Map submanifold_map(const Context& context, const Sites& sites, const Shape& kernel, const Shape& dilation) {
  const View& coords = sites.coords;
  require(coords.dtype == DType::kInt32, "a map needs int32 coords, not ", coords.dtype);
  const detail::Grid grid = checked_grid(sites, std::nullopt);
  const detail::Stencil stencil = checked_stencil(kernel, dilation, sites.grid);
  return Map(detail::backend_for(coords.device).submanifold_map(context, coords, grid, stencil));
}

std::int64_t count_pairs(const Context& context, const Map& map) {
  return detail::backend_for(map.device()).count_pairs(context, map.data());
}

}  // namespace tapconv
