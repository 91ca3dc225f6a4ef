// What this build can run, and where.
#pragma once

#include <string>
#include <vector>

#include "tapconv/view.h"

namespace tapconv {

/// The GPU architectures compiled in, such as "sm_90a" and "compute_80". Empty in a CPU-only build. Starts no CUDA.
std::vector<std::string> cuda_architectures();

/// The convolution kernels that `device` can run, the preferred family first: instruction sets on the CPU ("avx512",
/// "avx2", "baseline"), and a pipeline with a tile on a GPU ("sm90/128x256", "sm80/128x64").
std::vector<std::string> kernel_names(Device device);

}  // namespace tapconv
