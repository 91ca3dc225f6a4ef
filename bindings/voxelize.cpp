#include "tapconv/voxelize.h"

#include "module.h"

namespace tapconv::python {

void bind_voxelize(nb::module_& module) {
  module.def(
      "voxelize",
      [](const Tensor& points, const Xyz& voxel_size, const std::optional<std::pair<Xyz, Xyz>>& box) {
        const View view = to_view(points, "points");
        const auto bounds = box ? std::optional(Bounds{box->first, box->second}) : std::nullopt;
        const Voxels voxels = run_for_tensors(view.device, voxelize, view, voxel_size, bounds);
        return std::tuple(to_tensor(voxels.coords), to_tensor(voxels.features), to_tensor(voxels.point_rows),
                          Extents(voxels.grid.begin(), voxels.grid.end()));
      },
      "points"_a, "voxel_size"_a, "bounds"_a.none(),
      "Returns the coordinates, the features, each point's row and the grid.");
}

}  // namespace tapconv::python
