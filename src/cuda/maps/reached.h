#pragma once

#include "core/jobs.h"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {

detail::ReachedSites::Result reached_sites(Queue& queue, const detail::ReachedSites& job);
void reach_level(Queue& queue, const detail::ReachLevel& job);

}  // namespace tapconv::cuda
