#include "cuda/support/driver.h"

#include <cudaTypedefs.h>

#include <stdexcept>
#include <utility>

#include "cuda/support/runtime.h"

namespace tapconv::cuda {
namespace {

struct Contexts {
  PFN_cuCtxGetCurrent_v4000 get = reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  PFN_cuCtxSetCurrent_v4000 set = reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent"));
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault));
#endif
  if (function == nullptr) throw std::runtime_error("tapconv needs a driver for CUDA 12 or later");
  return function;
}

DeviceGuard::DeviceGuard(Device device) {
  contexts().get(&previous_);
  // `cudaSetDevice` takes time even for the current device, so it is skipped if the device and the context are
  // unchanged.
  thread_local std::pair<int, CUcontext> last{-1, nullptr};
  if (last != std::pair{device.index, previous_}) {
    check(cudaSetDevice(device.index));
    last.first = device.index;
    contexts().get(&last.second);
  }
  changed_ = last.second != previous_;
}

DeviceGuard::~DeviceGuard() {  // NOLINT(bugprone-exception-escape): the constructor found the functions.
  if (changed_) contexts().set(previous_);
}

}  // namespace tapconv::cuda
