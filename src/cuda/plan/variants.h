// The table of GPU kernels. The planner chooses from it and the CUDA sources instantiate it, so a new row is all that
// a new variant needs. Each row must win some shape.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace tapconv::detail {

enum class Pipeline : std::uint8_t {
  kSm90,       ///< wgmma, with a producer warpgroup. Hopper alone.
  kSm80,       ///< mma.sync, within 99 KB of shared memory. Every chip from Ampere on.
  kResident,   ///< wgmma on rows in registers, with all weights in shared memory. Narrow sparse layers on Hopper.
  kPointwise,  ///< wgmma on rows that TMA loads, with a tile's weights in shared memory. Pointwise layers on Hopper.
};

/// How a kernel finds its operands.
enum class Addressing : std::uint8_t {
  kSparse,  ///< An implicit GEMM that gathers its rows through a map's table.
  kDense,   ///< An implicit GEMM that computes its rows' addresses.
  kTiled,   ///< A plain GEMM on a grid of matrices. Its only product is `kFeatures`.
};

/// The two implicit GEMMs of a convolution. With G the matrix of gathered rows, [rows, taps * channels]:
enum class Product : std::uint8_t {
  kFeatures,  ///< G times the weights: the output (fprop), and the input's gradient (dgrad).
  kWgrad,     ///< G transposed times the output's gradient: the weights' gradient.
};

/// What the tensor cores multiply. `kFloat32` takes three TF32 products, and is as accurate as float32.
enum class Math : std::uint8_t { kFloat16, kBFloat16, kTf32, kFloat32, kFloat64 };

constexpr int size_of(Math math) {
  if (math == Math::kFloat16 || math == Math::kBFloat16) return 2;
  return math == Math::kFloat64 ? 8 : 4;
}

/// Rows are loaded, multiplied or skipped a slab at a time.
inline constexpr int kSlabRows = 64;
/// A stage is this deep along K, the axis that is summed over: `block_k`, in bytes.
inline constexpr int kLineBytes = 128;
/// The resident pipeline reads rows in bundles of this size, and takes none that is longer.
inline constexpr int kBundleBytes = 64;
/// The room for a tile's weights in the pointwise pipeline.
inline constexpr int kMostPointwiseBytes = 128 * 1024;

/// How many taps' rows make a bundle.
constexpr int bundle_taps(int row_bytes) {
  return row_bytes > kBundleBytes / 2 ? 1 : row_bytes > kBundleBytes / 4 ? 2 : 4;
}

struct Variant {
  std::string_view name;
  Addressing addressing;
  Pipeline pipeline;
  Product product;
  int block_m, block_n;  ///< The rows and columns of a block's tile of results.
  int stages;
  int blocks;               ///< The blocks that share a multiprocessor.
  int math_warpgroups = 1;  ///< The warpgroups that multiply.
  /// The blocks of a cluster, which share an operand by TMA multicast. Only tiled products have more than one.
  int cluster = 1;

  /// A cluster shares the larger operand. Its tiles lie down M to share B, and across N to share A.
  [[nodiscard]] constexpr int cluster_down() const { return block_m < block_n ? cluster : 1; }
  [[nodiscard]] constexpr int cluster_across() const { return cluster / cluster_down(); }
  [[nodiscard]] constexpr int cluster_m() const { return cluster_down() * block_m; }
  /// Whether a warpgroup of its own loads the stages.
  [[nodiscard]] constexpr bool has_producer() const {
    return pipeline == Pipeline::kSm90 || pipeline == Pipeline::kPointwise;
  }
  /// The shared memory that the weights take, if they stay there.
  [[nodiscard]] constexpr int resident_bytes(int taps, int row_bytes) const {
    if (pipeline == Pipeline::kPointwise) return ((row_bytes - 1) / kLineBytes + 1) * kLineBytes * block_n;
    return pipeline == Pipeline::kResident ? ((taps - 1) / bundle_taps(row_bytes) + 1) * kBundleBytes * block_n : 0;
  }
  /// Whether the kernel can read weights transposed, which spares an input's gradient a copy of them.
  [[nodiscard]] constexpr bool transposes_weights(Math math) const {
    return addressing == Addressing::kSparse && pipeline == Pipeline::kSm90 && product == Product::kFeatures &&
           size_of(math) == 2 && block_n % 128 == 0;
  }
  /// Whether the splits of a tile can be a cluster, which adds them up itself.
  [[nodiscard]] constexpr bool clusters_splits() const {
    return addressing == Addressing::kSparse && pipeline == Pipeline::kSm90 && product == Product::kFeatures;
  }
  /// Whether the epilogue can sum 16-bit results for a batch norm. The widest tile has no registers to spare.
  [[nodiscard]] constexpr bool sums_moments(Math math) const { return size_of(math) == 2 && block_n <= 128; }
  /// Whether the splits can be a chain of launches, each of which adds to the sums of the one before. Only the
  /// widest tile has results large enough for the parts to matter.
  [[nodiscard]] constexpr bool chains(Math math) const { return transposes_weights(math) && block_n == 256; }
  [[nodiscard]] constexpr bool supports(Math math) const {
    if (pipeline == Pipeline::kResident || pipeline == Pipeline::kPointwise) return size_of(math) == 2;
    const bool may_transpose = product == Product::kWgrad || addressing == Addressing::kTiled;
    if (pipeline == Pipeline::kSm90) return size_of(math) == 2 || (math == Math::kTf32 && !may_transpose);
    // Doubles take twice the registers. 16-bit products gain as much from another block, or from a larger L1 cache,
    // as from a third stage, and only two stages leave a chip with 100 KB room for eight warps.
    return (math == Math::kFloat64) == (block_m == kSlabRows) && (size_of(math) == 2) == (stages == 2);
  }
};

