// Stands in for the CUDA back end in a build without nvcc.

#include <stdexcept>

#include "core/backend.h"
#include "core/generic/jobs.h"
#include "tapconv/runtime.h"

namespace tapconv {

std::vector<std::string> cuda_architectures() { return {}; }

std::optional<CapturedGraph> captured_graph(const Context& /*context*/, Device /*device*/) { return {}; }

const detail::Backend& detail::cuda_backend() {
  throw std::runtime_error(
      "this tapconv was built for the CPU alone; reinstall it with nvcc on the PATH to use CUDA tensors");
}

void detail::run_on_cuda(const Context& /*context*/, Device /*device*/, const Job& /*job*/) { cuda_backend(); }

}  // namespace tapconv
