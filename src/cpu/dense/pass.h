// A dense convolution, or one phase of its input gradient, as a sum of shifted copies of one array.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/dense_call.h"

namespace tapconv::cpu {

/// Samples, and then the axes of space.
inline constexpr int kPassAxes = 1 + detail::kDenseAxes;
inline constexpr int kLastAxis = kPassAxes - 1;
using PassAxes = std::array<std::int64_t, kPassAxes>;

/// The cells of an array, or a regular subset of them. Offsets and strides count elements.
struct Cells {
  void* data;
  std::int64_t channels, channel_stride;
  PassAxes extents, strides;
  std::int64_t offset = 0;

  /// With a row for each channel, and a column for every `step`th cell along the last axis.
  [[nodiscard]] detail::Strided matrix(std::int64_t step = 1) const {
    return {data, channel_stride, step * strides[kLastAxis]};
  }
};

/// On each axis, a result at `i` reads the source at `i * step + shift`, for each of the axis's shifts.
/// Its taps are all combinations of shifts, with the last axis varying fastest.
struct Pass {
  Cells source, result;
  std::int64_t groups;
  PassAxes steps;
  std::array<std::vector<std::int64_t>, kPassAxes> shifts;
  std::vector<int> taps;  ///< Which of the kernel's taps each one is. There may be none.

  [[nodiscard]] std::int64_t depth() const { return source.channels / groups; }
  [[nodiscard]] std::int64_t rows() const { return result.channels / groups; }
};

/// From the call's input to its output.
Pass forward_pass(const detail::DenseCall& call);

/// Calls `body` with passes from the call's output that together write each cell of `input_grad` once. The cells of a
/// phase lie a stride apart and meet the same taps, so nothing is multiplied by the zeros between outputs.
void for_each_phase(const detail::DenseCall& call, const detail::DenseArray& input_grad,
                    const std::function<void(const Pass&)>& body);

}  // namespace tapconv::cpu
