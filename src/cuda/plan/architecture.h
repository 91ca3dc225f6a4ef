// What each GPU architecture can do, and what its work costs. A new architecture needs an entry here and a case in
// `architecture_of`.
#pragma once

#include <string_view>

namespace tapconv::detail {

/// The constants of the planner's cost model. Times are in a multiprocessor's cycles.
struct Costs {
  /// The results that wgmma takes through one stage in a cycle.
  double results_per_cycle;
  /// How many times longer mma.sync takes than that, and how many times longer its three products for true float32.
  double mma_slowdown, float32_slowdown;
  /// The eight warps of one mma.sync block reach each barrier together, where two blocks would take turns.
  double lockstep_slowdown;
  /// Loading a line of a stage: a gathered row, a row of the weights, a row of the output's gradient, and a line of a
  /// tiled product. A line costs more when threads gather it than when TMA loads it.
  double gathered_line, weight_line, gradient_line, tiled_line;
  /// What a block that has a multiprocessor to itself waits for, in each stage and in each job.
  double stage_latency, job_latency;
  /// The same for a stage that TMA loads whole, as it does most of a tiled product's on Hopper.
  double tma_stage_latency;
  /// Storing one result.
  double result;
  /// The share of a job for which the last blocks run alone.
  double tail;
  /// The split-K reduction: a launch, and then bytes at a rate for the whole chip.
  double reduction_latency, reduction_bytes_per_cycle;
  /// A small tiled product is bound by the host, whose time for the reduction's launch and memory therefore counts too.
  double tiled_reduction_latency;
  /// Adding up the splits within a cluster.
  double cluster_reduction_latency;
  /// A cluster lies within one group of multiprocessors, so large clusters can use only this share of the chip.
  double cluster_reach;
  /// Rows in use beyond the L2 cache's size slow every stage, by up to half at this many bytes.
  double thrashing_bytes;
  /// Sparse jobs are unequal, so it pays to start loading the next in the same block only up to this many stages.
  double short_job_stages;
  /// From this many waves on, a product that follows can even out what the longest jobs leave.
  double even_waves;
  /// Weight gradients with fewer columns are bound by their loads, which packing the pairs does not lessen.
  int narrowest_packed;
  /// On rows of fewer bytes, storing and adding the parts costs more than regrouping saves.
  int shortest_regrouped_bytes;
  /// Regrouped jobs are unequal, so it takes this many waves to even them out.
  double regrouped_waves;
  /// With fewer waves of whole tiles, regrouped jobs would be too short to pay for their parts.
  double least_regrouped_waves;
};

/// A fit to an H100's times for every variant and many splits, on scans and surfaces of 800 to 2 million rows and 16 to
/// 1024 channels.
inline constexpr Costs kH100Costs{
    .results_per_cycle = 32,
    .mma_slowdown = 2.3,
    .float32_slowdown = 9,
    .lockstep_slowdown = 1.12,
    .gathered_line = 2.2,
    .weight_line = 0.4,
    .gradient_line = 1.6,
    .tiled_line = 1.5,
    .stage_latency = 290,
    .job_latency = 2500,
    .tma_stage_latency = 100,
    .result = 0.15,
    .tail = 0.4,
    .reduction_latency = 3500,
    .reduction_bytes_per_cycle = 1750,
    .tiled_reduction_latency = 14000,
    .cluster_reduction_latency = 1500,
    .cluster_reach = 0.875,
    .thrashing_bytes = 2e8,
    .short_job_stages = 24,
    .even_waves = 1.9,
    .narrowest_packed = 256,
    .shortest_regrouped_bytes = 1536,
    .regrouped_waves = 5,
    .least_regrouped_waves = 0.75,
};

struct Architecture {
  std::string_view name;
  bool wgmma = false;  ///< Whether it runs the sm90 and resident pipelines, which also need TMA and clusters.
  bool pdl = false;    ///< Whether the code that it runs is compiled for programmatic dependent launch.
  Costs costs;
  bool fitted = false;  ///< Whether `costs` come from its own times. If not, they are the H100's.
};

inline constexpr Architecture kAmpere{.name = "ampere", .costs = kH100Costs};
inline constexpr Architecture kAda{.name = "ada", .costs = kH100Costs};
inline constexpr Architecture kHopper{
    .name = "hopper", .wgmma = true, .pdl = true, .costs = kH100Costs, .fitted = true};
/// Blackwell and later chips run code that is made from the PTX for Ampere.
inline constexpr Architecture kBlackwell{.name = "blackwell", .costs = kH100Costs};

/// The architecture of a compute capability, from 8.0 on.
constexpr const Architecture& architecture_of(int major, int minor) {
  if (major == 8) return minor == 9 ? kAda : kAmpere;
  return major == 9 ? kHopper : kBlackwell;
}

}  // namespace tapconv::detail
