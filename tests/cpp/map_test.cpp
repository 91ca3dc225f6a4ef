// The CPU's maps against a table built with an ordered dictionary.

#include "cpu/sparse/map.h"

#include <algorithm>
#include <limits>

#include "support.h"

namespace tapconv::test {
namespace {

/// Calls `body(row, tap, source)` for each pair.
template <class Body>
void for_each_pair(const cpu::Tiling& tiles, int taps, const Body& body) {
  for (std::int64_t tile = 0; tile < tiles.tile_count(); ++tile) {
    for (int tap = 0; tap < taps; ++tap) {
      const cpu::Pairs pairs = tiles.pairs(tile, tap);
      for (std::int64_t i = 0; i < pairs.count; ++i) body(tiles.rows_of(tile)[pairs.slots[i]], tap, pairs.sources[i]);
    }
  }
}

void expect_map(const Map& map, const Wiring& wiring, bool reversible = true) {
  EXPECT_EQ(map.input_rows(), wiring.input.rows());
  EXPECT_EQ(map.output_rows(), wiring.output.rows());
  EXPECT_EQ(map.kernel(), wiring.geometry.kernel);
  EXPECT_EQ(map.device(), Device::cpu());

  const Table expected = wiring.reference_table();
  const std::int64_t pairs = std::ssize(expected) - std::count(expected.begin(), expected.end(), -1);
  EXPECT_EQ(count_pairs({}, map), pairs);

  const cpu::TiledMap& tiled = cpu::tiled(map.data());
  const int taps = tiled.taps();
  Table forward(expected.size(), -1);
  for_each_pair(tiled.forward, taps, [&](int row, int tap, int source) { forward.at(row * taps + tap) = source; });
  EXPECT_EQ(forward, expected);
  if (!reversible) return;

  Table backward(expected.size(), -1);
  for_each_pair(tiled.adjoint.value(), taps,
                [&](int row, int tap, int reader) { backward.at(reader * taps + tap) = row; });
  EXPECT_EQ(backward, expected);
  EXPECT_EQ(tiled.adjoint.value().pair_count(), pairs);
}

/// A map between two sets of sites must be right in both directions, however it is come by.
void expect_reference(const Wiring& wiring, const Context& context = {}) {
  expect_map(wiring.map(context), wiring);
  if (wiring.submanifold) return;
  for (const Wiring& way : {wiring, wiring.transposed()}) {
    const Map transposed = way.map(context).transposed();
    expect_map(transposed, way.transposed());
    expect_map(transposed.transposed(), way);
    expect_map(way.map(context, {.reversible = false, .channelwise = true}), way, false);
  }
}

void spoil(std::vector<std::int32_t>& coords, std::mt19937& random) {
  const std::vector<std::int32_t> bad{-1, 8, std::numeric_limits<std::int32_t>::min(),
                                      std::numeric_limits<std::int32_t>::max()};
  for (std::size_t i = 0; i < coords.size() / 7; ++i) coords[random() % coords.size()] = bad[i % bad.size()];
}

TEST(Map, CentreIsTheRowItselfAndOtherTapsFindTheLowestRow) {
  const Wiring wiring{{4}, {3}, {1}, {0, 1, 0, 1, 0, 2}};
  EXPECT_EQ(wiring.reference_table(), (Table{-1, 0, 2, -1, 1, 2, 0, 2, -1}));
  expect_reference(wiring);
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
  auto coords = random_coords({8, 8, 8}, 900, Repeats::kAllowed, random);
  spoil(coords, random);
  expect_reference({{8, 8, 8}, {3, 3, 3}, {1, 1, 1}, coords});
  expect_reference({{8}, {3}, {1}, {0, 8, 0, -1}});
}

TEST(ConvMap, EveryTapFindsTheLowestRow) {
  const Wiring wiring{{{4}, {0, 3, 0, 2, 0, 2, 0, 0}}, {{2}, {0, 1, 0, 0, 0, 1}}, {{2}, {2}, {0}, {1}}};
  EXPECT_EQ(wiring.reference_table(), (Table{1, 0, 3, -1, 1, 0}));
  EXPECT_EQ(wiring.transposed().reference_table(), (Table{-1, 0, 0, -1, 0, -1, 1, -1}));
  expect_reference(wiring);
}

TEST(ConvMap, NoRowsOnEitherSide) {
  const Geometry geometry{{3}, {2}, {1}, {1}};
  expect_reference({{{8}, {}}, {{4}, {0, 1}}, geometry});
  expect_reference({{{8}, {0, 1}}, {{4}, {}}, geometry});
  expect_reference({{{8}, {}}, {{4}, {}}, geometry});
}

TEST(ConvMap, RandomGeometryWithRepeatsOnEitherSide) {
  std::mt19937 random(6);
  for (int trial = 0; trial < 48; ++trial) {
    SCOPED_TRACE(trial);
    const Wiring wiring = random_wiring(1 + trial % 4, Repeats(trial / 4 % 2), Repeats(trial / 8 % 2), random);
    ASSERT_GT(count_pairs({}, wiring.map()), 0);
    expect_reference(wiring, with_threads(1 + trial % 3));
  }
}

TEST(ConvMap, RowsOutsideTheirGridHaveNoPairs) {
  std::mt19937 random(7);
  Wiring wiring{{{8, 8, 8}, random_coords({8, 8, 8}, 900, Repeats::kAllowed, random)},
                {{4, 4, 4}, random_coords({4, 4, 4}, 300, Repeats::kAllowed, random)},
                {{3, 3, 3}, {2, 2, 2}, {1, 1, 1}, {1, 1, 1}}};
  spoil(wiring.input.coords, random);
  spoil(wiring.output.coords, random);
  expect_reference(wiring);
}

TEST(ConvMap, TheLargestGeometry) {
  constexpr std::int32_t kLast = kMaxExtent - 1;
  const Cloud ends{{kMaxExtent}, {0, kLast, 0, 0, 0, kLast - 1, 0, kMaxPadding, 0, kMaxPadding - 1}};
  expect_reference({ends, {{2}, {0, 0, 0, 1}}, {{2}, {kMaxExtent}, {kMaxPadding}, {kLast}}});
  expect_reference({ends, ends, {{1}, {2}, {kMaxPadding}, {1}}});
}

TEST(ConvMap, TransposingAllocatesNoPairs) {
  const Map map = Wiring{{{4}, {0, 3}}, {{2}, {0, 1}}, {{2}, {2}, {0}, {1}}}.map();
  const Map transposed = map.transposed();
  EXPECT_EQ(cpu::tiled(transposed.data()).adjoint.value().pairs(0, 1).sources,
            cpu::tiled(map.data()).forward.pairs(0, 1).sources);
}

}  // namespace
}  // namespace tapconv::test
