// Refusing bad grids and sites, and turning good ones into the geometry that back ends read.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backend.h"
#include "core/geometry.h"
#include "tapconv/sites.h"

namespace tapconv::detail {

/// The axes that `shape` lacks get `rest`.
Axes right_aligned(const Shape& shape, std::int32_t rest = 1);

/// `name` is what messages call the grid. Returns the limit on the batch size.
std::int64_t check_grid(const Shape& grid, const char* name = "the grid");

Grid checked_grid(const Shape& grid, std::optional<std::int64_t> batch_size);

/// Looks at the coordinates' shape, but not at their dtype or values.
SiteSet checked_sites(const Sites& sites, std::optional<std::int64_t> batch_size);

/// As `checked_sites`, and requires int32.
SiteSet checked_int32_sites(const Sites& sites, std::optional<std::int64_t> batch_size);

}  // namespace tapconv::detail
