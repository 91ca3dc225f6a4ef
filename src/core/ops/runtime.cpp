#include "tapconv/runtime.h"

#include "core/backend.h"

namespace tapconv {

std::vector<std::string> kernel_names(Device device) { return detail::backend_for(device).kernel_names(device); }

}  // namespace tapconv
