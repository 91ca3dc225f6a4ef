// The passes over whole arrays that join a network's layers. Only core/network uses them, and it checks their
// arguments.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <optional>

#include "core/backend.h"
#include "core/generic/activation.h"
#include "core/geometry.h"

namespace tapconv::detail {

struct Allocate {
  static constexpr std::string_view kName = "allocate";
  using Result = Array;
  DType dtype;
  Shape shape;
};

/// Copies between the host's memory and the device's, either way, and waits until that is done.
struct Transfer {
  static constexpr std::string_view kName = "transfer";
  const void* from;
  void* to;
  std::size_t bytes;
};

/// Copies a box of units, which have 2, 4, 8 or 16 bytes and are aligned to that. Strides count units.
struct CopyStrided {
  static constexpr std::string_view kName = "copy_strided";
  using PerAxis = std::array<std::int64_t, Shape::kMaxRank>;
  const void* from;
  void* to;
  int unit_bytes, rank;
  PerAxis extents, from_strides, to_strides;
  const std::int32_t* used_rows = nullptr;  ///< Along the first axis.
};

/// `output = activation(input * factor + addend + residual)`, on matrices of one shape and dtype.
struct Pointwise {
  static constexpr std::string_view kName = "pointwise";
  View input, output;
  std::optional<View> residual;
  std::optional<View> affine;  ///< [channels, 2] in the dtype of sums: each channel's factor and addend.
  bool channels_are_rows;      ///< Whether the rows cycle through the channels. Otherwise the columns are the channels.
  Activator activator;
  bool sigmoid;  ///< An activation that no epilogue has.
  const std::int32_t* used_rows;
};

/// Between floating matrices of one shape.
struct Cast {
  static constexpr std::string_view kName = "cast";
  View input, output;
  const std::int32_t* used_rows;
};

using ArrayJobs = JobList<Allocate, Transfer, CopyStrided, Pointwise, Cast>;

template <class Machine>
Array execute(Machine& machine, const Allocate& job) {
  return machine.array(job.dtype, job.shape);
}

template <class Machine>
void execute(Machine& machine, const Transfer& job) {
  machine.transfer(job.from, job.to, job.bytes);
}

/// Leaves out the steps of padding. `SiteSet` explains `used_rows`.
template <class Step>
struct OnUsedRows {
  Step step;
  const std::int32_t* used_rows;
  std::int64_t row_steps;

  constexpr void operator()(std::int64_t index) const {
    if (used_rows == nullptr || index < *used_rows * row_steps) step(index);
  }
};

template <class Machine, class Step>
void each_in_rows(Machine& machine, std::int64_t rows, const std::int32_t* used_rows, std::int64_t row_steps,
                  const Step& step) {
  machine.each(rows * row_steps, OnUsedRows<Step>{step, used_rows, row_steps});
}

template <int kBytes>
struct CopyUnit {
  struct alignas(kBytes) Unit {
    unsigned char bytes[kBytes];
  };
  CopyStrided job;

  constexpr void operator()(std::int64_t step) const {
    std::int64_t from = 0;
    std::int64_t to = 0;
    for (int axis = job.rank - 1; axis > 0; --axis) {
      const std::int64_t index = step % job.extents[axis];
      step /= job.extents[axis];
      from += index * job.from_strides[axis];
      to += index * job.to_strides[axis];
    }
    static_cast<Unit*>(job.to)[to + step * job.to_strides[0]] =
        static_cast<const Unit*>(job.from)[from + step * job.from_strides[0]];
  }
};

template <class Machine>
void execute(Machine& machine, const CopyStrided& job) {
  const std::int64_t row_units = Shape(std::span(job.extents).subspan(1, job.rank - 1)).volume();
  const auto copy = [&](const auto& step) { each_in_rows(machine, job.extents[0], job.used_rows, row_units, step); };
  if (job.unit_bytes == 2) return copy(CopyUnit<2>{job});
  if (job.unit_bytes == 4) return copy(CopyUnit<4>{job});
  if (job.unit_bytes == 8) return copy(CopyUnit<8>{job});
  copy(CopyUnit<16>{job});
}

template <class Rows>
struct PointwiseChunk {
  using Value = typename Rows::Value;

