// What a device must implement. The public functions validate their arguments and then call one of these, so a back
// end sees only consistent shapes, dtypes and devices within the documented limits. Rows may be zero; channels not.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/dense_call.h"
#include "core/geometry.h"
#include "tapconv/context.h"
#include "tapconv/conv.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"
#include "tapconv/voxelize.h"

namespace tapconv::detail {

/// The part of a map that every back end shares. Each derives its own layout from this.
struct MapData {
  Device device;
  std::int64_t input_rows = 0, output_rows = 0;
  Shape kernel;
  bool submanifold = false;
  bool reversible = true;
};

/// Checked sites.
struct SiteSet {
  View coords;
  Grid grid;
};

/// What one pass over the coordinates finds.
struct CoordsScan {
  std::int64_t batch_size = 0;                         ///< One more than the largest sample index among good rows.
  std::int64_t bad_row = -1;                           ///< The first row outside the grid, if any,
  std::array<std::int64_t, 1 + kMaxDimensions> bad{};  ///< and its coordinates.
};

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::vector<std::string> kernel_names(Device device) const = 0;

  /// `coords` is int32 or int64.
  [[nodiscard]] virtual CoordsScan scan_coords(const Context& context, const View& coords, const Grid& grid) const = 0;
  /// Throws `std::invalid_argument` for more than `kMaxRows` sites. Both grids have the same `samples`.
  [[nodiscard]] virtual Array reached_sites(const Context& context, const SiteSet& input, const Grid& output_grid,
                                            const Stencil& stencil) const = 0;
  [[nodiscard]] virtual std::shared_ptr<const MapData> submanifold_map(const Context& context, const SiteSet& sites,
                                                                       const Stencil& stencil,
                                                                       const MapOptions& options) const = 0;
  [[nodiscard]] virtual std::shared_ptr<const MapData> conv_map(const Context& context, const SiteSet& input,
                                                                const SiteSet& output, const Stencil& stencil,
                                                                const MapOptions& options) const = 0;
  [[nodiscard]] virtual std::shared_ptr<const MapData> transpose(const MapData& map) const = 0;
  [[nodiscard]] virtual std::int64_t count_pairs(const Context& context, const MapData& map) const = 0;

  virtual void conv(const Context& context, const MapData& map, const View& input, const View& weight,
                    const std::optional<View>& bias, const View& output, const ConvOptions& options,
                    const Epilogue& epilogue) const = 0;
  /// `weight` is there and checked if `grads.input` is, and `input` if `grads.weight` is.
  virtual void conv_grads(const Context& context, const MapData& map, const std::optional<View>& input,
                          const std::optional<View>& weight, const View& output_grad, const ConvGrads& grads,
                          const ConvOptions& options) const = 0;
  virtual void conv_bias_grad(const Context& context, const View& output_grad, const View& bias_grad) const = 0;

  virtual void dense_conv(const Context& context, const DenseCall& call) const = 0;
  virtual void dense_conv_grads(const Context& context, const DenseCall& call, const DenseGrads& grads) const = 0;
  /// The name of the kernel that `dense_conv` would run. The call's data may be null.
  [[nodiscard]] virtual std::string dense_kernel(const DenseCall& call) const = 0;
  virtual void tiled_matmul(const Context& context, const TiledCall& call) const = 0;

  [[nodiscard]] virtual Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size,
                                        const std::optional<Bounds>& bounds) const = 0;
};

const Backend& cpu_backend();
/// Throws `std::runtime_error` in a CPU-only build.
const Backend& cuda_backend();

inline const Backend& backend_for(Device device) {
  return device.kind == Device::Kind::kCuda ? cuda_backend() : cpu_backend();
}

}  // namespace tapconv::detail
