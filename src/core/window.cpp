#include "core/window.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/geometry.h"

namespace tapconv::detail {
namespace {

/// Sets all that follows from each axis's rows, step and extents. `taps` are the most that a phase has.
void complete(Window& window, int samples, const DenseAxes& taps) {
  window.rows = samples;
  window.source_cells = window.result_cells = 1;
  int shift = 0;
  for (int i = kDenseAxes - 1; i >= 0; --i) {
    Window::Axis& axis = window.axes[i];
    axis.source_pitch = window.source_cells;
    axis.result_pitch = window.result_cells;
    window.source_cells *= axis.source_extent;
    window.result_cells *= axis.result_extent;
    window.rows *= axis.rows.value;
    const auto bits = static_cast<int>(std::bit_width(static_cast<unsigned>((taps[i] - 1) * axis.step)));
    axis.guard = 1 << bits;
    axis.shift = shift;
    window.guards |= 1U << (shift + bits);
    shift += bits + 1;
  }
}

DenseAxes kernel_pitches(const DenseShape& shape) { return {shape.kernel[1] * shape.kernel[2], shape.kernel[2], 1}; }

/// Of the taps on an axis, every one in this many reaches the same phase.
int tap_period(const DenseShape& shape, int axis) {
  return shape.stride[axis] / std::gcd(shape.stride[axis], shape.dilation[axis]);
}

/// A phase takes its taps from the last to the first, so that the cells that it reads ascend.
Window::Phase adjoint_phase(const DenseShape& shape, const DenseAxes& offset) {
  Window::Phase phase{.taps = {}, .tap_count = 1, .offset = offset};
  for (int axis = 0; axis < kDenseAxes; ++axis) {
    const auto scaled = [&](int tap) { return offset[axis] + shape.padding[axis] - tap * shape.dilation[axis]; };
    int last = shape.kernel[axis] - 1;
    while (last >= 0 && scaled(last) % shape.stride[axis] != 0) --last;
    if (last < 0) return {.taps = {}, .offset = offset};
    phase.taps[axis] = Divisor(last / tap_period(shape, axis) + 1);
    phase.tap_count *= phase.taps[axis].value;
    phase.first_tap += last * kernel_pitches(shape)[axis];
    phase.start[axis] = scaled(last) / shape.stride[axis];
  }
  return phase;
}

}  // namespace

Window forward_window(const DenseShape& shape) {
  Window window;
  Window::Phase& phase = window.phases[0];
  for (int i = 0; i < kDenseAxes; ++i) {
    window.axes[i] = {.rows = Divisor(shape.output[i]),
                      .stride = shape.stride[i],
                      .step = shape.dilation[i],
                      .source_extent = shape.input[i],
                      .result_extent = shape.output[i],
                      .tap_pitch = kernel_pitches(shape)[i]};
    phase.taps[i] = Divisor(shape.kernel[i]);
    phase.start[i] = -shape.padding[i];
  }
  phase.tap_count = shape.taps();
  complete(window, shape.samples, shape.kernel);
  return window;
}

std::vector<Window> adjoint_windows(const DenseShape& shape) {
  Window blank;
  DenseAxes phases{};
  DenseAxes taps{};
  for (int i = 0; i < kDenseAxes; ++i) {
    const int period = tap_period(shape, i);
    phases[i] = std::min(shape.stride[i], shape.input[i]);
    taps[i] = (shape.kernel[i] - 1) / period + 1;
    blank.axes[i] = {.rows = Divisor((shape.input[i] - 1) / shape.stride[i] + 1),
                     .step = shape.dilation[i] / (shape.stride[i] / period),
                     .source_extent = shape.output[i],
                     .spacing = shape.stride[i],
                     .result_extent = shape.input[i],
                     .tap_pitch = taps[i] > 1 ? -period * kernel_pitches(shape)[i] : 0};
  }
  complete(blank, shape.samples, taps);

  const int count = phases[0] * phases[1] * phases[2];
  std::vector<Window> windows(ceil_div(count, Window::kMostPhases), blank);
  for (int index = 0; index < count; ++index) {
    Window& window = windows[index / Window::kMostPhases];
    window.phases[index % Window::kMostPhases] =
        adjoint_phase(shape, {index / phases[2] / phases[1], index / phases[2] % phases[1], index % phases[2]});
    window.phase_count = Divisor(index % Window::kMostPhases + 1);
  }
  return windows;
}

}  // namespace tapconv::detail
