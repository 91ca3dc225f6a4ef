// The floating types, for kernels that handle any of them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "tapconv/view.h"

namespace tapconv::cuda {

template <class Element>
using SumOf = std::conditional_t<std::is_same_v<Element, double>, double, float>;

/// Elements that are loaded or stored as one.
template <class Element, int kCount = 16 / sizeof(Element)>
struct alignas(kCount * sizeof(Element)) Vector {
  static constexpr int kSize = kCount;
  Element values[kCount];
};

/// Calls `function` with a value of the dtype's element type.
template <class Function>
void with_element(DType dtype, Function function) {
  if (dtype == DType::kFloat16) return function(half{});
  if (dtype == DType::kBFloat16) return function(nv_bfloat16{});
  if (dtype == DType::kFloat32) return function(float{});
  return function(double{});
}

}  // namespace tapconv::cuda
