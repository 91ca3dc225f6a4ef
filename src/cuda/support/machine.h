// The GPU as a machine for the shared algorithms of core/generic/.
#pragma once

#include "core/backend.h"

namespace tapconv::cuda {

void add_generic_jobs(detail::Backend& backend);

}  // namespace tapconv::cuda
