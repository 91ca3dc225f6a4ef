// The bias gradient. Its speed is limited by memory bandwidth, so the sums are kept in double precision at no cost.

#include <algorithm>
#include <array>

#include "cpu/runtime/parallel.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/operations.h"

namespace tapconv::cpu {
namespace {

constexpr std::int64_t kColumns = 256;
constexpr std::int64_t kMaxSplits = 64;
constexpr std::int64_t kMinRowsPerSplit = 4096;

template <class T>
void sum_rows(const Context& context, const Matrix<T>& matrix, std::int64_t rows, const Matrix<T>& result) {
  // As in the weight gradient, the splits do not depend on the thread count.
  const std::int64_t splits = std::clamp<std::int64_t>(rows / kMinRowsPerSplit, 1, kMaxSplits);
  const std::int64_t blocks = ceil_div(matrix.columns(), kColumns);
  const Storage<std::array<double, kColumns>> partial(context, blocks * splits);

  for_each_task(context, blocks * splits, [&](std::int64_t task, int /*worker*/) {
    const Range columns = Range::piece(task / splits, kColumns, matrix.columns());
    const Range range = Range::share(task % splits, splits, rows);
    std::array<T, kColumns> stage;
    std::array<double, kColumns> sums{};
    for (std::int64_t row = range.begin; row < range.end; ++row) {
      const T* values = matrix.read(row, columns, stage.data());
      for (std::int64_t column = 0; column < columns.size(); ++column) sums[column] += values[column];
    }
    partial[task] = sums;
  });

  for (std::int64_t block = 0; block < blocks; ++block) {
    const Range columns = Range::piece(block, kColumns, matrix.columns());
    std::array<T, kColumns> totals;
    for (std::int64_t column = 0; column < columns.size(); ++column) {
      double total = 0;
      for (std::int64_t split = 0; split < splits; ++split) total += partial[block * splits + split][column];
      totals[column] = static_cast<T>(total);
    }
    result.store(0, columns, totals.data());
  }
}

}  // namespace

void conv_bias_grad(const Context& context, const InstructionSet& simd, const View& output_grad,
                    const View& bias_grad) {
  with_microkernels(simd, output_grad.dtype, [&]<class T>(const Microkernels<T>& /*kernels*/) {
    sum_rows<T>(context, {output_grad, simd}, output_grad.shape[0], {bias_grad, simd});
  });
}

}  // namespace tapconv::cpu
