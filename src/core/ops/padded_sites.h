// The operations of tapconv/sites.h, for sites that may end in padding. `SiteSet` explains the new fields.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/generic/level.h"
#include "tapconv/sites.h"

namespace tapconv::detail {

struct PaddedSites : Sites {
  const std::int32_t* used_rows = nullptr;
  std::shared_ptr<const void>* index = nullptr;
};

/// `check_sites` on a GPU, which also copies the coordinates to the int32 ones of `own`. The GPU goes on to build the
/// `index` of those, if that is set, while it would otherwise wait for the caller's next work.
std::int64_t own_sites(const Context& context, const Sites& sites, std::optional<std::int64_t> batch_size,
                       const PaddedSites& own);

/// `reached_levels`. Before it first waits for a GPU, it calls any `meanwhile`, and does not wait for what that queues.
std::vector<Array> reached_levels_while(const Context& context, const View& coords, std::span<const Level> levels,
                                        std::optional<std::int64_t> batch_size, bool check,
                                        std::function<void()> meanwhile);

/// `reached_sites` on a GPU, without its wait.
void reach_level(const Context& context, const Sites& input, const Geometry& geometry, std::int64_t batch_size,
                 const LevelRoom& level);

Map padded_submanifold_map(const Context& context, const PaddedSites& sites, const Shape& kernel, const Shape& dilation,
                           const MapOptions& options);

Map padded_conv_map(const Context& context, const PaddedSites& input, const PaddedSites& output,
                    const Geometry& geometry, const MapOptions& options);

}  // namespace tapconv::detail
