#include "cuda/plan/plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace tapconv::detail {
namespace {

// The cost model. What it assumes of maps is here, and what it assumes of a chip is in architecture.h.

/// The share of a sum's stages that a tile does not skip. Only the GPU knows the real one.
constexpr double kTypicalDensity = 0.55;
/// With at most this many rows, tiles of features skip few taps, whatever the order of the rows.
constexpr int kMostFullRows = 1024;
/// A sparse weight gradient's parts are up to a third of a layer's peak memory, so more must be this much faster.
constexpr double kLeastGainOfSplits = 1.02;
/// With fewer waves in each launch of a chain, its blocks would wait for the slowest of the launch before.
constexpr double kLeastChainedWaves = 2;
/// With fewer results for each multiprocessor, the pointwise kernel's warpgroups have too few slabs to overlap.
constexpr std::int64_t kLeastPointwiseResults = 50000;

double loading_cycles(const Costs& costs, const Variant& variant) {
  if (variant.addressing == Addressing::kTiled) {
    return costs.tiled_line *
           (1.0 * variant.block_m / variant.cluster_across() + 1.0 * variant.block_n / variant.cluster_down());
  }
  return costs.gathered_line * variant.block_m +
         (variant.product == Product::kFeatures ? costs.weight_line : costs.gradient_line) * variant.block_n;
}

double stage_cycles(const Costs& costs, const Variant& variant, Math math) {
  const double slowdown = variant.pipeline == Pipeline::kSm90 ? 1
                          : math == Math::kFloat32            ? costs.float32_slowdown
                                                              : costs.mma_slowdown;
  const double multiplying = variant.block_m * variant.block_n / costs.results_per_cycle * slowdown;
  const double loading = loading_cycles(costs, variant);
  const bool in_step = variant.pipeline == Pipeline::kSm80 && variant.math_warpgroups > 1;
  return std::sqrt(multiplying * multiplying + loading * loading) * (in_step ? costs.lockstep_slowdown : 1);
}

/// How many tiles of `size` cover the `extents` one by one or, if there are no extents, cover `whole`.
double tiles_over(std::span<const int> extents, double whole, double size) {
  double tiles = extents.empty() ? std::ceil(whole / size) : 0;
  for (const int extent : extents) tiles += std::ceil(extent / size);
  return tiles;
}

/// A product, cut into one variant's tiles.
class Tiling {
 public:
  Tiling(const Chip& chip, const Variant& variant, const ProductShape& shape)
      : chip_(chip),
        costs_(chip.architecture->costs),
        variant_(variant),
        shape_(shape),
        blocks_(blocks_on(chip, variant)),
        stage_cycles_(stage_cycles(costs_, variant, shape.math)) {
    const bool features = shape.product == Product::kFeatures;
    const auto fan_in = static_cast<double>(shape.taps * shape.channels);
    const auto rows = static_cast<double>(std::max<std::int64_t>(shape.rows, 1));
    const double height = features ? rows : fan_in;
    const auto width = static_cast<double>(shape.width);
    tiles_ = tiles_over(shape.heights, height, variant.cluster_m()) * variant.cluster *
             std::ceil(tiles_over(shape.widths, width, variant.block_n) / variant.cluster_across()) * shape.groups;
    stages_ = (features ? fan_in : rows) * size_of(shape.math) / kLineBytes;
    result_bytes_ = 4 * (is_tiled() ? tiles_ * variant.block_m * variant.block_n : height * width * shape.groups);
  }

  /// The most splits that give each block's place on the chip this many jobs, and each job two stages.
  [[nodiscard]] int splits_for(double waves) const {
    const double splits = std::min(waves * chip_.multiprocessors * blocks_ / tiles_, stages_ / 2);
    return std::max(static_cast<int>(splits), 1);
  }

  [[nodiscard]] int fewest_splits() const { return std::max(static_cast<int>(std::ceil(stages_ / kLongestSum)), 1); }

  /// How many tiles there are for each block's place on the chip.
  [[nodiscard]] double tile_waves() const { return tiles_ / (chip_.multiprocessors * blocks_); }

  /// A cluster waits until there is room for all of it, so it suits only one wave.
  [[nodiscard]] bool clusters(int splits) const {
    return variant_.clusters_splits() && splits > 1 && splits <= kMostClusteredSplits && (splits & (splits - 1)) == 0 &&
           tile_waves() * splits <= (splits > 2 ? costs_.cluster_reach : 1);
  }

  [[nodiscard]] double job_stages(int splits) const {
    return (skips() ? kTypicalDensity : 1) * std::ceil(stages_ / splits);
  }

