// A thread takes a run of results along one axis, and slides a few taps along it so that they share their loads. The
// threads of a warp lie side by side in memory: along the last axis, or along the channels where those are last.

#include "cuda/direct/narrow.h"

#include <utility>

#include "cuda/direct/elements.cuh"
#include "cuda/direct/operands.h"
#include "cuda/direct/sums.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"

namespace tapconv::cuda {
namespace {

using detail::DenseArray;
using detail::DenseCall;
using detail::DenseShape;

constexpr int kRun = 8;

/// An array of features. Pitches are in elements.
struct Planes {
  void* data;
  std::int64_t sample_pitch, channel_pitch, cell_pitch;

  Planes(const DenseArray& array, int channels, int cells)
      : data(array.data),
        sample_pitch(std::int64_t{channels} * cells),
        channel_pitch(array.channels_last ? 1 : cells),
        cell_pitch(array.channels_last ? channels : 1) {}

  template <class Element>
  [[nodiscard]] __device__ Element* at(int sample, int channel, std::int64_t cell) const {
    return static_cast<Element*>(data) + sample * sample_pitch + channel * channel_pitch + cell * cell_pitch;
  }
};

/// An array of weights, by the channels of a pass's results and sources within their group.
struct Weights {
  const void* data;
  std::int64_t group_pitch, result_pitch, source_pitch, tap_pitch;
};

/// One pass. Its window's axes are reordered so that runs go along the first.
struct Pass {
  Window window;
  Planes source, result;
  int samples, channels;  ///< Of the results.
  int group_sources;
  Divisor group_results, runs;

  Pass(const Window& unordered, const Planes& source, const Planes& result, const DenseShape& shape, bool adjoint)
      : window(unordered),
        source(source),
        result(result),
        samples(shape.samples),
        channels(adjoint ? shape.input_channels : shape.output_channels),
        group_sources(adjoint ? shape.group_outputs() : shape.group_inputs()),
        group_results(channels / shape.groups) {
    const int along = window.axes[1].rows.value > 1 ? 1 : 2;
    std::swap(window.axes[0], window.axes[along]);
    for (Window::Phase& phase : window.phases) {
      std::swap(phase.taps[0], phase.taps[along]);
      std::swap(phase.start[0], phase.start[along]);
      std::swap(phase.offset[0], phase.offset[along]);
    }
    runs = Divisor((window.axes[0].rows.value - 1) / kRun + 1);
  }

  /// For one channel of one phase.
  [[nodiscard]] constexpr int run_count() const { return window.rows / window.axes[0].rows.value * runs.value; }

  /// Calls `body` with a constant: how many taps to take at a time.
  template <class Body>
  void with_slide(Body body) const {
    int taps = 1;
    for (const Window::Phase& phase : window.phases) taps = std::max(taps, phase.taps[0].value);
    if (window.axes[0].stride != window.axes[0].step || taps == 1) return body(std::integral_constant<int, 1>{});
    return taps <= 3 ? body(std::integral_constant<int, 3>{}) : body(std::integral_constant<int, 7>{});
  }

