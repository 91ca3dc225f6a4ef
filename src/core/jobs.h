// The jobs for which each device has kernels of its own. Their features may have no rows, but always have channels.
#pragma once

#include <functional>

#include "core/backend.h"
#include "core/generic/binning.h"
#include "core/generic/level.h"
#include "core/ops/blocks.h"
#include "tapconv/norm.h"

namespace tapconv::detail {

struct KernelNames {
  static constexpr std::string_view kName = "kernel_names";
  using Result = std::vector<std::string>;
};

/// `coords` is int32 or int64.
struct ScanCoords {
  static constexpr std::string_view kName = "check_sites";
  using Result = CoordsScan;
  const View& coords;
  const Grid& grid;
  const SiteSet* own = nullptr;  ///< Only for a GPU: see `own_sites`.
};

/// The least and then the greatest value in each column of int32 `coords`, which has rows. A job for GPUs.
struct CoordsRange {
  static constexpr std::string_view kName = "coords_range";
  using Result = std::array<std::array<int, 1 + kMaxDimensions>, 2>;
  const View& coords;
};

/// A checked `Level`. Both grids have the same `samples`.
struct SiteStep {
  Grid input, output;
  Stencil stencil;
};

/// All `steps` together create no more than `kMaxRows` sites.
struct ReachedSites {
  static constexpr std::string_view kName = "reached_sites";
  struct Result {
    std::vector<Array> levels;  ///< Of the first step, and of as many more as cost the back end no further wait.
    bool all_inside = false;    ///< Whether the back end saw that all `coords` lie in their grid.
  };
  const View& coords;
  std::span<const SiteStep> steps;
  std::function<void()> meanwhile;  ///< Any work that a GPU should queue behind the search, before the wait for it.
};

/// `ReachedSites` for one step of a network on a GPU. `coords` may have padding.
struct ReachLevel {
  static constexpr std::string_view kName = "reach_level";
  const View& coords;
  const SiteStep& step;
  const LevelRoom& level;
};

struct SubmanifoldMap {
  static constexpr std::string_view kName = "submanifold_map";
  using Result = std::shared_ptr<const MapData>;
  const SiteSet& sites;
  const Stencil& stencil;
  const MapOptions& options;
};

struct ConvMap {
  static constexpr std::string_view kName = "conv_map";
  using Result = std::shared_ptr<const MapData>;
  const SiteSet &input, &output;
  const Stencil& stencil;
  const MapOptions& options;
};

/// The map is reversible, and is not a submanifold map.
struct TransposeMap {
  static constexpr std::string_view kName = "transposed";
  using Result = std::shared_ptr<const MapData>;
  const MapData& map;
};

struct CountPairs {
  static constexpr std::string_view kName = "count_pairs";
  using Result = std::int64_t;
  const MapData& map;
};

struct Conv {
  static constexpr std::string_view kName = "conv";
  const MapData& map;
  const View &input, &weight;
  const std::optional<View>& bias;
  const View& output;
  const ConvOptions& options;
  const Epilogue& epilogue;
  Moments* moments;
};

/// `weight` is present and checked if `grads.input` is wanted, and `input` if `grads.weight` is.
struct ConvBackward {
  static constexpr std::string_view kName = "conv_grads";
  const MapData& map;
  const std::optional<View>&input, &weight;
  const View& output_grad;
  const ConvGrads& grads;
  const ConvOptions& options;
  const GradExtras& extras;
};

struct ConvBiasGrad {
  static constexpr std::string_view kName = "conv_bias_grad";
  const View &output_grad, &bias_grad;
};

struct BatchNormForward {
  static constexpr std::string_view kName = "batch_norm";
  const View &input, &output;
  const BatchNorm& norm;
  const Epilogue& epilogue;
  const std::optional<View>& statistics;
  const Moments& moments;
};

/// There is at least one norm, and each has running statistics.
struct FoldBatchNorms {
  static constexpr std::string_view kName = "fold_batch_norms";
  std::span<const NormToFold> norms;
};

struct LayerNormForward {
  static constexpr std::string_view kName = "layer_norm";
  const View &input, &output;
  const Affine& affine;
  const Epilogue& epilogue;
  const std::optional<View>& statistics;
};

struct NormBackward {
  const View &input, &statistics, &output_grad;
  const NormGrads& grads;
  const Affine& affine;
  const Epilogue& epilogue;
  const std::optional<View>& output;
};

struct BatchNormBackward : NormBackward {
  static constexpr std::string_view kName = "batch_norm_grads";
  bool training;
};

struct LayerNormBackward : NormBackward {
  static constexpr std::string_view kName = "layer_norm_grads";
};

struct DenseConv {
  static constexpr std::string_view kName = "dense_conv";
  const DenseCall& call;
};

/// A back end with this job also needs `TiledMatmul`, which zeroes the gradients of a layer whose output is empty.
struct DenseConvBackward {
  static constexpr std::string_view kName = "dense_conv_grads";
  const DenseCall& call;
  const DenseGrads& grads;
};

/// Names the kernel that `DenseConv` would run. The call's data may be null.
struct DenseKernelName {
  static constexpr std::string_view kName = "plan_dense_conv";
  using Result = std::string;
  const DenseCall& call;
};

struct TiledMatmul {
  static constexpr std::string_view kName = "tiled_matmul";
  const TiledCall& call;
};

struct Voxelize {
  static constexpr std::string_view kName = "voxelize";
  using Result = Voxels;
  const View& points;
  const Xyz& voxel_size;
  const std::optional<Bounds>& bounds;
};

/// `Voxelize` for a network on a GPU. Returns the voxels' means, with a row for each of the level's capacity.
struct VoxelizeLevel {
  static constexpr std::string_view kName = "voxelize_level";
  using Result = Array;
  const View& points;
  const std::int32_t* used_points;
  const Binning& binning;
  const LevelRoom& level;
};

}  // namespace tapconv::detail
