// The lines that `Context::log` gets: one for each GEMM, and one for each launch of a direct kernel.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>
#include <string_view>

#include "cuda/plan/plan.h"

namespace tapconv::detail {

/// The part of a line that says what is computed. A convolution's `channels` and `width` are those of one group.
inline std::string describe(const ProductShape& shape) {
  constexpr std::array kAddressings{"sparse", "dense", "tiled"};
  constexpr std::array kMaths{"float16", "bfloat16", "tf32", "float32", "float64"};
  const auto field = [](std::string_view name, std::int64_t value) {
    return std::string(" ").append(name).append("=").append(std::to_string(value));
  };
  const auto total = [](std::span<const int> extents) {
    return std::reduce(extents.begin(), extents.end(), std::int64_t{0});
  };
  const std::string addressing = kAddressings.at(static_cast<int>(shape.addressing));
  const std::string math = kMaths.at(static_cast<int>(shape.math));
  if (shape.addressing == Addressing::kTiled) {
    return addressing + " " + math + field("m", total(shape.heights)) + field("n", total(shape.widths)) +
           field("k", shape.channels) + field("samples", shape.groups);
  }
  return addressing + (shape.product == Product::kWgrad ? " wgrad " : " features ") + math + field("rows", shape.rows) +
         field("taps", shape.taps) + field("channels", shape.channels) + field("width", shape.width) +
         field("groups", shape.groups);
}

/// The line of a GEMM.
inline std::string describe(const Chip& chip, const ProductShape& shape, const Plan& plan) {
  std::string line =
      describe(shape) + ": " + std::string(kVariants.at(plan.variant).name) + " splits=" + std::to_string(plan.splits);
  if (plan.persistent) line += " persistent";
  if (plan.packed) line += " packed";
  if (plan.clustered) line += " clustered";
  if (plan.regrouped) line += " regrouped";
  if (plan.chained) line += " chained";
  if (plan.cycles == 0) return line + " cycles=unknown";
  line += " cycles=" + std::to_string(std::llround(plan.cycles));
  return chip.architecture->fitted ? line : line + " (not fitted to " + std::string(chip.architecture->name) + ")";
}

/// The line of a direct kernel, which the cost model does not cover.
inline std::string describe(const ProductShape& shape, std::string_view kernel, int splits) {
  return describe(shape) + ": " + std::string(kernel) + " splits=" + std::to_string(splits) + " cycles=unknown";
}

}  // namespace tapconv::detail
