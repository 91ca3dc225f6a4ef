// What this build can run, and where, and whether a CUDA graph is recording it.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv {

/// The GPU architectures compiled in, such as "sm_90a" and "compute_80". Empty in a CPU-only build. Starts no CUDA.
std::vector<std::string> cuda_architectures();

/// Whether this build implements an operation on that kind of device. `operation` is the name of a public function
/// that runs on a device, such as "conv", and any other throws `std::invalid_argument`. Calling an operation that is
/// not supported throws `std::runtime_error`. Starts no CUDA.
bool supports(Device device, std::string_view operation);

/// The convolution kernels that `device` can run, the preferred family first: instruction sets on the CPU ("avx512",
/// "avx2", "baseline"), and a pipeline with a tile on a GPU ("sm90/128x256", "sm80/128x64"). The meta device has none.
std::vector<std::string> kernel_names(Device device);

/// A CUDA graph that is being captured. The maps and arrays that its work reads must be kept until it has expired.
struct CapturedGraph {
  std::uint64_t id = 0;  ///< Unique in the process.
  /// Expires once the graph and all its executables have been destroyed, and their last launch has ended.
  std::weak_ptr<const void> lifetime;
};

/// The graph that is capturing the context's stream on this GPU, if any. A CPU-only build finds none.
std::optional<CapturedGraph> captured_graph(const Context& context, Device device);

}  // namespace tapconv
