// Gets a convolution's sums into its result.
#pragma once

#include "cuda/gemm/problem.h"

namespace tapconv::cuda {

/// The kernel writes the result itself unless there are splits to add up, or weights to trim or turn.
class Delivery {
 public:
  /// Sets the results of a problem whose operands are of `dtype`. `result` is taken as rows of its last axis. If
  /// `cells` is above 1 it really has its channels first, within every that many rows.
  Delivery(Queue& queue, const detail::Plan& plan, Problem& problem, DType dtype, const View& result, int cells = 1);

  /// Whether `finish` launches anything.
  [[nodiscard]] bool has_parts() const { return parts_ != nullptr; }
  /// To be called after the product's last launch. `beside` is as in `Launch`.
  void finish(bool beside = false) const;

 private:
  const Queue& queue_;
  View result_;
  int cells_, splits_;
  void* parts_ = nullptr;
  int pitch_ = 0;
  bool relu_ = false;
};

}  // namespace tapconv::cuda
