// The direct kernels of dense convolution. A thread takes a box of results and slides a box of taps over it, so that
// they share their loads. The threads of a warp lie side by side in memory: along the last axis, or along the channels
// where those are last.
#pragma once

#include <utility>

#include "core/window.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"
#include "cuda/support/epilogue.cuh"
#include "cuda/support/runtime.h"

namespace tapconv::cuda::narrow {

using detail::DenseAxes;
using detail::Divisor;
using detail::Window;

inline constexpr int kRun = 8;
inline constexpr int kWideColumns = 4;

/// `kRun` by `kColumns` results under `kDown` by `kAcross` taps. More than one tap needs a stride equal to their step.
template <int kTapsDown, int kResultColumns>
struct Box {
  static constexpr int kDown = kTapsDown, kColumns = kResultColumns, kAcross = kColumns > 1 ? 3 : 1;
  static constexpr int kValues = kRun + kDown - 1, kLines = kColumns + kAcross - 1;
};

/// An array of features. Pitches are in elements.
struct Planes {
  void* data;
  std::int64_t sample_pitch, channel_pitch, cell_pitch;

  [[nodiscard]] __device__ std::int64_t offset(int sample, int channel, std::int64_t cell) const {
    return sample * sample_pitch + channel * channel_pitch + cell * cell_pitch;
  }
  template <class Element>
  [[nodiscard]] __device__ Element* at(int sample, int channel, std::int64_t cell) const {
    return static_cast<Element*>(data) + sample * sample_pitch + channel * channel_pitch + cell * cell_pitch;
  }
};

/// An array of weights, by the channels of a pass's results and sources within their group.
struct Weights {
  const void* data;
  std::int64_t group_pitch, result_pitch, source_pitch, tap_pitch;

  [[nodiscard]] __device__ std::int64_t at(int group, int result, int source, int tap) const {
    return group * group_pitch + result * result_pitch + source * source_pitch + tap * tap_pitch;
  }
};

/// One pass. Its window's axes are reordered: a box goes down the first and across the last.
struct Pass {
  Window window;
  Planes source, result;
  int samples, channels;  ///< Of the results.
  int group_sources;
  Divisor group_results;
  Divisor boxes_down, boxes_across;

  /// The boxes of results in one channel of one phase.
  [[nodiscard]] constexpr int boxes() const {
    return samples * window.axes[1].rows.value * boxes_down.value * boxes_across.value;
  }

