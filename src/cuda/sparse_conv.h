// A sparse convolution's three passes as matrix products.
#pragma once

#include <optional>

#include "cuda/maps/map.h"
#include "cuda/runtime.h"
#include "tapconv/conv.h"

namespace tapconv::cuda {

void conv(Queue& queue, const DeviceMap& map, const View& input, const View& weight, const std::optional<View>& bias,
          const View& output, const ConvOptions& options);
void conv_input_grad(Queue& queue, const DeviceMap& map, const View& output_grad, const View& weight,
                     const View& input_grad, const ConvOptions& options);
void conv_weight_grad(Queue& queue, const DeviceMap& map, const View& input, const View& output_grad,
                      const View& weight_grad, const ConvOptions& options);

}  // namespace tapconv::cuda
