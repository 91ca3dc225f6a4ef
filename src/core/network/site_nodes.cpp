// The nodes of a network's inputs and its structure: sites and maps.

#include <algorithm>
#include <array>
#include <vector>

#include "core/check.h"
#include "core/check_sites.h"
#include "core/generic/arrays.h"
#include "core/jobs.h"
#include "core/network/copies.h"
#include "core/network/node_reader.h"
#include "tapconv/voxelize.h"

namespace tapconv::detail::network {
namespace {

std::int64_t read_capacity(NodeReader& in) { return in.integer("a capacity", 1, kMaxRows); }

Value sites_value(const Shape& grid, std::int64_t batch_size, std::int64_t capacity, int level) {
  checked_grid(grid, batch_size);
  return {Value::Kind::kSites, DType::kInt32, {capacity, 1 + grid.rank()}, level, grid, batch_size};
}

void require_within(const Shape& box, const Shape& grid) {
  require(std::ranges::equal(box, grid, std::less_equal()), "the grid ", grid, " does not hold ", box);
}

/// Makes these sites the running node's new level.
void admit(const Frame& frame, const View& coords, const Shape& grid, const std::int32_t* used_rows = nullptr) {
  const SiteSet sites{coords, checked_grid(grid, frame.node().value.batch_size), used_rows};
  run(frame.context, frame.device, AdmitSites{sites, frame.new_level(), frame.report.has_outside(), frame.is_padded()});
}

/// Makes the sites that `input` reaches the running node's new level.
void reach(const Frame& frame, const Sites& input, const Geometry& geometry) {
  const Value& value = frame.node().value;
  if (frame.is_padded()) return reach_level(frame.context, input, geometry, value.batch_size, frame.new_level());
  admit(frame, reached_sites(frame.context, input, geometry, value.batch_size).view, value.grid);
}

/// `box` is the part of the grid that the caller's sites may lie in.
Node read_coords(NodeReader& in) {
  require(in.id() == 0, "only the first node may be an input");
  const Shape grid = in.shape();
  const Shape box = in.shape();
  const std::int64_t batch_size = in.integer("the batch size", 1, kMaxRows);
  const Value value = sites_value(grid, batch_size, read_capacity(in), kNewLevel);
  require_within(box, grid);
  in.add_input({"coords", "coords", DType::kInt32, value.shape, 0, box, batch_size});
  return {value, [=](Frame& frame) { admit(frame, frame.inputs.back(), box, frame.report.input_rows()); }};
}

Node read_features(NodeReader& in) {
  const Source sites = in.sites();
  require(in.id() == 1 && in.kind_of(sites) == "coords", "only the node after the coordinates may be their features");
  const DType dtype = in.dtype();
  const Value value = array_value(dtype, {sites.shape[0], in.integer("the channels", 1, kMaxChannels)}, sites.level);
  in.add_input({"features", "features", dtype, value.shape, 0, {}, 0});
  return {value, [](Frame& frame) { copy_rows(frame.context, frame.inputs.front(), frame.result(), 0); }};
}

Node read_voxelize(NodeReader& in) {
  require(in.id() == 0, "only the first node may be an input");
  const View points{nullptr, in.dtype(), Device::meta(), {kMaxRows, in.integer("the columns", 3, kMaxChannels)}};
  const auto xyz = [&] { return Xyz{in.real(), in.real(), in.real()}; };
  const Xyz voxel_size = xyz();
  const Bounds bounds{xyz(), xyz()};
  const Shape grid = voxelize({}, points, voxel_size, bounds).grid;
  in.add_input({"points", "points", points.dtype, points.shape, kNoLevel, {}, 0});
  const Binning binning = Binning::covering(bounds, voxel_size, points.dtype);
  const auto find_voxels = [=](Frame& frame) {
    View given = frame.inputs.front();
    if (frame.is_padded()) {
      return frame.set_byproduct(run(frame.context, frame.device,
                                     VoxelizeLevel{given, frame.report.input_rows(), binning, frame.new_level()}));
    }
    if (frame.device == Device::cpu()) given.shape = {*frame.report.input_rows(), given.shape[1]};
    Voxels voxels = voxelize(frame.context, given, voxel_size, bounds);
    admit(frame, voxels.coords.view, grid);
    frame.set_byproduct(std::move(voxels.features));
  };
  return {sites_value(grid, 1, read_capacity(in), kNewLevel), find_voxels};
}

Node read_voxel_means(NodeReader& in) {
  const Source sites = in.sites();
  require(in.kind_of(sites) == "voxelize", "node ", sites.id, " does not voxelise");
  const NodeInfo& points = in.first_input();
  const auto run = [sites = sites.id](Frame& frame) {
    copy_rows(frame.context, frame.byproduct(sites).view, frame.result(), 0);
  };
  return {array_value(points.dtype, {sites.shape[0], points.shape[1]}, sites.level), run};
}

/// The same rows, with their axes in another order, or in a larger grid.
Node read_regrid(NodeReader& in) {
  const Source sites = in.sites();
  const Shape axes = in.shape();
  const Shape grid = in.shape();
  const std::int64_t batch_size = in.integer("the batch size", sites.batch_size, kMaxRows);
  require_within(permuted(sites.grid, axes), grid);
  const auto run = [axes, sites = sites.id](Frame& frame) {
    for (int column = 0; column <= axes.rank(); ++column) {
      copy_channels(frame.context, frame.view(sites), column == 0 ? 0 : 1 + axes[column - 1], frame.result(), column,
                    1);
    }
  };
  return {sites_value(grid, batch_size, sites.shape[0], sites.level), run};
}

Node read_reached_sites(NodeReader& in) {
  const Source sites = in.sites();
  const Geometry geometry = in.geometry();
  const Value value = sites_value(output_grid(sites.grid, geometry), sites.batch_size, read_capacity(in), kNewLevel);
  const auto run = [=](Frame& frame) { reach(frame, frame.sites(sites.id), geometry); };
  const std::int64_t most = std::min(sites.shape[0] * geometry.kernel.volume(), sites.batch_size * value.grid.volume());
  return {value, run, Storage::kPlanned, most * value.shape[1] * size_of(DType::kInt32)};
}

/// Every site that either set has, once each and in lexicographic order.
Node read_union(NodeReader& in) {
  const Source first = in.sites();
  const Source second = in.sites();
  require(first.grid == second.grid, "the grids ", first.grid, " and ", second.grid, " differ");
  const int axes = first.grid.rank();
  const auto filled = [&](std::int64_t extent) { return Shape(std::vector(axes, extent)); };
  const Geometry same{filled(1), filled(1), filled(0), filled(1)};
  const Value value =
      sites_value(first.grid, std::max(first.batch_size, second.batch_size), read_capacity(in), kNewLevel);
  const auto run = [=](Frame& frame) {
    const std::int64_t rows = frame.view(first.id).shape[0] + frame.view(second.id).shape[0];
    const Array both = detail::run(frame.context, frame.device, Allocate{DType::kInt32, {rows, 1 + axes}});
    copy_rows(frame.context, frame.view(first.id), both.view, 0);
    copy_rows(frame.context, frame.view(second.id), both.view, frame.view(first.id).shape[0]);
    reach(frame, {both.view, value.grid}, same);
  };
  return {value, run, Storage::kPlanned, 2 * (first.shape.volume() + second.shape.volume()) * size_of(DType::kInt32)};
}

Node map_node(const Value& input, const Value& output, const Shape& kernel, std::function<void(Frame&)> run) {
  const Shape shape{output.shape[0], std::min(kernel.volume(), kMaxTaps)};  // More taps are refused when it runs.
  return {{.kind = Value::Kind::kMap, .shape = shape, .level = output.level, .input_level = input.level},
          std::move(run),
          Storage::kExternal,
          shape.volume() * size_of(DType::kInt32)};
}

Node read_submanifold_map(NodeReader& in) {
  const Source sites = in.sites();
  const Shape kernel = in.shape();
  const Shape dilation = in.shape();
  const bool channelwise = in.flag();
  return map_node(sites, sites, kernel, [=](Frame& frame) {
    const MapOptions options{.channelwise = channelwise, .pair_products = frame.node().pair_products};
    frame.set_result(padded_submanifold_map(frame.context, frame.sites(sites.id), kernel, dilation, options));
  });
}

Node read_conv_map(NodeReader& in) {
  const Source input = in.sites();
  const Source output = in.sites();
  const Geometry geometry = in.geometry();
  const MapOptions options{.reversible = in.flag(), .channelwise = in.flag()};
  Node node = map_node(input, output, geometry.kernel, [=](Frame& frame) {
    frame.set_result(padded_conv_map(frame.context, frame.sites(input.id), frame.sites(output.id), geometry,
                                     {options.reversible, options.channelwise, frame.node().pair_products}));
  });
  if (options.reversible) node.external_bytes += input.shape[0] * node.value.shape[1] * size_of(DType::kInt32);
  return node;
}

Node read_transposed_map(NodeReader& in) {
  const Source map = in.map();
  const Source output = in.sites();
  require(output.level == map.input_level, "node ", output.id, " is not the level that the map reads");
  Node node = map_node(map, output, {map.shape[1]},
                       [map = map.id](Frame& frame) { frame.set_result(frame.map(map).transposed()); });
  node.external_bytes = 0;
  return node;
}

}  // namespace

std::span<const NodeKind> site_kinds() {
  static constexpr auto kKinds = std::to_array<NodeKind>({
      {"coords", read_coords},
      {"features", read_features},
      {"voxelize", read_voxelize},
      {"voxel_means", read_voxel_means},
      {"regrid", read_regrid},
      {"reached_sites", read_reached_sites},
      {"union", read_union},
      {"submanifold_map", read_submanifold_map},
      {"conv_map", read_conv_map},
      {"transposed_map", read_transposed_map},
  });
  return kKinds;
}

}  // namespace tapconv::detail::network
