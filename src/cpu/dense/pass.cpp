#include "cpu/dense/pass.h"

#include <algorithm>
#include <utility>

#include "cpu/runtime/parallel.h"

namespace tapconv::cpu {
namespace {

using detail::DenseArray;
using detail::DenseAxes;
using detail::DenseShape;

/// Returns the same convolution with longer lines, by merging a last axis that the kernel does not act on into the axis
/// before it.
DenseShape with_long_lines(DenseShape shape) {
  for (int round = 1; round < detail::kDenseAxes; ++round) {
    const int width = shape.input[2];
    const bool idle = shape.kernel[2] == 1 && shape.stride[2] == 1 && shape.padding[2] == 0 && shape.output[2] == width;
    if (!idle || (shape.stride[1] > 1 && width > 1)) break;
    const auto joined = [](const DenseAxes& axes, int first, int scale) {
      return DenseAxes{first, axes[0], axes[1] * scale};
    };
    shape.input = joined(shape.input, 1, width);
    shape.output = joined(shape.output, 1, width);
    shape.padding = joined(shape.padding, 0, width);
    shape.dilation = joined(shape.dilation, 1, shape.kernel[1] > 1 ? width : 1);
    shape.kernel = joined(shape.kernel, 1, 1);
    shape.stride = joined(shape.stride, 1, 1);
  }
  return shape;
}

Cells cells_of(const DenseArray& array, int samples, std::int64_t channels, const DenseAxes& extents) {
  const std::int64_t count = std::int64_t{extents[0]} * extents[1] * extents[2];
  const std::int64_t unit = array.channels_last ? channels : 1;
  return {array.data,
          channels,
          array.channels_last ? 1 : count,
          {samples, extents[0], extents[1], extents[2]},
          {channels * count, unit * extents[1] * extents[2], unit * extents[2], unit}};
}

/// A pass with one tap, which acts on no axis yet.
Pass between(const Cells& source, const Cells& result, int groups) {
  Pass pass{source, result, groups, {1, 1, 1, 1}, {}, {0}};
  pass.shifts[0] = {0};
  return pass;
}

/// Gives `pass` those taps of a spatial axis whose shifts are multiples of `unit`, with shifts in that unit.
void add_axis(Pass& pass, int axis, int taps, std::int64_t first_shift, std::int64_t spacing, std::int64_t unit) {
  std::vector<int> kept;
  for (int tap = 0; tap < taps; ++tap) {
    const std::int64_t shift = first_shift + tap * spacing;
    if (shift % unit != 0) continue;
    kept.push_back(tap);
    pass.shifts[1 + axis].push_back(shift / unit);
  }
  for (const int outer : std::exchange(pass.taps, {})) {
    for (const int tap : kept) pass.taps.push_back(outer * taps + tap);
  }
}

void split_into_phases(const DenseShape& shape, const Pass& whole, int axis,
                       const std::function<void(const Pass&)>& body) {
  if (axis == detail::kDenseAxes) return body(whole);
  const std::int64_t stride = shape.stride[axis];
  for (std::int64_t phase = 0; phase < std::min<std::int64_t>(stride, shape.input[axis]); ++phase) {
    Pass pass = whole;
    pass.result.offset += phase * pass.result.strides[1 + axis];
    pass.result.extents[1 + axis] = ceil_div(shape.input[axis] - phase, stride);
    pass.result.strides[1 + axis] *= std::min<std::int64_t>(stride, shape.input[axis]);
    add_axis(pass, axis, shape.kernel[axis], phase + shape.padding[axis], -shape.dilation[axis], stride);
    split_into_phases(shape, pass, axis + 1, body);
  }
}

}  // namespace

Pass forward_pass(const detail::DenseCall& call) {
  const DenseShape shape = with_long_lines(call.shape);
  Pass pass = between(cells_of(call.input, shape.samples, shape.input_channels, shape.input),
                      cells_of(call.output, shape.samples, shape.output_channels, shape.output), shape.groups);
  for (int axis = 0; axis < detail::kDenseAxes; ++axis) {
    pass.steps[1 + axis] = shape.stride[axis];
    add_axis(pass, axis, shape.kernel[axis], -shape.padding[axis], shape.dilation[axis], 1);
  }
  return pass;
}

void for_each_phase(const detail::DenseCall& call, const DenseArray& input_grad,
                    const std::function<void(const Pass&)>& body) {
  const DenseShape shape = with_long_lines(call.shape);
  const Pass whole = between(cells_of(call.output, shape.samples, shape.output_channels, shape.output),
                             cells_of(input_grad, shape.samples, shape.input_channels, shape.input), shape.groups);
  split_into_phases(shape, whole, 0, body);
}

}  // namespace tapconv::cpu
