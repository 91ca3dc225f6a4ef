#include "cuda/gemm/split_k.h"

#include <utility>

#include "cuda/support/sums.h"

namespace tapconv::cuda {

SplitKReduction::SplitKReduction(Queue& queue, const detail::Plan& plan, Problem& problem, DType dtype,
                                 const View& result, int cells, const std::optional<Shape>& strides)
    : queue_(queue),
      result_(result),
      strides_(strides),
      cells_(cells),
      splits_(plan.clustered || plan.chained ? 1 : plan.splits) {
  const bool features = detail::kVariants[plan.variant].product == detail::Product::kFeatures;
  const int columns = problem.groups * problem.width;
  const int channels = problem.source.group_bytes / size_of(dtype);
  const std::int64_t fan_in = std::int64_t{problem.taps} * channels;
  const bool fits =
      features || (channels == result.shape.back() && cells == 1 && !strides && lies_on_chunk(result.data));
  const bool dense = detail::kVariants[plan.variant].addressing == Addressing::kDense;
  const bool deferred = dense && (problem.epilogue.residual.data != nullptr || is_costly(problem.epilogue.activator));
  if (splits_ == 1 && fits && !deferred) {
    problem.results = {result.data, result.dtype == sum_dtype(dtype), features ? columns : fan_in, 0, cells > 1};
    return;
  }
  const int sum_size = size_of(sum_dtype(dtype));
  pitch_ = features ? round_up(columns, kChunkBytes / sum_size) : channels;
  const std::int64_t part = result.shape.volume() / result.shape.back() * pitch_;
  parts_ = queue.scratch(splits_ * part * sum_size);
  problem.results = {parts_, true, features ? pitch_ : fan_in, part};
  epilogue_.activator = std::exchange(problem.epilogue.activator, {});
  if (dense) epilogue_.residual = std::exchange(problem.epilogue.residual, {});
}

void SplitKReduction::finish(bool pdl_skip_wait, const int* used_rows) const {
  if (parts_ != nullptr)
    add_parts(queue_, parts_, splits_, pitch_, result_, {cells_, epilogue_, pdl_skip_wait, used_rows, strides_});
}

SideBySide::Launcher SplitKReduction::finisher() const {
  if (parts_ == nullptr) return {};
  return [*this](bool pdl_skip_wait) { finish(pdl_skip_wait); };
}

}  // namespace tapconv::cuda
