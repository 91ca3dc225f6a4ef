// Voxelising on a GPU.
#pragma once

#include <optional>

#include "core/jobs.h"
#include "cuda/support/runtime.h"
#include "tapconv/context.h"
#include "tapconv/view.h"
#include "tapconv/voxelize.h"

namespace tapconv::cuda {

/// `tapconv::voxelize`, after validation.
Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size, const std::optional<Bounds>& bounds);

Array voxelize_level(Queue& queue, const detail::VoxelizeLevel& job);

}  // namespace tapconv::cuda
