#include "tapconv/sites.h"

#include <cstring>

#include "core/check.h"
#include "core/check_sites.h"
#include "core/generic/arrays.h"
#include "core/jobs.h"
#include "core/ops/padded_sites.h"
#include "identity_map.h"
#include "module.h"

namespace tapconv::python {
namespace {

using GeometryFields = std::tuple<Extents, Extents, Extents, Extents, bool>;

Geometry to_geometry(const GeometryFields& fields) {
  const auto& [kernel, stride, padding, dilation, transposed] = fields;
  return {Shape(kernel), Shape(stride), Shape(padding), Shape(dilation), transposed};
}

/// What a GPU builds to look up some sites. The first call that needs an empty one fills it.
struct SiteIndex {
  std::shared_ptr<const void> data;
  Shape grid;
  void* stream = nullptr;
};

/// With the index, if it serves them on this stream.
detail::PaddedSites indexed(const Sites& sites, SiteIndex* index, const Context& context) {
  if (index != nullptr && index->grid.rank() == 0) *index = {{}, sites.grid, context.stream};
  const bool serves = index != nullptr && index->grid == sites.grid && index->stream == context.stream;
  return {sites, nullptr, serves ? &index->data : nullptr};
}

std::tuple<Tensor, std::int64_t, SiteIndex> own_sites(const Tensor& coords, const Extents& grid, BatchSize batch_size) {
  const Operand given = to_operand(coords, "coords");
  const Operand own = new_operand(given, given.view.shape, DType::kInt32);
  const Context context = current_context(given.view.device);
  const Shape shape(grid);
  SiteIndex index;
  // The index may never be needed, and beside a larger one the wait is too short to matter.
  constexpr std::int64_t kMostIndexedRows = 1 << 21;
  const bool indexes = given.view.shape.rank() == 2 && given.view.shape[0] <= kMostIndexedRows;
  const std::int64_t samples = run_unlocked(context, detail::own_sites, Sites{given.view, shape}, batch_size,
                                            indexed({own.view, shape}, indexes ? &index : nullptr, context));
  return {Tensor(own.tensor), samples, std::move(index)};
}

Tensor copy_coords(const Tensor& coords) {
  const Operand from = to_operand(coords, "coords", DType::kInt32);
  const Operand to = new_operand(from, from.view.shape);
  const detail::CopyStrided copy{from.view.data, to.view.data, sizeof(int), 1, {from.view.shape.volume()}, {1}, {1}};
  run(from.view.device, detail::run<detail::CopyStrided>, from.view.device, copy);
  return Tensor(to.tensor);
}

std::pair<Extents, Extents> coords_range(const Tensor& coords) {
  const Operand given = to_operand(coords, "coords", DType::kInt32);
  const View& view = given.view;
  detail::check_table({"coords", view}, "1 + dimensions");
  detail::require(view.shape.volume() > 0 && view.shape[1] <= 1 + kMaxDimensions, "coords of shape ", view.shape,
                  " have no range");
  const auto [least, greatest] = run_unlocked(current_context(view.device), detail::run<detail::CoordsRange>,
                                              view.device, detail::CoordsRange{view});
  return {{least.begin(), least.begin() + view.shape[1]}, {greatest.begin(), greatest.begin() + view.shape[1]}};
}

}  // namespace

void bind_sites(nb::module_& module) {
  module.attr("MAX_ROWS") = kMaxRows;
  module.attr("MAX_CHANNELS") = kMaxChannels;

  module.def(
      "check_grid",
      [](const Extents& grid, BatchSize batch_size) {
        const View no_coords{nullptr, DType::kInt32, Device::meta(), {0, 1 + std::ssize(grid)}};
        check_sites(Context{}, {no_coords, Shape(grid)}, batch_size);
      },
      "grid"_a, "batch_size"_a.none(), "`check_sites` without coordinates.");

  module.def(
      "check_sites",
      [](const Tensor& coords, const Extents& grid, BatchSize batch_size) {
        const Sites sites = to_sites(coords, grid);
        return run_unlocked(current_context(sites.coords.device), check_sites, sites, batch_size);
      },
      "coords"_a, "grid"_a, "batch_size"_a.none());

  nb::class_<SiteIndex>(module, "SiteIndex", nb::is_final(), "Maps on the same sites can share it.").def(nb::init());
  module.def("own_sites", own_sites, "coords"_a, "grid"_a, "batch_size"_a.none(),
             "`check_sites` on a GPU. Returns an int32 copy, the number of samples, and an index for the first map.");
  module.def("copy_coords", copy_coords, "coords"_a, "On a GPU it takes half the host's time of `clone`.");

  module.def("coords_range", coords_range, "coords"_a,
             "The least and the greatest of each column, on a GPU, which it waits for.");

  module.def(
      "same_bytes",
      [](const Tensor& first, const Tensor& second) {
        const View a = to_view(first, "coords");
        const View b = to_view(second, "coords");
        if (a.device != Device::cpu() || b.device != Device::cpu()) throw nb::value_error("coords must be on the CPU");
        return a.bytes() == b.bytes() && (a.bytes() == 0 || std::memcmp(a.data, b.data, a.bytes()) == 0);
      },
      "first"_a, "second"_a, "For CPU tensors. It takes a fraction of the time of `torch.equal`.");

  module.def(
      "reached_levels",
      [](const Tensor& coords, const std::vector<std::pair<Extents, GeometryFields>>& fields, BatchSize batch_size,
         bool check, const std::function<void()>& meanwhile) {
        const View view = to_view(coords, "coords");
        std::vector<Level> levels;
        levels.reserve(fields.size());
        for (const auto& [grid, geometry] : fields) levels.push_back({Shape(grid), to_geometry(geometry)});
        std::vector<Tensor> results;
        for (const Array& level :
             run_for_tensors(view.device, detail::reached_levels_while, view, levels, batch_size, check, meanwhile)) {
          results.push_back(to_tensor(level));
        }
        return results;
      },
      "coords"_a, "levels"_a, "batch_size"_a.none(), "check"_a, "meanwhile"_a.none() = nb::none(),
      "A level is its input's grid and its geometry. `meanwhile` is called only before a wait.");

  nb::class_<Map>(module, "Map", nb::is_final())
      .def_prop_ro("input_rows", &Map::input_rows)
      .def_prop_ro("output_rows", &Map::output_rows)
      .def("transposed", &Map::transposed);

  module.def(
      "submanifold_map",
      [](const Tensor& coords, const Extents& grid, const Extents& kernel, const Extents& dilation, bool channelwise,
         std::int64_t pair_products, SiteIndex* index) {
        const Sites sites = to_sites(coords, grid);
        const Context context = current_context(sites.coords.device);
        return run_in(context, sites.coords.device, detail::padded_submanifold_map, indexed(sites, index, context),
                      Shape(kernel), Shape(dilation),
                      MapOptions{.channelwise = channelwise, .pair_products = pair_products});
      },
      "coords"_a, "grid"_a, "kernel"_a, "dilation"_a, "channelwise"_a, "pair_products"_a = 0,
      "index"_a.none() = nb::none());

  module.def(
      "identity_map", [](const Tensor& features) { return identity_map(to_operand(features, "input")); }, "features"_a,
      "The map of one tap, through which each row reads itself.");

  module.def(
      "conv_map",
      [](const Tensor& input_coords, const Extents& input_grid, const Tensor& output_coords, const Extents& output_grid,
         const GeometryFields& geometry, bool reversible, bool channelwise, std::int64_t pair_products,
         SiteIndex* index, SiteIndex* output_index) {
        const Sites input = to_sites(input_coords, input_grid);
        const Context context = current_context(input.coords.device);
        // This map leaves out the samples that only one of two huge grids has room for, and so would its indexes.
        if (detail::check_grid(input.grid) != detail::check_grid(Shape(output_grid))) index = output_index = nullptr;
        return run_in(context, input.coords.device, detail::padded_conv_map, indexed(input, index, context),
                      indexed(to_sites(output_coords, output_grid), output_index, context), to_geometry(geometry),
                      MapOptions{reversible, channelwise, pair_products});
      },
      "input_coords"_a, "input_grid"_a, "output_coords"_a, "output_grid"_a, "geometry"_a, "reversible"_a,
      "channelwise"_a, "pair_products"_a = 0, "index"_a.none() = nb::none(), "output_index"_a.none() = nb::none());

  module.def(
      "count_pairs", [](const Map& map) { return run_unlocked(current_context(map.device()), count_pairs, map); },
      "map"_a);
}

}  // namespace tapconv::python
