// How a pass is cut into boxes of result cells, and how the source cells that a box reads are staged.
//
// A box's window has a plane for each channel, with zeros for padding. Along each axis, it keeps the cells that lie a
// step apart next to each other. So a vector of results reads a contiguous vector for each channel and tap, at a fixed
// offset, whatever the stride and dilation. Vectors may run on past the end of a line. Those lanes are never used.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/dense/pass.h"
#include "cpu/dense/strided.h"
#include "cpu/runtime/memory.h"

namespace tapconv::cpu {

/// Where one box's cells lie. Each worker keeps one, so that the lists keep their capacity.
struct alignas(kCacheLine) Box {
  std::vector<Run> sources;          ///< From the source to a plane.
  std::vector<std::int32_t> starts;  ///< The place in a plane of each vector of results.
  std::vector<Run> results;          ///< From the result to those vectors, laid end to end.
  bool padded = false;               ///< Whether it reads any padding.
};

class Windows {
 public:
  /// Nothing here depends on the thread count.
  Windows(const Pass& pass, int lanes, int value_bytes);

  [[nodiscard]] std::int64_t box_count() const;
  void locate(std::int64_t index, Box& box) const;

  /// The values from one plane to the next, and from one channel's results to the next's.
  [[nodiscard]] std::int64_t plane_stride() const { return plane_stride_; }
  [[nodiscard]] std::int64_t result_stride() const { return result_stride_; }
  /// How many groups are staged together. If several, they are staged whole.
  [[nodiscard]] std::int64_t bundle() const { return bundle_; }
  /// How many of a group's source channels are staged together.
  [[nodiscard]] std::int64_t depth() const { return depth_; }
  /// The most of a group's result channels that are kept together.
  [[nodiscard]] std::int64_t rows() const { return rows_; }

  /// The box's vectors in the first `channels` of `planes`.
  template <class T>
  [[nodiscard]] Window<T> window(const Box& box, const T* planes, std::int64_t channels) const {
    return {planes, offsets_.data(), static_cast<int>(channels * pass_.taps.size()), box.starts.data(),
            static_cast<int>(box.starts.size())};
  }

 private:
  /// Source cells a step apart on one axis, which some of its taps share.
  struct Band {
    std::int64_t shift;  ///< The shift of the band's first cell.
    std::int64_t index;
    std::int64_t halo;  ///< How many more cells it has than the box.
  };

  struct Place {
    std::int64_t band, cell;
  };

  /// One axis of a plane.
  struct Axis {
    std::vector<Band> bands;
    std::vector<Place> taps;  ///< Where each one begins.
    std::int64_t halo = 0;    ///< The largest of the bands'.
    std::int64_t band_stride = 0, cell_stride = 0;

    [[nodiscard]] std::int64_t offset(Place place) const { return place.band * band_stride + place.cell * cell_stride; }
  };

  using Corners = std::array<Range, kPassAxes>;

  void choose_box(std::int64_t most_cells);
  std::int64_t lay_out_plane();
  [[nodiscard]] std::int64_t shared_padding() const;
  [[nodiscard]] Axis lay_out(int axis) const;
  void list_sources(const Corners& corners, int axis, std::int64_t offset, std::int64_t place, Box& box) const;
  void list_results(const Corners& corners, int axis, std::int64_t offset, std::int64_t place, Box& box) const;

  const Pass& pass_;
  int lanes_;
  PassAxes box_;
  std::array<Axis, kPassAxes> axes_;
  std::int64_t plane_stride_, result_stride_;
  std::int64_t bundle_, depth_, rows_;
  std::vector<std::int32_t> offsets_;  ///< The offset of each staged channel and tap.
};

}  // namespace tapconv::cpu
