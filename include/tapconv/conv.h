// Sparse convolution over a map, and its gradients:
//
//     output[row] = activation(bias + sum over taps of weight[:, tap, :] * input[map(row, tap)] + residual[row])
//
// Features are [rows, channels] and weights [C_out, *kernel, C_in / groups], of one floating dtype on the map's device.
// With 16-bit features the weight and the bias may be float32, and are rounded to the features' dtype first.
// Results are overwritten, must not overlap the operands, and have the same bits on every run.
// Bad arguments throw `std::invalid_argument` before any work starts. Nothing here waits for the GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tapconv/context.h"
#include "tapconv/epilogue.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"

namespace tapconv {

/// How a GPU walks the map. All give the same result up to rounding. The CPU has one method and ignores this.
enum class Algorithm : std::uint8_t {
  kAuto,            ///< Masked, and split where the cost model says it pays.
  kImplicit,        ///< Every tile multiplies every tap.
  kMasked,          ///< Tiles skip the taps that none of their rows has.
  kImplicitSplitK,  ///< As kImplicit, with each sum divided among several blocks.
  kMaskedSplitK,    ///< As kMasked, with each sum divided among several blocks.
  kExplicit,        ///< Gathers the rows into a matrix, then multiplies it.
};

struct ConvOptions {
  /// Divides both channel counts. With one input and one output channel to a group, the convolution is depthwise.
  int groups = 1;
  Algorithm algorithm = Algorithm::kAuto;
  /// Lets a GPU multiply float32 with 10 bits of mantissa.
  bool allow_tf32 = false;
  /// For tests and tuning: use a kernel whose name starts with this, in each pass that has one for the dtype.
  /// It must match one of `kernel_names(device)` at least.
  std::string_view kernel{};
  /// For tests and tuning: into how many parts a GPU divides each sum, if not zero.
  int splits = 0;
};

/// Checks the channel counts as `conv` and `conv_grads` would, for a caller who has yet to build the map and allocate
/// the output.
void check_conv_widths(std::int64_t in_channels, const Shape& weight, int groups);

void conv(const Context& context, const Map& map, const View& input, const View& weight,
          const std::optional<View>& bias, const View& output, const ConvOptions& options = {},
          const Epilogue& epilogue = {});

/// Room for the gradients that are wanted. With 16-bit features the weight's and the bias's may be float32, which a sum
/// over many rows often needs.
struct ConvGrads {
  std::optional<View> input{}, weight{}, bias{};
};

/// Only the weight's gradient reads `input`. Only the input's gradient reads `weight`, and it needs a reversible map.
void conv_grads(const Context& context, const Map& map, const std::optional<View>& input,
                const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                const ConvOptions& options = {});

/// Sums the rows of `output_grad`, which needs no map. With 16-bit features `bias_grad` may be float32.
void conv_bias_grad(const Context& context, const View& output_grad, const View& bias_grad);

}  // namespace tapconv
