// Convolution of dense arrays with one to three spatial axes, and its gradients, by PyTorch's rule:
//
//     input position = output position * stride - padding + tap * dilation
//
// Features are [samples, channels, *grid] and weights [C_out, C_in / groups, *kernel], of one floating dtype on one
// device. Results are overwritten, must not overlap the operands, and have the same bits on every run.
// Bad arguments throw `std::invalid_argument` before any work starts. Nothing here waits for the GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "tapconv/context.h"
#include "tapconv/epilogue.h"
#include "tapconv/kernel_options.h"
#include "tapconv/view.h"

namespace tapconv {

enum class Layout : std::uint8_t { kChannelsFirst, kChannelsLast };

/// An array whose shape has the channels second, wherever they are in memory. Each array may have its own layout.
struct DenseView {
  View view;
  Layout layout = Layout::kChannelsFirst;
};

/// Each list has an entry for every spatial axis, or is empty for its default.
struct DenseGeometry {
  Shape stride{};       ///< By default 1.
  Shape padding{};      ///< The zeros before the first cell. By default none.
  Shape far_padding{};  ///< The zeros after the last cell. By default `padding`.
  Shape dilation{};     ///< By default 1.
  int groups = 1;
};

/// As in PyTorch, an input without channels gives an output without channels.
Shape dense_output_shape(const Shape& input, const Shape& weight, const DenseGeometry& geometry);

void dense_conv(const Context& context, const DenseView& input, const DenseView& weight,
                const std::optional<View>& bias, const DenseView& output, const DenseGeometry& geometry = {},
                const KernelOptions& options = {}, const Epilogue& epilogue = {});

/// Room for the gradients that are wanted.
struct DenseGradients {
  std::optional<DenseView> input{}, weight{};
  std::optional<View> bias{};
};

/// Only the weight's gradient needs `input`, and only the input's gradient needs `weight`.
void dense_conv_grads(const Context& context, const std::optional<DenseView>& input,
                      const std::optional<DenseView>& weight, const DenseView& output_grad,
                      const DenseGradients& gradients, const DenseGeometry& geometry = {},
                      const KernelOptions& options = {});

/// A layer is of the first kind that fits it.
enum class DenseKind : std::uint8_t {
  kDepthwise,  ///< Several groups, each of one input and one output channel.
  kGrouped,    ///< Several groups.
  kPointwise,  ///< One tap, with no stride and no padding.
  kStem,       ///< Fewer than 8 input channels.
  kGeneral,
};

struct DensePlan {
  DenseKind kind = DenseKind::kGeneral;
  std::string kernel{};    ///< What the device would run. Empty if the output is, and on the meta device.
  std::int64_t flops = 0;  ///< Two for each multiply-add, those with padding included.
  std::int64_t bytes = 0;  ///< Of the operands and the output, each counted once.
};

/// What `dense_conv` would do with these arguments. It reads none of their elements.
DensePlan plan_dense_conv(const DenseView& input, const DenseView& weight, const std::optional<View>& bias,
                          const DenseView& output, const DenseGeometry& geometry = {},
                          const KernelOptions& options = {});

}  // namespace tapconv
