#pragma once

#include <string_view>
#include <tuple>

#include "tapconv/kernel_options.h"

namespace tapconv::python {

using KernelOptionsFields = std::tuple<bool, std::string_view, int>;

inline KernelOptions to_options(const KernelOptionsFields& fields) {
  const auto& [allow_tf32, kernel, splits] = fields;
  return {allow_tf32, kernel, splits};
}

}  // namespace tapconv::python
