// Dense convolution, and its input gradient, which is a convolution with transposed weights for each phase.
//
// A task owns one box of cells and some result channels. It stages the box's window, a few source channels at a time,
// and slides the weights over it. No two tasks share a sum, so the thread count cannot change a bit.
// Most channels-last forward passes need no stage, and go to `direct_conv`.

#include <algorithm>
#include <optional>
#include <vector>

#include "cpu/dense/direct_conv.h"
#include "cpu/dense/operations.h"
#include "cpu/dense/stage.h"
#include "cpu/dense/weights.h"
#include "cpu/simd/epilogue.h"

namespace tapconv::cpu {
namespace {

/// Calls `body` with the call's weights as [output channels, a group's inputs, taps].
template <class T, class Body>
void with_filters(const Context& context, const InstructionSet& simd, const detail::DenseCall& call, const Body& body) {
  const DenseWeights<T> weights(call, call.weight, simd);
  if (weights.is_plain()) return body(static_cast<const T*>(call.weight.data));
  const std::int64_t size = weights.filter_size();
  const Storage<T> copy(context, call.shape.output_channels * size);
  for_each_filter(context, call.shape.output_channels, size,
                  [&](std::int64_t output) { weights.load(output, &copy[output * size]); });
  body(copy.data());
}

/// Applies an epilogue to the sums in a stage, which already include the bias.
template <class T>
class StagedEpilogue {
 public:
  StagedEpilogue(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels, const Pass& pass,
                 const Windows& windows, int workers, const Epilogue& epilogue)
      : kernels_(kernels), activator_(epilogue), size_(windows.bundle() * windows.rows() * windows.result_stride()) {
    if (!epilogue.residual) return;
    detail::Strided matrix = pass.result.matrix();
    matrix.data = epilogue.residual->data;
    residual_.emplace(Residual{{matrix, epilogue.residual->dtype, simd}, Storage<T>(context, workers * size_)});
    std::fill_n(residual_->copies.data(), workers * size_, T{0});  // Loads leave the unused lanes alone.
  }

  void apply(const Stage<T>& stage, Range channels, int worker) const {
    if (!residual_ && activator_.kind == Activation::kNone) return;
    const Rows<T> sums = stage.results(0);
    T* copy = residual_ ? &residual_->copies[worker * size_] : nullptr;
    if (residual_) residual_->matrix.load(channels, stage.box().results, copy, sums.stride);
    const int count = static_cast<int>(stage.box().starts.size()) * kernels_.lanes;
    for (std::int64_t first = 0; first < channels.size() * sums.stride; first += sums.stride) {
      apply_epilogue<T>(kernels_, sums.data + first, nullptr, copy != nullptr ? copy + first : nullptr, activator_,
                        count, sums.data + first);
    }
  }

 private:
  struct Residual {
    StridedMatrix<T> matrix;
    Storage<T> copies;  ///< One for each worker, laid out as its stage's results are.
  };

