// Rounds a layer's float32 parameters to the dtype of its 16-bit features.
#pragma once

#include <optional>

#include "cuda/support/runtime.h"

namespace tapconv::cuda {

struct Parameters {
  View weight;
  std::optional<View> bias{};
};

/// Those of another dtype are copied to the queue's scratch memory, in one launch.
Parameters rounded_to(Queue& queue, DType dtype, Parameters parameters);

}  // namespace tapconv::cuda
