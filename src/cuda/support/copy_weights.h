// Rearranges and casts the weights of many layers in one launch.
#pragma once

#include "core/ops/blocks.h"

namespace tapconv::cuda {

void run_copy_weights(const Context& context, Device device, const detail::CopyWeights& job);

}  // namespace tapconv::cuda
