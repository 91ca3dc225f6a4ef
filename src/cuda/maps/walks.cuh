// The two ways to look up all of a site's taps in an index.
//
// Each has `for_each_tap(index, site, possible, visit)`, which calls `visit(tap, found, row)` for every tap in turn.
// The row is -1 unless found. A walk need not look for a tap unless `possible(tap)`.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/maps/site_index.cuh"

namespace tapconv::cuda {

/// The walk for any stencil. It takes each line of taps in spans that stay within two bricks, and probes those
/// together.
class LineWalk {
 public:
  static constexpr bool kFewTaps = false;
  static constexpr bool may_be_centre(int /*tap*/) { return true; }

  LineWalk(const detail::Stencil& stencil, const detail::Grid& /*grid*/)
      : stencil_(stencil), span_((kLongestSpan - 1) / stencil.dilation[3] + 1) {}

  template <class Possible, class Visit>
  __device__ void for_each_tap(const SiteIndex& index, const detail::Site& site, Possible possible, Visit visit) const {
    int tap = 0;
    for_each_line(stencil_, index.sites.grid, site, [&](std::int64_t line, int x, int y) {
      const int line_bit = bit_share(1, x) | bit_share(2, y);
      for (int first = 0; first < stencil_.size[3]; first += span_) {
        const int count = min(span_, stencil_.size[3] - first);
        int positions[kLongestSpan];  // Negative where there is nothing to look for.
        unsigned lowest = ~0U;
        int highest = -1;
#pragma unroll
        for (int i = 0; i < kLongestSpan; ++i) {
          const int position = i < count && line >= 0 ? stencil_.source(3, site.position[3], first + i) : -1;
          positions[i] = lies_within(position, index.sites.grid.extent[3]) && possible(tap + i) ? position : -1;
          lowest = min(lowest, static_cast<unsigned>(positions[i]));
          highest = max(highest, positions[i]);
        }
        const int border = static_cast<int>(lowest) | brick_mask(3);  // The nearer brick's last position.
        const auto brick = [&](int position, bool wanted) {
          return wanted ? index.brick_of(line + position, line_bit | bit_share(3, position)) : IndexEntry::kFree;
        };
        const auto [near, far] = index.find<2>({brick(border, highest >= 0), brick(highest, highest > border)});
        bool found[kLongestSpan];
        int rows[kLongestSpan];
#pragma unroll
        for (int i = 0; i < kLongestSpan; ++i) {
          const Occupancy cells = positions[i] > border ? far : near;
          const int bit = line_bit | bit_share(3, positions[i]);
          found[i] = positions[i] >= 0 && cells.has(bit);
          rows[i] = found[i] ? static_cast<int>(__ldg(index.rows + cells.place(bit))) : -1;
        }
#pragma unroll
        for (int i = 0; i < kLongestSpan; ++i) {
          if (i < count) visit(tap++, found[i], rows[i]);
        }
      }
    });
  }

 private:
  static constexpr int kLongestSpan = brick_mask(3) + 2;

  detail::Stencil stencil_;
  int span_;
};

/// Whether a stencil stays within two bricks on each axis, by a rule that needs no division.
inline bool suits_box_walk(const detail::Stencil& stencil) {
  for (int axis = 0; axis < kMaxDimensions; ++axis) {
    if ((stencil.size[axis] - 1) * stencil.dilation[axis] > (axis == 0 ? 0 : 2)) return false;
    if (stencil.transposed && stencil.stride[axis] > 2) return false;
  }
  return true;
}

/// The walk for a stencil that `suits_box_walk`, and with `kCube` has all 27 taps. Four probes are in flight together.
/// The walk is bound by its instructions, so conditions are held as words of all ones or zeros: a thread has only seven
/// predicates.
template <bool kCube>
class BoxWalk {
 public:
  static constexpr bool kFewTaps = true;  ///< Each tap has a bit of its own in a key.
  static constexpr bool may_be_centre(int tap) { return !kCube || tap == 13; }

  BoxWalk(const detail::Stencil& stencil, const detail::Grid& grid) {
    for (int axis = 0; axis < kMaxDimensions; ++axis) {
      Rule& rule = rules_[axis];
      rule.size = stencil.size[axis];
      rule.scale = stencil.transposed ? 1 : stencil.stride[axis];
      rule.halving = stencil.transposed ? stencil.stride[axis] - 1 : 0;
      for (int i = 0; i < 3; ++i) {
        const int offset = std::min(i, rule.size - 1) * stencil.dilation[axis] - stencil.padding[axis];
        rule.offsets[i] = stencil.transposed ? -offset : offset;
      }
      rule.lowest = std::min(rule.offsets[0], rule.offsets[2]) + rule.halving;
    }
    const std::uint64_t line = grid.extent[3];
    for (int i = 0; i < 8; ++i) corners_[i] = (i / 4 * 2 * line * grid.extent[2]) + i / 2 % 2 * 4 * line + i % 2 * 4;
  }

