#include "cuda/runtime.h"

#include <stdexcept>
#include <string>

namespace tapconv::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that it does not fail the next call too.
  throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

detail::Chip chip_of(Device device) {
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device.index));
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  if (major < 8) {
    throw std::runtime_error("tapconv needs a GPU of compute capability 8.0 or later, but " + to_string(device) +
                             " has " + std::to_string(major) + "." +
                             std::to_string(attribute(cudaDevAttrComputeCapabilityMinor)));
  }
  return {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount), .hopper = major == 9};
}

Queue::Queue(const Context& context, Device device) : context_(context), device_(device), chip_(chip_of(device)) {
  check(cudaGetDevice(&previous_device_));
  // Also binds the device's context to a thread that has not used CUDA yet, which calls into the driver rely on.
  check(cudaSetDevice(device.index));
}

Queue::~Queue() {
  scratch_.clear();
  if (previous_device_ != device_.index) cudaSetDevice(previous_device_);
}

Buffer Queue::allocate(std::size_t bytes) const {
  bytes = std::max<std::size_t>(bytes, 1);
  if (context_.allocator) return context_.allocator(bytes, device_);
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, stream()));
  return {data, [stream = stream()](void* memory) { cudaFreeAsync(memory, stream); }};
}

void Queue::fill(void* data, int byte, std::size_t bytes) const {
  if (bytes > 0) check(cudaMemsetAsync(data, byte, bytes, stream()));
}

}  // namespace tapconv::cuda
