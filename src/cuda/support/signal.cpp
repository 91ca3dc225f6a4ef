#include "cuda/support/signal.h"

#include <algorithm>
#include <atomic>

namespace tapconv::cuda {

Signal::Signal(const Queue& queue) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(queue.stream(), &status));
  if (status != cudaStreamCaptureStatusNone) return;

  constexpr std::size_t kSlots = 4096;
  static std::uint64_t* const slots = [] {
    std::uint64_t* memory = nullptr;
    check(cudaHostAlloc(&memory, kSlots * sizeof(std::uint64_t), cudaHostAllocPortable | cudaHostAllocMapped));
    std::fill_n(memory, kSlots, 0);
    return memory;
  }();
  static std::atomic<std::uint64_t> tickets = 0;
  ticket_ = ++tickets;
  slot_ = slots + ticket_ % kSlots;
}

}  // namespace tapconv::cuda
