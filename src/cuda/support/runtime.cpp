#include "cuda/support/runtime.h"

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace tapconv::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that it does not fail the next call too.
  throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

detail::Chip chip_of(Device device) {
  thread_local std::optional<std::pair<int, detail::Chip>> last;
  if (last && last->first == device.index) return last->second;
  const auto attribute = [&](cudaDeviceAttr name) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, name, device.index));
    return value;
  };
  const int major = attribute(cudaDevAttrComputeCapabilityMajor);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
  if (major < 8) {
    throw std::runtime_error("tapconv needs a GPU of compute capability 8.0 or later, but " + to_string(device) +
                             " has " + std::to_string(major) + "." + std::to_string(minor));
  }
  const detail::Chip chip{.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                          .architecture = &detail::architecture_of(major, minor),
                          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
                          .threads = attribute(cudaDevAttrMaxThreadsPerMultiProcessor)};
  last.emplace(device.index, chip);
  return chip;
}

Queue::Queue(const Context& context, Device device, bool pdl)
    : context_(context),
      device_(device),
      chip_(chip_of(device)),
      pdl_(pdl && chip_.architecture->pdl),
      guard_(device) {}

Buffer Queue::allocate(std::size_t bytes) const {
  bytes = std::max<std::size_t>(bytes, 1);
  if (context_.allocator) return context_.allocator(bytes, device_);
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, stream()));
  return {data, [stream = stream(), device = device_](void* memory) {
            try {
              const DeviceGuard guard(device);  // A null stream is that of whichever device is current.
              cudaFreeAsync(memory, stream);
            } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): CUDA has shut down, and freed it.
            }
          }};
}

Buffer Queue::borrow_mailbox() {
  // Pinning memory takes a millisecond and freeing it waits for the GPU, so mailboxes are reused. There are as many as
  // calls have ever run at once.
  static std::mutex mutex;
  static std::vector<void*> spare;
  const auto give_back = [](void* mailbox) {
    const std::scoped_lock lock(mutex);
    spare.push_back(mailbox);
  };
  void* mailbox = nullptr;
  if (const std::scoped_lock lock(mutex); !spare.empty()) {
    mailbox = spare.back();
    spare.pop_back();
  }
  if (mailbox == nullptr) check(cudaHostAlloc(&mailbox, kMailboxBytes, cudaHostAllocPortable | cudaHostAllocMapped));
  return {mailbox, give_back};
}

void Queue::allow_shared_memory(const void* kernel) const {
  // Asking the driver again would take a microsecond of every launch.
  thread_local std::set<std::pair<const void*, int>> allowed;
  if (allowed.contains({kernel, device_.index})) return;
  int most = 0;
  cudaFuncAttributes attributes{};
  check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_.index));
  check(cudaFuncGetAttributes(&attributes, kernel));
  most -= static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  allowed.emplace(kernel, device_.index);
}

void Queue::launch_blocks(const void* kernel, const Launch& launch, void** arguments) const {
  if (launch.shared_bytes > 0) allow_shared_memory(kernel);
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{dim3(launch.blocks),
                            dim3(launch.threads),
                            static_cast<std::size_t>(launch.shared_bytes),
                            stream(),
                            attributes.data(),
                            0};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  const bool crowds = launch.shared_bytes == 0 && would_crowd(launch.blocks);
  const bool crowded = std::exchange(crowded_, crowds);
  const bool fenced = std::exchange(pdl_fenced_, false);
  const bool overlaps = pdl_ && !fenced && (launch.pdl_skip_wait || (!crowds && !crowded));
  if (overlaps || (launch.pdl_waits && chip_.architecture->pdl))
    add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
  if (launch.cluster > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(launch.cluster), 1, 1};
  check(cudaLaunchKernelExC(&config, kernel, arguments));
}

void Queue::wait_while(const std::function<void()>& queue_more) const {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream()));
  try {
    queue_more();
  } catch (...) {
    cudaEventSynchronize(event);  // The earlier work may yet write to the mailbox.
    throw;
  }
  check(cudaEventSynchronize(event));
}

void Queue::fill(void* data, int byte, std::size_t bytes) const {
  if (bytes > 0) check(cudaMemsetAsync(data, byte, bytes, stream()));
}

}  // namespace tapconv::cuda
