#include "core/plan.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>

#include "core/geometry.h"

namespace tapconv::detail {
namespace {

bool runs_on(const Variant& variant, const Chip& chip) { return chip.hopper || variant.pipeline == Pipeline::kSm80; }

/// Cycles that a multiprocessor spends on one stage: the slower of multiplying and loading it.
double stage_cycles(const Variant& variant, Math math) {
  double multiply = variant.height * variant.width / 32.0;
  if (variant.pipeline == Pipeline::kSm80) multiply *= 2;
  if (math == Math::kFloat32) multiply *= 3;
  const double load = (variant.height + variant.width) * 3.5;
  return std::max(multiply, load) * (variant.pipeline == Pipeline::kSm80 ? 1.3 : 1);
}

struct Work {
  double tiles, stages, result_bytes;
};

Work work_of(const Variant& variant, const ProductShape& shape) {
  const int depth = kLineBytes / size_of(shape.math);
  const std::int64_t fan_in = shape.taps * shape.channels;
  const bool features = shape.product == Product::kFeatures;
  const std::int64_t height = features ? shape.rows : fan_in;
  const auto tiles =
      ceil_div<std::int64_t>(height, variant.height) * ceil_div<std::int64_t>(shape.width, variant.width);
  return {double(tiles), std::ceil(0.65 * double(features ? fan_in : shape.rows) / depth), 4.0 * height * shape.width};
}

double cycles(const Chip& chip, const Variant& variant, const ProductShape& shape, int splits) {
  const Work work = work_of(variant, shape);
  const double job = work.stages / splits * stage_cycles(variant, shape.math) + 3000.0 / variant.blocks;
  const double jobs = work.tiles * splits / chip.multiprocessors;
  const double adding = splits == 1 ? 0 : 5000 + splits * work.result_bytes / 800;
  return job * (std::max(jobs, 1.0) + 0.4) + adding;
}

}  // namespace

Plan plan_product(const Chip& chip, const ProductShape& shape, const ConvOptions& options) {
  const auto usable = [&](const Variant& variant) {
    return variant.product == shape.product && variant.supports(shape.math) && runs_on(variant, chip);
  };
  const bool exact = std::ranges::any_of(kVariants, [&](const Variant& v) { return v.name == options.kernel; });
  const auto named = [&](const Variant& variant) {
    return usable(variant) && (exact ? variant.name == options.kernel : variant.name.starts_with(options.kernel));
  };
  const bool any_named = std::ranges::any_of(kVariants, named);

  const Algorithm algorithm = options.algorithm;
  const bool always_split = algorithm == Algorithm::kImplicitSplitK || algorithm == Algorithm::kMaskedSplitK;
  const bool may_split = always_split || algorithm == Algorithm::kAuto || shape.product == Product::kWeights;
  const int fewest = options.splits > 0 ? options.splits : always_split ? 2 : 1;
  const int most = options.splits > 0 ? options.splits : may_split ? 512 : 1;

  Plan best;
  double least = std::numeric_limits<double>::infinity();
  for (int index = 0; index < std::ssize(kVariants); ++index) {
    const Variant& variant = kVariants[index];
    if (any_named ? !named(variant) : !usable(variant)) continue;
    double previous = std::numeric_limits<double>::infinity();
    for (int splits = fewest; splits <= most; splits += 1 + splits / 4) {
      const double cost = cycles(chip, variant, shape, splits);
      if (cost > previous && splits > 2) break;
      previous = cost;
      if (cost >= least) continue;
      least = cost;
      best = {index, splits,
              variant.pipeline == Pipeline::kSm90 && (shape.product == Product::kFeatures || splits == 1)};
    }
  }
  if (const char* tune = std::getenv("TUNE_PERSIST");
      tune && *tune && kVariants[best.variant].pipeline == Pipeline::kSm90)
    best.persistent = *tune == '1';
  return best;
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
