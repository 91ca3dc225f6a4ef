#include "tapconv/runtime.h"

#include "core/check.h"
#include "core/jobs.h"

namespace tapconv {

bool supports(Device device, std::string_view operation) {
  if (detail::backend_for(device).supports(operation)) return true;
  detail::require(detail::meta_backend().supports(operation), "unknown operation \"", std::string(operation), "\"");
  return false;
}

std::vector<std::string> kernel_names(Device device) { return detail::run({}, device, detail::KernelNames{}); }

}  // namespace tapconv
