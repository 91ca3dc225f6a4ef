// Dense weights, and copies of them as [output channels, a group's inputs, taps] in the type that sums are kept in.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/dense_call.h"
#include "cpu/dense/strided.h"
#include "cpu/simd/matrix.h"

namespace tapconv::cpu {

template <class T>
class DenseWeights {
 public:
  DenseWeights(const detail::DenseCall& call, const detail::DenseArray& array, const InstructionSet& simd)
      : depth_(call.shape.group_inputs()),
        taps_(call.shape.taps()),
        transposed_(array.channels_last && depth_ > 1 && taps_ > 1),
        filters_({array.data, call.method.dtype, Device::cpu(), {filter_size()}}, simd),
        channels_last_({array.data, 1, depth_}, call.method.dtype, simd) {}

  /// The weights of one output channel.
  [[nodiscard]] std::int64_t filter_size() const { return depth_ * taps_; }
  /// Whether the array itself can serve as the copy.
  [[nodiscard]] bool is_plain() const { return !transposed_ && !filters_.converts(); }

  void load(std::int64_t output, T* filter) const {
    if (!transposed_) return filters_.load(output, {0, filter_size()}, filter);
    const Run taps{output * filter_size(), 0, taps_};
    channels_last_.load({0, depth_}, {&taps, 1}, filter, taps_);
  }

  void store(std::int64_t output, const T* filter) const {
    if (!transposed_) return filters_.store(output, {0, filter_size()}, filter);
    const Run taps{output * filter_size(), 0, taps_};
    channels_last_.store({0, depth_}, {&taps, 1}, filter, taps_);
  }

 private:
  std::int64_t depth_;
  int taps_;
  bool transposed_;
  Matrix<T> filters_;
  StridedMatrix<T> channels_last_;
};

/// Calls `body(filter)` for each of `count` filters of `size` weights. Small filters share a task, since waking a
/// thread costs more than copying them.
template <class Body>
void for_each_filter(const Context& context, std::int64_t count, std::int64_t size, const Body& body) {
  constexpr std::int64_t kPieceValues = 32768;
  for_each_piece(context, count, ceil_div(kPieceValues, std::max<std::int64_t>(size, 1)), [&](Range range) {
    for (std::int64_t filter = range.begin; filter < range.end; ++filter) body(filter);
  });
}

}  // namespace tapconv::cpu
