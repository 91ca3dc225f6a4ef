// Voxelising on the CPU.

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>

#include "support.h"

namespace tapconv::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Voxels run(const Values& points, std::int64_t columns, const Xyz& size, const std::optional<Bounds>& bounds = {},
           const Context& context = {}) {
  return voxelize(context, Tensor(DType::kFloat32, {std::ssize(points) / columns, columns}, points).view(), size,
                  bounds);
}

TEST(Voxelize, SortsVoxelsAndAveragesTheirPoints) {
  const Voxels voxels = run({3, 0, 1, 10, -1, 2, 1, 20, 3.5, 1, 1, 40, -1, 0, 1.5, kNan}, 4, {1, 2, 0.5});
  EXPECT_EQ(voxels.grid, (Shape{5, 2, 2}));
  EXPECT_EQ(voxels.origin, (Xyz{-1, 0, 1}));
  EXPECT_EQ(values_of(voxels.coords.view), (Values{0, 0, 0, 1, 0, 0, 1, 0, 0, 4, 0, 0}));
  EXPECT_TRUE(all_equal(values_of(voxels.features.view), {-1, 0, 1.5, 0, -1, 2, 1, 20, 3.25, 0.5, 1, 25}));
  EXPECT_EQ(values_of(voxels.point_rows.view), (Values{2, 1, 2, 0}));
}

TEST(Voxelize, DropsPointsWithoutAFinitePosition) {
  const Voxels voxels = run({kNan, 50, 0, 0, 0, 0, 90, -kInfinity, 0, 0, 0, kInfinity}, 3, {1, 1, 1});
  EXPECT_EQ(voxels.grid, (Shape{1, 1, 1}));
  EXPECT_EQ(values_of(voxels.point_rows.view), (Values{-1, 0, -1, -1}));
}

TEST(Voxelize, WithoutUsablePointsThereAreNoRows) {
  for (const Values& points : {Values{}, Values{kNan, 0, 0, 0}}) {
    const Voxels voxels = run(points, 4, {1, 1, 1});
    EXPECT_EQ(voxels.coords.view.shape, (Shape{0, 4}));
    EXPECT_EQ(voxels.features.view.shape, (Shape{0, 4}));
    EXPECT_EQ(values_of(voxels.point_rows.view), Values(points.size() / 4, -1));
    EXPECT_EQ(check_sites({}, {voxels.coords.view, voxels.grid}), 0);
  }
}

TEST(Voxelize, BoundsIncludeTheLowerFaceOnly) {
  const Voxels voxels =
      run({0, 0, 0, 4, 0, 0, 3.5, 2.25, 0, 0, 2.5, 0, 0, 0, -0.5}, 3, {1, 1, 1}, Bounds{{0, 0, 0}, {4, 2.5, 0.25}});
  EXPECT_EQ(voxels.grid, (Shape{4, 3, 1}));
  EXPECT_EQ(values_of(voxels.point_rows.view), (Values{0, -1, 1, -1, -1}));
}

TEST(Voxelize, AveragesTheFiniteValuesOfEachColumn) {
  const Voxels voxels = run({0, 0, 0, 1, kNan, 0, 0, 0, kInfinity, -kInfinity, 0, 0, 0, 4, kNan}, 5, {1, 1, 1});
  EXPECT_EQ(values_of(voxels.features.view), (Values{0, 0, 0, 2.5, 0}));
}

TEST(Voxelize, ComparesBoundsInThePointsPrecision) {
  // As float32, both -39.68 and 0.7 round down.
  const Voxels voxels = run({-39.68, 0, 0, 0.7, 0, 0}, 3, {1, 1, 1}, Bounds{{-39.68, 0, 0}, {0.7, 1, 1}});
  EXPECT_EQ(values_of(voxels.coords.view), (Values{0, 0, 0, 0}));
  EXPECT_EQ(values_of(voxels.point_rows.view), (Values{0, -1}));
}

TEST(Voxelize, DoesNotRoundFloat64Points) {
  const Values points{5e6 + 0.01, 0, 0, 5e6 + 0.12, 0, 0};
  const Voxels voxels = voxelize({}, Tensor(DType::kFloat64, {2, 3}, points).view(), {0.1, 1, 1});
  EXPECT_EQ(values_of(voxels.coords.view), (Values{0, 0, 0, 0, 0, 1, 0, 0}));
  EXPECT_EQ(values_of(voxels.features.view), points);
}

