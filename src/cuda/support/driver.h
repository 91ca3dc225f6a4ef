// The driver's own functions. They are looked up at run time, so that the library loads on a machine without one.
#pragma once

#include <cuda.h>

#include "tapconv/view.h"

namespace tapconv::cuda {

/// Looks up a driver function with the signature that it had in CUDA 12.0. Throws `std::runtime_error` if there is
/// none.
void* driver_function(const char* name);

/// Makes a GPU current while it lives. It puts back the thread's context and not its device, since going back to a
/// device that the thread never used would start that one.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUcontext previous_ = nullptr;
  bool changed_ = false;
};

}  // namespace tapconv::cuda