  /// Takes a run's first row on each axis out of `index`.
  template <class Index>
  __device__ detail::DenseAxes take_rows(Index& index) const {
    const int last = window.axes[2].rows.take(index);
    const int first = runs.take(index) * kRun;
    return {first, window.axes[1].rows.take(index), last};
  }
};

/// A bit for each of `count` positions, `step` apart, that lies within the extent.
template <int kMost>
__device__ unsigned within(int position, int step, int count, int extent) {
  unsigned bits = 0;
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (static_cast<unsigned>(position) + static_cast<unsigned>(i) * step < static_cast<unsigned>(extent))
      bits |= 1U << i;
  }
  return bits & ((1U << count) - 1);
}

/// Reads values that are `pitch` elements apart. Those without their bit are zero.
template <class Element, int kCount>
__device__ void read_line(SumOf<Element> (&values)[kCount], const Element* from, std::int64_t pitch, unsigned present) {
  Element read[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i, from = ptx::advance(from, pitch))
    read[i] = present >> i & 1 ? __ldg(from) : Element{};
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = read[i];
}

/// `near` counts the channels that lie side by side, and `far` the others.
template <class Element, int kSlide>
__global__ void __launch_bounds__(Queue::kThreads)
    convolve_runs(const __grid_constant__ Pass pass, Divisor near, Divisor far, Weights weights, const Element* bias) {
  using Sum = SumOf<Element>;
  const auto& [along, middle, across] = pass.window.axes;
  int block = static_cast<int>(blockIdx.x);
  const Window::Phase& phase = pass.window.phases[pass.window.phase_count.take(block)];
  std::int64_t index = std::int64_t{block} * Queue::kThreads + threadIdx.x;
  int channel = near.take(index);
  const detail::DenseAxes rows = pass.take_rows(index);
  channel += far.take(index);
  const int sample = static_cast<int>(index);
  int group = channel;
  const int own = pass.group_results.take(group);
  const int y = rows[1] * middle.spacing + phase.offset[1];
  const int x = rows[2] * across.spacing + phase.offset[2];
  ptx::follow_earlier_kernels();
  if (index >= pass.samples || y >= middle.result_extent || x >= across.result_extent) return;

  Sum sums[kRun];
#pragma unroll
  for (Sum& sum : sums) sum = bias != nullptr ? static_cast<Sum>(bias[channel]) : 0;
  const std::int64_t line_pitch = std::int64_t{along.stride} * along.source_pitch * pass.source.cell_pitch;
  const int results = min(along.rows.value - rows[0], kRun);
  const int first_x = rows[2] * across.stride + phase.start[2];
  const int taps = phase.tap_count > 0 ? phase.taps[0].value : 0;
  for (int first = 0; first < taps; first += kSlide) {
    const int count = min(taps - first, kSlide);
    const int start = rows[0] * along.stride + phase.start[0] + first * along.step;
    const unsigned present = within<kRun + kSlide - 1>(start, along.stride, results + count - 1, along.source_extent);
    for (int source = 0; source < pass.group_sources; ++source) {
      for (int j = 0; j < phase.taps[1].value; ++j) {
        const int from_y = rows[1] * middle.stride + phase.start[1] + j * middle.step;
        if (!lies_within(from_y, middle.source_extent)) continue;
        const Element* line =
            pass.source.at<Element>(sample, group * pass.group_sources + source,
                                    std::int64_t{start} * along.source_pitch + from_y * middle.source_pitch +
                                        std::int64_t{first_x} * across.source_pitch);
        const Element* factor = static_cast<const Element*>(weights.data) + group * weights.group_pitch +
                                own * weights.result_pitch + source * weights.source_pitch +
                                (phase.first_tap + first * along.tap_pitch + j * middle.tap_pitch) * weights.tap_pitch;
#pragma unroll 1
        for (int k = 0, from_x = first_x; k < phase.taps[2].value; ++k, from_x += across.step) {
          Sum values[kRun + kSlide - 1];
          Sum factors[kSlide];
          read_line(values, line, line_pitch, lies_within(from_x, across.source_extent) ? present : 0);
          read_line(factors, factor, along.tap_pitch * weights.tap_pitch, (1U << count) - 1);
          line = ptx::advance(line, std::int64_t{across.step} * across.source_pitch * pass.source.cell_pitch);
          factor = ptx::advance(factor, across.tap_pitch * weights.tap_pitch);
#pragma unroll
          for (int tap = 0; tap < kSlide; ++tap) {
            if (tap > 0 && tap >= count) break;
#pragma unroll
            for (int i = 0; i < kRun; ++i) sums[i] += factors[tap] * values[i + tap];
          }
        }
      }
    }
  }

  const int start = rows[0] * along.spacing + phase.offset[0];
  Element* to = pass.result.at<Element>(
      sample, channel, std::int64_t{start} * along.result_pitch + y * middle.result_pitch + x * across.result_pitch);
#pragma unroll
  for (int i = 0; i < kRun; ++i, to += std::int64_t{along.spacing} * along.result_pitch * pass.result.cell_pitch) {
    if (start + std::int64_t{i} * along.spacing < along.result_extent) *to = sums[i];
  }
}

/// A block sums `kSlide` taps for `near` channels, a power of two up to a warp's, over every `shares`-th batch of runs.
template <class Element, int kSlide>
__global__ void __launch_bounds__(Queue::kThreads)
    correlate_runs(const __grid_constant__ Pass pass, int near, int shares, Weights weights, std::int64_t part_pitch,
                   SumOf<Element>* parts) {
  using Sum = SumOf<Element>;
  const auto& [along, middle, across] = pass.window.axes;
  const Window::Phase& phase = pass.window.phases[0];
  int block = static_cast<int>(blockIdx.x);
  const auto take = [&](int count) { return std::exchange(block, block / count) % count; };
  const int k = take(phase.taps[2].value);
  const int j = take(phase.taps[1].value);
  const int first = take(ceil_div(phase.taps[0].value, kSlide)) * kSlide;
  const int source = take(pass.group_sources);
  const int channel = take(ceil_div(pass.channels, near)) * near + static_cast<int>(threadIdx.x) % near;
  const int count = min(phase.taps[0].value - first, kSlide);
  int group = channel;
  const int own = pass.group_results.take(group);
  ptx::follow_earlier_kernels();

  Sum sums[kSlide] = {};
  const unsigned batch = Queue::kThreads / near;
  const unsigned runs = channel < pass.channels ? pass.run_count() : 0;
  for (unsigned run = block * batch + threadIdx.x / near; run < runs; run += shares * batch) {
    int sample = static_cast<int>(run);
    const detail::DenseAxes rows = pass.take_rows(sample);
    const int start = rows[0] * along.stride + phase.start[0] + first * along.step;
    const int y = rows[1] * middle.stride + phase.start[1] + j * middle.step;
    const int x = rows[2] * across.stride + phase.start[2] + k * across.step;
    if (!lies_within(y, middle.source_extent) || !lies_within(x, across.source_extent)) continue;
    const int results = min(along.result_extent - rows[0], kRun);
    Sum grads[kRun];
    Sum values[kRun + kSlide - 1];
    read_line(grads,
              pass.result.at<Element>(
                  sample, channel,
                  rows[0] * along.result_pitch + rows[1] * middle.result_pitch + rows[2] * across.result_pitch),
              along.result_pitch * pass.result.cell_pitch, (1U << results) - 1);
    read_line(values,
              pass.source.at<Element>(
                  sample, group * pass.group_sources + source,
                  std::int64_t{start} * along.source_pitch + y * middle.source_pitch + x * across.source_pitch),
              std::int64_t{along.stride} * along.source_pitch * pass.source.cell_pitch,
              within<kRun + kSlide - 1>(start, along.stride, results + count - 1, along.source_extent));
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
#pragma unroll
      for (int tap = 0; tap < kSlide; ++tap) {
        if (i < results) sums[tap] += grads[i] * values[i + tap];
      }
    }
  }