  Rows input, residual, output;
  const Value* affine;
  int chunks, channels;
  bool has_residual, channels_are_rows, sigmoid;
  Activator activator;

  constexpr void operator()(std::int64_t step) const {
    const std::int64_t row = step / chunks;
    const int column = static_cast<int>(step % chunks) * Rows::kWidth;
    typename Rows::Values values = input.load(row, column);
    if (affine != nullptr) {
      const int first = channels_are_rows ? static_cast<int>(row % channels) : column;
      for (int i = 0; i < Rows::kWidth; ++i) {
        const int channel = channels_are_rows ? first : first + i;
        if (channel < channels) values[i] = values[i] * affine[2 * channel] + affine[2 * channel + 1];
      }
    }
    if (has_residual) {
      const typename Rows::Values addends = residual.load(row, column);
      for (int i = 0; i < Rows::kWidth; ++i) values[i] += addends[i];
    }
    const auto apply = [&](auto function) {
      for (int i = 0; i < Rows::kWidth; ++i) values[i] = function(values[i]);
    };
    activator.visit<true>(apply);
    activator.visit<false>(apply);
    if (sigmoid) apply([](Value x) { return 1 / (1 + std::exp(-x)); });
    output.store(row, column, values);
  }
};

template <class Machine>
void execute(Machine& machine, const Pointwise& job) {
  machine.with_features(job.input.dtype, [&](auto type) {
    using Rows = typename decltype(type)::type;
    const auto columns = static_cast<int>(job.input.shape[1]);
    const int chunks = ceil_div(columns, Rows::kWidth);
    each_in_rows(machine, job.input.shape[0], job.used_rows, chunks,
                 PointwiseChunk<Rows>{{job.input, columns},
                                      {job.residual.value_or(job.input), columns},
                                      {job.output, columns},
                                      job.affine ? job.affine->as<typename Rows::Value>() : nullptr,
                                      chunks,
                                      job.affine ? static_cast<int>(job.affine->shape[0]) : 0,
                                      job.residual.has_value(),
                                      job.channels_are_rows,
                                      job.sigmoid,
                                      job.activator});
  });
}

/// A step takes whole chunks of both matrices, whose widths may differ.
template <class From, class To>
struct CastChunk {
  static constexpr int kWidth = std::max(From::kWidth, To::kWidth);

  From input;
  To output;
  int chunks, columns;

  constexpr void operator()(std::int64_t step) const {
    const std::int64_t row = step / chunks;
    const int column = static_cast<int>(step % chunks) * kWidth;
    std::array<typename To::Value, kWidth> values{};
    for (int first = 0; first < kWidth && column + first < columns; first += From::kWidth) {
      const typename From::Values loaded = input.load(row, column + first);
      for (int i = 0; i < From::kWidth; ++i) values[first + i] = static_cast<typename To::Value>(loaded[i]);
    }
    for (int first = 0; first < kWidth && column + first < columns; first += To::kWidth) {
      typename To::Values stored{};
      for (int i = 0; i < To::kWidth; ++i) stored[i] = values[first + i];
      output.store(row, column + first, stored);
    }
  }
};

template <class Machine>
void execute(Machine& machine, const Cast& job) {
  machine.with_features(job.input.dtype, [&](auto from) {
    machine.with_features(job.output.dtype, [&](auto to) {
      using Step = CastChunk<typename decltype(from)::type, typename decltype(to)::type>;
      const auto columns = static_cast<int>(job.input.shape[1]);
      const int chunks = ceil_div(columns, Step::kWidth);
      each_in_rows(machine, job.input.shape[0], job.used_rows, chunks,
                   Step{{job.input, columns}, {job.output, columns}, chunks, columns});
    });
  });
}

}  // namespace tapconv::detail
