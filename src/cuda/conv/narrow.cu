#include "cuda/conv/narrow.h"

#include <bit>
#include <utility>

#include "cuda/conv/narrow_kernels.cuh"
#include "cuda/plan/describe.h"
#include "cuda/support/operands.h"
#include "cuda/support/sums.h"

namespace tapconv::cuda {
namespace {

using detail::DenseArray;
using detail::DenseCall;
using detail::DenseShape;
using narrow::Pass;
using narrow::Planes;
using narrow::Weights;

/// Puts the axis along which a thread's results run first: the height, or the width if that is all there is.
Window reordered(Window window) {
  const int along = window.axes[1].rows.value > 1 ? 1 : 2;
  std::swap(window.axes[0], window.axes[along]);
  for (Window::Phase& phase : window.phases) {
    std::swap(phase.taps[0], phase.taps[along]);
    std::swap(phase.start[0], phase.start[along]);
    std::swap(phase.offset[0], phase.offset[along]);
  }
  return window;
}

/// How many taps along an axis can share their loads as a window slides.
int sliding_taps(const Window& window, int axis) {
  int taps = 1;
  for (const Window::Phase& phase : window.phases) taps = std::max(taps, phase.taps[axis].value);
  return window.axes[axis].stride == window.axes[axis].step ? taps : 1;
}

/// Whether a thread takes a wide box of results. Wide boxes take half the instructions, but leave a small layer too few
/// threads.
bool is_wide(const detail::Chip& chip, const DenseCall& call, const Window& window, int channels) {
  constexpr std::int64_t kFewestResults = 16384;  // Results for each multiprocessor.
  if (sliding_taps(window, 0) == 1 || sliding_taps(window, 2) == 1 || call.method.kernel == kNarrowKernels[0])
    return false;
  return call.method.kernel == kNarrowKernels[1] ||
         std::int64_t{window.rows} * channels >= kFewestResults * chip.multiprocessors;
}

Planes planes_of(const DenseArray& array, int channels, int cells) {
  return {array.data, std::int64_t{channels} * cells, array.channels_last ? 1 : cells,
          array.channels_last ? channels : 1};
}

/// Calls `body(element, box, pass)`. `inputs` are the layer's, which an `adjoint` writes.
template <class Body>
void with_pass(const Queue& queue, const DenseCall& call, const DenseArray& inputs, const Window& unordered,
               bool adjoint, Body body) {
  const DenseShape& shape = call.shape;
  const Window window = reordered(unordered);
  const Planes input = planes_of(inputs, shape.input_channels, shape.input_cells());
  const Planes output = planes_of(call.output, shape.output_channels, shape.output_cells());
  const int channels = adjoint ? shape.input_channels : shape.output_channels;
  const bool wide = is_wide(queue.chip(), call, window, channels);
  const Pass pass{.window = window,
                  .source = adjoint ? output : input,
                  .result = adjoint ? input : output,
                  .samples = shape.samples,
                  .channels = channels,
                  .group_sources = adjoint ? shape.group_outputs() : shape.group_inputs(),
                  .group_results = Divisor(channels / shape.groups),
                  .boxes_down = Divisor(ceil_div(window.axes[0].rows.value, narrow::kRun)),
                  .boxes_across = Divisor(ceil_div(window.axes[2].rows.value, wide ? narrow::kWideColumns : 1))};
  const int taps = sliding_taps(window, 0);
  with_element(call.method.dtype, [&](auto element) {
    using narrow::Box;
    if (taps == 1) return body(element, Box<1, 1>{}, pass);
    if (taps <= 3) return wide ? body(element, Box<3, narrow::kWideColumns>{}, pass) : body(element, Box<3, 1>{}, pass);
    if (wide) return body(element, Box<7, narrow::kWideColumns>{}, pass);
    return taps <= 7 ? body(element, Box<7, 1>{}, pass) : body(element, Box<16, 1>{}, pass);
  });
}

/// Describes the weights as the forward pass indexes them.
Weights weights_in(const DenseArray& array, const DenseShape& shape) {
  const std::int64_t fan_in = std::int64_t{shape.group_inputs()} * shape.taps();
  return {array.data, shape.group_outputs() * fan_in, fan_in, array.channels_last ? 1 : shape.taps(),
          array.channels_last ? shape.group_inputs() : 1};
}

/// The layer's weights, as `weights_in` describes them. With the channels last a warp's threads take different
/// channels, so the weights are first copied to put those side by side.
Weights readable_weights(Queue& queue, const DenseCall& call, bool channels_last) {
  const DenseShape& shape = call.shape;
  if (!channels_last) return weights_in(call.weight, shape);
  Matrix transposed;
  OperandPacker packer(call.method.dtype);
  packer.add_adjoint(transposed, {call.weight, shape.output_channels, shape.group_inputs(), shape.taps()}, 1);
  packer.run(queue);
  const std::int64_t pitch = transposed.row_bytes / size_of(call.method.dtype);
  return {transposed.data, shape.group_outputs(), 1, shape.taps() * pitch, pitch};
}

void log_launch(const Queue& queue, const DenseCall& call, detail::Product product, const Pass& pass, bool wide,
                int splits) {
  queue.log([&] {
    const detail::ProductShape shape{.addressing = Addressing::kDense,
                                     .product = product,
                                     .math = math_for(call.method.dtype, false),
                                     .rows = std::int64_t{pass.window.rows} * pass.window.phase_count.value,
                                     .taps = call.shape.taps(),
                                     .channels = pass.group_sources,
                                     .width = pass.group_results.value,
                                     .groups = call.shape.groups};
    return describe(shape, kNarrowKernels[wide ? 1 : 0], splits);
  });
}

void convolve(const Queue& queue, const DenseCall& call, const DenseArray& inputs, Weights weights,
              std::span<const Window> windows, bool adjoint) {
  const bool channels_last = (adjoint ? call.output : inputs).channels_last;
  if (adjoint) std::swap(weights.result_pitch, weights.source_pitch);
  for (const Window& window : windows) {
    with_pass(queue, call, inputs, window, adjoint, [&]<class Element, class Box>(Element, Box, const Pass& pass) {
      log_launch(queue, call, detail::Product::kFeatures, pass, Box::kColumns > 1, 1);
      const auto threads = round_up<std::int64_t>(std::int64_t{pass.boxes()} * pass.channels, Queue::kThreads);
      queue.launch(narrow::convolve<Element, Box>, threads * window.phase_count.value, pass,
                   Divisor(channels_last ? pass.channels : 1), Divisor(channels_last ? 1 : pass.channels), weights,
                   adjoint ? DeviceEpilogue{} : epilogue_of(call));
    });
  }
}

}  // namespace

std::string_view narrow_kernel(const detail::Chip& chip, const DenseCall& call) {
  return kNarrowKernels[is_wide(chip, call, reordered(forward_window(call.shape)), call.shape.output_channels) ? 1 : 0];
}

void narrow_conv(Queue& queue, const DenseCall& call) {
  const Weights weights = readable_weights(queue, call, call.input.channels_last);
  convolve(queue, call, call.input, weights, std::array{forward_window(call.shape)}, false);
}

void narrow_input_grad(Queue& queue, SideBySide& work, const DenseCall& call, const DenseArray& input_grad) {
  const Weights weights = readable_weights(queue, call, call.output.channels_last);
  work.add([=, &queue, &call](bool /*pdl_skip_wait*/) {
    convolve(queue, call, input_grad, weights, adjoint_windows(call.shape), true);
  });
}

void narrow_weight_grad(Queue& queue, SideBySide& work, const DenseCall& call, const DenseArray& weight_grad) {
  constexpr int kBlocksPerMultiprocessor = 16;
  constexpr int kFewestBoxes = 4;  // For each thread.
  const DenseShape& shape = call.shape;
  const int near =
      call.input.channels_last ? static_cast<int>(std::min(std::bit_ceil<unsigned>(shape.output_channels), 32U)) : 1;
  const int count = shape.output_channels * shape.group_inputs() * shape.taps();
  const int pitch = round_up(count, 4);
  with_pass(
      queue, call, call.input, forward_window(shape), false,
      [&]<class Element, class Box>(Element, Box, const Pass& pass) {
        const auto& [down, middle, across] = pass.window.phases[0].taps;
        const int blocks = ceil_div(down.value, Box::kDown) * middle.value * ceil_div(across.value, Box::kAcross) *
                           shape.group_inputs() * ceil_div(pass.channels, near);
        const int shares = std::min(ceil_div(kBlocksPerMultiprocessor * queue.chip().multiprocessors, blocks),
                                    (pass.boxes() - 1) / (Queue::kThreads / near * kFewestBoxes) + 1);
        log_launch(queue, call, detail::Product::kWgrad, pass, Box::kColumns > 1, shares);
        auto* parts = shares > 1 ? queue.scratch<SumOf<Element>>(std::int64_t{shares} * pitch) : nullptr;
        const Weights weights = weights_in(weight_grad, shape);
        const auto start = [=, &queue](bool pdl_skip_wait) {
          queue.launch_as({.blocks = blocks * shares, .threads = Queue::kThreads, .pdl_skip_wait = pdl_skip_wait},
                          narrow::correlate<Element, Box>, pass, near, shares, weights, pitch, pdl_skip_wait, parts);
        };
        const View result{weight_grad.data, call.method.dtype, call.method.device, {count}};
        work.add(start, shares > 1 ? parts_adder(queue, parts, shares, pitch, result) : nullptr);
      });
}

}  // namespace tapconv::cuda
