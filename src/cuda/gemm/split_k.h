// Decides where an implicit GEMM stores its sums, and reduces them into the result if that is not the result itself.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/support/side_by_side.h"

namespace tapconv::cuda {

/// The GEMM writes the result itself, unless there are splits to add up, a weight gradient must lose its padding or be
/// transposed, or a dense layer has a residual or a costly activation. The GEMM then writes unrounded parts to scratch
/// memory, and a second kernel reduces them, finishes the epilogue and rounds.
class SplitKReduction {
 public:
  /// Sets the results of a problem whose operands are of `dtype`, and takes from its epilogue what the GEMM is not to
  /// apply. `result` is taken as rows of its last axis. If `cells` is above 1, `result` has its channels first: each
  /// sample of `cells` rows is stored transposed. A weight gradient may have any `strides` instead.
  SplitKReduction(Queue& queue, const detail::Plan& plan, Problem& problem, DType dtype, const View& result,
                  int cells = 1, const std::optional<Shape>& strides = {});

  /// To be called after the product's last launch. The arguments are as in `Adding`.
  void finish(bool pdl_skip_wait = false, const int* used_rows = nullptr) const;
  /// `finish`, or nothing if that would launch no kernel.
  [[nodiscard]] SideBySide::Launcher finisher() const;

 private:
  const Queue& queue_;
  View result_;
  std::optional<Shape> strides_;
  int cells_, splits_;
  void* parts_ = nullptr;
  int pitch_ = 0;
  DeviceEpilogue epilogue_;  // What the GEMM leaves to the reduction.
};

}  // namespace tapconv::cuda
