// From the shapes that a caller gives to the checked shape of a dense convolution.
#pragma once

#include "core/dense_call.h"
#include "tapconv/dense_conv.h"
#include "tapconv/view.h"

namespace tapconv::detail {

struct DenseLayer {
  Shape output;      ///< The shape that the caller's output must have.
  DenseShape shape;  ///< Meets `DenseShape`'s guarantees only if the output is not empty.
};

/// Throws `std::invalid_argument` for shapes that do not fit together or lie past a limit.
DenseLayer dense_layer(const Shape& input, const Shape& weight, const DenseGeometry& geometry);

constexpr DenseKind kind_of(const DenseShape& shape) {
  constexpr int kFewestFullChannels = 8;  // 16 bytes of 16-bit features: one vector load.
  if (shape.groups > 1) {
    return shape.group_inputs() == 1 && shape.group_outputs() == 1 ? DenseKind::kDepthwise : DenseKind::kGrouped;
  }
  const bool in_place = shape.stride == DenseAxes{1, 1, 1} && shape.output == shape.input;
  if (shape.taps() == 1 && in_place) return DenseKind::kPointwise;
  return shape.input_channels < kFewestFullChannels ? DenseKind::kStem : DenseKind::kGeneral;
}

}  // namespace tapconv::detail
