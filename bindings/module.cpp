// tapconv._core: the C++ API, function for function. scripts/lint generates python/tapconv/_core.pyi from it.
//
// Structures arrive as tuples of their fields, which is quicker than making an object for every call.
#include "module.h"

NB_MODULE(_core, module) {
  using namespace tapconv::python;
  module.doc() = "The C++ library, function for function: see include/tapconv/. Tensors must be contiguous.";
  // A map that is still referenced when the interpreter ends is no fault of the user's.
  nb::set_leak_warnings(false);
  find_pytorch();
  bind_sites(module);
  bind_conv(module);
  bind_dense_conv(module);
  bind_tiled_matmul(module);
  bind_norm(module);
  bind_blocks(module);
  bind_reduce(module);
  bind_lookup(module);
  bind_dense(module);
  bind_curves(module);
  bind_voxelize(module);
  bind_network(module);
  bind_runtime(module);
}
