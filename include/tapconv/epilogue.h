// What a sparse or dense convolution does to its sums before it rounds them:
//
//     output = activation(norm(bias + sum) + residual)
#pragma once

#include <cstdint>
#include <optional>

#include "tapconv/view.h"

namespace tapconv {

/// Every activation maps NaN to NaN.
enum class Activation : std::uint8_t {
  kNone,
  kRelu,
  kLeakyRelu,
  kSilu,
  kGelu,      ///< The exact form, with the error function.
  kGeluTanh,  ///< Its approximation with a hyperbolic tangent.
};

/// The gradient functions take no epilogue: their caller applies the derivative of the activation to `output_grad`.
struct Epilogue {
  std::optional<View> residual{};  ///< Of the output's shape, dtype and layout.
  Activation activation = Activation::kNone;
  double slope = 0.01;  ///< The factor by which a leaky ReLU multiplies negative values.
  /// A batch norm as `fold_batch_norms` gives it. Only a sparse convolution of one group takes one.
  std::optional<View> norm{};
};

}  // namespace tapconv
