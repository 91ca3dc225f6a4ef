#include "tapconv/dense.h"

#include "module.h"

namespace tapconv::python {

void bind_dense(nb::module_& module) {
  module.def(
      "to_dense",
      [](const Tensor& coords, const Tensor& features, const Tensor& dense) {
        const View view = to_view(coords, "coords");
        run(view.device, to_dense, view, to_view(features, "features"), to_view(dense, "dense"));
      },
      "coords"_a, "features"_a, "dense"_a);

  module.def(
      "from_dense",
      [](const Tensor& coords, const Tensor& dense, const Tensor& features) {
        const View view = to_view(coords, "coords");
        run(view.device, from_dense, view, to_view(dense, "dense"), to_view(features, "features"));
      },
      "coords"_a, "dense"_a, "features"_a);

  module.def(
      "nonzero_sites",
      [](const Tensor& dense) {
        const View view = to_view(dense, "dense");
        return to_tensor(run_for_tensors(view.device, nonzero_sites, view));
      },
      "dense"_a);
}

}  // namespace tapconv::python
