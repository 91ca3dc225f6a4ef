// Batch and layer normalisation, each in one pass with its epilogue:
//
//     output = activation((input - mean) / sqrt(variance + eps) * weight + bias + residual)
//
// Features are [rows, channels] of a floating dtype. Arrays for each channel are [channels], and may have another.
// Sums are in float64 if the input is, and otherwise in float32; float64 goes only with float64. Results are
// overwritten, must not overlap the operands, and have the same bits on every run.
// Bad arguments throw `std::invalid_argument` before any work starts. Nothing here waits for the GPU.
#pragma once

#include <optional>
#include <span>

#include "tapconv/context.h"
#include "tapconv/epilogue.h"
#include "tapconv/view.h"

namespace tapconv {

/// What both norms have. A missing weight is one, and a missing bias zero.
struct Affine {
  std::optional<View> weight{}, bias{};
  double eps = 1e-5;
};

/// A batch norm's moving averages. Training updates them, unless there are no rows.
struct RunningStatistics {
  View mean, variance;
  std::optional<View> batches{};         ///< An int64 scalar that counts the updates.
  std::optional<double> momentum = 0.1;  ///< The share of each batch. Without it all `batches` have equal shares.
};

struct BatchNorm {
  Affine affine{};
  std::optional<RunningStatistics> running{};
  bool training = false;  ///< Whether to normalise by the rows' own statistics. There must then not be just one row.
};

/// `output` has the dtype of `input`, and may be `input` itself. `statistics` receives what the gradient needs, in the
/// dtype of the sums: [2, channels], the mean and then the reciprocal of the standard deviation.
void batch_norm(const Context& context, const View& input, const View& output, const BatchNorm& norm,
                const Epilogue& epilogue = {}, const std::optional<View>& statistics = {});

/// A batch norm in inference, with the bias of any layer before it.
struct NormToFold {
  BatchNorm norm;
  std::optional<View> input_bias;
  View result;  ///< [channels, 2] in the dtype of the sums: the factor of each channel, and then its addend.
};

/// Reduces batch norms to what a convolution's `Epilogue` applies. One launch serves a whole network, so that it can be
/// repeated on every call, and no result outlives a change to the parameters. The results have one dtype and device.
void fold_batch_norms(const Context& context, std::span<const NormToFold> norms);

/// Over the channels of each row. `output` may have another dtype than `input`, and the epilogue has no residual.
/// `statistics` is as above, but [2, rows].
void layer_norm(const Context& context, const View& input, const View& output, const Affine& affine,
                const Epilogue& epilogue = {}, const std::optional<View>& statistics = {});

/// The gradients to work out.
struct NormGrads {
  std::optional<View> input{}, residual{}, weight{}, bias{};
};

/// The arguments are those of the forward pass, whose activation this differentiates too. A ReLU needs only the sign of
/// its result, so the forward pass's `output` may then be given, and its residual left out.
void batch_norm_grads(const Context& context, const View& input, const View& statistics, const View& output_grad,
                      const NormGrads& grads, const BatchNorm& norm, const Epilogue& epilogue = {},
                      const std::optional<View>& output = {});

void layer_norm_grads(const Context& context, const View& input, const View& statistics, const View& output_grad,
                      const NormGrads& grads, const Affine& affine, const Epilogue& epilogue = {});

}  // namespace tapconv
