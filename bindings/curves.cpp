#include "tapconv/curves.h"

#include "module.h"

namespace tapconv::python {

void bind_curves(nb::module_& module) {
  nb::enum_<Curve>(module, "Curve").value("z_order", Curve::kZOrder).value("hilbert", Curve::kHilbert);

  module.def(
      "encode_sites",
      [](Curve curve, const Tensor& coords, const Extents& grid, std::int64_t batch_size, const Tensor& codes) {
        const Sites sites = to_sites(coords, grid);
        run(sites.coords.device, encode_sites, curve, sites, batch_size, to_view(codes, "codes"));
      },
      "curve"_a, "coords"_a, "grid"_a, "batch_size"_a, "codes"_a);

  module.def(
      "decode_sites",
      [](Curve curve, const Tensor& codes, const Tensor& coords, const Extents& grid) {
        const View view = to_view(codes, "codes");
        run(view.device, decode_sites, curve, view, to_sites(coords, grid));
      },
      "curve"_a, "codes"_a, "coords"_a, "grid"_a);
}

}  // namespace tapconv::python