  template <class Possible, class Visit>
  __device__ void for_each_tap(const SiteIndex& index, const detail::Site& site, Possible /*possible*/,
                               Visit visit) const {
    const detail::Grid& grid = index.sites.grid;
    const Reach x(rules_[1], 1, site, grid), y(rules_[2], 2, site, grid), z(rules_[3], 3, site, grid);
    const int scaled = site.position[0] * rules_[0].scale + rules_[0].offsets[0];
    const int volume = scaled >> rules_[0].halving;
    const int nothing = site.sample >> 31 | mask_if(site.sample >= grid.samples) | -(scaled & rules_[0].halving) |
                        mask_if(!lies_within(volume, grid.extent[0]));
    std::uint64_t corner = std::int64_t{site.sample} * grid.extent[0] + volume;
    corner = ((corner * grid.extent[1] + x.start) * grid.extent[2] + y.start) * grid.extent[3] + z.start;

    corner = ptx::opaque(corner);

    const auto find_layer = [&](int layer) {
      std::array<unsigned long long, 4> bricks;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const unsigned unwanted = nothing | x.misses[layer] | y.misses[i / 2] | z.misses[i % 2];
        bricks[i] = (corner + corners_[4 * layer + i]) | std::uint64_t{unwanted} << 32;
      }
      return index.find(bricks);
    };
    const std::array<Occupancy, 4> near = find_layer(0);
    const std::array<Occupancy, 4> far = find_layer(1);

    const auto pick = [](int second, Occupancy a, Occupancy b) {
      return Occupancy{ptx::blend(second, b.vacant, a.vacant), ptx::blend(second, b.first, a.first)};
    };
    const auto has = [&](int axis, int i) { return kCube || i < rules_[axis].size; };
    const unsigned* before_rows = ptx::keep(index.rows - 1);
    int tap = 0;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (!has(1, i)) break;
      const auto brick = [&](int which) { return pick(x.farther[i], near[which], far[which]); };
      bool found[9];
      int rows[9];
#pragma unroll
      for (int n = 0; n < 9; ++n) {
        const int j = n / 3;
        const int k = n % 3;
        const Occupancy own =
            pick(z.farther[k], pick(y.farther[j], brick(0), brick(2)), pick(y.farther[j], brick(1), brick(3)));
        const unsigned up_to_cell = __funnelshift_lc(0, ~own.vacant, x.shifts[i] + y.shifts[j] + z.shifts[k]);
        found[n] = static_cast<int>(up_to_cell) < 0;
        rows[n] = found[n] ? static_cast<int>(__ldg(before_rows + (own.first + __popc(up_to_cell)))) : -1;
      }
#pragma unroll
      for (int n = 0; n < 9; ++n) {
        if (has(2, n / 3) && has(3, n % 3)) visit(tap++, found[n], rows[n]);
      }
    }
  }

 private:
  /// Along one axis, tap `i` reads `(position * scale + offsets[i]) >> halving`, if that shift drops nothing.
  struct Rule {
    int size, scale, halving;
    std::array<int, 3> offsets;  ///< The last tap's offset stands in for any beyond it.
    int lowest;                  ///< The offset that gives the lowest position, rounded up.
  };

  __device__ static int mask_if(bool condition) { return static_cast<int>(ptx::opaque(condition ? ~0U : 0)); }

  /// What one site reads along one axis. A cell outside the grid needs no test: its brick is missed, or it is vacant.
  struct Reach {
    int start;      ///< The first position of the nearer brick.
    int misses[2];  ///< For each of the two bricks, all ones if it need not be probed.
    int farther[3];
    /// The shifts of the three axes together move a tap's bit to the top of a word, or out of it.
    int shifts[3];

    __device__ Reach(const Rule& rule, int axis, const detail::Site& site, const detail::Grid& grid) {
      const int base = site.position[axis] * rule.scale;
      start = (base + rule.lowest) >> rule.halving & ~brick_mask(axis);
      const int last = start + brick_mask(axis);
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        const int scaled = base + rule.offsets[i];
        farther[i] = (last - (scaled >> rule.halving)) >> 31;
        shifts[i] = bit_share(axis, ~(scaled >> rule.halving)) + (scaled & rule.halving) * 32;
      }
      misses[0] = mask_if(!lies_within(start, grid.extent[axis]));
      misses[1] = mask_if(!lies_within(static_cast<int>(last + 1U), grid.extent[axis])) | ~(farther[0] | farther[2]);
    }
  };

  std::array<Rule, kMaxDimensions> rules_{};
  std::array<std::uint64_t, 8> corners_{};  // From the nearest brick's number to each one's.
};

}  // namespace tapconv::cuda
