#include "dense.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "context.h"
#include "tapconv/dense_conv.h"
#include "tapconv/tiled_matmul.h"
#include "tensor.h"

namespace tapconv::python {
namespace {

using namespace nb::literals;
using Extents = std::vector<std::int64_t>;
using GeometryFields = std::tuple<Extents, Extents, Extents, Extents, int>;
using OptionsFields = std::tuple<bool, std::string_view, int>;
// It holds references, since another thread may change the caller's lists while the GIL is released.
using TensorGrid = std::vector<std::vector<nb::object>>;

DenseGeometry to_geometry(const GeometryFields& fields) {
  const auto& [stride, padding, far_padding, dilation, groups] = fields;
  return {Shape(stride), Shape(padding), Shape(far_padding), Shape(dilation), groups};
}

KernelOptions to_options(const OptionsFields& fields) {
  const auto& [allow_tf32, kernel, splits] = fields;
  return {allow_tf32, kernel, splits};
}

DenseView to_dense_view(nb::handle tensor, const char* name) {
  const StridedView strided = to_strided_view(tensor, name);
  if (strided.is_contiguous()) return {strided.view, Layout::kChannelsFirst};
  if (strided.is_contiguous(/*innermost=*/1)) return {strided.view, Layout::kChannelsLast};
  throw std::invalid_argument(std::string(name) + " must be contiguous, with its channels first or last");
}

std::optional<DenseView> to_optional_dense_view(nb::handle tensor, const char* name) {
  if (tensor.is_none()) return {};
  return to_dense_view(tensor, name);
}

TileGrid to_tiles(const TensorGrid& tensors, const char* name) {
  TileGrid grid(tensors.size());
  for (std::size_t row = 0; row < tensors.size(); ++row) {
    grid[row].reserve(tensors[row].size());
    for (const nb::object& tensor : tensors[row]) {
      const auto [view, strides] = to_strided_view(tensor, name);
      if (view.shape.rank() != 2) {
        throw std::invalid_argument(std::string(name) + " must be a matrix, not of shape " + to_string(view.shape));
      }
      grid[row].push_back({view.data, view.dtype, view.device, view.shape[0], view.shape[1], strides[0], strides[1]});
    }
  }
  return grid;
}

/// A new tensor for each tile of the product.
TensorGrid empty_product(const TensorGrid& a_tensors, const TileGrid& a, const TileGrid& b) {
  tiled_output_shape(a, b);  // Or a product beyond the limits would fail for lack of memory.
  TensorGrid c(a.size());
  const nb::object new_empty = a_tensors[0][0].attr("new_empty");
  for (std::size_t row = 0; row < a.size(); ++row) {
    c[row].reserve(b[0].size());
    for (const MatrixView& tile : b[0]) c[row].push_back(new_empty(a[row][0].rows, tile.columns));
  }
  return c;
}

void multiply(const TileGrid& a, const TileGrid& b, const TensorGrid& out, const OptionsFields& options) {
  const Device device = a.empty() || a[0].empty() ? Device::cpu() : a[0][0].device;
  run(device, tiled_matmul, a, b, to_tiles(out, "a tile of out"), to_options(options));
}

void bind_conv(nb::module_& module) {
  nb::enum_<DenseKind>(module, "DenseKind")
      .value("depthwise", DenseKind::kDepthwise)
      .value("grouped", DenseKind::kGrouped)
      .value("pointwise", DenseKind::kPointwise)
      .value("stem", DenseKind::kStem)
      .value("general", DenseKind::kGeneral);

  module.def("dense_output_shape", [](const Extents& input, const Extents& weight, const GeometryFields& geometry) {
    const Shape output = dense_output_shape(Shape(input), Shape(weight), to_geometry(geometry));
    return Extents(output.begin(), output.end());
  });

  module.def(
      "dense_conv",
      [](nb::handle input, nb::handle weight, nb::handle bias, nb::handle output, const GeometryFields& geometry,
         const OptionsFields& options) {
        const DenseView features = to_dense_view(input, "input");
        run(features.view.device, dense_conv, features, to_dense_view(weight, "weight"), to_optional_view(bias, "bias"),
            to_dense_view(output, "output"), to_geometry(geometry), to_options(options));
      },
      "input"_a, "weight"_a, "bias"_a.none(), "output"_a, "geometry"_a, "options"_a);

  module.def(
      "dense_conv_grads",
      [](nb::handle input, nb::handle weight, nb::handle output_grad, nb::handle input_grad, nb::handle weight_grad,
         nb::handle bias_grad, const GeometryFields& geometry, const OptionsFields& options) {
        const DenseView grad = to_dense_view(output_grad, "output_grad");
        const DenseGradients gradients{to_optional_dense_view(input_grad, "input_grad"),
                                       to_optional_dense_view(weight_grad, "weight_grad"),
                                       to_optional_view(bias_grad, "bias_grad")};
        run(grad.view.device, dense_conv_grads, to_optional_dense_view(input, "input"),
            to_optional_dense_view(weight, "weight"), grad, gradients, to_geometry(geometry), to_options(options));
      },
      "input"_a.none(), "weight"_a.none(), "output_grad"_a, "input_grad"_a.none(), "weight_grad"_a.none(),
      "bias_grad"_a.none(), "geometry"_a, "options"_a);

  module.def(
      "plan_dense_conv",
      [](nb::handle input, nb::handle weight, nb::handle bias, nb::handle output, const GeometryFields& geometry,
         const OptionsFields& options) {
        const DensePlan plan = plan_dense_conv(to_dense_view(input, "input"), to_dense_view(weight, "weight"),
                                               to_optional_view(bias, "bias"), to_dense_view(output, "output"),
                                               to_geometry(geometry), to_options(options));
        return nb::make_tuple(plan.kind, plan.kernel, plan.flops, plan.bytes);
      },
      "input"_a, "weight"_a, "bias"_a.none(), "output"_a, "geometry"_a, "options"_a);
}

void bind_tiled(nb::module_& module) {
  module.def("tiled_matmul", [](const TensorGrid& a, const TensorGrid& b, const OptionsFields& options) {
    const TileGrid a_tiles = to_tiles(a, "a tile of a");
    const TileGrid b_tiles = to_tiles(b, "a tile of b");
    TensorGrid out = empty_product(a, a_tiles, b_tiles);
    multiply(a_tiles, b_tiles, out, options);
    return out;
  });

  module.def("tiled_matmul_out",
             [](const TensorGrid& a, const TensorGrid& b, const TensorGrid& out, const OptionsFields& options) {
               multiply(to_tiles(a, "a tile of a"), to_tiles(b, "a tile of b"), out, options);
             });
}

}  // namespace

void bind_dense(nb::module_& module) {
  bind_conv(module);
  bind_tiled(module);
}

}  // namespace tapconv::python
