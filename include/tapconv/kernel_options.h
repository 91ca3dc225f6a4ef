// How a dense convolution or a tiled product may be computed.
#pragma once

#include <string_view>

namespace tapconv {

/// The fields mean what they do in `ConvOptions`.
struct KernelOptions {
  bool allow_tf32 = false;
  std::string_view kernel{};
  int splits = 0;
};

}  // namespace tapconv
