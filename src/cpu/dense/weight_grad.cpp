// The dense weight gradient: the forward pass's windows, multiplied by the output's gradient and summed over cells.
//
// As for sparse layers, the boxes are divided into splits that each sum into their own copy of the gradient. The number
// of splits follows from the shapes alone, so the thread count cannot change a bit.

#include <algorithm>
#include <vector>

#include "cpu/dense/operations.h"
#include "cpu/dense/stage.h"
#include "cpu/dense/weights.h"
#include "cpu/runtime/workspace.h"

namespace tapconv::cpu {
namespace {

/// Each box's gradients are read again for every few source channels, so they should stay in cache beside the window.
constexpr std::int64_t kBlockRows = 128;

/// Makes a mask whose bytes are set in the lanes that hold results. The other lanes may read a NaN that no result
/// depends on.
void mark_results(const Box& box, std::size_t vector_bytes, std::size_t value_bytes, std::vector<std::uint8_t>& mask) {
  mask.assign(box.starts.size() * vector_bytes, 0);
  for (const Run& run : box.results) std::fill_n(&mask[run.place * value_bytes], run.count * value_bytes, 0xff);
}

template <class T>
void correlate(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels,
               const detail::DenseCall& call, const DenseWeights<T>& weight_grad) {
  const Pass pass = forward_pass(call);
  const Windows windows(pass, kernels.lanes, sizeof(T));
  const StridedMatrix<T> input(pass.source.matrix(pass.steps[kLastAxis]), call.method.dtype, simd);
  const StridedMatrix<T> output_grad(pass.result.matrix(), call.method.dtype, simd);
  const std::int64_t filter_size = weight_grad.filter_size();
  const std::int64_t copy_size = pass.result.channels * filter_size;
  const std::int64_t splits = split_count(windows.box_count(), copy_size * sizeof(T));
  const Storage<T> copies(context, splits * copy_size);
  std::fill_n(copies.data(), splits * copy_size, T{0});

  const std::int64_t steps = ceil_div(pass.depth(), windows.depth());
  const std::int64_t bundles = ceil_div(pass.groups, windows.bundle());
  const std::int64_t block_rows =
      rows_per_task(context, pass.rows(), std::min(windows.rows(), kBlockRows), splits * bundles * steps);
  const std::int64_t blocks = ceil_div(pass.rows(), block_rows);
  const std::int64_t tasks = splits * bundles * blocks * steps;
  std::vector<Stage<T>> stages = make_stages<T>(context, windows, tasks);
  for_each_task(context, tasks, [&](std::int64_t task, int worker) {
    const Range depth = Range::piece(task % steps, windows.depth(), pass.depth());
    const Range rows = Range::piece(task / steps % blocks, block_rows, pass.rows());
    const Range groups = Range::piece(task / steps / blocks % bundles, windows.bundle(), pass.groups);
    const std::int64_t split = task / steps / blocks / bundles;
    const Range boxes = Range::share(split, splits, windows.box_count());
    T* copy = &copies[split * copy_size + depth.begin * std::ssize(pass.taps)];
    Stage<T>& stage = stages[worker];
    std::vector<std::uint8_t> mask;

    for (std::int64_t box = boxes.begin; box < boxes.end; ++box) {
      stage.move_to(box);
      stage.load_window(input, channels_of(groups, depth, pass.depth()));
      stage.load_results(output_grad, channels_of(groups, rows, pass.rows()));
      mark_results(stage.box(), kernels.lanes * sizeof(T), sizeof(T), mask);
      for (std::int64_t member = 0; member < groups.size(); ++member) {
        const std::int64_t first = (groups.begin + member) * pass.rows() + rows.begin;
        kernels.correlate_window(stage.window(member, depth.size()), mask.data(), static_cast<int>(rows.size()),
                                 stage.results(member), {copy + first * filter_size, filter_size});
      }
    }
  });

  for_each_filter(context, pass.result.channels, splits * filter_size, [&](std::int64_t output) {
    T* total = &copies[output * filter_size];
    for (std::int64_t split = 1; split < splits; ++split) {
      for (std::int64_t i = 0; i < filter_size; ++i) total[i] += total[split * copy_size + i];
    }
    weight_grad.store(output, total);
  });
}

}  // namespace

void dense_weight_grad(const Context& context, const InstructionSet& simd, const detail::DenseCall& call,
                       const detail::DenseArray& weight_grad) {
  with_microkernels(simd, call.method.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    correlate<T>(context, simd, kernels, call, {call, weight_grad, simd});
  });
}

}  // namespace tapconv::cpu