  /// Takes a box's first row on each axis out of `index`.
  template <class Box, class Index>
  __device__ DenseAxes take_corner(Index& index) const {
    const int last = boxes_across.take(index) * Box::kColumns;
    const int first = boxes_down.take(index) * kRun;
    return {first, window.axes[1].rows.take(index), last};
  }
};

/// Reads values that are `pitch` elements apart. A value whose bit in `present` is clear reads as zero.
template <class Element, int kCount>
__device__ void read_line(SumOf<Element> (&values)[kCount], const Element* from, std::int64_t pitch, unsigned present) {
  Element read[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i, from = ptx::advance(from, pitch))
    read[i] = present >> i & 1 ? __ldg(from) : Element{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = read[i];
}

__device__ inline unsigned first_bits(int count) { return (1U << count) - 1; }

/// A box of results under a box of taps.
template <class Box>
struct Overlay {
  int rows, columns;  ///< The box's results, as far as they exist.
  int down, across;   ///< The box's taps, as far as they exist.
  DenseAxes start;    ///< The source position that the first result reads through the first tap.

  __device__ Overlay(const Window& window, const Window::Phase& phase, const DenseAxes& corner, const DenseAxes& tap)
      : rows(min(window.axes[0].rows.value - corner[0], kRun)),
        columns(min(window.axes[2].rows.value - corner[2], Box::kColumns)),
        down(min(phase.taps[0].value - tap[0], Box::kDown)),
        across(min(phase.taps[2].value - tap[2], Box::kAcross)) {
#pragma unroll
    for (int i = 0; i < 3; ++i)
      start[i] = corner[i] * window.axes[i].stride + phase.start[i] + tap[i] * window.axes[i].step;
  }

  /// A bit for each value of a line that lies within the source.
  [[nodiscard]] __device__ unsigned present(const Window::Axis& axis) const {
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < Box::kValues; ++i) {
      if (static_cast<unsigned>(start[0]) + static_cast<unsigned>(i) * axis.stride <
          static_cast<unsigned>(axis.source_extent))
        bits |= 1U << i;
    }
    return bits & first_bits(rows + down - 1);
  }

  /// Reads one channel's lines in turn, and calls `body(column, tap across, values)` for each pair that reads one.
  template <class Element, class Body>
  __device__ void slide(const Pass& pass, const Element* plane, unsigned present, Body body) const {
    const auto& [first, middle, last] = pass.window.axes;
    const std::int64_t pitch = pass.source.cell_pitch;
    const Element* line =
        plane + (std::int64_t{start[0]} * first.source_pitch + std::int64_t{start[1]} * middle.source_pitch +
                 std::int64_t{start[2]} * last.source_pitch) *
                    pitch;
#pragma unroll
    for (int index = 0; index < Box::kLines; ++index) {
      if (index >= Box::kColumns && index >= Box::kColumns + across - 1) break;
      const bool inside =
          index < columns + across - 1 && lies_within(start[2] + index * last.stride, last.source_extent);
      SumOf<Element> values[Box::kValues];
      read_line(values, line, first.stride * pitch * first.source_pitch, inside ? present : 0);
      line = ptx::advance(line, last.stride * pitch * last.source_pitch);
#pragma unroll
      for (int tap = 0; tap < Box::kAcross; ++tap) {
        if (lies_within(index - tap, Box::kColumns) && (tap == 0 || tap < across)) body(index - tap, tap, values);
      }
    }
  }
};

/// The forward pass, or the input's gradient. With the channels last, `near` is the number of channels and `far` is
/// one; with the channels first, `far` is the number of channels and `near` is one.
template <class Element, class Box>
__global__ void __launch_bounds__(Queue::kThreads, 2)
    convolve(const __grid_constant__ Pass pass, Divisor near, Divisor far, Weights weights,
             const __grid_constant__ DeviceEpilogue epilogue) {
  using Sum = SumOf<Element>;
  const auto& [first, middle, last] = pass.window.axes;
  int block = static_cast<int>(blockIdx.x);
  const Window::Phase& phase = pass.window.phases[pass.window.phase_count.take(block)];
  std::int64_t index = std::int64_t{block} * Queue::kThreads + threadIdx.x;
  int channel = near.take(index);
  const DenseAxes corner = pass.take_corner<Box>(index);
  channel += far.take(index);
  const int sample = static_cast<int>(index);
  int group = channel;
  const int own = pass.group_results.take(group);
  const auto place = [&](int axis) { return corner[axis] * pass.window.axes[axis].spacing + phase.offset[axis]; };
  ptx::pdl_wait_and_trigger();
  if (index >= pass.samples || place(1) >= middle.result_extent) return;

  Sum sums[Box::kColumns * kRun];
  const auto* bias = reinterpret_cast<const Element*>(epilogue.bias.data);
  const Sum start = bias != nullptr ? static_cast<Sum>(bias[channel]) : 0;
#pragma unroll
  for (Sum& sum : sums) sum = start;
  for (int i = 0; phase.tap_count > 0 && i < phase.taps[0].value; i += Box::kDown) {
    const unsigned present = Overlay<Box>(pass.window, phase, corner, {i, 0, 0}).present(first);
    for (int source = 0; source < pass.group_sources; ++source) {
      const Element* plane = pass.source.at<Element>(sample, group * pass.group_sources + source, 0);
      const Element* kernel = static_cast<const Element*>(weights.data) +
                              weights.at(group, own, source, phase.first_tap + i * first.tap_pitch);
      for (int j = 0; j < phase.taps[1].value; ++j) {
#pragma unroll 1
        for (int k = 0; k < phase.taps[2].value; k += Box::kAcross) {
          const Overlay<Box> overlay(pass.window, phase, corner, {i, j, k});
          if (!lies_within(overlay.start[1], middle.source_extent)) break;
          Sum factors[Box::kAcross][Box::kDown];
#pragma unroll
          for (int tap = 0; tap < Box::kAcross; ++tap) {
            read_line(factors[tap], kernel + (j * middle.tap_pitch + (k + tap) * last.tap_pitch) * weights.tap_pitch,
                      first.tap_pitch * weights.tap_pitch, tap < overlay.across ? first_bits(overlay.down) : 0);
          }
          overlay.slide(pass, plane, present, [&](int column, int across, const Sum(&values)[Box::kValues]) {
#pragma unroll
            for (int down = 0; down < Box::kDown; ++down) {
              if (down > 0 && down >= overlay.down) break;
#pragma unroll
              for (int row = 0; row < kRun; ++row)
                sums[column * kRun + row] += factors[across][down] * values[row + down];
            }
          });
        }
      }
    }
  }

  const auto exists = [&](int axis, int step) {
    return place(axis) + std::int64_t{step} * pass.window.axes[axis].spacing < pass.window.axes[axis].result_extent;
  };
  // Calls `visit(sum, element)` for each result that exists. `element` is its address in `array`, which is laid out as
  // the results are.
  const auto for_each_result = [&](const void* array, auto visit) {
    const Planes& result = pass.result;
    const Element* line = static_cast<const Element*>(array) +
                          result.offset(sample, channel,
                                        std::int64_t{place(0)} * first.result_pitch + place(1) * middle.result_pitch +
                                            std::int64_t{place(2)} * last.result_pitch);
#pragma unroll
    for (int column = 0; column < Box::kColumns && exists(2, column); ++column) {
      const Element* at = line;
#pragma unroll
      for (int row = 0; row < kRun;
           ++row, at = ptx::advance(at, first.spacing * result.cell_pitch * first.result_pitch)) {
        if (exists(0, row)) visit(sums[column * kRun + row], at);
      }
      line = ptx::advance(line, last.spacing * result.cell_pitch * last.result_pitch);
    }
  };
  apply_epilogue(epilogue, sums, [&](const Matrix& residual) {
    for_each_result(residual.data, [](Sum& sum, const Element* from) { sum += static_cast<Sum>(*from); });
  });
  for_each_result(pass.result.data, [](Sum sum, const Element* to) { *const_cast<Element*>(to) = sum; });
}

/// The weights' gradient. A block sums one box of taps for `near` channels, a power of two up to a warp's, over every
/// `shares`-th batch of boxes of results. It writes its part of the weights, which lie as `weights` says, or
/// without `parts` the weights themselves.
template <class Element, class Box>
__global__ void __launch_bounds__(Queue::kThreads, 2)
    correlate(const __grid_constant__ Pass pass, int near, int shares, Weights weights, std::int64_t part_pitch,
              bool pdl_skip_wait, SumOf<Element>* parts) {
  using Sum = SumOf<Element>;
  constexpr int kTaps = Box::kAcross * Box::kDown;
  const auto& [first, middle, last] = pass.window.axes;
  const Window::Phase& phase = pass.window.phases[0];
  int block = static_cast<int>(blockIdx.x);
  const auto take = [&](int count, int step) {
    const int steps = ceil_div(count, step);
    return std::exchange(block, block / steps) % steps * step;
  };
  const DenseAxes tap{take(phase.taps[0].value, Box::kDown), take(phase.taps[1].value, 1),
                      take(phase.taps[2].value, Box::kAcross)};
  const int source = take(pass.group_sources, 1);
  const int channel = take(pass.channels, near) + static_cast<int>(threadIdx.x) % near;
  int group = channel;
  const int own = pass.group_results.take(group);
  ptx::pdl_wait_and_trigger(pdl_skip_wait);

  Sum sums[kTaps];
  const unsigned batch = Queue::kThreads / near;
  const unsigned boxes = channel < pass.channels ? pass.boxes() : 0;
  const auto add_boxes = [&]<bool kExactly>(std::bool_constant<kExactly>) {
#pragma unroll
    for (Sum& sum : sums) sum = 0;
    for (unsigned box = block * batch + threadIdx.x / near; box < boxes; box += shares * batch) {
      int sample = static_cast<int>(box);
      const DenseAxes corner = pass.take_corner<Box>(sample);
      const Overlay<Box> overlay(pass.window, phase, corner, tap);
      if (!lies_within(overlay.start[1], middle.source_extent)) continue;
      const Element* line = pass.result.at<Element>(
          sample, channel,
          corner[0] * first.result_pitch + corner[1] * middle.result_pitch + corner[2] * last.result_pitch);
      Sum grads[Box::kColumns][kRun];
#pragma unroll
      for (int column = 0; column < Box::kColumns; ++column) {
        read_line(grads[column], line, first.result_pitch * pass.result.cell_pitch,
                  column < overlay.columns ? first_bits(overlay.rows) : 0);
        line = ptx::advance(line, last.result_pitch * pass.result.cell_pitch);
      }
      const Element* plane = pass.source.at<Element>(sample, group * pass.group_sources + source, 0);
      overlay.slide(pass, plane, overlay.present(first), [&](int column, int across, const Sum(&values)[Box::kValues]) {
#pragma unroll
        for (int i = 0; i < kRun * Box::kDown; ++i) {
          if (kExactly && (column >= overlay.columns || i / Box::kDown >= overlay.rows)) continue;
          sums[across * Box::kDown + i % Box::kDown] +=
              grads[column][i / Box::kDown] * values[i / Box::kDown + i % Box::kDown];
        }
      });
    }
  };
  // Results beyond the edge get a gradient of zero, which is quicker than leaving them out. That is exact unless such a
  // zero multiplies an input that is not finite.
  add_boxes(std::false_type{});
  Sum check = 0;
#pragma unroll
  for (const Sum sum : sums) check += sum;
  if (kTaps > 1 && isnan(check)) add_boxes(std::true_type{});

  __shared__ Sum by_thread[kTaps][Queue::kThreads];
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    for (int distance = near; distance < 32; distance *= 2) sums[i] += __shfl_xor_sync(kWholeWarp, sums[i], distance);
    by_thread[i][threadIdx.x] = sums[i];
  }
  __syncthreads();
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int i = static_cast<int>(threadIdx.x / 32); i < kTaps; i += Queue::kThreads / 32) {
    const int down = tap[0] + i % Box::kDown;
    const int across = tap[2] + i / Box::kDown;
    if (down >= phase.taps[0].value || across >= phase.taps[2].value || lane >= near || channel >= pass.channels)
      continue;
    Sum total = 0;
    for (int thread = lane; thread < Queue::kThreads; thread += 32) total += by_thread[i][thread];
    const int index = down * first.tap_pitch + tap[1] * middle.tap_pitch + across * last.tap_pitch;
    const std::int64_t place = weights.at(group, own, source, index);
    if (parts != nullptr) {
      parts[block * part_pitch + place] = total;
    } else {
      static_cast<Element*>(const_cast<void*>(weights.data))[place] = total;
    }
  }
  if (pdl_skip_wait) ptx::pdl_wait_before_exit();
}

}  // namespace tapconv::cuda::narrow
