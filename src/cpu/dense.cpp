// Dense convolution and tiled products, straight from their definitions.

#include <algorithm>
#include <vector>

#include "cpu/matrix.h"
#include "cpu/operations.h"

namespace tapconv::cpu {
namespace {

using detail::DenseArray;
using detail::DenseShape;

/// A whole array, held as [samples, channels, cells].
template <class T>
struct Planar {
  Matrix<T> matrix;
  DenseArray array;
  std::int64_t channels, cells;
  std::vector<T> values;

  Planar(const InstructionSet& simd, DType dtype, DenseArray from, std::int64_t samples, std::int64_t channel_count,
         std::int64_t cell_count, bool load)
      : matrix({from.data, dtype, Device::cpu(), {1}}, simd),
        array(from),
        channels(channel_count),
        cells(cell_count),
        values(samples * channels * cells) {
    if (load && array.data != nullptr) matrix.load(0, {0, std::ssize(values)}, values.data());
  }
  T& operator()(std::int64_t sample, std::int64_t channel, std::int64_t cell) {
    return values[sample * channels * cells +
                  (array.channels_last ? cell * channels + channel : channel * cells + cell)];
  }
  void store() const {
    if (array.data != nullptr) matrix.store(0, {0, std::ssize(values)}, values.data());
  }
};

/// Calls `body(sample, input channel, input cell, output channel, output cell, channel in group, tap)`.
template <class Body>
void for_each_term(const DenseShape& shape, const Body& body) {
  for (int cell = 0; cell < shape.output_cells(); ++cell) {
    for (int tap = 0; tap < shape.taps(); ++tap) {
      int source = 0, scale = 1, axis = 2;
      for (int c = cell, t = tap; axis >= 0; c /= shape.output[axis], t /= shape.kernel[axis], --axis) {
        const int at = c % shape.output[axis] * shape.stride[axis] - shape.padding[axis] +
                       t % shape.kernel[axis] * shape.dilation[axis];
        if (at < 0 || at >= shape.input[axis]) break;
        source += at * scale;
        scale *= shape.input[axis];
      }
      if (axis >= 0) continue;
      for (int sample = 0; sample < shape.samples; ++sample) {
        for (int output = 0; output < shape.output_channels; ++output) {
          const int first = output / shape.group_outputs() * shape.group_inputs();
          for (int i = 0; i < shape.group_inputs(); ++i) body(sample, first + i, source, output, cell, i, tap);
        }
      }
    }
  }
}

}  // namespace

void dense_conv(const Context& /*context*/, const InstructionSet& simd, const detail::DenseCall& call) {
  const DenseShape& s = call.shape;
  const DType dtype = call.method.dtype;
  with_microkernels(simd, dtype, [&]<class T>(const Microkernels<T>&) {
    Planar<T> x(simd, dtype, call.input, s.samples, s.input_channels, s.input_cells(), true);
    Planar<T> w(simd, dtype, call.weight, s.output_channels, s.group_inputs(), s.taps(), true);
    Planar<T> b(simd, dtype, {const_cast<void*>(call.bias)}, 1, s.output_channels, 1, true);
    Planar<T> y(simd, dtype, call.output, s.samples, s.output_channels, s.output_cells(), false);
    for_each_term(s, [&](int n, int i, int p, int o, int q, int c, int t) { y(n, o, q) += x(n, i, p) * w(o, c, t); });
    for (int n = 0; n < s.samples; ++n) {
      for (int o = 0; o < s.output_channels; ++o) {
        for (int q = 0; q < s.output_cells(); ++q) y(n, o, q) += b.values[o];
      }
    }
    y.store();
  });
}

void dense_conv_grads(const Context& /*context*/, const InstructionSet& simd, const detail::DenseCall& call,
                      const detail::DenseGrads& grads) {
  const DenseShape& s = call.shape;
  const DType dtype = call.method.dtype;
  with_microkernels(simd, dtype, [&]<class T>(const Microkernels<T>&) {
    Planar<T> x(simd, dtype, call.input, s.samples, s.input_channels, s.input_cells(), true);
    Planar<T> w(simd, dtype, call.weight, s.output_channels, s.group_inputs(), s.taps(), true);
    Planar<T> dy(simd, dtype, call.output, s.samples, s.output_channels, s.output_cells(), true);
    Planar<T> dx(simd, dtype, grads.input, s.samples, s.input_channels, s.input_cells(), false);
    Planar<T> dw(simd, dtype, grads.weight, s.output_channels, s.group_inputs(), s.taps(), false);
    Planar<T> db(simd, dtype, {grads.bias}, 1, s.output_channels, 1, false);
    for_each_term(s, [&](int n, int i, int p, int o, int q, int c, int t) {
      dx(n, i, p) += dy(n, o, q) * w(o, c, t);
      dw(o, c, t) += dy(n, o, q) * x(n, i, p);
    });
    for (int n = 0; n < s.samples; ++n) {
      for (int o = 0; o < s.output_channels; ++o) {
        for (int q = 0; q < s.output_cells(); ++q) db.values[o] += dy(n, o, q);
      }
    }
    dx.store();
    dw.store();
    db.store();
  });
}

void tiled_matmul(const Context& /*context*/, const InstructionSet& simd, const detail::TiledCall& call) {
  with_microkernels(simd, call.method.dtype, [&]<class T>(const Microkernels<T>&) {
    const auto element = [&](const detail::Strided& tile, int row, int column) {
      std::byte* data = static_cast<std::byte*>(tile.data) +
                        (row * tile.row_stride + column * tile.column_stride) * size_of(call.method.dtype);
      return Matrix<T>({data, call.method.dtype, Device::cpu(), {1}}, simd);
    };
    for (std::size_t tile = 0; tile < call.c.size(); ++tile) {
      const std::size_t i = tile / call.widths.size(), j = tile % call.widths.size();
      for (int row = 0; row < call.heights[i]; ++row) {
        for (int column = 0; column < call.widths[j]; ++column) {
          T sum = 0, left, right;
          for (std::size_t l = 0; l < call.depths.size(); ++l) {
            for (int step = 0; step < call.depths[l]; ++step) {
              element(call.a[i * call.depths.size() + l], row, step).load(0, {0, 1}, &left);
              element(call.b[l * call.widths.size() + j], step, column).load(0, {0, 1}, &right);
              sum += left * right;
            }
          }
          element(call.c[tile], row, column).store(0, {0, 1}, &sum);
        }
      }
    }
  });
}

}  // namespace tapconv::cpu
