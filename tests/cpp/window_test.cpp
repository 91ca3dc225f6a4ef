// The GPU's arithmetic maps must name exactly the pairs of a dense convolution.

#include "core/window.h"

#include <algorithm>
#include <random>
#include <tuple>
#include <vector>

#include "support.h"

namespace tapconv::test {
namespace {

using namespace detail;

/// An output cell, a tap and an input cell. Cells are counted through all samples.
using Pairs = std::vector<std::tuple<int, int, int>>;

DenseShape random_shape(std::mt19937& random) {
  const auto pick = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  DenseShape shape{.samples = pick(1, 2)};
  for (int axis = pick(0, 2); axis < kDenseAxes; ++axis) {
    shape.kernel[axis] = pick(1, 4);
    shape.stride[axis] = pick(1, 4);
    shape.dilation[axis] = pick(1, 4);
    shape.padding[axis] = pick(0, 4);
    const int span = (shape.kernel[axis] - 1) * shape.dilation[axis] + 1;
    shape.input[axis] = std::max(span - 2 * shape.padding[axis], 1) + pick(0, 4);
    shape.output[axis] = (shape.input[axis] + 2 * shape.padding[axis] - span) / shape.stride[axis] + 1;
  }
  return shape;
}

Pairs pairs_by_definition(const DenseShape& shape) {
  Pairs pairs;
  for (int output = 0; output < shape.samples * shape.output_cells(); ++output) {
    for (int tap = 0; tap < shape.taps(); ++tap) {
      int input = output / shape.output_cells() * shape.input_cells();
      bool inside = true;
      for (int axis = kDenseAxes - 1, cells = output, taps = tap, pitch = 1; axis >= 0; --axis) {
        const int position = cells % shape.output[axis] * shape.stride[axis] - shape.padding[axis] +
                             taps % shape.kernel[axis] * shape.dilation[axis];
        inside &= position >= 0 && position < shape.input[axis];
        input += position * pitch;
        cells /= shape.output[axis];
        taps /= shape.kernel[axis];
        pitch *= shape.input[axis];
      }
      if (inside) pairs.emplace_back(output, tap, input);
    }
  }
  return pairs;
}

/// Also counts how often each result is written. Rows run a little past the end, as a tile's do.
void add_pairs(const Window& window, bool adjoint, Pairs& pairs, std::vector<int>& writes) {
  for (const Window::Phase& phase : std::span(window.phases).first(window.phase_count.value)) {
    for (int index = 0; index < window.rows + 3; ++index) {
      const auto [sample, cell] = window.result(phase, index);
      const int result = sample * window.result_cells + cell;
      if (cell >= 0) ++writes.at(result);
      for (int tap = 0; tap < phase.tap_count; ++tap) {
        const Window::Tap found = window.tap(phase, tap);
        const int source = window.source(window.row(phase, index), found);
        if (source < 0 || (cell < 0 && index < window.rows)) continue;
        pairs.emplace_back(adjoint ? source : result, found.index, adjoint ? result : source);
      }
    }
  }
}

TEST(Window, NamesEveryPairOnceInBothDirections) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    const DenseShape shape = random_shape(random);
    const Pairs expected = pairs_by_definition(shape);
    for (const bool adjoint : {false, true}) {
      Pairs pairs;
      std::vector<int> writes(static_cast<std::size_t>(shape.samples) *
                              (adjoint ? shape.input_cells() : shape.output_cells()));
      for (const Window& window : adjoint ? adjoint_windows(shape) : std::vector{forward_window(shape)}) {
        add_pairs(window, adjoint, pairs, writes);
      }
      std::ranges::sort(pairs);
      ASSERT_EQ(pairs, expected);
      ASSERT_EQ(std::ranges::count(writes, 1), std::ssize(writes));
    }
  }
}

TEST(Window, HoldsTheWidestKernel) {
  const DenseShape shape{.input = {3, 3, 3},
                         .output = {2, 2, 2},
                         .kernel = {2, 2, 2},
                         .stride = {256, 256, 512},
                         .padding = {256, 256, 512},
                         .dilation = {256, 257, 513}};
  Pairs pairs;
  std::vector<int> writes(shape.output_cells());
  add_pairs(forward_window(shape), false, pairs, writes);
  EXPECT_EQ(pairs, pairs_by_definition(shape));
}

}  // namespace
}  // namespace tapconv::test
