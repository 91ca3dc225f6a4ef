// Sums in a fixed order, which take the place of floating-point atomics.
#pragma once

#include "cuda/runtime.h"

namespace tapconv::cuda {

/// The dtype in which values of `dtype` are summed.
constexpr DType sum_dtype(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

/// Adds up `parts` matrices of `sum_dtype(result.dtype)` into `result`, taken as rows of its last axis.
/// Their rows have `pitch` elements, a whole number of chunks. If `cells` is above 1, every that many rows of the
/// result are stored transposed.
void add_parts(const Queue& queue, const void* data, int parts, int pitch, const View& result, int cells = 1);

/// Adds up the rows of a matrix that has some.
void add_rows(Queue& queue, const View& matrix, const View& result);
/// Adds up each channel of [samples, channels, cells].
void add_planes(Queue& queue, const View& planes, const View& result);

}  // namespace tapconv::cuda
