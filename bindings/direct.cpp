#include "direct.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "context.h"
#include "tapconv/curves.h"
#include "tapconv/dense.h"
#include "tapconv/lookup.h"
#include "tapconv/reduce.h"
#include "tensor.h"

namespace tapconv::python {
namespace {

using namespace nb::literals;
using Extents = std::vector<std::int64_t>;
using BatchSize = std::optional<std::int64_t>;

/// From a map, or from a tuple of a table's fields.
Links to_links(nb::handle links) {
  if (nb::isinstance<Map>(links)) return nb::cast<const Map&>(links);
  const auto [rows, weights, scatters] = nb::cast<std::tuple<nb::handle, std::optional<nb::handle>, bool>>(links);
  return RowTable{to_view(rows, "rows"), to_optional_view(weights.value_or(nb::none()), "weights"), scatters};
}

void bind_reduce(nb::module_& module) {
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("mean", Reduction::kMean)
      .value("max", Reduction::kMax);

  const auto bind = [&](const char* name, auto operation) {
    module.def(
        name,
        [=](nb::handle links, Reduction reduction, nb::handle operand, nb::handle result, nb::handle trace) {
          const View view = to_view(operand, "features");
          run(view.device, operation, to_links(links), reduction, view, to_view(result, "result"),
              to_optional_view(trace, "trace"));
        },
        "links"_a, "reduction"_a, "operand"_a, "result"_a, "trace"_a.none());
  };
  bind("reduce", reduce);
  bind("reduce_grad", reduce_grad);
}

void bind_lookup(nb::module_& module) {
  module.def(
      "find_rows",
      [](nb::handle coords, const Extents& grid, nb::handle points, const Extents& scale, nb::handle rows,
         BatchSize batch_size) {
        const Sites sites = to_sites(coords, grid);
        run(sites.coords.device, find_rows, sites, to_view(points, "points"), Shape(scale), to_view(rows, "rows"),
            batch_size);
      },
      "coords"_a, "grid"_a, "points"_a, "scale"_a, "rows"_a, "batch_size"_a.none());

  module.def(
      "find_corners",
      [](nb::handle coords, const Extents& grid, nb::handle points, nb::handle rows, nb::handle weights,
         BatchSize batch_size) {
        const Sites sites = to_sites(coords, grid);
        run(sites.coords.device, find_corners, sites, to_view(points, "points"), to_view(rows, "rows"),
            to_view(weights, "weights"), batch_size);
      },
      "coords"_a, "grid"_a, "points"_a, "rows"_a, "weights"_a, "batch_size"_a.none());

  module.def("prune_sites", [](nb::handle coords, const Extents& grid, nb::handle keep) {
    const Sites sites = to_sites(coords, grid);
    const PrunedSites pruned = run_for_tensors(sites.coords.device, prune_sites, sites, to_view(keep, "keep"));
    return nb::make_tuple(to_tensor(pruned.coords), to_tensor(pruned.rows));
  });
}

void bind_dense(nb::module_& module) {
  module.def("to_dense", [](nb::handle coords, nb::handle features, nb::handle dense) {
    const View view = to_view(coords, "coords");
    run(view.device, to_dense, view, to_view(features, "features"), to_view(dense, "dense"));
  });

  module.def("from_dense", [](nb::handle coords, nb::handle dense, nb::handle features) {
    const View view = to_view(coords, "coords");
    run(view.device, from_dense, view, to_view(dense, "dense"), to_view(features, "features"));
  });

  module.def("nonzero_sites", [](nb::handle dense) {
    const View view = to_view(dense, "dense");
    return to_tensor(run_for_tensors(view.device, nonzero_sites, view));
  });
}

void bind_curves(nb::module_& module) {
  nb::enum_<Curve>(module, "Curve").value("z_order", Curve::kZOrder).value("hilbert", Curve::kHilbert);

  module.def("encode_sites",
             [](Curve curve, nb::handle coords, const Extents& grid, std::int64_t batch_size, nb::handle codes) {
               const Sites sites = to_sites(coords, grid);
               run(sites.coords.device, encode_sites, curve, sites, batch_size, to_view(codes, "codes"));
             });

  module.def("decode_sites", [](Curve curve, nb::handle codes, nb::handle coords, const Extents& grid) {
    const View view = to_view(codes, "codes");
    run(view.device, decode_sites, curve, view, to_sites(coords, grid));
  });
}

}  // namespace

void bind_direct(nb::module_& module) {
  bind_reduce(module);
  bind_lookup(module);
  bind_dense(module);
  bind_curves(module);
}

}  // namespace tapconv::python