  [[nodiscard]] double cycles(int splits) const {
    const double jobs = tiles_ * splits / chip_.multiprocessors;
    const double resident = std::min<double>(std::ceil(jobs), blocks_);
    const double stages = job_stages(splits);
    const double busy =
        stages * stage_cycles_ * cache_slowdown(splits) + costs_.result * variant_.block_m * variant_.block_n;
    const bool by_tma = is_tiled() && variant_.pipeline == Pipeline::kSm90;
    const double job =
        busy * resident + stages * (by_tma ? costs_.tma_stage_latency : costs_.stage_latency) + costs_.job_latency;
    // Jobs of unequal length fill a second wave's gaps only in part.
    double waves = std::max(jobs / resident, 1.0);
    if (waves < 2) waves = (waves + std::ceil(waves)) / 2;
    waves = skips() ? waves + costs_.tail : std::ceil(waves);
    if (shape_.followed && jobs / resident >= costs_.even_waves) waves = jobs / resident;
    if (clusters(splits)) return job * waves + costs_.cluster_reduction_latency;
    const double latency = is_tiled() ? costs_.tiled_reduction_latency : costs_.reduction_latency;
    const double adding = splits == 1 ? 0 : latency + splits * result_bytes_ / costs_.reduction_bytes_per_cycle;
    return job * waves + adding;
  }

  [[nodiscard]] bool is_persistent(int splits) const {
    return variant_.pipeline == Pipeline::kSm90 && !clusters(splits) &&
           (!is_sparse() || job_stages(splits) <= costs_.short_job_stages);
  }

  /// Whether a sparse weight gradient packs its table, which it can only if each tile lies within one tap.
  [[nodiscard]] bool packs() const {
    return is_sparse() && shape_.product == Product::kWgrad && shape_.channels % variant_.block_m == 0 &&
           shape_.width >= costs_.narrowest_packed && shape_.taps > 1;
  }

 private:
  [[nodiscard]] bool is_sparse() const { return shape_.addressing == Addressing::kSparse; }
  [[nodiscard]] bool is_tiled() const { return shape_.addressing == Addressing::kTiled; }
  [[nodiscard]] bool skips() const {
    return is_sparse() && (shape_.product == Product::kWgrad || shape_.rows > kMostFullRows);
  }

  /// The factor by which L2 misses slow a weight gradient. The tiles of one split read the same rows, each at its own
  /// pace.
  [[nodiscard]] double cache_slowdown(int splits) const {
    if (shape_.product == Product::kFeatures || !is_sparse()) return 1;
    const double running = std::min<double>(splits, chip_.multiprocessors * blocks_ / tiles_);
    const double bytes = running * stages_ / splits * kLineBytes * static_cast<double>(shape_.channels + shape_.width);
    return 1 + 0.5 * std::min(bytes / costs_.thrashing_bytes, 1.0);
  }

