// The activations' arithmetic, for every device.
#pragma once

#include <cmath>
#include <type_traits>

#include "tapconv/epilogue.h"

namespace tapconv::detail {

/// The type of a CPU vector's lanes, or a scalar's own type.
template <class T>
struct LaneOf {
  using Type = T;
};
template <class T>
requires requires(T vector) { vector[0]; }
struct LaneOf<T> {
  using Type = std::remove_cvref_t<decltype(T{}[0])>;
};

/// An epilogue's activation, in a form that a kernel can take as an argument.
struct Activator {
  Activation kind = Activation::kNone;
  double slope = 0;

  Activator() = default;
  explicit Activator(const Epilogue& epilogue) : kind(epilogue.activation), slope(epilogue.slope) {}

  /// Calls `body(function)` with the activation as a function of one float or double, so that the choice is made once,
  /// outside the body's loops. With `kCheap` it chooses only among the activations that take an instruction or two, and
  /// with `!kCheap` among the others; `body` is not called for an activation of the other class, or for none. The cheap
  /// functions also take the CPU's vectors.
  template <bool kCheap, class Body>
  constexpr void visit(Body body) const {
    if constexpr (kCheap) {
      if (kind == Activation::kRelu) body([]<class T>(T x) -> T { return x < 0 ? T{} : x; });
      if (kind == Activation::kLeakyRelu)
        body([this]<class T>(T x) { return x < 0 ? x * static_cast<typename LaneOf<T>::Type>(slope) : x; });
    } else {
      if (kind == Activation::kSilu) body([]<class T>(T x) { return x / (1 + std::exp(-x)); });
      if (kind == Activation::kGelu) body([]<class T>(T x) { return x / 2 * std::erfc(x * T{-0.70710678118654752}); });
      if (kind == Activation::kGeluTanh) {
        body([]<class T>(T x) { return x / (1 + std::exp(T{-1.5957691216057308} * (x + T{0.044715} * x * x * x))); });
      }
    }
  }

  /// Calls `body(chain)` unless there is no activation. `chain(grad, x)` is `grad` times the derivative at `x`.
  template <class Body>
  constexpr void visit_derivative(Body body) const {
    if (kind == Activation::kRelu) body([]<class T>(T grad, T x) { return x <= 0 ? T{} : grad; });
    if (kind == Activation::kLeakyRelu)
      body([this]<class T>(T grad, T x) { return x > 0 ? grad : grad * static_cast<T>(slope); });
    if (kind == Activation::kSilu) body([]<class T>(T grad, T x) { return grad * gated_slope(x, x); });
    if (kind == Activation::kGelu) {
      body([]<class T>(T grad, T x) {
        return grad * (std::erfc(x * T{-0.70710678118654752}) / 2 + x * std::exp(-x * x / 2) * T{0.39894228040143268});
      });
    }
    if (kind == Activation::kGeluTanh) {
      body([]<class T>(T grad, T x) {
        const T linear = T{1.5957691216057308} * x;
        return grad * gated_slope(linear * (1 + T{0.044715} * x * x), linear * (1 + T{3 * 0.044715} * x * x));
      });
    }
  }

  /// The derivative of `x * sigmoid(u)`, given `u` and `x` times the derivative of `u`.
  template <class T>
  static constexpr T gated_slope(T u, T growth) {
    const T gate = 1 / (1 + std::exp(-u));
    return gate * (1 + growth * (1 - gate));
  }

  /// Whether `kind` is one of the enumerators.
  [[nodiscard]] bool is_known() const {
    bool known = kind == Activation::kNone;
    visit<true>([&](auto /*function*/) { known = true; });
    visit<false>([&](auto /*function*/) { known = true; });
    return known;
  }
};

}  // namespace tapconv::detail
