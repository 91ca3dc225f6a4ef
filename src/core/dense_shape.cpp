#include "core/dense_shape.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <span>

#include "core/check.h"
#include "tapconv/sites.h"

namespace tapconv::detail {
namespace {

using Extents = std::array<std::int64_t, kDenseAxes>;

Shape shape_of(const Extents& extents, int axes) { return Shape(std::span(extents).first(axes)); }

/// One of a geometry's lists, with its default filled in.
Extents per_axis(const Shape& list, const char* name, int axes, std::int64_t least, std::int64_t most) {
  Extents values{least, least, least};
  if (list.rank() == 0) return values;
  require(list.rank() == axes, name, " must have one entry for each of the ", axes, " spatial axes, not ", list);
  for (const std::int64_t value : list) {
    require(value >= least && value <= most, name, " must be between ", least, " and ", most, ", not ", list);
  }
  std::ranges::copy(list, values.begin());
  return values;
}

void check_shapes(const Shape& input, const Shape& weight, int groups) {
  require(input.rank() > 2 && input.rank() <= 2 + kDenseAxes,
          "input must have shape [samples, channels, *grid] with 1 to ", kDenseAxes, " spatial axes, not ", input);
  require(weight.rank() == input.rank(), "weight must have shape [C_out, C_in / groups, *kernel] with a ",
          input.rank() - 2, "-dimensional kernel, not ", weight);
  require(std::ranges::min(input) >= 0, "input has a negative extent: ", input);
  require(input.volume() > 0 || input[0] == 0 || input[1] == 0,
          "input may have no samples or no channels, but not an empty grid: ", input);
  require(weight[0] > 0 && *std::min_element(weight.begin() + 2, weight.end()) > 0,
          "weight must have at least one output channel and one tap, but has shape ", weight);

  require(groups >= 1, "groups must be positive, not ", groups);
  require(input[1] % groups == 0, "input has ", input[1], " channels, which do not divide into ", groups, " groups");
  require(weight[0] % groups == 0, "weight has ", weight[0], " output channels, which do not divide into ", groups,
          " groups");
  require(weight[1] == input[1] / groups, "input has ", input[1], " channels, but weight of shape ", weight, " takes ",
          weight[1], " per group, and groups is ", groups);

  require(std::max(input[1], weight[0]) <= kMaxChannels, "the layer has ", input[1], " input and ", weight[0],
          " output channels, but the limit is ", kMaxChannels);
  const std::int64_t taps = Shape(std::span(weight.begin() + 2, weight.end())).volume();
  require(taps <= kMaxTaps, "weight has shape ", weight, ", but the limit on taps is ", kMaxTaps);
  // The input gradient sums over output channels, so the limit applies to them as well as to input channels.
  require(taps * std::max(weight[0] / groups, weight[1]) <= kMaxFanIn, "weight has shape ", weight,
          ", but the limit on taps times channels is ", kMaxFanIn);
}

}  // namespace

DenseLayer dense_layer(const Shape& input, const Shape& weight, const DenseGeometry& geometry) {
  check_shapes(input, weight, geometry.groups);
  const int axes = input.rank() - 2;
  const Extents stride = per_axis(geometry.stride, "stride", axes, 1, kMaxExtent);
  const Extents dilation = per_axis(geometry.dilation, "dilation", axes, 1, kMaxExtent);
  const Extents padding = per_axis(geometry.padding, "padding", axes, 0, kMaxPadding);
  const Extents far_padding =
      geometry.far_padding.rank() == 0 ? padding : per_axis(geometry.far_padding, "far_padding", axes, 0, kMaxPadding);

  Extents padded{1, 1, 1}, span{1, 1, 1};
  for (int axis = 0; axis < axes; ++axis) {
    require(input[2 + axis] <= kMaxRows, "input has shape ", input, ", but the limit on cells is ", kMaxRows);
    padded[axis] = padding[axis] + input[2 + axis] + far_padding[axis];
    span[axis] = (weight[2 + axis] - 1) * dilation[axis] + 1;
  }
  require(std::ranges::equal(span, padded, std::less_equal{}), "the kernel spans ", shape_of(span, axes),
          " cells, but the padded input has only ", shape_of(padded, axes));
  require(Shape(span).volume() <= kMaxDenseSpan, "the dilated kernel spans ", shape_of(span, axes),
          " cells, but the limit on their product is ", kMaxDenseSpan);
  require(Shape{std::max<std::int64_t>(input[0], 1), Shape(padded).volume()}.volume() <= kMaxRows, "input has ",
          input[0], " samples of ", shape_of(padded, axes), " cells with padding, but the limit on all their cells is ",
          kMaxRows);

  DenseShape shape{static_cast<int>(input[0]), geometry.groups, static_cast<int>(input[1]),
                   static_cast<int>(weight[0])};
  std::array<std::int64_t, 2 + kDenseAxes> output{input[0], input[1] == 0 ? 0 : weight[0]};
  for (int axis = 0; axis < axes; ++axis) {
    const int slot = kDenseAxes - axes + axis;
    output[2 + axis] = (padded[axis] - span[axis]) / stride[axis] + 1;
    shape.input[slot] = static_cast<int>(input[2 + axis]);
    shape.output[slot] = static_cast<int>(output[2 + axis]);
    shape.kernel[slot] = static_cast<int>(weight[2 + axis]);
    shape.padding[slot] = static_cast<int>(padding[axis]);
    // A stride or dilation that is never stepped over is clamped, so that no back end overflows when it multiplies it
    // by a pitch.
    shape.stride[slot] = static_cast<int>(std::min(stride[axis], padded[axis]));
    shape.dilation[slot] = static_cast<int>(std::min(dilation[axis], span[axis]));
  }
  return {Shape(std::span(output).first(input.rank())), shape};
}

}  // namespace tapconv::detail
