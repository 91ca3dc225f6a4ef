// What must hold of the GPU's plans and row orders, whatever the cost model's numbers and the table of variants.

#include "cuda/plan/plan.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <tuple>
#include <utility>

#include "cuda/plan/describe.h"
#include "cuda/plan/row_order.h"
#include "support.h"

namespace tapconv::test {
namespace {

using namespace detail;

constexpr Chip kH100{.multiprocessors = 132, .architecture = &kHopper, .shared_bytes = 228 * 1024};
constexpr Chip kRtx3060{.multiprocessors = 28, .architecture = &kAmpere, .shared_bytes = 100 * 1024};

/// The warps of an `sm80` variant that share a multiprocessor. A weight gradient's stage has whole panels of 64
/// columns.
int warps_on(const Chip& chip, const Variant& variant) {
  const int columns = variant.product == Product::kWgrad ? round_up(variant.block_n, 64) : variant.block_n;
  const int block_bytes = variant.stages * (variant.block_m + columns) * kLineBytes + 1024;
  return std::min(chip.shared_bytes / block_bytes, variant.blocks) * variant.math_warpgroups * 4;
}

bool is_usable(const Variant& variant, const Chip& chip, const ProductShape& shape) {
  const bool narrow = shape.channels * size_of(shape.math) <= kBundleBytes && shape.width <= variant.block_n &&
                      shape.taps * shape.channels * size_of(shape.math) * variant.block_n < chip.shared_bytes;
  const bool few_warps = variant.pipeline == Pipeline::kSm80 && size_of(shape.math) == 2 && warps_on(chip, variant) < 8;
  return !few_warps && variant.addressing == shape.addressing && variant.product == shape.product &&
         variant.supports(shape.math) && (chip.architecture->wgmma || variant.pipeline == Pipeline::kSm80) &&
         (narrow || variant.pipeline != Pipeline::kResident) &&
         (shape.identity || variant.pipeline != Pipeline::kPointwise);
}

struct Size {
  std::int64_t rows;
  int taps;
  std::int64_t channels, width;
};

/// Calls `body(chip, shape)` for each chip, product and math at this size.
template <class Body>
void for_each_product(const Size& size, const Body& body) {
  for (const Chip& chip : {kH100, kRtx3060}) {
    for (const Product product : {Product::kFeatures, Product::kWgrad}) {
      for (const Math math : {Math::kFloat16, Math::kBFloat16, Math::kTf32, Math::kFloat32, Math::kFloat64}) {
        SCOPED_TRACE(testing::Message() << chip.architecture->name << ", product " << int(product) << ", math "
                                        << int(math) << ", rows " << size.rows);
        body(chip, ProductShape{.product = product,
                                .math = math,
                                .rows = size.rows,
                                .taps = size.taps,
                                .channels = size.channels,
                                .width = size.width});
      }
    }
  }
}

template <class Body>
void for_each_product(const Body& body) {
  for (const Size& size :
       {Size{1, 1, 8, 1}, Size{300, 27, 512, 512}, Size{20000, 8, 64, 96}, Size{2000000, 125, 16, 33},
        Size{kMaxRows, kMaxTaps, kMaxFanIn / kMaxTaps, kMaxFanIn / kMaxTaps}}) {
    for_each_product(size, body);
  }
}

TEST(Plan, IsUsableForItsChipProductAndMath) {
  for_each_product([](const Chip& chip, const ProductShape& shape) {
    const Plan plan = plan_product(chip, shape, {});
    EXPECT_TRUE(is_usable(kVariants.at(plan.variant), chip, shape));
    EXPECT_GE(plan.splits, 1);
  });
}

TEST(Plan, HonoursANameWhereItIsUsable) {
  for_each_product([](const Chip& chip, const ProductShape& shape) {
    for (const Variant& wanted : kVariants) {
      const Variant& chosen = kVariants.at(plan_product(chip, shape, {.kernel = wanted.name}).variant);
      EXPECT_TRUE(is_usable(chosen, chip, shape)) << wanted.name;
      EXPECT_TRUE(chosen.name == wanted.name || !is_usable(wanted, chip, shape)) << wanted.name;
    }
    EXPECT_EQ(kVariants.at(plan_product(chip, shape, {.kernel = "sm80"}).variant).pipeline, Pipeline::kSm80);
  });
}

double stages_of(const ProductShape& shape) {
  const std::int64_t terms = shape.product == Product::kWgrad ? shape.rows : shape.taps * shape.channels;
  return static_cast<double>(terms) * size_of(shape.math) / kLineBytes;
}

TEST(Plan, SplitsEverySumThatIsLongEnoughToShrink) {
  for_each_product([](const Chip& chip, const ProductShape& shape) {
    for (const Algorithm algorithm : {Algorithm::kAuto, Algorithm::kImplicit, Algorithm::kMaskedSplitK}) {
      EXPECT_LE(stages_of(shape) / plan_product(chip, shape, {.algorithm = algorithm}).splits, kLongestSum);
    }
  });
}

TEST(Plan, HonoursSplits) {
  for_each_product([](const Chip& chip, const ProductShape& shape) {
    for (const int splits : {1, 2, 7}) EXPECT_EQ(plan_product(chip, shape, {.splits = splits}).splits, splits);
  });
}

TEST(Plan, SplitsAsTheAlgorithmSays) {
  for_each_product([](const Chip& chip, const ProductShape& shape) {
    for (const Algorithm algorithm : {Algorithm::kImplicitSplitK, Algorithm::kMaskedSplitK}) {
      EXPECT_GE(plan_product(chip, shape, {.algorithm = algorithm}).splits, 2);
    }
    // A weight gradient has too few tiles to go without splits under any algorithm.
    if (shape.product == Product::kWgrad || stages_of(shape) > kLongestSum) return;
    for (const Algorithm algorithm : {Algorithm::kImplicit, Algorithm::kMasked, Algorithm::kExplicit}) {
      EXPECT_EQ(plan_product(chip, shape, {.algorithm = algorithm}).splits, 1);
    }
  });
}

TEST(Plan, SplitsFeaturesOfFewRowsAndWeightsOfMany) {
  for_each_product({64, 27, 1024, 64}, [](const Chip& chip, const ProductShape& shape) {
    EXPECT_EQ(plan_product(chip, shape, {}).splits > 1, shape.product == Product::kFeatures);
  });
  for_each_product({2000000, 27, 32, 32}, [](const Chip& chip, const ProductShape& shape) {
    EXPECT_EQ(plan_product(chip, shape, {}).splits > 1, shape.product == Product::kWgrad);
  });
}

TEST(Plan, KeepsWeightsResidentOnlyWhereTheyFit) {
  const auto name = [](int taps, int channels, int width, int groups = 1) {
    const ProductShape shape{.rows = 100000, .taps = taps, .channels = channels, .width = width, .groups = groups};
    return kVariants.at(plan_product(kH100, shape, {}).variant).name;
  };
  EXPECT_EQ(name(27, 16, 16), "sm90/resident16");
  EXPECT_EQ(name(27, 32, 33), "sm90/resident64");
  EXPECT_EQ(name(343, 8, 32), "sm90/resident32");
  for (const std::string_view other : {name(27, 40, 16), name(27, 16, 65), name(125, 32, 32), name(27, 16, 16, 2)}) {
    EXPECT_FALSE(other.starts_with("sm90/resident")) << other;
  }
}

TEST(Plan, TakesThePointwiseKernelOnlyForLargeLayersWhoseWeightsFit) {
  const ProductShape large{.rows = 100000, .taps = 1, .channels = 512, .width = 1000, .identity = true};
  const auto takes = [](const ProductShape& shape, const ConvOptions& options = {}, const Chip& chip = kH100) {
    return kVariants.at(plan_product(chip, shape, options).variant).name == "sm90/pointwise";
  };
  const auto with = [&]<class T>(T ProductShape::*field, std::type_identity_t<T> value) {
    ProductShape shape = large;
    shape.*field = value;
    return shape;
  };
  EXPECT_TRUE(takes(large));
  EXPECT_EQ(plan_product(kH100, large, {}).tiles_across, 8);
  EXPECT_FALSE(takes(large, {}, kRtx3060));
  EXPECT_FALSE(takes(large, {.splits = 2}));
  EXPECT_FALSE(takes(with(&ProductShape::rows, 1000)));
  EXPECT_FALSE(takes({.rows = 1000000, .taps = 1, .channels = 512, .width = 64, .identity = true}));
  const ConvOptions forced{.kernel = "sm90/pointwise"};
  EXPECT_TRUE(takes(with(&ProductShape::rows, 1000), forced));
  for (const ProductShape& shape :
       {with(&ProductShape::identity, false), with(&ProductShape::padded, true), with(&ProductShape::groups, 2),
        with(&ProductShape::channels, 520), with(&ProductShape::width, 8192), with(&ProductShape::math, Math::kTf32)}) {
    EXPECT_FALSE(takes(shape, forced)) << describe(shape);
  }
}

TEST(Plan, PacksPairsOnlyForTilesWithinOneTap) {
  for (const int channels : {128, 192, 256, 320, 1024}) {
    for_each_product({20000, 27, channels, 512}, [](const Chip& chip, const ProductShape& shape) {
      const Plan plan = plan_product(chip, shape, {});
      EXPECT_EQ(plan.packed,
                shape.product == Product::kWgrad && shape.channels % kVariants.at(plan.variant).block_m == 0);
    });
  }
}

TEST(Plan, ClustersOnlyOneWaveOfFewSplits) {
  int clustered = 0;
  for (const int rows : {1, 900, 4000, 100000}) {
    for (const int splits : {0, 1, 2, 3, 8, 16}) {
      for_each_product({rows, 27, 256, 256}, [&](const Chip& chip, const ProductShape& shape) {
        const Plan plan = plan_product(chip, shape, {.splits = splits});
        if (!plan.clustered) return;
        ++clustered;
        const Variant& variant = kVariants.at(plan.variant);
        EXPECT_TRUE(variant.clusters_splits() && !plan.persistent);
        EXPECT_TRUE(plan.splits == 2 || plan.splits == 4 || plan.splits == 8);
        EXPECT_LE(rows / variant.block_m * plan.splits, chip.multiprocessors * variant.blocks);
      });
    }
  }
  EXPECT_GT(clustered, 0);
}

TEST(Plan, RegroupsOnlyWhatTheKernelsCan) {
  int regrouped = 0;
  for (const int taps : {1, 9, 25, 27, 33, 125}) {
    for (const int splits : {0, 1, 2, 3, 9, 40}) {
      for_each_product({15000, taps, 1024, 1024}, [&](const Chip& chip, ProductShape shape) {
        EXPECT_FALSE(plan_product(chip, shape, {.splits = splits}).regrouped);
        shape.submanifold = true;
        for (const Algorithm algorithm : {Algorithm::kImplicitSplitK, Algorithm::kMasked, Algorithm::kExplicit}) {
          EXPECT_FALSE(plan_product(chip, shape, {.algorithm = algorithm, .splits = splits}).regrouped);
        }
        const Plan plan = plan_product(chip, shape, {.splits = splits});
        EXPECT_TRUE(splits == 0 || plan.splits == splits);
        EXPECT_TRUE(!plan.chained || (plan.regrouped && kVariants[plan.variant].chains(shape.math)));
        if (!plan.regrouped) return;
        ++regrouped;
        EXPECT_EQ(shape.product, Product::kFeatures);
        EXPECT_TRUE(taps <= 32 && plan.splits <= taps && plan.splits * kMostPartTaps >= taps);
      });
    }
  }
  EXPECT_GT(regrouped, 0);
}

TEST(Plan, SparesWeightGradientsThePartsThatGainLittle) {
  const ProductShape shape{
      .product = Product::kWgrad, .rows = 64256, .taps = 27, .channels = 512, .width = 512, .followed = true};
  const Plan plan = plan_product(kH100, shape, {});
  const Plan more = plan_product(kH100, shape, {.splits = plan.splits + 1});
  EXPECT_LT(more.cycles, plan.cycles);
  EXPECT_GT(more.cycles * 1.02, plan.cycles);
}

TEST(Plan, ChainsOnlyWholeTiles) {
  for (const int width : {1000, 1024}) {
    const ProductShape shape{.rows = 15000, .taps = 27, .channels = 1024, .width = width, .submanifold = true};
    EXPECT_EQ(plan_product(kH100, shape, {}).chained, width == 1024);
  }
}

TEST(Plan, RegroupsWideLayersOnFewRows) {
  const auto regroups = [](std::int64_t rows, int channels) {
    const ProductShape shape{.rows = rows, .taps = 27, .channels = channels, .width = channels, .submanifold = true};
    return plan_product(kH100, shape, {}).regrouped;
  };
  EXPECT_TRUE(regroups(10000, 1024));
  EXPECT_FALSE(regroups(10000, 64));
  EXPECT_FALSE(regroups(1000000, 1024));
}

TEST(Plan, CountsOnlyTheBlocksWhoseStagesFitTheChip) {
  for (const Variant& variant : kVariants) {
    EXPECT_EQ(blocks_on(kH100, variant), variant.blocks) << variant.name;
    if (variant.name == "sm80/128x128") {
      EXPECT_EQ(blocks_on(kRtx3060, variant), 1);
    }
  }
}

TEST(Plan, KeepsEightWarpsOnAChipWith100KB) {
  for (const Addressing addressing : {Addressing::kSparse, Addressing::kDense, Addressing::kTiled}) {
    for (const std::int64_t rows : {100, 10000, 1000000}) {
      for (const std::int64_t width : {8, 32, 64, 96, 128, 256, 1024}) {
        for_each_product({rows, 27, width, width}, [&](const Chip& /*chip*/, ProductShape shape) {
          if (size_of(shape.math) > 2 || (addressing == Addressing::kTiled && shape.product == Product::kWgrad)) return;
          shape.addressing = addressing;
          const Variant& variant = kVariants.at(plan_product(kRtx3060, shape, {}).variant);
          EXPECT_EQ(variant.addressing, addressing);
          EXPECT_GE(warps_on(kRtx3060, variant), 8) << variant.name;
        });
      }
    }
  }
}

TEST(Plan, ClustersTiledProductsOnlyWhereTheirPiecesFillTheCluster) {
  const auto chosen = [](const std::vector<int>& widths) {
    const std::array heights{16384};
    const ProductShape shape{
        .addressing = Addressing::kTiled, .taps = 1, .channels = 8192, .heights = heights, .widths = widths};
    return kVariants.at(plan_product(kH100, shape, {}).variant);
  };
  EXPECT_EQ(chosen({1024, 1024, 1024}).cluster_down(), 2);
  EXPECT_EQ(chosen({1536, 128, 128}).cluster_across(), 2);
  EXPECT_EQ(chosen({128}).cluster_across(), 1);
}

TEST(Plan, GivesAPaddedProductTilesThatSuitSmallerFramesToo) {
  ProductShape shape{.rows = 21500, .taps = 27, .channels = 128, .width = 128};
  const Variant& exact = kVariants.at(plan_product(kH100, shape, {}).variant);
  shape.padded = true;
  const Variant& padded = kVariants.at(plan_product(kH100, shape, {}).variant);
  EXPECT_LT(padded.block_m * padded.block_n, exact.block_m * exact.block_n);
}

TEST(Architecture, OnlyHopperRunsWgmmaAndPdlAndIsFitted) {
  for (const auto& [major, minor, name] : {std::tuple{8, 0, "ampere"},
                                           {8, 6, "ampere"},
                                           {8, 9, "ada"},
                                           {9, 0, "hopper"},
                                           {10, 0, "blackwell"},
                                           {12, 0, "blackwell"}}) {
    const Architecture& architecture = architecture_of(major, minor);
    EXPECT_EQ(architecture.name, name);
    for (const bool trait : {architecture.wgmma, architecture.pdl, architecture.fitted})
      EXPECT_EQ(trait, major == 9) << name;
  }
}

TEST(Plan, FollowsItsArchitecturesCosts) {
  const ProductShape shape{.rows = 64, .taps = 27, .channels = 1024, .width = 64};
  Architecture slow = kAmpere;
  slow.costs.reduction_latency = 1e9;
  Chip chip = kRtx3060;
  const Plan usual = plan_product(chip, shape, {});
  chip.architecture = &slow;
  const Plan whole = plan_product(chip, shape, {});
  EXPECT_GT(usual.splits, 1);
  EXPECT_EQ(whole.splits, 1);
  EXPECT_GT(usual.cycles, 0);
  EXPECT_GT(whole.cycles, usual.cycles);
}

TEST(Describe, GivesTheShapeKernelFlagsAndCycles) {
  ProductShape shape{.rows = 900, .taps = 27, .channels = 64, .width = 96, .groups = 2};
  Plan plan = plan_product(kH100, shape, {.kernel = "sm80/128x64"});
  plan = {.variant = plan.variant, .splits = 4, .clustered = true, .cycles = 12345.6};
  EXPECT_EQ(describe(kH100, shape, plan),
            "sparse features float16 rows=900 taps=27 channels=64 width=96 groups=2: sm80/128x64 splits=4 clustered "
            "cycles=12346");
  plan = {.variant = plan.variant, .persistent = true, .packed = true, .regrouped = true, .cycles = 7};
  EXPECT_TRUE(describe(kRtx3060, shape, plan)
                  .ends_with(": sm80/128x64 splits=1 persistent packed regrouped cycles=7 (not fitted to ampere)"));
  shape = {.rows = 900, .taps = 27, .channels = 16, .width = 16};
  EXPECT_TRUE(describe(kH100, shape, plan_product(kH100, shape, {}))
                  .ends_with(": sm90/resident16 splits=1 persistent cycles=unknown"));
}

TEST(Describe, CoversTiledProductsAndDirectKernels) {
  const std::array heights{100, 28};
  const std::array widths{7};
  EXPECT_EQ(describe({.addressing = Addressing::kTiled,
                      .math = Math::kTf32,
                      .channels = 50,
                      .groups = 3,
                      .heights = heights,
                      .widths = widths}),
            "tiled tf32 m=128 n=7 k=50 samples=3");
  const ProductShape shape{Addressing::kDense, Product::kWgrad, Math::kFloat64, 3136, 9, 1, 1, 32};
  EXPECT_EQ(describe(shape, "direct/8x4", 5),
            "dense wgrad float64 rows=3136 taps=9 channels=1 width=1 groups=32: direct/8x4 splits=5 cycles=unknown");
}

TEST(VariantNames, AreThoseThatTheChipRunsEachOnce) {
  for (const Chip& chip : {kH100, kRtx3060}) {
    const std::vector<std::string> names = variant_names(chip);
    for (const Variant& variant : kVariants) {
      EXPECT_EQ(std::ranges::count(names, variant.name),
                chip.architecture->wgmma || variant.pipeline == Pipeline::kSm80 ? 1 : 0);
    }
  }
}

constexpr std::array kKernels{Axes{1, 1, 1, 1}, Axes{1, 1, 1, 3}, Axes{1, 2, 2, 2}, Axes{1, 3, 3, 3},
                              Axes{1, 1, 4, 7}, Axes{1, 5, 5, 5}, Axes{3, 3, 3, 3}, Axes{1, 32, 32, 32}};
constexpr int kGranule = 256;
constexpr Grid kGrid{.dimensions = 3};

TEST(RowOrder, RepaysItselfSoonerForWiderLayers) {
  EXPECT_EQ(fewest_ordered_rows(27, 16), kMaxRows);
  EXPECT_LT(fewest_ordered_rows(27, 1 << 14), kMaxRows);
  EXPECT_LT(fewest_ordered_rows(27, 1 << 20), fewest_ordered_rows(27, 1 << 14));
}

TEST(RowOrder, NeverRepaysANarrowLayerWithALargeKernel) {
  for (const int taps : {49, 125, 343, 32768}) {
    EXPECT_EQ(fewest_ordered_rows(taps, 512), kMaxRows);
    EXPECT_LT(fewest_ordered_rows(taps, 1 << 14), kMaxRows);
  }
}

TEST(RowOrder, GivesEachRunOfTapsItsOwnBit) {
  for (const Axes& size : kKernels) {
    const Stencil stencil{.size = size};
    const RowOrder order(stencil, kGrid, 1000, kGranule, false);
    std::set<std::uint32_t> seen;
    for (int tap = 0; tap < stencil.taps(); tap += order.taps_per_bit.value) {
      EXPECT_TRUE(std::has_single_bit(order.bit_of(tap)));
      EXPECT_TRUE(seen.insert(order.bit_of(tap)).second);
    }
  }
}

TEST(RowOrder, TheCentreHasTheLowestBit) {
  const RowOrder order({.size = {1, 3, 3, 3}}, kGrid, 1000, kGranule, false);
  for (int tap = 0; tap < 27; ++tap) EXPECT_LE(order.bit_of(13), order.bit_of(tap));
}

TEST(RowOrder, ATapThatEveryRowHasTakesNoBit) {
  const RowOrder order({.size = {1, 3, 3, 3}}, kGrid, 1000, kGranule, false, 13);
  EXPECT_EQ(order.rank_bits, 26);
  for (int tap = 0; tap < 27; ++tap) EXPECT_EQ(std::popcount(order.bit_of(tap)), tap == 13 ? 0 : 1);
}

TEST(RowOrder, WindowsDoNotGrowWithTheRows) {
  for (const std::int64_t rows : {std::int64_t{2000000}, std::int64_t{20000000}, kMaxRows}) {
    const RowOrder order({.size = {1, 3, 3, 3}}, kGrid, rows, kGranule, false, 13);
    EXPECT_LT(order.window_rows.value, 150000);
    EXPECT_EQ(order.lost_bits > 0, rows > 2000000);
  }
}

TEST(RowOrder, KeysFitTheirBitsAndKeepWindowsAndMasks) {
  std::mt19937 random(1);
  for (const Axes& size : kKernels) {
    for (const std::int64_t rows : {std::int64_t{1}, std::int64_t{1000}, std::int64_t{3000001}, kMaxRows}) {
      const Stencil stencil{.size = size};
      for (const auto& [channelwise, own_tap] : {std::pair{false, -1}, {false, stencil.taps() / 2}, {true, -1}}) {
        const RowOrder order(stencil, kGrid, rows, kGranule, channelwise, own_tap);
        EXPECT_LE(order.key_bits, 31);
        EXPECT_EQ(order.window_rows.value % kGranule, 0);
        for (int trial = 0; trial < 20; ++trial) {
          const int row = static_cast<int>(trial == 0 ? rows - 1 : random() % rows);
          const Site site{.position = {0, trial, 7 * trial, 1000 * trial}, .sample = trial};
          std::uint32_t mask = 0;
          for (int i = 0; i < 3 * trial; ++i) mask |= order.bit_of(static_cast<int>(random() % stencil.taps()));
          const std::uint32_t key = order.key(row, site, mask);
          EXPECT_EQ(key >> order.key_bits, 0);
          EXPECT_EQ(key >> order.rank_bits, row / order.window_rows.value);
          const std::uint32_t kept = mask >> order.lost_bits;
          EXPECT_TRUE(channelwise || order.mask_of(key) == kept);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tapconv::test
