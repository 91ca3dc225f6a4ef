#include "core/backend.h"

#include <algorithm>
#include <stdexcept>

#include "core/check.h"

namespace tapconv::detail {

bool Backend::supports(std::string_view name) const {
  return std::ranges::any_of(std::span(entries_.data(), count_),
                             [&](const Entry& entry) { return *entry.name == name; });
}

void Backend::refuse_job(std::string_view name, Device device) const {
  throw std::runtime_error(std::string(name) + " is not supported on " + to_string(device) + advice_);
}

const Backend& backend_for(Device device) {
  switch (device.kind) {
    case Device::Kind::kCpu:
      return cpu_backend();
    case Device::Kind::kCuda:
      return cuda_backend();
    case Device::Kind::kMeta:
      return meta_backend();
  }
  refuse("unknown kind of device ", static_cast<int>(device.kind));
}

}  // namespace tapconv::detail
