// The cells that a tile's rows reach in another grid, under any geometry.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "cpu/sparse/directory.h"
#include "cpu/sparse/map.h"

namespace tapconv::cpu {

/// Follows the taps one axis at a time, so that a row which misses on one axis, as most do under a transposed stride,
/// costs nothing on the rest. A tap never changes the order of two sites, so the cells that it reaches are in ascending
/// order.
class Reach {
 public:
  struct Target {
    std::int64_t cell;
    std::int32_t slot;
  };

  /// The rows at these `places` of `directory`, at most a tile of them, are outputs of `stencil`.
  /// Its inputs lie in `grid`.
  Reach(const Directory& directory, Range places, const detail::Stencil& stencil, const detail::Grid& grid)
      : stencil_(stencil), extent_(grid.extent) {
    directory.for_each_site(places, [&](int slot, const detail::Site& site) {
      positions_[slot] = site.position;
      if (site.cell >= 0) targets_[0][inside_++] = {site.sample, slot};
    });
  }

  /// Calls `body` with a span of each tap's targets, in the order of the taps.
  template <class Body>
  void for_each_tap(const Body& body) {
    follow<0>({targets_[0].data(), inside_}, body);
  }

 private:
  /// The cells of `targets` are numbered by the axes before `kAxis` alone.
  template <int kAxis, class Body>
  void follow(std::span<const Target> targets, const Body& body) {
    if constexpr (kAxis == kMaxDimensions) {
      body(targets);
    } else {
      for (int index = 0; index < stencil_.size[kAxis]; ++index) follow<kAxis + 1>(step<kAxis>(index, targets), body);
    }
  }

  template <int kAxis>
  std::span<const Target> step(int index, std::span<const Target> targets) {
    Target* next = targets_[kAxis + 1].data();
    // These are local copies, so that the compiler knows that the stores below cannot change them.
    const detail::Stencil stencil = stencil_;
    const int extent = extent_[kAxis];
    std::size_t count = 0;
    for (const auto [cell, slot] : targets) {
      const int source = stencil.source(kAxis, positions_[slot][kAxis], index);
      next[count] = {cell * extent + source, slot};
      count += static_cast<unsigned>(source) < static_cast<unsigned>(extent) ? 1 : 0;
    }
    return {next, count};
  }

  detail::Stencil stencil_;
  detail::Axes extent_;
  std::array<detail::Axes, kTileRows> positions_{};
  std::array<std::array<Target, kTileRows>, 1 + kMaxDimensions> targets_{};
  std::size_t inside_ = 0;
};

}  // namespace tapconv::cpu
