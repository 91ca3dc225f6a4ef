// Sums, means and maxima of linked rows, channel by channel: pooling, upsampling, sampling and copying rows.
//
// Features are [rows, channels] of one floating dtype. 16-bit ones are combined in float32 and rounded once.
// Results are overwritten, must not overlap the operands, and have the same bits on every run.
// Bad arguments throw `std::invalid_argument` before any work starts. Nothing here waits for the GPU.
#pragma once

#include <cstdint>
#include <optional>
#include <variant>

#include "tapconv/context.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"

namespace tapconv {

/// An output without links is zero under every reduction.
enum class Reduction : std::uint8_t {
  kSum,
  kMean,
  kMax,  ///< NaN is greater than every number, and the first of equal values wins. Link each pair of rows once at most.
};

/// Links that a table lists, in contrast to those of a map. There may be `kMaxRows` links at most.
struct RowTable {
  /// int32 [rows, links]: the input rows that each output reads. One that does not exist, such as -1, is no link.
  View rows;
  /// For sums only: a factor for each link, float64 with float64 features and otherwise float32.
  std::optional<View> weights;
  /// Whether `rows` instead names, for each input, the outputs that read it.
  bool scatters = false;
};

/// Which inputs each output reads, and in what order. A map's are in the order of its taps.
using Links = std::variant<Map, RowTable>;

/// `counts_or_argmax` receives what the gradient needs, as int32. For a mean that is each output's number of links,
/// [rows]. For a maximum it is the input row that won, or -1, [rows, channels]. A sum has none.
void reduce(const Context& context, const Links& links, Reduction reduction, const View& input, const View& output,
            const std::optional<View>& counts_or_argmax = {});

/// A mean or maximum needs the `counts_or_argmax` that `reduce` wrote, and a map must be reversible.
void reduce_grad(const Context& context, const Links& links, Reduction reduction, const View& output_grad,
                 const View& input_grad, const std::optional<View>& counts_or_argmax = {});

}  // namespace tapconv
