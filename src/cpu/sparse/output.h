// The end of a sparse pass: the bias and the epilogue are applied to sums that are still in cache, and each row is
// written once.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "cpu/runtime/workspace.h"
#include "cpu/simd/epilogue.h"
#include "cpu/simd/matrix.h"
#include "tapconv/conv.h"

namespace tapconv::cpu {

template <class T>
class Output {
 public:
  Output(const InstructionSet& simd, const Microkernels<T>& kernels, const View& view, const std::optional<View>& bias,
         const Epilogue& epilogue)
      : kernels_(kernels), matrix_(view, simd), bias_(columns()), activator_(epilogue) {
    if (bias) Matrix<T>(*bias, simd).load(0, {0, columns()}, bias_.data());
    if (epilogue.norm) {  // The bias joins its addends.
      const T* pairs = epilogue.norm->as<T>();
      for (std::int64_t c = 0; c < columns(); ++c) {
        factors_.push_back(pairs[2 * c]);
        bias_[c] = bias_[c] * pairs[2 * c] + pairs[2 * c + 1];
      }
    }
    if (epilogue.residual) residual_.emplace(*epilogue.residual, simd);
  }

  [[nodiscard]] std::int64_t columns() const { return matrix_.columns(); }

  [[gnu::always_inline]] void prefetch(std::int64_t row, Range columns) const {
    matrix_.prefetch_all(row, columns);
    if (residual_) residual_->prefetch_all(row, columns);
  }

  /// Applies the epilogue to at most `kBlockColumns` sums, which it may overwrite, and stores the results.
  void store(std::int64_t row, Range columns, T* sums) const {
    if (!factors_.empty())
      std::transform(sums, sums + columns.size(), &factors_[columns.begin], sums, std::multiplies{});
    std::array<T, kBlockColumns> stage;
    const T* residual = residual_ ? residual_->read(row, columns, stage.data()) : nullptr;
    T* results = matrix_.converts() ? sums : matrix_.values(row, columns.begin);
    apply_epilogue(kernels_, sums, &bias_[columns.begin], residual, activator_, static_cast<int>(columns.size()),
                   results);
    if (matrix_.converts()) matrix_.store(row, columns, sums);
  }

 private:
  const Microkernels<T>& kernels_;
  Matrix<T> matrix_;
  std::vector<T> bias_, factors_;
  std::optional<Matrix<T>> residual_;
  detail::Activator activator_;
};

}  // namespace tapconv::cpu
