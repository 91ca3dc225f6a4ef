// A table without gaps, so that the gradient of wide weights multiplies no zeros.
#pragma once

#include "cuda/maps/map.h"

namespace tapconv::cuda {

/// Returns a table of the same pairs of rows, in the queue's scratch memory. Each tap has its own `outputs`, and fills
/// its slabs.
Table pack_pairs(Queue& queue, const Table& table);

}  // namespace tapconv::cuda
