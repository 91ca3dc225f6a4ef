// The CPU's maps against a table built with an ordered dictionary.

#include "cpu/map.h"

#include <algorithm>
#include <limits>

#include "support.h"

namespace tapconv::test {
namespace {

using Table = std::vector<std::int64_t>;

/// Calls `body(row, tap, source)` for each pair.
template <class Body>
void for_each_pair(const cpu::TiledMap& map, const cpu::Tiling& tiles, const Body& body) {
  for (std::int64_t tile = 0; tile < tiles.tile_count(); ++tile) {
    for (int tap = 0; tap < map.taps(); ++tap) {
      const cpu::Pairs pairs = tiles.pairs(tile, tap);
      for (std::int64_t i = 0; i < pairs.count; ++i) body(tiles.rows_of(tile)[pairs.slots[i]], tap, pairs.sources[i]);
    }
  }
}

void expect_reference(const Geometry& geometry, const Context& context = {}) {
  const Map map = geometry.map(context);
  EXPECT_EQ(map.output_rows(), geometry.rows());
  EXPECT_EQ(map.kernel(), geometry.kernel);
  EXPECT_EQ(map.device(), Device::cpu());

  const Table expected = geometry.reference_table();
  EXPECT_EQ(count_pairs(context, map), std::ssize(expected) - std::count(expected.begin(), expected.end(), -1));

  const auto& tiled = static_cast<const cpu::TiledMap&>(map.data());
  const std::int64_t taps = tiled.taps();
  Table forward(expected.size(), -1);
  for_each_pair(tiled, tiled.forward, [&](int row, int tap, int source) { forward.at(row * taps + tap) = source; });
  EXPECT_EQ(forward, expected);

  Table backward(expected.size(), -1);
  for_each_pair(tiled, tiled.adjoint.value(),
                [&](int row, int tap, int reader) { backward.at(reader * taps + tap) = row; });
  EXPECT_EQ(backward, expected);
}

TEST(Map, CentreIsTheRowItselfAndOtherTapsFindTheLowestRow) {
  const Geometry geometry{{4}, {3}, {1}, {0, 1, 0, 1, 0, 2}};
  EXPECT_EQ(geometry.reference_table(), (Table{-1, 0, 2, -1, 1, 2, 0, 2, -1}));
  expect_reference(geometry);
}

TEST(Map, NoRows) { expect_reference({{8, 8}, {3, 3}, {1, 1}, {}}); }

TEST(Map, NeighboursDoNotWrapAroundEdgesOrSamples) {
  std::mt19937 random(1);
  const Shape grid{3, 4, 5};
  expect_reference({grid, {3, 5, 3}, {1, 1, 1}, random_coords(grid, 2 * grid.volume(), Repeats::kNone, random)});
}

TEST(Map, KernelsWiderThanTheGrid) {
  std::mt19937 random(2);
  const Shape grid{2, 1, 3};
  const auto coords = random_coords(grid, 10, Repeats::kNone, random);
  expect_reference({grid, {7, 3, 9}, {1, 1, 1}, coords});
  expect_reference({grid, {3, 3, 3}, {kMaxExtent / 2 - 1, 1, 2}, coords});
}

TEST(Map, RandomSitesWithAndWithoutRepeats) {
  std::mt19937 random(3);
  for (const Repeats repeats : {Repeats::kNone, Repeats::kAllowed}) {
    expect_reference({{900}, {9}, {3}, random_coords({900}, 1000, repeats, random)});
    expect_reference({{30, 40}, {5, 3}, {1, 2}, random_coords({30, 40}, 1000, repeats, random)});
    expect_reference({{20, 9, 20}, {3, 1, 5}, {2, 1, 1}, random_coords({20, 9, 20}, 1000, repeats, random)});
    expect_reference({{5, 6, 7, 8}, {3, 3, 3, 3}, {1, 1, 1, 1}, random_coords({5, 6, 7, 8}, 1000, repeats, random)});
  }
}

TEST(Map, ThreadsShareTheSort) {
  std::mt19937 random(4);
  expect_reference({{200, 200}, {3, 1}, {1, 1}, random_coords({200, 200}, 50000, Repeats::kAllowed, random)},
                   with_threads(3));
}

TEST(Map, TheLargestGrids) {
  expect_reference({{65536, 65536}, {3, 3}, {1, 1}, {31, 65535, 65535, 31, 65534, 65535, 30, 65535, 65535, 0, 0, 0}});
  constexpr std::int32_t kWide = (1 << 21) - 1;
  constexpr std::int32_t kDeep = (1 << 20) - 1;
  const Shape grid{kWide + 1, kWide + 1, kDeep + 1};
  ASSERT_EQ(grid.volume(), kMaxCells);
  expect_reference({grid, {3, 3, 3}, {kWide, kWide, kDeep}, {0, kWide, kWide, kDeep, 0, 0, 0, 0, 0, kWide, 0, kDeep}});
}

TEST(Map, RowsOutsideTheGridReadOnlyThemselves) {
  std::mt19937 random(5);
  Geometry geometry{{8, 8, 8}, {3, 3, 3}, {1, 1, 1}, random_coords({8, 8, 8}, 900, Repeats::kAllowed, random)};
  const std::vector<std::int32_t> bad{-1, 8, std::numeric_limits<std::int32_t>::min(),
                                      std::numeric_limits<std::int32_t>::max()};
  for (int i = 0; i < 500; ++i) geometry.coords[random() % geometry.coords.size()] = bad[i % bad.size()];
  expect_reference(geometry);
  expect_reference({{8}, {3}, {1}, {0, 8, 0, -1}});
}

}  // namespace
}  // namespace tapconv::test
