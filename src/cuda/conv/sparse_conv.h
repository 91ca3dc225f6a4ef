// A sparse convolution's three passes, as implicit GEMMs unless the layer is depthwise or the explicit algorithm is
// asked for.
#pragma once

#include <optional>

#include "core/ops/blocks.h"
#include "cuda/maps/map.h"
#include "cuda/support/runtime.h"
#include "tapconv/conv.h"

namespace tapconv::cuda {

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options, const Epilogue& epilogue, detail::Moments* moments);
/// `input` and `weight` are read only for the gradients that need them.
void conv_grads(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const View& output_grad,
                ConvGrads grads, const ConvOptions& options, const detail::GradExtras& extras);

}  // namespace tapconv::cuda
