// What the bindings need to run several layers in one call, besides the public operations.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "tapconv/conv.h"
#include "tapconv/norm.h"

namespace tapconv::detail {

/// Each channel's first two moments, summed by a convolution's epilogue. They spare a batch norm a pass over the
/// output.
struct Moments {
  Buffer sums;  ///< Null, or float32 [parts, 2, channels]: sums of the rounded values, and of their squares.
  int parts = 0;
};

/// `conv`. If there are `moments`, a back end fills them in where that repays it.
void conv_with_moments(const Context& context, const Map& map, const View& input, const View& weight,
                       const std::optional<View>& bias, const View& output, const ConvOptions& options,
                       const Epilogue& epilogue, Moments* moments);

/// `batch_norm` of the output that has these `moments`.
void batch_norm_from(const Context& context, const View& input, const View& output, const BatchNorm& norm,
                     const Epilogue& epilogue, const std::optional<View>& statistics, const Moments& moments);

struct GradExtras {
  /// It is added to the input's gradient before that is rounded. `takes_addend` says which layers can do so.
  std::optional<View> addend{};
  /// Those of the weight's gradient, if its axes lie in another order. Only for a layer of one group on a GPU.
  std::optional<Shape> weight_strides{};
};

void conv_grads_with(const Context& context, const Map& map, const std::optional<View>& input,
                     const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                     const ConvOptions& options, const GradExtras& extras);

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
