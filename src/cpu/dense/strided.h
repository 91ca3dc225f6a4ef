// Copies between arrays with any strides and dtype, and rows of the type that sums are kept in.
#pragma once

#include <cstdint>
#include <span>

#include "core/dense_call.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/simd.h"

namespace tapconv::cpu {

/// `count` successive columns of a matrix, which begin `offset` elements into each row, and at `place` in its copy.
struct Run {
  std::int64_t offset;
  int place;
  int count;
};

/// `T` is double for float64, and float for the rest.
template <class T>
class StridedMatrix {
 public:
  StridedMatrix(const detail::Strided& matrix, DType dtype, const InstructionSet& simd);

  // The copy of the first of `rows` is at `values`, and the others follow `stride` apart.
  void load(Range rows, std::span<const Run> runs, T* values, std::int64_t stride) const;
  void store(Range rows, std::span<const Run> runs, const T* values, std::int64_t stride) const;

  [[nodiscard]] Run run(Range columns, int place = 0) const {
    return {columns.begin * matrix_.column_stride, place, static_cast<int>(columns.size())};
  }

 private:
  detail::Strided matrix_;
  const Converter* converter_;
};

}  // namespace tapconv::cpu
