// How a forward pass is cut into boxes of result cells, and a box into regions, so that no tap reads padding.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/dense/pass.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/simd.h"

namespace tapconv::cpu {

/// The regions of one box at a time. Each worker keeps one, so that the lists keep their capacity.
class alignas(kCacheLine) Regions {
 public:
  /// A box has at most `most_cells`, in lines that are as long as can be.
  Regions(const Pass& pass, std::int64_t most_cells);

  [[nodiscard]] std::int64_t box_count() const;
  void move_to(std::int64_t index);

  /// The cells of all the box's regions.
  [[nodiscard]] const std::vector<Region::Cell>& cells() const { return cells_; }

  template <class Body>
  void for_each(const Body& body) const {
    for (const auto& [cells, taps] : regions_) {
      body(Region{cells_.data() + cells.begin, static_cast<int>(cells.size()), taps_.data() + taps.begin,
                  static_cast<int>(taps.size())});
    }
  }

 private:
  /// Some cells and their taps, along one axis or in the lists.
  struct Part {
    Range cells, taps;
  };
  using Parts = std::array<Part, kPassAxes>;

  void split(int axis, Range cells);
  void combine(int axis, Parts& parts);
  void list_cells(const Parts& parts, int axis, Region::Cell first);
  void list_taps(const Parts& parts, int axis, Region::Tap first);

  const Pass& pass_;
  PassAxes box_;
  std::int64_t index_ = -1;
  std::array<std::vector<Part>, kPassAxes> axes_;
  std::vector<Part> regions_;
  std::vector<Region::Cell> cells_;
  std::vector<Region::Tap> taps_;
};

}  // namespace tapconv::cpu
