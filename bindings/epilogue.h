#pragma once

#include <array>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "tapconv/epilogue.h"

namespace tapconv::python {

inline constexpr auto kActivations = std::to_array<std::pair<std::string_view, Activation>>({
    {"none", Activation::kNone},
    {"relu", Activation::kRelu},
    {"leaky_relu", Activation::kLeakyRelu},
    {"silu", Activation::kSilu},
    {"gelu", Activation::kGelu},
    {"gelu_tanh", Activation::kGeluTanh},
});

/// An activation's name and its slope. The residual is an argument of its own.
using EpilogueFields = std::tuple<std::string_view, double>;

inline Epilogue to_epilogue(const std::optional<View>& residual, const EpilogueFields& fields) {
  const auto& [name, slope] = fields;
  for (const auto& [known, activation] : kActivations) {
    if (name == known) return {residual, activation, slope};
  }
  std::string names;
  for (const auto& [known, activation] : kActivations) names.append(names.empty() ? "" : ", ").append(known);
  throw std::invalid_argument("unknown activation \"" + std::string(name) + "\"; there are: " + names);
}

}  // namespace tapconv::python