  __shared__ Sum by_warp[kSlide][Queue::kThreads];
#pragma unroll
  for (int tap = 0; tap < kSlide; ++tap) {
    for (int distance = near; distance < 32; distance *= 2)
      sums[tap] += __shfl_xor_sync(kWholeWarp, sums[tap], distance);
    by_warp[tap][threadIdx.x] = sums[tap];
  }
  __syncthreads();
  const int tap = static_cast<int>(threadIdx.x / 32);
  if (tap >= count || threadIdx.x % 32 >= near || channel >= pass.channels) return;
  Sum total = 0;
  for (unsigned thread = threadIdx.x % 32; thread < Queue::kThreads; thread += 32) total += by_warp[tap][thread];
  parts[block * part_pitch + group * weights.group_pitch + own * weights.result_pitch + source * weights.source_pitch +
        ((first + tap) * along.tap_pitch + j * middle.tap_pitch + k * across.tap_pitch) * weights.tap_pitch] = total;
}

/// For the forward pass.
Weights weights_in(const DenseArray& array, const DenseShape& shape) {
  const std::int64_t fan_in = std::int64_t{shape.group_inputs()} * shape.taps();
  return {array.data, shape.group_outputs() * fan_in, fan_in, array.channels_last ? 1 : shape.taps(),
          array.channels_last ? shape.group_inputs() : 1};
}

