// What a sparse or dense convolution does to its sums before it rounds them:
//
//     output = activation(bias + sum + residual)
#pragma once

#include <cstdint>
#include <optional>

#include "tapconv/view.h"

namespace tapconv {

/// NaN stays NaN under each.
enum class Activation : std::uint8_t {
  kNone,
  kRelu,
  kLeakyRelu,
  kSilu,
  kGelu,      ///< The exact form, with the error function.
  kGeluTanh,  ///< Its approximation with a hyperbolic tangent.
};

/// The functions that give gradients know nothing of it.
struct Epilogue {
  std::optional<View> residual{};  ///< Of the output's shape, dtype and layout.
  Activation activation = Activation::kNone;
  double slope = 0.01;  ///< Of a leaky ReLU, below zero.
};

}  // namespace tapconv
