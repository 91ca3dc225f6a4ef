// Dense convolutions and tiled products as a back end gets them: checked, and in one form for any dimension.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "tapconv/epilogue.h"
#include "tapconv/view.h"

namespace tapconv::detail {

/// Fewer dimensions take the last axes, and the rest have extent 1.
inline constexpr int kDenseAxes = 3;
using DenseAxes = std::array<int, kDenseAxes>;

/// The most cells that a dilated kernel may span: the product over axes of `(kernel - 1) * dilation + 1`.
inline constexpr std::int64_t kMaxDenseSpan = std::int64_t{1} << 26;

/// `input = output * stride - padding + tap * dilation` on each axis. The padding at the far end shows only in
/// `output`. Every count is positive. `samples` times the cells of the output, or of the padded input, fits an int.
struct DenseShape {
  int samples = 1;
  int groups = 1;
  int input_channels = 1, output_channels = 1;  ///< Of all groups together.
  DenseAxes input{1, 1, 1}, output{1, 1, 1}, kernel{1, 1, 1};
  DenseAxes stride{1, 1, 1}, padding{0, 0, 0}, dilation{1, 1, 1};

  [[nodiscard]] constexpr int taps() const { return kernel[0] * kernel[1] * kernel[2]; }
  [[nodiscard]] constexpr int input_cells() const { return input[0] * input[1] * input[2]; }
  [[nodiscard]] constexpr int output_cells() const { return output[0] * output[1] * output[2]; }
  [[nodiscard]] constexpr int group_inputs() const { return input_channels / groups; }
  [[nodiscard]] constexpr int group_outputs() const { return output_channels / groups; }
};

/// Contiguous [samples, channels, cells] or [samples, cells, channels], aligned to its element at least.
/// Weights are the same with output channels for samples, a group's inputs for channels and taps for cells.
struct DenseArray {
  void* data = nullptr;
  bool channels_last = false;
};

/// The dtype, device and kernel options of a dense convolution or a tiled product.
struct Method {
  DType dtype = DType::kFloat32;
  Device device;
  bool allow_tf32 = false;
  std::string_view kernel{};  ///< As in `ConvOptions`.
  int splits = 0;
};

/// Each array has a layout of its own. In a backward pass `output` is the output's gradient and neither
/// `bias` nor `epilogue` is used.
struct DenseCall {
  Method method;
  DenseShape shape;
  DenseArray input, weight, output;
  const void* bias = nullptr;
  Epilogue epilogue{};
};

/// Where gradients go. Those with null data are not wanted, and an operand that only they need may be null too.
struct DenseGrads {
  DenseArray input, weight;
  void* bias = nullptr;
};

/// A matrix with any strides, in elements and not negative.
struct Strided {
  void* data = nullptr;
  std::int64_t row_stride = 0, column_stride = 0;
};

/// `c[i][j] = sum over l of a[i][l] * b[l][j]`, with each grid of tiles listed row by row.
/// All extents are positive. `heights` and `widths` are not empty; without `depths` the results are zero.
struct TiledCall {
  Method method;
  std::span<const int> heights, widths, depths;
  std::span<const Strided> a, b, c;
};

}  // namespace tapconv::detail
