#include "cpu/dense/strided.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "cpu/runtime/memory.h"
#include "cpu/simd/matrix.h"

namespace tapconv::cpu {
namespace {

enum class Way : std::uint8_t { kLoad, kStore };

constexpr int kQuad = 4;

template <class E>
struct Elements {
  E* data;
  std::int64_t row_stride, column_stride;

  [[nodiscard]] Elements from(std::int64_t row, std::int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

/// Calls `body(first)` on quads that cover [0, count), the last of which may overlap the one before.
template <class Body>
[[gnu::always_inline]] inline void in_quads(std::int64_t count, const Body& body) {
  for (std::int64_t first = 0; first < count - kQuad; first += kQuad) body(first);
  body(count - kQuad);
}

/// Reads four rows of four, and writes them as columns.
template <class E>
[[gnu::always_inline]] inline void transpose_quad(const E* from, std::int64_t from_stride, E* to,
                                                  std::int64_t to_stride) {
  using Quad [[gnu::vector_size(kQuad * sizeof(E))]] = E;
  const auto read = [&](int row, Quad& quad) { std::memcpy(&quad, from + row * from_stride, sizeof(Quad)); };
  const auto write = [&](int row, const Quad& quad) { std::memcpy(to + row * to_stride, &quad, sizeof(Quad)); };
  Quad a, b, c, d;
  read(0, a), read(1, b), read(2, c), read(3, d);
  const Quad ab_low{a[0], b[0], a[1], b[1]}, ab_high{a[2], b[2], a[3], b[3]};
  const Quad cd_low{c[0], d[0], c[1], d[1]}, cd_high{c[2], d[2], c[3], d[3]};
  write(0, Quad{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
  write(1, Quad{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
  write(2, Quad{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
  write(3, Quad{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

/// Moves one row between an array, where its elements lie `step` apart, and a contiguous copy.
template <Way kWay, class E>
[[gnu::always_inline]] inline void move_row(E* array, std::int64_t step, E* copy, std::int64_t count) {
  constexpr int kWorthACall = 48;
  const auto copy_values = [&](std::int64_t first, std::int64_t length) {
    std::memcpy((kWay == Way::kLoad ? copy : array) + first, (kWay == Way::kLoad ? array : copy) + first,
                length * sizeof(E));
  };
  if (step == 1 && count >= kWorthACall) {
    copy_values(0, count);
  } else if (step == 1 && count >= kQuad) {
    in_quads(count, [&](std::int64_t first) { copy_values(first, kQuad); });
  } else if (kWay == Way::kStore) {
    for (std::int64_t i = 0; i < count; ++i) array[i * step] = copy[i];
  } else if (step == 2) {  // The compiler vectorises a constant step, and this is the common one.
    for (std::int64_t i = 0; i < count; ++i) copy[i] = array[2 * i];
  } else {
    for (std::int64_t i = 0; i < count; ++i) copy[i] = array[i * step];
  }
}

/// The processor cannot foresee short runs that lie far apart, but follows a long one once it has begun.
template <class E>
[[gnu::always_inline]] inline void prefetch_start(const E* run, std::int64_t length) {
  constexpr std::int64_t kLine = kCacheLine / sizeof(E), kMostLines = 8;
  for (std::int64_t i = 0; i < std::min(length, kMostLines * kLine); i += kLine) {
    __builtin_prefetch(run + i, /*rw=*/0, /*locality=*/2);
  }
}

/// Follows the array's order in memory: row by row, unless its columns are contiguous.
template <Way kWay, class E>
void move(const Elements<E> array, std::int64_t rows, std::span<const Run> runs, E* copy, std::int64_t stride) {
  if (array.row_stride != 1 || rows < kQuad) {
    for (std::int64_t row = 0; row < rows; ++row) {
      const bool foresees = array.row_stride != 1 && row + 1 < rows;
      for (const Run run : runs) {
        if (foresees) prefetch_start(array.from(row + 1, 0).data + run.offset, run.count * array.column_stride);
        move_row<kWay>(array.from(row, 0).data + run.offset, array.column_stride, copy + row * stride + run.place,
                       run.count);
      }
    }
    return;
  }
  for (const Run run : runs) {
    if (run.count < kQuad) {
      for (std::int64_t row = 0; row < rows; ++row) {
        move_row<kWay>(array.data + run.offset + row, array.column_stride, copy + row * stride + run.place, run.count);
      }
      continue;
    }
    in_quads(run.count, [&](std::int64_t column) {
      in_quads(rows, [&](std::int64_t row) {
        E* in_array = array.data + run.offset + column * array.column_stride + row;
        E* in_copy = copy + row * stride + run.place + column;
        if constexpr (kWay == Way::kLoad) {
          transpose_quad(in_array, array.column_stride, in_copy, stride);
        } else {
          transpose_quad(in_copy, stride, in_array, array.column_stride);
        }
      });
    });
  }
}

/// The converters need contiguous elements, so others pass through a small stage.
template <Way kWay>
void convert(const Converter& converter, const Elements<std::uint16_t> array, std::int64_t rows,
             std::span<const Run> runs, float* copy, std::int64_t stride) {
  const auto convert_row = [&](std::uint16_t* bits, float* values, std::int64_t count) {
    kWay == Way::kLoad ? converter.widen(bits, count, values) : converter.narrow(values, count, bits);
  };
  if (array.column_stride == 1) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (const Run run : runs) {
        convert_row(array.from(row, 0).data + run.offset, copy + row * stride + run.place, run.count);
      }
    }
    return;
  }
  constexpr int kStageRows = 32, kStageColumns = 128;
  std::array<std::uint16_t, kStageRows * kStageColumns> stage;
  for (const Run run : runs) {
    for (std::int64_t column = 0; column < run.count; column += kStageColumns) {
      const Run part{run.offset, 0, static_cast<int>(std::min<std::int64_t>(kStageColumns, run.count - column))};
      for (std::int64_t first = 0; first < rows; first += kStageRows) {
        const std::int64_t height = std::min<std::int64_t>(kStageRows, rows - first);
        const auto move_part = [&] {
          move<kWay>(array.from(first, column), height, {&part, 1}, stage.data(), kStageColumns);
        };
        if (kWay == Way::kLoad) move_part();
        for (std::int64_t row = 0; row < height; ++row) {
          convert_row(&stage[row * kStageColumns], copy + (first + row) * stride + run.place + column, part.count);
        }
        if (kWay == Way::kStore) move_part();
      }
    }
  }
}

template <class E>
Elements<E> rows_of(const detail::Strided& matrix, Range rows) {
  return Elements<E>{static_cast<E*>(matrix.data), matrix.row_stride, matrix.column_stride}.from(rows.begin, 0);
}

template <Way kWay, class T>
void transfer(const detail::Strided& matrix, const Converter* converter, Range rows, std::span<const Run> runs, T* copy,
              std::int64_t stride) {
  if constexpr (std::is_same_v<T, float>) {
    if (converter != nullptr) {
      return convert<kWay>(*converter, rows_of<std::uint16_t>(matrix, rows), rows.size(), runs, copy, stride);
    }
  }
  move<kWay>(rows_of<T>(matrix, rows), rows.size(), runs, copy, stride);
}

}  // namespace

template <class T>
StridedMatrix<T>::StridedMatrix(const detail::Strided& matrix, DType dtype, const InstructionSet& simd)
    : matrix_(matrix), converter_(converter_for(simd, dtype)) {}

template <class T>
void StridedMatrix<T>::load(Range rows, std::span<const Run> runs, T* values, std::int64_t stride) const {
  transfer<Way::kLoad>(matrix_, converter_, rows, runs, values, stride);
}

template <class T>
void StridedMatrix<T>::store(Range rows, std::span<const Run> runs, const T* values, std::int64_t stride) const {
  transfer<Way::kStore>(matrix_, converter_, rows, runs, const_cast<T*>(values), stride);
}

template class StridedMatrix<float>;
template class StridedMatrix<double>;

}  // namespace tapconv::cpu