// clang-format off
inline constexpr auto kVariants = [] {
  using enum Addressing;
  using enum Pipeline;
  using enum Product;
  const Variant rows[] = {  // Named, because nvcc 12.4 cannot convert a temporary at compile time.
    //                                                  block_m  block_n  stages  blocks  math_warpgroups  cluster
    {"sm90/resident16", kSparse, kResident,  kFeatures, 64,      16,      0,      1,      8},
    {"sm90/resident32", kSparse, kResident,  kFeatures, 64,      32,      0,      1,      7},
    {"sm90/resident64", kSparse, kResident,  kFeatures, 64,      64,      0,      1,      5},
    {"sm90/pointwise",  kSparse, kPointwise, kFeatures, 64,      128,     12,     1,      4},
    {"sm90/128x256",    kSparse, kSm90,      kFeatures, 128,     256,     4,      1,      2},
    {"sm90/256x128",    kSparse, kSm90,      kFeatures, 256,     128,     4,      1,      2},
    {"sm90/128x128",    kSparse, kSm90,      kFeatures, 128,     128,     3,      2,      1},
    {"sm90/128x96",     kSparse, kSm90,      kFeatures, 128,     96,      4,      2,      1},
    {"sm90/128x64",     kSparse, kSm90,      kFeatures, 128,     64,      4,      2,      1},
    {"sm90/128x32",     kSparse, kSm90,      kFeatures, 128,     32,      3,      3,      1},
    {"sm90/128x16",     kSparse, kSm90,      kFeatures, 128,     16,      3,      4,      1},
    {"sm90/128x256",    kSparse, kSm90,      kWgrad,    128,     256,     4,      1,      2},
    {"sm90/256x128",    kSparse, kSm90,      kWgrad,    256,     128,     4,      1,      2},
    {"sm90/128x128",    kSparse, kSm90,      kWgrad,    128,     128,     3,      2,      1},
    {"sm90/256x96",     kSparse, kSm90,      kWgrad,    256,     96,      4,      1,      2},
    {"sm90/128x64",     kSparse, kSm90,      kWgrad,    128,     64,      4,      2,      1},
    {"sm90/128x32",     kSparse, kSm90,      kWgrad,    128,     32,      3,      3,      1},
    {"sm80/256x128",    kSparse, kSm80,      kFeatures, 256,     128,     2,      1,      2},
    {"sm80/128x128",    kSparse, kSm80,      kFeatures, 128,     128,     2,      2},
    {"sm80/128x96",     kSparse, kSm80,      kFeatures, 128,     96,      2,      3},
    {"sm80/256x64",     kSparse, kSm80,      kFeatures, 256,     64,      2,      2},
    {"sm80/128x64",     kSparse, kSm80,      kFeatures, 128,     64,      2,      3},
    {"sm80/128x32",     kSparse, kSm80,      kFeatures, 128,     32,      2,      5},
    {"sm80/128x16",     kSparse, kSm80,      kFeatures, 128,     16,      2,      6},
    {"sm80/128x128",    kSparse, kSm80,      kFeatures, 128,     128,     3,      2},
    {"sm80/128x64",     kSparse, kSm80,      kFeatures, 128,     64,      3,      3},
    {"sm80/128x32",     kSparse, kSm80,      kFeatures, 128,     32,      3,      3},
    {"sm80/128x16",     kSparse, kSm80,      kFeatures, 128,     16,      3,      4},
    {"sm80/64x32",      kSparse, kSm80,      kFeatures, 64,      32,      3,      4},
    {"sm80/128x256",    kSparse, kSm80,      kWgrad,    128,     256,     2,      1,      2},
    {"sm80/128x128",    kSparse, kSm80,      kWgrad,    128,     128,     2,      2},
    {"sm80/128x64",     kSparse, kSm80,      kWgrad,    128,     64,      2,      3},
    {"sm80/128x32",     kSparse, kSm80,      kWgrad,    128,     32,      2,      4},
    {"sm80/128x128",    kSparse, kSm80,      kWgrad,    128,     128,     3,      2},
    {"sm80/128x64",     kSparse, kSm80,      kWgrad,    128,     64,      3,      3},
    {"sm80/128x32",     kSparse, kSm80,      kWgrad,    128,     32,      3,      3},
    {"sm80/64x32",      kSparse, kSm80,      kWgrad,    64,      32,      3,      4},
    {"sm90/128x256",    kDense,  kSm90,      kFeatures, 128,     256,     4,      1,      2},
    {"sm90/256x128",    kDense,  kSm90,      kFeatures, 256,     128,     4,      1,      2},
    {"sm90/128x128",    kDense,  kSm90,      kFeatures, 128,     128,     3,      2,      1},
    {"sm90/128x64",     kDense,  kSm90,      kFeatures, 128,     64,      4,      2,      1},
    {"sm90/128x32",     kDense,  kSm90,      kFeatures, 128,     32,      3,      3,      1},
    {"sm90/64x64",      kDense,  kSm90,      kFeatures, 64,      64,      6,      2,      1},
    {"sm90/64x32",      kDense,  kSm90,      kFeatures, 64,      32,      6,      3,      1},
    {"sm90/128x256",    kDense,  kSm90,      kWgrad,    128,     256,     4,      1,      2},
    {"sm90/256x128",    kDense,  kSm90,      kWgrad,    256,     128,     4,      1,      2},
    {"sm90/128x128",    kDense,  kSm90,      kWgrad,    128,     128,     3,      2,      1},
    {"sm90/128x64",     kDense,  kSm90,      kWgrad,    128,     64,      4,      2,      1},
    {"sm90/64x64",      kDense,  kSm90,      kWgrad,    64,      64,      4,      3,      1},
    {"sm80/256x128",    kDense,  kSm80,      kFeatures, 256,     128,     2,      1,      2},
    {"sm80/128x128",    kDense,  kSm80,      kFeatures, 128,     128,     2,      2},
    {"sm80/128x64",     kDense,  kSm80,      kFeatures, 128,     64,      2,      3},
    {"sm80/128x32",     kDense,  kSm80,      kFeatures, 128,     32,      2,      4},
    {"sm80/128x128",    kDense,  kSm80,      kFeatures, 128,     128,     3,      2},
    {"sm80/128x32",     kDense,  kSm80,      kFeatures, 128,     32,      3,      3},
    {"sm80/64x32",      kDense,  kSm80,      kFeatures, 64,      32,      3,      4},
    {"sm80/128x64",     kDense,  kSm80,      kWgrad,    128,     64,      2,      3},
    {"sm80/128x64",     kDense,  kSm80,      kWgrad,    128,     64,      3,      3},
    {"sm80/64x32",      kDense,  kSm80,      kWgrad,    64,      32,      3,      4},
    {"sm90/128x256",    kTiled,  kSm90,      kFeatures, 128,     256,     4,      1,      2},
    {"sm90/2x128x256",  kTiled,  kSm90,      kFeatures, 128,     256,     4,      1,      2,               2},
    {"sm90/256x128",    kTiled,  kSm90,      kFeatures, 256,     128,     4,      1,      2},
    {"sm90/2x256x128",  kTiled,  kSm90,      kFeatures, 256,     128,     4,      1,      2,               2},
    {"sm90/64x128",     kTiled,  kSm90,      kFeatures, 64,      128,     4,      2,      1},
    {"sm90/64x64",      kTiled,  kSm90,      kFeatures, 64,      64,      12,     1,      1},
    {"sm80/128x64",     kTiled,  kSm80,      kFeatures, 128,     64,      2,      2},
    {"sm80/128x64",     kTiled,  kSm80,      kFeatures, 128,     64,      3,      2},
    {"sm80/64x32",      kTiled,  kSm80,      kFeatures, 64,      32,      3,      3},
  };
  return std::to_array(rows);
}();
// clang-format on

}  // namespace tapconv::detail
