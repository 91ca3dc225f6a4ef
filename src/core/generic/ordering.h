// Sorting and selecting indices, which take the place of hash tables and atomics.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/geometry.h"

namespace tapconv::detail {

struct Sorted {
  const std::int64_t* keys = nullptr;     ///< In ascending order.
  const std::int32_t* indices = nullptr;  ///< The index that each key belongs to. Equal keys keep their order.
  int count = 0;

  /// The first place whose key is no less than `key`, or `count`.
  [[nodiscard]] constexpr int lower_bound(std::int64_t key) const {
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = low + (high - low) / 2;
      if (keys[middle] < key) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  /// The lowest index with this key, or -1.
  [[nodiscard]] constexpr int find(std::int64_t key) const {
    const int place = lower_bound(key);
    return place < count && keys[place] == key ? indices[place] : -1;
  }
};

/// How many cells one sample has.
constexpr std::int64_t volume_of(const Grid& grid) {
  return std::int64_t{grid.extent[0]} * grid.extent[1] * grid.extent[2] * grid.extent[3];
}

struct CellOfRow {
  const std::int32_t* coords;
  Grid grid;
  std::int64_t outside;

  constexpr std::int64_t operator()(std::int64_t row) const {
    const std::int64_t cell = grid.locate(coords + row * (1 + grid.dimensions)).cell;
    return cell < 0 ? outside : cell;
  }
};

/// Rows outside the grid come last, as if they lay in one more sample.
template <class Machine>
Sorted sort_by_cell(Machine& machine, const SiteSet& sites) {
  const std::int64_t outside = sites.grid.samples * volume_of(sites.grid);
  return machine.sort(static_cast<int>(sites.coords.shape[0]), outside,
                      CellOfRow{sites.coords.as<const std::int32_t>(), sites.grid, outside});
}

template <class Test>
struct MarkKept {
  Test keeps;
  int* marks;

  constexpr void operator()(std::int64_t index) const { marks[index] = keeps(index) ? 1 : 0; }
};

template <class Write>
struct WriteKept {
  Write write;
  const int* sums;

  constexpr void operator()(std::int64_t index) const {
    const int place = index == 0 ? 0 : sums[index - 1];
    if (sums[index] != place) write(index, place);
  }
};

/// Finds the indices below `count` that pass `keeps`, and calls `prepare` with how many they are. `prepare` returns a
/// function object, which is called with each kept index and its place among the kept ones.
template <class Machine, class Test, class Prepare>
void compact(Machine& machine, int count, const Test& keeps, const Prepare& prepare) {
  int* sums = machine.template scratch<int>(count);
  machine.each(count, MarkKept<Test>{keeps, sums});
  auto write = prepare(count == 0 ? 0 : machine.accumulate(sums, count));
  machine.each(count, WriteKept<decltype(write)>{write, sums});
}

}  // namespace tapconv::detail