/// The same, but if a warp's threads take different channels, from a copy in which those lie side by side.
Weights readable_weights(Queue& queue, const DenseCall& call, bool channels_last) {
  const DenseShape& shape = call.shape;
  if (!channels_last) return weights_in(call.weight, shape);
  Matrix turned;
  Preparation preparation(call.method.dtype);
  preparation.add_adjoint(turned, {call.weight, shape.output_channels, shape.group_inputs(), shape.taps()}, 1);
  preparation.run(queue);
  const std::int64_t pitch = turned.row_bytes / size_of(call.method.dtype);
  return {turned.data, shape.group_outputs(), 1, shape.taps() * pitch, pitch};
}

void convolve(const Queue& queue, DType dtype, const Pass& pass, bool channels_last, const Weights& weights,
              const void* bias) {
  const std::int64_t threads = round_up<std::int64_t>(std::int64_t{pass.run_count()} * pass.channels, Queue::kThreads);
  const Divisor near(channels_last ? pass.channels : 1);
  const Divisor far(channels_last ? 1 : pass.channels);
  with_element(dtype, [&]<class Element>(Element) {
    pass.with_slide([&](auto slide) {
      queue.launch(convolve_runs<Element, decltype(slide)::value>, threads * pass.window.phase_count.value, pass, near,
                   far, weights, static_cast<const Element*>(bias));
    });
  });
}

Planes inputs_in(const DenseArray& array, const DenseShape& shape) {
  return {array, shape.input_channels, shape.input_cells()};
}
Planes outputs_of(const DenseCall& call) {
  return {call.output, call.shape.output_channels, call.shape.output_cells()};
}

Pass forward_pass(const DenseCall& call) {
  return {forward_window(call.shape), inputs_in(call.input, call.shape), outputs_of(call), call.shape, false};
}

}  // namespace

void narrow_conv(Queue& queue, const DenseCall& call) {
  const bool channels_last = call.input.channels_last;
  convolve(queue, call.method.dtype, forward_pass(call), channels_last, readable_weights(queue, call, channels_last),
           call.bias);
}

void narrow_input_grad(Queue& queue, const DenseCall& call, const DenseArray& input_grad) {
  const bool channels_last = call.output.channels_last;
  Weights weights = readable_weights(queue, call, channels_last);
  std::swap(weights.result_pitch, weights.source_pitch);
  for (const Window& window : adjoint_windows(call.shape)) {
    const Pass pass(window, outputs_of(call), inputs_in(input_grad, call.shape), call.shape, true);
    convolve(queue, call.method.dtype, pass, channels_last, weights, nullptr);
  }
}

void narrow_weight_grad(Queue& queue, const DenseCall& call, const DenseArray& weight_grad) {
  constexpr int kBlocksPerMultiprocessor = 32;
  constexpr int kFewestRuns = 2;  // For each thread.
  const DenseShape& shape = call.shape;
  const Pass pass = forward_pass(call);
  const int near =
      call.input.channels_last ? static_cast<int>(std::min(std::bit_ceil<unsigned>(pass.channels), 32U)) : 1;
  const int count = shape.output_channels * shape.group_inputs() * shape.taps();
  const int pitch = round_up(count, 4);
  with_element(call.method.dtype, [&]<class Element>(Element) {
    pass.with_slide([&](auto slide) {
      const int along = pass.window.phases[0].taps[0].value;
      const int blocks =
          shape.taps() / along * ceil_div<int>(along, slide) * shape.group_inputs() * ceil_div(pass.channels, near);
      const int shares = std::min(ceil_div(kBlocksPerMultiprocessor * queue.chip().multiprocessors, blocks),
                                  (pass.run_count() - 1) / (Queue::kThreads / near * kFewestRuns) + 1);
      auto* parts = queue.scratch<SumOf<Element>>(std::int64_t{shares} * pitch);
      queue.launch(correlate_runs<Element, decltype(slide)::value>, std::int64_t{blocks} * shares * Queue::kThreads,
                   pass, near, shares, weights_in(weight_grad, shape), pitch, parts);
      add_parts(queue, parts, shares, pitch, {weight_grad.data, call.method.dtype, call.method.device, {count}});
    });
  });
}

}  // namespace tapconv::cuda