TEST(Voxelize, RoundingErrorAddsNoVoxel) {
  EXPECT_EQ(run({}, 3, {0.05, 0.05, 0.1}, Bounds{{0, -40, -3}, {70.4, 40, 1}}).grid, (Shape{1408, 1600, 40}));
  EXPECT_EQ(run({}, 3, {0.16F, 0.16F, 4}, Bounds{{0, -39.68F, -3}, {69.12F, 39.68F, 1}}).grid, (Shape{432, 496, 1}));
  const Voxels sliver = run({4, 0, 0}, 3, {1, 1, 1}, Bounds{{0, 0, 0}, {4.000001, 1, 1}});
  EXPECT_EQ(values_of(sliver.coords.view), (Values{0, 3, 0, 0}));
}

TEST(Voxelize, MatchesADictionaryOnAnyNumberOfThreads) {
  constexpr int kPoints = 60000;
  constexpr int kColumns = 5;
  std::mt19937 random(1);
  const Values points =
      Tensor(DType::kFloat32, {kPoints, kColumns}, uniform_reals(std::int64_t{kPoints} * kColumns, random)).values();
  const Xyz size{0.03, 0.07, 0.11};
  const Bounds bounds{{-0.9, -1, -2}, {1, 0.8, 2}};

  std::map<std::array<double, 3>, std::vector<std::size_t>> members;
  for (std::size_t point = 0; point < kPoints; ++point) {
    const double* position = &points[point * kColumns];
    if (position[0] < bounds.lower[0] || position[1] >= bounds.upper[1]) continue;
    std::array<double, 3> voxel{};
    for (int axis = 0; axis < 3; ++axis) voxel[axis] = std::floor((position[axis] - bounds.lower[axis]) / size[axis]);
    members[voxel].push_back(point);
  }
  Values coords;
  Values features;
  Values point_rows(kPoints, -1);
  double row = 0;
  for (const auto& [voxel, list] : members) {
    coords.insert(coords.end(), {0, voxel[0], voxel[1], voxel[2]});
    for (int column = 0; column < kColumns; ++column) {
      double sum = 0;
      for (const std::size_t point : list) sum += points[point * kColumns + column];
      features.push_back(static_cast<float>(sum / static_cast<double>(list.size())));
    }
    for (const std::size_t point : list) point_rows[point] = row;
    ++row;
  }

  for (const int threads : {1, 3}) {
    const Voxels voxels = run(points, kColumns, size, bounds, with_threads(threads));
    EXPECT_TRUE(all_equal(values_of(voxels.coords.view), coords));
    EXPECT_TRUE(all_equal(values_of(voxels.features.view), features));
    EXPECT_TRUE(all_equal(values_of(voxels.point_rows.view), point_rows));
  }
}

TEST(Voxelize, RefusesBadArguments) {
  const Values origin{0, 0, 0};
  EXPECT_TRUE(refuses(
      [] {
        voxelize({}, Tensor(DType::kFloat16, {1, 3}).view(), {1, 1, 1});
      },
      "must be float32 or float64, not float16"));
  EXPECT_TRUE(refuses([] { run({0, 0}, 2, {1, 1, 1}); }, "x y z first, not 2"));
  EXPECT_TRUE(refuses([&] { run(origin, 3, {1, 0, 1}); }, "positive and finite, not 0 along y"));
  EXPECT_TRUE(refuses([&] { run(origin, 3, {1, 1, kNan}); }, "positive and finite"));
  EXPECT_TRUE(refuses([&] { run(origin, 3, {1, 1, 1}, Bounds{{0, 0, 2}, {1, 1, 2}}); }, "not 2 to 2 along z"));
  EXPECT_TRUE(refuses(
      [&] {
        run(origin, 3, {1, 1, 1}, Bounds{{0, 0, 0}, {kInfinity, 1, 1}});
      },
      "bounds must be finite"));
  EXPECT_TRUE(refuses([&] { run(origin, 3, {1, 1, 1}, Bounds{{-1e308, 0, 0}, {1e308, 1, 1}}); }, "cells along x"));
  EXPECT_TRUE(refuses([] { run({0, 0, 0, 0, 1e30, 0}, 3, {1, 1, 1}); }, "1e+30 cells along y"));
  EXPECT_TRUE(refuses([] { run({0, 0, 0, 1e7, 1e7, 1e7}, 3, {1, 1, 1}); }, "more cells than the limit"));
}

}  // namespace
}  // namespace tapconv::test
