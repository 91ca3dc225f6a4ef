// The dense bias gradient. As for sparse layers, the sums are kept in double precision.

#include <array>
#include <numeric>

#include "cpu/dense/operations.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/operations.h"

namespace tapconv::cpu {
namespace {

constexpr std::int64_t kPiece = 256;

/// `planes` has a row for each sample and channel.
template <class T>
void sum_planes(const Context& context, const Matrix<T>& planes, std::int64_t samples, const Matrix<T>& result) {
  for_each_task(context, result.columns(), [&](std::int64_t channel, int /*worker*/) {
    std::array<T, kPiece> stage;
    std::array<double, kPiece> sums{};
    for (std::int64_t sample = 0; sample < samples; ++sample) {
      for (std::int64_t piece = 0; piece < ceil_div(planes.columns(), kPiece); ++piece) {
        const Range cells = Range::piece(piece, kPiece, planes.columns());
        const T* values = planes.read(sample * result.columns() + channel, cells, stage.data());
        for (std::int64_t cell = 0; cell < cells.size(); ++cell) sums[cell] += values[cell];
      }
    }
    const auto total = static_cast<T>(std::reduce(sums.begin(), sums.end()));
    result.store(0, {channel, channel + 1}, &total);
  });
}

}  // namespace

void dense_bias_grad(const Context& context, const InstructionSet& simd, const detail::DenseCall& call,
                     void* bias_grad) {
  const std::int64_t samples = call.shape.samples, channels = call.shape.output_channels,
                     cells = call.shape.output_cells();
  const auto view = [&](void* data, const Shape& shape) { return View{data, call.method.dtype, Device::cpu(), shape}; };
  const View result = view(bias_grad, {channels});
  if (call.output.channels_last) {
    return conv_bias_grad(context, simd, view(call.output.data, {samples * cells, channels}), result);
  }
  with_microkernels(simd, call.method.dtype, [&]<class T>(const Microkernels<T>& /*kernels*/) {
    sum_planes<T>(context, {view(call.output.data, {samples * channels, cells}), simd}, samples, {result, simd});
  });
}

}  // namespace tapconv::cpu
