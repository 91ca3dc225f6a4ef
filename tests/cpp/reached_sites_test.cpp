// Output grids and created sites, against a search of every output cell.

#include <algorithm>

#include "support.h"

namespace tapconv::test {
namespace {

/// In lexicographic order, over the two samples that `random_coords` fills.
Cloud every_cell(const Shape& grid) {
  const int width = 1 + grid.rank();
  Cloud cloud{grid, std::vector<std::int32_t>(2 * grid.volume() * width)};
  for (std::int64_t row = 0; row < cloud.rows(); ++row) {
    std::int64_t rest = row;
    for (int axis = grid.rank() - 1; axis >= 0; rest /= grid[axis--])
      cloud.coords[row * width + 1 + axis] = rest % grid[axis];
    cloud.coords[row * width] = rest;
  }
  return cloud;
}

Values reference_sites(const Cloud& input, const Geometry& geometry) {
  const Cloud cells = every_cell(output_grid(input.grid, geometry));
  const Table table = Wiring(input, cells, geometry).reference_table();
  const std::int64_t taps = geometry.kernel.volume();
  const int width = 1 + input.grid.rank();
  Values coords;
  for (std::int64_t row = 0; row < cells.rows(); ++row) {
    if (std::count(table.begin() + row * taps, table.begin() + (row + 1) * taps, -1) == taps) continue;
    coords.insert(coords.end(), cells.coords.begin() + row * width, cells.coords.begin() + (row + 1) * width);
  }
  return coords;
}

Values reached(const Cloud& input, const Geometry& geometry, std::optional<std::int64_t> batch_size = {},
               int threads = 1) {
  const Array coords = reached_sites(with_threads(threads), input.sites(), geometry, batch_size);
  EXPECT_EQ(coords.view.dtype, DType::kInt32);
  EXPECT_EQ(coords.view.shape, (Shape{coords.view.shape[0], 1 + input.grid.rank()}));
  return values_of(coords.view);
}

TEST(OutputGrid, IsThatOfADenseLayer) {
  Geometry geometry{{3, 2, 1, 3}, {2, 2, 3, 1}, {1, 0, 2, 0}, {1, 1, 1, 2}};
  EXPECT_EQ(output_grid({41, 9, 8, 5}, geometry), (Shape{21, 4, 4, 1}));
  geometry.transposed = true;
  EXPECT_EQ(output_grid({21, 4, 4, 1}, geometry), (Shape{41, 8, 6, 5}));
}

TEST(ReachedSites, RandomGeometryInBothDirections) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 64; ++trial) {
    SCOPED_TRACE(trial);
    Wiring wiring = random_wiring(1 + trial % 4, Repeats(trial / 4 % 2), Repeats(trial / 4 % 2), random);
    EXPECT_EQ(output_grid(wiring.input.grid, wiring.geometry), wiring.output.grid);
    // Half of all cells reach nearly every output, so most trials keep only a few.
    for (Cloud* cloud : {&wiring.input, &wiring.output}) {
      if (trial >= 16) cloud->coords.resize((1 + cloud->rows() / 20) * (1 + cloud->grid.rank()));
    }
    EXPECT_EQ(reached(wiring.input, wiring.geometry), reference_sites(wiring.input, wiring.geometry));

    Wiring back = wiring.transposed();
    back.geometry.padding = Shape(std::vector<std::int64_t>(back.input.grid.rank(), 0));
    EXPECT_EQ(reached(back.input, back.geometry, 2), reference_sites(back.input, back.geometry));
  }
}

TEST(ReachedSites, ManyTilesOnAnyThreads) {
  std::mt19937 random(2);
  const Cloud cloud{{30, 30, 30}, random_coords({30, 30, 30}, 2900, Repeats::kAllowed, random)};
  for (const Geometry& geometry : {Geometry{{5, 5, 5}, {3, 3, 3}, {2, 2, 2}, {1, 1, 1}},
                                   Geometry{{1, 1, 3}, {1, 1, 2}, {0, 2, 1}, {1, 1, 1}, true}}) {
    const Values expected = reference_sites(cloud, geometry);
    for (const int threads : {1, 3}) EXPECT_EQ(reached(cloud, geometry, {}, threads), expected);
  }
}

TEST(ReachedSites, NothingMayBeReached) {
  const Geometry geometry{{1}, {2}, {0}, {1}};
  EXPECT_EQ(reached({{8}, {}}, geometry), Values{});
  EXPECT_EQ(reached({{8}, {0, 1, 1, 7}}, geometry), Values{});
  EXPECT_EQ(reached({{8}, {0, 8, 0, -2, -1, 0}}, geometry), Values{});
}

TEST(ReachedSites, CellsBeyond32Bits) {
  const Cloud corner{{65536, 65536}, {31, 65535, 65535}};
  Geometry geometry{{2, 2}, {2, 2}, {0, 0}, {1, 1}};
  EXPECT_EQ(reached(corner, geometry), (Values{31, 32767, 32767}));
  EXPECT_EQ(reached(corner, geometry, 32), (Values{31, 32767, 32767}));
  const Cloud pooled{{32768, 32768}, {31, 32767, 32767}};
  EXPECT_EQ(count_pairs({}, Wiring(corner, pooled, geometry).map()), 1);
  geometry.transposed = true;
  EXPECT_EQ(reached(pooled, geometry),
            (Values{31, 65534, 65534, 31, 65534, 65535, 31, 65535, 65534, 31, 65535, 65535}));
}

}  // namespace
}  // namespace tapconv::test
