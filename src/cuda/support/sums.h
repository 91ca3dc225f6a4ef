// Sums in a fixed order, which take the place of floating-point atomics.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"
#include "cuda/support/side_by_side.h"

namespace tapconv::cuda {

/// The dtype in which values of `dtype` are summed.
constexpr DType sum_dtype(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

struct Adding {
  int cells = 1;                   ///< If above 1, each sample of this many rows is stored with its channels first.
  DeviceEpilogue epilogue{};       ///< It has no bias, and any residual is laid out as the result is.
  bool pdl_skip_wait = false;      ///< As in `Launch`.
  const int* used_rows = nullptr;  ///< If set, later rows are padding.
  std::optional<Shape> strides{};  ///< Of a result without `cells` or a residual, if it is not contiguous.
};

/// Adds up `parts` matrices of `sum_dtype(result.dtype)` into `result`, taken as rows of its last axis.
/// Their rows have `pitch` elements, a whole number of chunks.
void add_parts(const Queue& queue, const void* data, int parts, int pitch, const View& result,
               const Adding& adding = {});

/// Adds up the rows of an array that is not empty. `rows` is its packed form.
void add_rows(Queue& queue, SideBySide& work, const Matrix& rows, const View& array, const View& result);
/// The same, alone.
void add_rows(Queue& queue, const View& array, const View& result);
/// Adds up each channel of [samples, channels, cells].
void add_planes(Queue& queue, SideBySide& work, const View& planes, const View& result);
/// `add_parts`, to be launched later.
SideBySide::Launcher parts_adder(const Queue& queue, const void* data, int parts, int pitch, const View& result);

}  // namespace tapconv::cuda
