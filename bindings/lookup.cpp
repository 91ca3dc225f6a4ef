#include "tapconv/lookup.h"

#include "module.h"

namespace tapconv::python {

void bind_lookup(nb::module_& module) {
  module.def(
      "find_rows",
      [](const Tensor& coords, const Extents& grid, const Tensor& points, const Extents& scale, const Tensor& rows,
         BatchSize batch_size) {
        const Sites sites = to_sites(coords, grid);
        run(sites.coords.device, find_rows, sites, to_view(points, "points"), Shape(scale), to_view(rows, "rows"),
            batch_size);
      },
      "coords"_a, "grid"_a, "points"_a, "scale"_a, "rows"_a, "batch_size"_a.none());

  module.def(
      "find_corners",
      [](const Tensor& coords, const Extents& grid, const Tensor& points, const Tensor& rows, const Tensor& weights,
         BatchSize batch_size) {
        const Sites sites = to_sites(coords, grid);
        run(sites.coords.device, find_corners, sites, to_view(points, "points"), to_view(rows, "rows"),
            to_view(weights, "weights"), batch_size);
      },
      "coords"_a, "grid"_a, "points"_a, "rows"_a, "weights"_a, "batch_size"_a.none());

  module.def(
      "prune_sites",
      [](const Tensor& coords, const Extents& grid, const Tensor& keep) {
        const Sites sites = to_sites(coords, grid);
        const PrunedSites pruned = run_for_tensors(sites.coords.device, prune_sites, sites, to_view(keep, "keep"));
        return std::tuple(to_tensor(pruned.coords), to_tensor(pruned.rows));
      },
      "coords"_a, "grid"_a, "keep"_a, "Returns the coordinates that are kept, and the rows that they were.");
}

}  // namespace tapconv::python
