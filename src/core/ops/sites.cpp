// Validates sites and kernels, and turns them into the geometry that back ends read.

#include "tapconv/sites.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "core/check.h"
#include "core/check_sites.h"
#include "core/geometry.h"
#include "core/jobs.h"
#include "core/ops/padded_sites.h"

namespace tapconv {
namespace {

using detail::check_grid;
using detail::checked_grid;
using detail::checked_sites;
using detail::refuse;
using detail::require;
using detail::right_aligned;

detail::SiteSet checked_map_sites(const detail::PaddedSites& sites, std::optional<std::int64_t> batch_size = {}) {
  require(sites.coords.dtype == DType::kInt32, "a map needs int32 coords, not ", sites.coords.dtype);
  return {sites.coords, checked_sites(sites, batch_size).grid, sites.used_rows, sites.index};
}

/// Lowers both grids' limits on the sample index to the smaller one, so that every sample has cells in both.
void share_samples(detail::Grid& first, detail::Grid& second) {
  first.samples = second.samples = std::min(first.samples, second.samples);
}

void check_axes(const char* name, const Shape& shape, const Shape& grid) {
  require(shape.rank() == grid.rank(), "the ", name, " ", shape, " must have as many axes as the grid ", grid);
}

void check_kernel(const Shape& kernel, const Shape& dilation, const Shape& grid) {
  check_axes("kernel", kernel, grid);
  check_axes("dilation", dilation, grid);
  for (const std::int64_t size : kernel) require(size > 0, "the kernel must be positive on every axis, not ", kernel);
  require(kernel.volume() <= kMaxTaps, "the kernel ", kernel, " has more taps than the limit of ", kMaxTaps);
  for (int axis = 0; axis < kernel.rank(); ++axis) {
    require(dilation[axis] > 0, "the dilation must be positive on every axis, not ", dilation);
    require(dilation[axis] <= kMaxExtent && (kernel[axis] - 1) * dilation[axis] < kMaxExtent, "the kernel ", kernel,
            " with dilation ", dilation, " spans more cells than the limit of ", kMaxExtent);
  }
}

/// No sum in `Stencil::source` is longer than the padded grid, whose last position these limits keep within an int.
void check_geometry(const Geometry& geometry, const Shape& grid) {
  static_assert(kMaxExtent + 2 * kMaxPadding - 1 <= std::numeric_limits<int>::max());
  check_kernel(geometry.kernel, geometry.dilation, grid);
  check_axes("stride", geometry.stride, grid);
  check_axes("padding", geometry.padding, grid);
  for (int axis = 0; axis < grid.rank(); ++axis) {
    require(geometry.stride[axis] >= 1 && geometry.stride[axis] <= kMaxExtent, "the stride must be between 1 and ",
            kMaxExtent, " on every axis, not ", geometry.stride);
    require(geometry.padding[axis] >= 0 && geometry.padding[axis] <= kMaxPadding, "the padding must be between 0 and ",
            kMaxPadding, " on every axis, not ", geometry.padding);
  }
}

detail::Stencil stencil_of(const Geometry& geometry) {
  return {right_aligned(geometry.kernel), right_aligned(geometry.dilation), right_aligned(geometry.stride),
          right_aligned(geometry.padding, 0), geometry.transposed};
}

detail::Stencil checked_submanifold_stencil(const Shape& kernel, const Shape& dilation, const Shape& grid) {
  for (const std::int64_t size : kernel) {
    require(size > 0 && size % 2 == 1, "a submanifold kernel must be positive and odd on every axis, not ", kernel);
  }
  check_kernel(kernel, dilation, grid);
  detail::Stencil stencil{right_aligned(kernel), right_aligned(dilation)};
  for (int axis = 0; axis < kMaxDimensions; ++axis) {
    stencil.padding[axis] = stencil.size[axis] / 2 * stencil.dilation[axis];
  }
  return stencil;
}

detail::SiteStep checked_step(const View& coords, const Level& level, std::optional<std::int64_t> batch_size) {
  const auto& [grid, geometry] = level;
  detail::SiteStep step{checked_map_sites({{coords, grid}}, batch_size).grid,
                        checked_grid(output_grid(grid, geometry), batch_size), stencil_of(geometry)};
  share_samples(step.input, step.output);
  return step;
}

/// The first steps, whose sites together keep within the limit. That is judged by an upper bound, because finding the
/// true number of sites would run out of memory first.
std::span<const detail::SiteStep> within_row_limit(std::span<const detail::SiteStep> steps, std::int64_t rows) {
  std::int64_t total = 0;
  for (std::size_t index = 0; index < steps.size(); ++index) {
    rows = std::min(steps[index].output.cells(), rows * steps[index].stencil.reversed().most_sources());
    total += rows;
    if (total <= kMaxRows) continue;
    require(index > 0, "the layer could create ", rows, " sites, but the limit is ", kMaxRows);
    return steps.first(index);
  }
  return steps;
}

[[noreturn]] void refuse_site(const detail::CoordsScan& scan, const Shape& grid, std::int64_t samples,
                              bool batch_size_given) {
  const Shape site(std::span(scan.bad).first(1 + grid.rank()));
  const std::string row = "coords row " + std::to_string(scan.bad_row) + " is " + to_string(site) + ": ";
  for (int axis = 0; axis < grid.rank(); ++axis) {
    const std::int64_t position = site[1 + axis];
    require(position >= 0 && position < grid[axis], row, "position ", position, " on axis ", axis,
            " is outside the grid ", grid);
  }
  require(site[0] >= 0, row, "batch index ", site[0], " is negative");
  refuse(row, "batch index ", site[0], " is not below ",
         batch_size_given ? "the batch size " : "this grid's limit on the batch size, ", samples);
}

std::int64_t scan_sites(const Context& context, const Sites& sites, std::optional<std::int64_t> batch_size,
                        const detail::SiteSet* own) {
  const View& coords = sites.coords;
  require(coords.dtype == DType::kInt32 || coords.dtype == DType::kInt64, "coords must be int32 or int64, not ",
          coords.dtype);
  const detail::Grid grid = checked_sites(sites, batch_size).grid;
  const detail::CoordsScan scan = detail::run(context, coords.device, detail::ScanCoords{coords, grid, own});
  if (scan.bad_row >= 0) refuse_site(scan, sites.grid, grid.samples, batch_size.has_value());
  return scan.batch_size;
}

}  // namespace

Device Map::device() const { return data_->device; }
std::int64_t Map::input_rows() const { return data_->input_rows; }
std::int64_t Map::output_rows() const { return data_->output_rows; }
Shape Map::kernel() const { return data_->kernel; }

Map Map::transposed() const {
  require(!data_->submanifold, "a submanifold map cannot be transposed");
  require(data_->reversible, "only a map that was built with `reversible` can be transposed");
  return Map(detail::run({}, device(), detail::TransposeMap{*data_}));
}

std::int64_t check_sites(const Context& context, const Sites& sites, std::optional<std::int64_t> batch_size) {
  return scan_sites(context, sites, batch_size, nullptr);
}

std::int64_t detail::own_sites(const Context& context, const Sites& sites, std::optional<std::int64_t> batch_size,
                               const PaddedSites& own) {
  const SiteSet checked = checked_map_sites(own);
  require(sites.coords.device.kind == Device::Kind::kCuda, "coords must be on a GPU");
  check_array({"the copy", own.coords}, DType::kInt32, sites.coords.shape, {"coords", sites.coords});
  return scan_sites(context, sites, batch_size, &checked);
}

Shape output_grid(const Shape& input_grid, const Geometry& geometry) {
  check_grid(input_grid);
  check_geometry(geometry, input_grid);
  const auto& [kernel, stride, padding, dilation, transposed] = geometry;
  std::array<std::int64_t, kMaxDimensions> extents{};
  for (int axis = 0; axis < input_grid.rank(); ++axis) {
    const std::int64_t overhang = (kernel[axis] - 1) * dilation[axis] + 1 - 2 * padding[axis];
    if (transposed) {
      extents[axis] = (input_grid[axis] - 1) * stride[axis] + overhang;
      require(extents[axis] > 0, "the padding ", padding, " leaves nothing of the output grid on axis ", axis);
    } else {
      require(overhang <= input_grid[axis], "the kernel ", kernel, " with dilation ", dilation,
              " is larger than the grid ", input_grid, " with padding ", padding, " on axis ", axis);
      extents[axis] = (input_grid[axis] - overhang) / stride[axis] + 1;
    }
  }
  const Shape grid{std::span(extents).first(input_grid.rank())};
  check_grid(grid, "the output grid");
  return grid;
}

Array reached_sites(const Context& context, const Sites& input, const Geometry& geometry,
                    std::optional<std::int64_t> batch_size) {
  return reached_levels(context, input.coords, std::array{Level{input.grid, geometry}}, batch_size).front();
}

std::vector<Array> reached_levels(const Context& context, const View& coords, std::span<const Level> levels,
                                  std::optional<std::int64_t> batch_size, bool check) {
  return detail::reached_levels_while(context, coords, levels, batch_size, check, {});
}

std::vector<Array> detail::reached_levels_while(const Context& context, const View& coords,
                                                std::span<const Level> levels, std::optional<std::int64_t> batch_size,
                                                bool check, std::function<void()> meanwhile) {
  require(!levels.empty(), "there must be at least one level");
  std::vector<SiteStep> steps;
  steps.reserve(levels.size());
  for (const Level& level : levels) steps.push_back(checked_step(coords, level, batch_size));
  std::vector<Array> results;
  while (results.size() < steps.size()) {
    const View input = results.empty() ? coords : results.back().view;
    const auto left = std::span<const SiteStep>(steps).subspan(results.size());
    const ReachedSites job{input, within_row_limit(left, input.shape[0]), std::exchange(meanwhile, {})};
    const auto [found, all_inside] = run(context, coords.device, job);
    if (check && results.empty() && !all_inside) check_sites(context, {coords, levels[0].input_grid}, batch_size);
    results.insert(results.end(), found.begin(), found.end());
  }
  return results;
}

void detail::reach_level(const Context& context, const Sites& input, const Geometry& geometry, std::int64_t batch_size,
                         const LevelRoom& level) {
  const SiteStep step = checked_step(input.coords, {input.grid, geometry}, batch_size);
  run(context, input.coords.device,
      ReachLevel{input.coords, within_row_limit({&step, 1}, input.coords.shape[0]).front(), level});
}

Map submanifold_map(const Context& context, const Sites& sites, const Shape& kernel, const Shape& dilation,
                    const MapOptions& options) {
  return detail::padded_submanifold_map(context, {sites}, kernel, dilation, options);
}

Map detail::padded_submanifold_map(const Context& context, const PaddedSites& sites, const Shape& kernel,
                                   const Shape& dilation, const MapOptions& options) {
  const SiteSet checked = checked_map_sites(sites);
  const Stencil stencil = checked_submanifold_stencil(kernel, dilation, sites.grid);
  return Map(run(context, sites.coords.device, SubmanifoldMap{checked, stencil, options}));
}

Map conv_map(const Context& context, const Sites& input, const Sites& output, const Geometry& geometry,
             const MapOptions& options) {
  return detail::padded_conv_map(context, {input}, {output}, geometry, options);
}

Map detail::padded_conv_map(const Context& context, const PaddedSites& input, const PaddedSites& output,
                            const Geometry& geometry, const MapOptions& options) {
  SiteSet inputs = checked_map_sites(input);
  SiteSet outputs = checked_map_sites(output);
  const Device device = input.coords.device;
  require(output.coords.device == device, "the output sites are on ", output.coords.device,
          ", but the input sites are on ", device);
  share_samples(inputs.grid, outputs.grid);

  // Several fine grids have the same coarse one, so only the untransposed direction has a single right answer.
  const Shape& fine = geometry.transposed ? output.grid : input.grid;
  const Shape& coarse = geometry.transposed ? input.grid : output.grid;
  const Shape expected = output_grid(fine, {geometry.kernel, geometry.stride, geometry.padding, geometry.dilation});
  require(coarse == expected, "the ", geometry.transposed ? "input" : "output", " grid is ", coarse,
          ", but this geometry pairs the ", geometry.transposed ? "output" : "input", " grid ", fine, " with ",
          expected);
  return Map(run(context, device, ConvMap{inputs, outputs, stencil_of(geometry), options}));
}

std::int64_t count_pairs(const Context& context, const Map& map) {
  return detail::run(context, map.device(), detail::CountPairs{map.data()});
}

}  // namespace tapconv