  const Microkernels<T>& kernels_;
  detail::Activator activator_;
  std::int64_t size_;
  std::optional<Residual> residual_;
};

/// `filters` is [result channels, a group's source channels, the pass's taps], and `bias` [result channels].
template <class T>
void convolve(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels, DType dtype,
              const Pass& pass, const T* filters, const T* bias, const Epilogue& epilogue) {
  const Windows windows(pass, kernels.lanes, sizeof(T));
  const StridedMatrix<T> source(pass.source.matrix(pass.steps[kLastAxis]), dtype, simd);
  const StridedMatrix<T> result(pass.result.matrix(), dtype, simd);
  const std::int64_t taps = std::ssize(pass.taps);
  const std::int64_t boxes = windows.box_count();
  const std::int64_t bundles = ceil_div(pass.groups, windows.bundle());
  const std::int64_t block_rows = rows_per_task(context, pass.rows(), windows.rows(), boxes * bundles);
  const std::int64_t blocks = ceil_div(pass.rows(), block_rows);

  const std::int64_t tasks = boxes * bundles * blocks;
  std::vector<Stage<T>> stages = make_stages<T>(context, windows, tasks);
  const StagedEpilogue<T> staged(context, simd, kernels, pass, windows, static_cast<int>(stages.size()), epilogue);
  for_each_task(context, tasks, [&](std::int64_t task, int worker) {
    const Range rows = Range::piece(task % blocks, block_rows, pass.rows());
    const Range groups = Range::piece(task / blocks % bundles, windows.bundle(), pass.groups);
    Stage<T>& stage = stages[worker];
    stage.move_to(task / blocks / bundles);

    for (std::int64_t step = 0; step < ceil_div(pass.depth(), windows.depth()); ++step) {
      const Range depth = Range::piece(step, windows.depth(), pass.depth());
      stage.load_window(source, channels_of(groups, depth, pass.depth()));
      for (std::int64_t member = 0; member < groups.size(); ++member) {
        const std::int64_t first = (groups.begin + member) * pass.rows() + rows.begin;
        kernels.slide(stage.window(member, depth.size()), static_cast<int>(rows.size()),
                      {filters + (first * pass.depth() + depth.begin) * taps, pass.depth() * taps},
                      step == 0 ? bias + first : nullptr, stage.results(member));
      }
    }
    const Range channels = channels_of(groups, rows, pass.rows());
    staged.apply(stage, channels, worker);
    stage.store_results(result, channels);
  });
}

/// From the layer's `filters` of `kernel_taps` to those of one phase of its input gradient.
template <class T>
void transpose_filters(const Context& context, const Pass& pass, const T* filters, std::int64_t kernel_taps,
                       T* transposed) {
  const std::int64_t size = pass.depth() * std::ssize(pass.taps);
  const std::int64_t inputs = pass.rows(), outputs = pass.depth();
  for_each_filter(context, pass.result.channels, size, [&](std::int64_t input) {
    const T* from = filters + (input / inputs * outputs * inputs + input % inputs) * kernel_taps;
    T* to = transposed + input * size;
    for (std::int64_t output = 0; output < outputs; ++output) {
      for (const int tap : pass.taps) *to++ = from[output * inputs * kernel_taps + tap];
    }
  });
}

}  // namespace

void dense_conv(const Context& context, const InstructionSet& simd, const detail::DenseCall& call) {
  const DType dtype = call.method.dtype;
  with_microkernels(simd, dtype, [&]<class T>(const Microkernels<T>& kernels) {
    std::vector<T> bias(call.shape.output_channels);
    if (call.bias != nullptr) {
      const View view{const_cast<void*>(call.bias), dtype, Device::cpu(), {std::ssize(bias)}};
      Matrix<T>(view, simd).load(0, {0, std::ssize(bias)}, bias.data());
    }
    const Pass pass = forward_pass(call);
    if (suits_direct_conv(call, pass, kernels.lanes))
      return direct_conv(context, simd, kernels, call, pass, bias.data());
    with_filters<T>(context, simd, call, [&](const T* filters) {
      convolve(context, simd, kernels, dtype, pass, filters, bias.data(), call.epilogue);
    });
  });
}

void dense_input_grad(const Context& context, const InstructionSet& simd, const detail::DenseCall& call,
                      const detail::DenseArray& input_grad) {
  const detail::DenseShape& shape = call.shape;
  with_microkernels(simd, call.method.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    const std::vector<T> zeros(shape.input_channels);
    const Storage<T> transposed(context, std::int64_t{shape.input_channels} * shape.group_outputs() * shape.taps());
    with_filters<T>(context, simd, call, [&](const T* filters) {
      for_each_phase(call, input_grad, [&](const Pass& pass) {
        transpose_filters(context, pass, filters, shape.taps(), transposed.data());
        convolve(context, simd, kernels, call.method.dtype, pass, transposed.data(), zeros.data(), {});
      });
    });
  });
}

}  // namespace tapconv::cpu
