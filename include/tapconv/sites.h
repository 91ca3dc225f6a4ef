// Sites, and the maps that say which rows a convolution reads.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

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

namespace detail {
struct MapData;
}

/// For each output row and tap, the input row to read. Immutable and cheap to copy; its layout is the back end's.
class Map {
 public:
  explicit Map(std::shared_ptr<const detail::MapData> data) : data_(std::move(data)) {}

  [[nodiscard]] Device device() const;
  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] Shape kernel() const;
  [[nodiscard]] const detail::MapData& data() const { return *data_; }

 private:
  std::shared_ptr<const detail::MapData> data_;
};

/// The map of an odd, centred kernel whose output sites are its input sites. Taps are numbered row-major.
/// A row's centre tap is the row itself; every other tap finds the lowest row at its site.
/// Never waits for the GPU. Coordinates outside the grid give unspecified but harmless entries.
Map submanifold_map(const Context& context, const Sites& sites, const Shape& kernel, const Shape& dilation);

/// How many (row, tap) entries have an input row: a layer does twice this, times both widths, useful operations.
/// On a GPU this waits for the stream.
std::int64_t count_pairs(const Context& context, const Map& map);

}  // namespace tapconv
