// Stands in for the CUDA back end in a build without nvcc.

#include "core/backend.h"
#include "tapconv/runtime.h"

namespace tapconv {

std::vector<std::string> cuda_architectures() { return {}; }

std::optional<CapturedGraph> captured_graph(const Context& /*context*/, Device /*device*/) { return {}; }

const detail::Backend& detail::cuda_backend() {
  static const Backend backend(
      ": this tapconv was built for the CPU alone; reinstall it with nvcc on the PATH to use CUDA tensors");
  return backend;
}

}  // namespace tapconv
