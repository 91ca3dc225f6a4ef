// Sites, and the maps that say which rows a convolution reads.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv {

inline constexpr int kMaxDimensions = 4;
inline constexpr std::int64_t kMaxRows = (std::int64_t{1} << 31) - 1024;
inline constexpr std::int64_t kMaxTaps = 32768;
inline constexpr std::int64_t kMaxChannels = std::int64_t{1} << 20;
/// The most weights that one output channel may have: taps times channels.
inline constexpr std::int64_t kMaxFanIn = std::int64_t{1} << 30;
/// The most cells along one axis, and the widest span of a dilated kernel.
inline constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;
inline constexpr std::int64_t kMaxPadding = kMaxExtent / 2;
/// The most cells in the grids of all samples together.
inline constexpr std::int64_t kMaxCells = std::int64_t{1} << 62;

/// The occupied cells of a batch of grids, one per row, in any order. A site may repeat.
struct Sites {
  View coords;  ///< int32 [rows, 1 + D]: the sample's index, then the position.
  Shape grid;   ///< D extents.
};

/// Throws `std::invalid_argument`, naming the first bad row and its axis, unless every site lies in the grid and
/// below `batch_size`. Takes int64 coordinates too. Returns one more than the largest sample index, or 0 without
/// rows. On a GPU this waits for the stream, once.
std::int64_t check_sites(const Context& context, const Sites& sites, std::optional<std::int64_t> batch_size = {});

/// How a kernel joins two grids, with one entry per axis in each shape. Taps are numbered row-major, and
///
///     input = output * stride - padding + tap * dilation
///
/// When `transposed`, input and output trade places in that rule.
struct Geometry {
  Shape kernel, stride, padding, dilation;
  bool transposed = false;
};

/// The output grid of a dense layer of this geometry. Throws `std::invalid_argument` if it would be empty, as it is
/// for a kernel that is larger than the padded input grid.
Shape output_grid(const Shape& input_grid, const Geometry& geometry);

/// Every site of `output_grid` that an input reaches, once each and in lexicographic order: int32 [M, 1 + D].
/// On a GPU this waits for the stream, once. A `batch_size` above every sample index makes it faster. The cells of all
/// samples must fit `kMaxCells` in both grids. A `batch_size` that breaks this limit is refused; without one, the
/// samples beyond the limit reach no sites.
Array reached_sites(const Context& context, const Sites& input, const Geometry& geometry,
                    std::optional<std::int64_t> batch_size = {});

/// A layer that creates sites, and the grid of its input.
struct Level {
  Shape input_grid;
  Geometry geometry;
};

/// `reached_sites` for a chain of layers, each of which takes the sites of the one before. With `check`, it also does
/// the work of `check_sites` on `coords`. On a GPU all of that waits for the stream once, except that a level waits
/// again if its grid is too large for a bitmap and an input can reach several of its sites.
std::vector<Array> reached_levels(const Context& context, const View& coords, std::span<const Level> levels,
                                  std::optional<std::int64_t> batch_size = {}, bool check = false);

namespace detail {
struct MapData;
}

/// For each output row and tap, the input row to read: the lowest at the site that the tap reaches.
/// Immutable and cheap to copy; its layout is the back end's.
class Map {
 public:
  explicit Map(std::shared_ptr<const detail::MapData> data) : data_(std::move(data)) {}

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t input_rows() const;
  [[nodiscard]] std::int64_t output_rows() const;
  [[nodiscard]] Shape kernel() const;
  /// The map from this one's outputs to its inputs, with `Geometry::transposed` flipped. It shares this one's memory.
  /// Throws `std::invalid_argument` unless this is a reversible `conv_map`.
  [[nodiscard]] Map transposed() const;
  [[nodiscard]] const detail::MapData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::MapData> data_;
};

struct MapOptions {
  /// Whether the map can be read backwards, as input gradients and `Map::transposed` need. That doubles the cost of a
  /// `conv_map`. A submanifold map is always reversible.
  bool reversible = true;
  /// Lays the map out for work on each channel alone (depthwise convolution, pooling) and not for matrix products.
  /// Either layout serves every operation; only the speed differs.
  bool channelwise = false;
  /// If known: C_in times C_out, summed over the layers that will read the map. A GPU then orders the map's rows
  /// only if that much work repays it.
  std::int64_t pair_products = 0;
};

// Building a map never waits for the GPU. Coordinates outside their grid give unspecified but harmless entries.

/// The map of an odd, centred kernel whose output sites are its input sites. A row's centre tap is the row itself.
Map submanifold_map(const Context& context, const Sites& sites, const Shape& kernel, const Shape& dilation,
                    const MapOptions& options = {});

/// The map onto any output sites. Of the two grids, the one that the stride multiplies must be the `output_grid` of the
/// other under the untransposed geometry.
Map conv_map(const Context& context, const Sites& input, const Sites& output, const Geometry& geometry,
             const MapOptions& options = {});

/// How many (row, tap) entries have an input row. A layer's useful FLOPs are twice this, times both channel counts. On
/// a GPU this waits for the stream.
std::int64_t count_pairs(const Context& context, const Map& map);

}  // namespace tapconv
