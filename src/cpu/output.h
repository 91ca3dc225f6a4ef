// The end of a sparse pass: the epilogue is applied to sums that are still in cache, and each row is written once.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "cpu/matrix.h"
#include "cpu/workspace.h"
#include "tapconv/conv.h"

namespace tapconv::cpu {

template <class T>
class Output {
 public:
  Output(const View& view, const Epilogue& epilogue, const InstructionSet& simd)
      : matrix_(view, simd), relu_(epilogue.activation == Activation::kRelu) {
    if (epilogue.residual) residual_.emplace(*epilogue.residual, simd);
  }

  [[nodiscard]] std::int64_t columns() const { return matrix_.columns(); }

  void prefetch(std::int64_t row, Range columns) const {
    matrix_.prefetch(row, columns);
    if (residual_) residual_->prefetch(row, columns);
  }

  /// For at most `kBlockColumns` sums, which it changes.
  void finish(std::int64_t row, Range columns, T* sums) const {
    const std::int64_t count = columns.size();
    if (residual_) {
      std::array<T, kBlockColumns> stage;
      const T* values = residual_->read(row, columns, stage.data());
      for (std::int64_t i = 0; i < count; ++i) sums[i] += values[i];
    }
    if (relu_) {
      for (std::int64_t i = 0; i < count; ++i) sums[i] = sums[i] < 0 ? 0 : sums[i];  // This way round keeps NaN.
    }
    matrix_.store(row, columns, sums);
  }

 private:
  Matrix<T> matrix_;
  std::optional<Matrix<T>> residual_;
  bool relu_;
};

}  // namespace tapconv::cpu
