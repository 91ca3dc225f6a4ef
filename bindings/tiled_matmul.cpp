#include "tapconv/tiled_matmul.h"

#include <stdexcept>

#include "kernel_options.h"
#include "module.h"

namespace tapconv::python {
namespace {

// The grid owns its tensors, since another thread may change the caller's lists while the GIL is released.
using TensorGrid = std::vector<std::vector<Tensor>>;

TileGrid to_tiles(const TensorGrid& tensors, const char* name) {
  TileGrid grid(tensors.size());
  for (std::size_t row = 0; row < tensors.size(); ++row) {
    grid[row].reserve(tensors[row].size());
    for (const Tensor& tensor : tensors[row]) {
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
  tiled_output_shape(a, b);  // Refuses a product beyond the limits before it runs out of memory.
  TensorGrid c(a.size());
  const Operand like{a_tensors[0][0], {nullptr, a[0][0].dtype, a[0][0].device, {}}};
  for (std::size_t row = 0; row < a.size(); ++row) {
    c[row].reserve(b[0].size());
    for (const MatrixView& tile : b[0]) c[row].push_back(new_empty(like, {a[row][0].rows, tile.columns}));
  }
  return c;
}

void multiply(const TileGrid& a, const TileGrid& b, const TensorGrid& out, const KernelOptionsFields& options) {
  const Device device = a.empty() || a[0].empty() ? Device::cpu() : a[0][0].device;
  run(device, tiled_matmul, a, b, to_tiles(out, "a tile of out"), to_options(options));
}

}  // namespace

void bind_tiled_matmul(nb::module_& module) {
  module.def(
      "tiled_matmul",
      [](const TensorGrid& a, const TensorGrid& b, const KernelOptionsFields& options) {
        const TileGrid a_tiles = to_tiles(a, "a tile of a");
        const TileGrid b_tiles = to_tiles(b, "a tile of b");
        TensorGrid out = empty_product(a, a_tiles, b_tiles);
        multiply(a_tiles, b_tiles, out, options);
        return out;
      },
      "a"_a, "b"_a, "options"_a, "Tiles may have any strides.");

  module.def(
      "tiled_matmul_out",
      [](const TensorGrid& a, const TensorGrid& b, const TensorGrid& out, const KernelOptionsFields& options) {
        multiply(to_tiles(a, "a tile of a"), to_tiles(b, "a tile of b"), out, options);
      },
      "a"_a, "b"_a, "out"_a, "options"_a);
}

}  // namespace tapconv::python
