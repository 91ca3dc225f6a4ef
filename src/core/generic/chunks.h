// A matrix whose rows are read and written a few columns at a time.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tapconv/view.h"

namespace tapconv::detail {

/// Stores `Element`s and computes with `Number`s. A chunk starts at a multiple of `kCount`, a power of two.
template <class Element, class Number, int kCount>
class Chunks {
 public:
  static constexpr int kWidth = kCount;
  using Value = Number;
  using Values = std::array<Value, kWidth>;

  Chunks(const View& view, int columns)
      : data_(view.as<Element>()),
        columns_(columns),
        packed_(columns % kWidth == 0 && reinterpret_cast<std::uintptr_t>(view.data) % alignof(Packed) == 0) {}

  /// Columns beyond the last read as zero.
  [[nodiscard]] constexpr Values load(std::int64_t row, int column) const {
    const Element* from = data_ + row * columns_ + column;
    Values values{};
    if (packed_) {
      const Packed packed = *reinterpret_cast<const Packed*>(from);
      for (int i = 0; i < kWidth; ++i) values[i] = static_cast<Value>(packed.elements[i]);
    } else {
      for (int i = 0; i < kWidth; ++i) {
        if (column + i < columns_) values[i] = static_cast<Value>(from[i]);
      }
    }
    return values;
  }

  constexpr void store(std::int64_t row, int column, const Values& values) const {
    Element* to = data_ + row * columns_ + column;
    Packed packed{};
    for (int i = 0; i < kWidth; ++i) packed.elements[i] = static_cast<Element>(values[i]);
    if (packed_) {
      *reinterpret_cast<Packed*>(to) = packed;
    } else {
      for (int i = 0; i < kWidth; ++i) {
        if (column + i < columns_) to[i] = packed.elements[i];
      }
    }
  }

 private:
  static constexpr std::size_t kBytes = kWidth * sizeof(Element);
  /// The alignment lets a GPU move 16 bytes at once.
  struct alignas(kBytes < 16 ? kBytes : 16) Packed {
    Element elements[kWidth];
  };

  Element* data_;
  int columns_;
  bool packed_;
};

}  // namespace tapconv::detail
