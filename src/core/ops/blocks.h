// What the bindings need to run several layers in one call, besides the public operations.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tapconv/conv.h"

namespace tapconv::detail {

/// `conv_grads`, with `addend` added to the input's gradient before that is rounded.
/// `takes_addend` says which layers can do so.
void conv_grads_onto(const Context& context, const Map& map, const std::optional<View>& input,
                     const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                     const ConvOptions& options, const std::optional<View>& addend);

inline bool takes_addend(const Map& map, const ConvOptions& options) {
  return options.groups == 1 && options.algorithm != Algorithm::kExplicit && map.output_rows() > 0;
}

/// A copy between floating arrays of one `shape`. Strides count elements, and no array spans 2^31 of them.
struct WeightCopy {
  const void* from;  ///< Null for zeros.
  void* to;
  DType from_dtype, to_dtype;
  Shape shape, from_strides, to_strides;
};

/// A job for GPUs, on which a launch for each copy would cost more than the copies do.
struct CopyWeights {
  static constexpr std::string_view kName = "copy_weights";
  std::span<const WeightCopy> copies;
};

}  // namespace tapconv::detail
