// Chooses the GPU kernel for a matrix product: a pure function of shape and chip, so that there is nothing to tune or
// cache and every process computes the same bits.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "cuda/plan/architecture.h"
#include "cuda/plan/variants.h"
#include "tapconv/conv.h"

namespace tapconv::detail {

struct Chip {
  int multiprocessors = 0;
  const Architecture* architecture = &kAmpere;
  int shared_bytes = 0, threads = 0;  ///< What one multiprocessor has.

  /// The most shared memory that each of this many blocks on a multiprocessor can have. The driver keeps some.
  [[nodiscard]] constexpr int shared_bytes_for(int blocks) const { return shared_bytes / blocks - 1024; }
};

struct ProductShape {
  Addressing addressing = Addressing::kSparse;
  Product product = Product::kFeatures;
  Math math = Math::kFloat16;
  std::int64_t rows = 0;
  int taps = 0;
  std::int64_t channels = 0;  ///< The gathered rows' channels, with their padding.
  std::int64_t width = 0;     ///< The GEMM's N: the channels that are not gathered.
  int groups = 1;             ///< `channels` and `width` are those of one.
  bool followed = false;      ///< Whether another product will fill the gaps at this one's end.
  bool submanifold = false;
  bool identity = false;  ///< Whether there is one tap, through which each row reads itself.
  bool padded = false;    ///< Whether only the device knows the rows. `rows` are then those of a typical frame.
  /// A tiled product's cuts of M and N, in place of `rows` and `width`, since no tile spans two of its matrices.
  std::span<const int> heights{}, widths{};
};

struct Plan {
  int variant = 0;  ///< Indexes `kVariants`.
  /// Split-K: each sum is divided among this many jobs, whose results are then added in order.
  int splits = 1;
  bool persistent = false;  ///< Whether a block runs many jobs, or the GPU deals them out one by one.
  bool packed = false;      ///< Whether a sparse weight gradient first closes the gaps in its table.
  bool clustered = false;   ///< Whether a tile's splits, a power of two, run as a cluster and add themselves up.
  bool regrouped = false;   ///< Whether each split of sparse features has its own taps, and its own order of the rows.
  bool chained = false;  ///< Whether regrouped splits run in turn and add to one set of sums, in place of a part each.
  int tiles_across = 1;  ///< Divides the grid of a pointwise kernel, each of whose blocks stays with its columns.
  double cycles = 0;     ///< The cost model's estimate. It is zero for a kernel that keeps its weights.
};

/// Tensor cores truncate as they add, which shrinks a sum by about 3.6e-7 for each stage. So no job sums more stages.
inline constexpr int kLongestSum = 1024;
inline constexpr int kMostClusteredSplits = 8;
/// A regrouped table has at most 32 taps, and from one to this many in each split.
inline constexpr int kMostPartTaps = 9;
/// Larger maps are not regrouped: their own order groups the rows well enough, and their parts would take much memory.
inline constexpr int kMostRegroupedRows = 32000;

/// How many of a variant's blocks share one of the chip's multiprocessors.
int blocks_on(const Chip& chip, const Variant& variant);

Plan plan_product(const Chip& chip, const ProductShape& shape, const ConvOptions& options);

/// The names of the variants that `chip` can run, each once.
std::vector<std::string> variant_names(const Chip& chip);

}  // namespace tapconv::detail
