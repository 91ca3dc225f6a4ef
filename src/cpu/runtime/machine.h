// The CPU as a machine for the shared algorithms of core/generic/.
#pragma once

#include "core/backend.h"

namespace tapconv::cpu {

void add_generic_jobs(detail::Backend& backend);

}  // namespace tapconv::cpu