  const Chip& chip_;
  const Costs& costs_;
  const Variant& variant_;
  const ProductShape& shape_;
  int blocks_;
  double stage_cycles_, tiles_, stages_, result_bytes_;
};

bool runs_on(const Variant& variant, const Chip& chip) {
  return chip.architecture->wgmma || variant.pipeline == Pipeline::kSm80;
}

int allowed_splits(int wanted, Product product, const ConvOptions& options) {
  if (options.splits > 0) return options.splits;
  const Algorithm algorithm = options.algorithm;
  if (algorithm == Algorithm::kImplicitSplitK || algorithm == Algorithm::kMaskedSplitK) return std::max(wanted, 2);
  // A weight gradient has too few tiles to fill a GPU, whatever the algorithm.
  return algorithm == Algorithm::kAuto || product == Product::kWgrad ? wanted : 1;
}

int tiles_across(const Variant& variant, const ProductShape& shape) {
  return static_cast<int>((shape.width - 1) / variant.block_n + 1);
}

bool can_run(const Variant& variant, const Chip& chip, const ProductShape& shape, const ConvOptions& options) {
  if (variant.addressing != shape.addressing || variant.product != shape.product || !variant.supports(shape.math) ||
      !runs_on(variant, chip))
    return false;
  // With fewer than two warps for each scheduler, nothing would hide a barrier or a load.
  if (variant.pipeline == Pipeline::kSm80)
    return size_of(shape.math) > 2 || blocks_on(chip, variant) * variant.math_warpgroups >= 2;
  if (variant.pipeline == Pipeline::kSm90) return true;
  const std::int64_t row_bytes = shape.channels * size_of(shape.math);
  const bool whole = allowed_splits(1, shape.product, options) == 1 && options.algorithm != Algorithm::kExplicit;
  if (!whole || shape.groups > 1) return false;
  if (variant.pipeline == Pipeline::kPointwise) {
    // Each block keeps one tile's weights, so up to a fifth of the multiprocessors may be left over.
    const bool fits =
        row_bytes <= kMostPointwiseBytes / variant.block_n && 4 * tiles_across(variant, shape) <= chip.multiprocessors;
    const bool repays =
        2 * shape.width > variant.block_n && shape.rows * shape.width >= kLeastPointwiseResults * chip.multiprocessors;
    return shape.identity && !shape.padded && fits && (repays || options.kernel == variant.name);
  }
  return shape.width <= variant.block_n && row_bytes <= kBundleBytes &&
         variant.resident_bytes(shape.taps, static_cast<int>(row_bytes)) <
             chip.shared_bytes_for(1);  // Strictly less, which leaves room for the bias.
}

/// Into how many parts to regroup a product, or zero.
int regrouped_parts(const Costs& costs, const Tiling& tiling, const ProductShape& shape, const ConvOptions& options) {
  const bool masked = options.algorithm == Algorithm::kAuto || options.algorithm == Algorithm::kMaskedSplitK;
  if (!masked || !shape.submanifold || shape.padded || shape.product != Product::kFeatures ||
      shape.rows > kMostRegroupedRows || shape.taps <= 2 * kMostPartTaps || shape.taps > 32 ||
      shape.channels * size_of(shape.math) < costs.shortest_regrouped_bytes)
    return 0;
  const int fewest = std::max((shape.taps - 1) / kMostPartTaps + 1, tiling.fewest_splits());
  if (fewest > shape.taps) return 0;
  if (options.splits > 0) return options.splits >= fewest && options.splits <= shape.taps ? options.splits : 0;
  return tiling.tile_waves() >= costs.least_regrouped_waves ? std::max(tiling.splits_for(costs.regrouped_waves), fewest)
                                                            : 0;
}

/// Chooses the splits for one variant.
Plan plan_variant(const Chip& chip, int index, const ProductShape& shape, const ConvOptions& options) {
  const Tiling tiling(chip, kVariants[index], shape);
  int best = 1;
  double least = std::numeric_limits<double>::infinity();
  const bool is_sparse_wgrad = shape.addressing == Addressing::kSparse && shape.product == Product::kWgrad;
  const double least_gain = is_sparse_wgrad ? kLeastGainOfSplits : 1;
  const auto consider = [&](int splits) {
    if (const double cycles = tiling.cycles(splits); cycles * least_gain < least) least = cycles, best = splits;
  };
  const int fewest = options.splits > 0 ? 1 : tiling.fewest_splits();
  int tried = 0;
  for (const double waves : {0.0, 0.5, 1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0, 16.0, 32.0}) {
    const int splits = std::max(allowed_splits(tiling.splits_for(waves), shape.product, options), fewest);
    if (std::exchange(tried, splits) != splits) consider(splits);
  }
  for (int splits = 2; splits <= kMostClusteredSplits; splits *= 2) {
    if (splits >= fewest && tiling.clusters(splits) && allowed_splits(splits, shape.product, options) == splits)
      consider(splits);
  }
  return {.variant = index,
          .splits = best,
          .persistent = tiling.is_persistent(best),
          .packed = tiling.packs(),
          .clustered = tiling.clusters(best),
          .cycles = least};
}

/// One plan serves all frames of a padded product, so its tile should suit one with far fewer rows too.
double small_frame_cycles(const Chip& chip, const Plan& plan, ProductShape shape) {
  shape.rows /= 4;
  return Tiling(chip, kVariants[plan.variant], shape).cycles(plan.splits);
}

}  // namespace

int blocks_on(const Chip& chip, const Variant& variant) {
  const int bytes = variant.stages * (variant.block_m + variant.block_n) * kLineBytes;
  int blocks = variant.blocks;
  while (blocks > 1 && chip.shared_bytes_for(blocks) < bytes) --blocks;
  return blocks;
}

Plan plan_product(const Chip& chip, const ProductShape& shape, const ConvOptions& options) {
  const auto usable = [&](const Variant& variant) { return can_run(variant, chip, shape, options); };
  const auto named = [&](const Variant& variant) {
    return usable(variant) && variant.name.starts_with(options.kernel);
  };
  const bool any_named = !options.kernel.empty() && std::ranges::any_of(kVariants, named);

  Plan best;
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < std::ssize(kVariants); ++index) {
    const Variant& variant = kVariants[index];
    if (any_named ? !named(variant) : !usable(variant)) continue;
    // The variants that keep their weights come first in the table, narrowest first, and beat the others.
    if (variant.pipeline == Pipeline::kResident) return {index, 1, true};
    if (variant.pipeline == Pipeline::kPointwise)
      return {.variant = index, .persistent = true, .tiles_across = tiles_across(variant, shape)};
    const Plan plan = plan_variant(chip, index, shape, options);
    const double cycles = plan.cycles + (shape.padded ? small_frame_cycles(chip, plan, shape) : 0);
    if (cycles < least) least = cycles, best = plan;
  }
  const Tiling tiling(chip, kVariants[best.variant], shape);
  const int parts = regrouped_parts(chip.architecture->costs, tiling, shape, options);
  if (parts == 0) return best;
  const Variant& variant = kVariants[best.variant];
  const bool chained = variant.chains(shape.math) && shape.width % variant.block_n == 0 &&
                       (options.splits > 0 || tiling.tile_waves() >= kLeastChainedWaves);
  return {
      .variant = best.variant, .splits = parts, .regrouped = true, .chained = chained, .cycles = tiling.cycles(parts)};
}

std::vector<std::string> variant_names(const Chip& chip) {
  std::vector<std::string> names;
  for (const Variant& variant : kVariants) {
    if (runs_on(variant, chip) && std::ranges::find(names, variant.name) == names.end())
      names.emplace_back(variant.name);
  }
  return names;
}

}  // namespace tapconv::detail
