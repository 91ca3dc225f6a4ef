// Arrays of any floating dtype, read and written in the type that sums are kept in.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/simd.h"
#include "tapconv/view.h"

namespace tapconv::cpu {

/// Null for the dtypes that are summed as they are.
inline const Converter* converter_for(const InstructionSet& simd, DType dtype) {
  if (dtype == DType::kFloat16) return &simd.float16;
  return dtype == DType::kBFloat16 ? &simd.bfloat16 : nullptr;
}

/// A view as rows of its last axis. `T` is double for float64, and float for the rest.
template <class T>
class Matrix {
 public:
  Matrix(const View& view, const InstructionSet& simd)
      : data_(view.as<std::byte>()),
        columns_(view.shape.back()),
        element_bytes_(size_of(view.dtype)),
        converter_(converter_for(simd, view.dtype)) {}

  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] bool converts() const { return converter_ != nullptr; }

  /// The address of a value. The matrix must not be one that `converts`.
  [[nodiscard]] T* values(std::int64_t row, std::int64_t column) const {
    return reinterpret_cast<T*>(data_) + (row * columns_ + column);
  }

  void load(std::int64_t row, Range columns, T* values) const {
    const void* from = address(row, columns.begin);
    if constexpr (std::is_same_v<T, float>) {
      if (converter_ != nullptr) {
        return converter_->widen(static_cast<const std::uint16_t*>(from), columns.size(), values);
      }
    }
    std::copy_n(static_cast<const T*>(from), columns.size(), values);
  }

  void store(std::int64_t row, Range columns, const T* values) const {
    void* to = address(row, columns.begin);
    if constexpr (std::is_same_v<T, float>) {
      if (converter_ != nullptr) return converter_->narrow(values, columns.size(), static_cast<std::uint16_t*>(to));
    }
    std::copy_n(values, columns.size(), static_cast<T*>(to));
  }

  /// The values where they lie if they are of type `T` already, and otherwise loaded into `stage`.
  const T* read(std::int64_t row, Range columns, T* stage) const {
    if (converter_ == nullptr) return values(row, columns.begin);
    load(row, columns, stage);
    return stage;
  }

  /// Rows in the order of their cells may lie anywhere in memory, where the processor cannot foresee them. Only the
  /// first cache line is prefetched, since the processor then fetches the rest of the row.
  void prefetch(std::int64_t row, Range columns) const { __builtin_prefetch(address(row, columns.begin)); }
  /// Prefetches the whole of a row that is not needed for some time. It is always inlined because GCC drops the call to
  /// a function that only prefetches.
  [[gnu::always_inline]] void prefetch_all(std::int64_t row, Range columns) const {
    const auto* first = static_cast<const std::byte*>(address(row, columns.begin));
    for (std::int64_t byte = 0; byte < columns.size() * element_bytes_; byte += kCacheLine) {
      __builtin_prefetch(first + byte, /*rw=*/0, /*locality=*/2);
    }
  }

 private:
  [[nodiscard]] void* address(std::int64_t row, std::int64_t column) const {
    return data_ + (row * columns_ + column) * element_bytes_;
  }

  std::byte* data_;
  std::int64_t columns_;
  int element_bytes_;
  const Converter* converter_;
};

/// Calls `body` with the microkernels that sum `dtype`.
template <class Body>
void with_microkernels(const InstructionSet& simd, DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) {
    body(simd.float64);
  } else {
    body(simd.float32);
  }
}

}  // namespace tapconv::cpu
