// Between rows and dense arrays. Elements are only moved or compared with zero, so they are handled as plain bits.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/generic/chunks.h"
#include "core/generic/ordering.h"
#include "core/geometry.h"

namespace tapconv::detail {

struct CopyDense {
  SiteSet sites;
  View features, dense;
  bool to_dense;
};

struct ToDense : CopyDense {
  static constexpr std::string_view kName = "to_dense";
};
struct FromDense : CopyDense {
  static constexpr std::string_view kName = "from_dense";
};

struct FindNonzero {
  static constexpr std::string_view kName = "nonzero_sites";
  using Result = Array;
  View dense;
  Grid grid;
};

using DenseJobs = JobList<ToDense, FromDense, FindNonzero>;

/// A dense array of shape [batch, channels, volume].
template <class Bits>
struct DenseCells {
  Bits* data;
  std::int64_t volume;
  int channels;

  /// The cell's first channel. The others follow `volume` apart.
  [[nodiscard]] constexpr Bits* at(std::int64_t cell) const {
    return data + cell / volume * channels * volume + cell % volume;
  }
};

template <class Body>
void with_dense_array(const View& dense, const Grid& grid, const Body& body) {
  const auto call = [&]<class Bits>(Bits* data) {
    body(DenseCells<Bits>{data, volume_of(grid), static_cast<int>(dense.shape[1])});
  };
  if (size_of(dense.dtype) == 2) return call(dense.as<std::uint16_t>());
  if (size_of(dense.dtype) == 4) return call(dense.as<std::uint32_t>());
  call(dense.as<std::uint64_t>());
}

/// Consecutive steps take consecutive cells, which are neighbours in the dense array. Each moves 32 bytes of a row, the
/// least that a GPU fetches.
template <class Bits>
struct CopyChunk {
  using Rows = Chunks<Bits, Bits, 32 / sizeof(Bits)>;

  DenseCells<Bits> dense;
  Rows rows;
  Sorted cells;
  std::int64_t outside;
  bool to_dense;

  constexpr void operator()(std::int64_t step) const {
    const std::int64_t place = step % cells.count;
    const int column = static_cast<int>(step / cells.count) * Rows::kWidth;
    const std::int64_t cell = cells.keys[place];
    typename Rows::Values values{};
    if (cell != outside && (place == 0 || cells.keys[place - 1] != cell)) {
      if (to_dense) values = rows.load(cells.indices[place], column);
      Bits* first = dense.at(cell) + column * dense.volume;
      for (int i = 0; i < Rows::kWidth; ++i) {
        if (column + i >= dense.channels) continue;
        if (to_dense) {
          first[i * dense.volume] = values[i];
        } else {
          values[i] = first[i * dense.volume];
        }
      }
    }
    if (!to_dense) rows.store(cells.indices[place], column, values);
  }
};

template <class Machine>
void execute(Machine& machine, const CopyDense& job) {
  if (job.to_dense) machine.clear(job.dense);
  const Sorted cells = sort_by_cell(machine, job.sites);
  with_dense_array(job.dense, job.sites.grid, [&]<class Bits>(const DenseCells<Bits>& dense) {
    using Step = CopyChunk<Bits>;
    machine.each(std::int64_t{cells.count} * ceil_div(dense.channels, Step::Rows::kWidth),
                 Step{dense, {job.features, dense.channels}, cells, job.dense.shape[0] * dense.volume, job.to_dense});
  });
}

template <class Bits>
struct IsNonzero {
  DenseCells<Bits> dense;
  Bits significant;

  constexpr bool operator()(std::int64_t cell) const {
    const Bits* first = dense.at(cell);
    for (int channel = 0; channel < dense.channels; ++channel) {
      if ((first[channel * dense.volume] & significant) != 0) return true;
    }
    return false;
  }
};

struct WriteSite {
  Grid grid;
  std::int32_t* coords;

  constexpr void operator()(std::int64_t cell, std::int64_t row) const {
    grid.write_coords(cell, coords + row * (1 + grid.dimensions));
  }
};

template <class Machine>
Array execute(Machine& machine, const FindNonzero& job) {
  Array coords;
  const bool integers = job.dense.dtype == DType::kInt32 || job.dense.dtype == DType::kInt64;
  with_dense_array(job.dense, job.grid, [&]<class Bits>(const DenseCells<Bits>& dense) {
    const auto all = static_cast<Bits>(-1);
    const auto significant = static_cast<Bits>(integers ? all : all >> 1);  // A floating zero may have a sign.
    compact(machine, static_cast<int>(job.grid.samples * dense.volume), IsNonzero<Bits>{dense, significant},
            [&](int rows) {
              coords = machine.array(DType::kInt32, {rows, 1 + job.grid.dimensions});
              return WriteSite{job.grid, coords.view.as<std::int32_t>()};
            });
  });
  return coords;
}

}  // namespace tapconv::detail
