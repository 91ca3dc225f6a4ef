// One call's use of a GPU: the right device, the caller's stream and the caller's memory.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <type_traits>
#include <vector>

#include "core/geometry.h"
#include "cuda/plan/plan.h"
#include "cuda/support/driver.h"
#include "tapconv/context.h"

namespace tapconv::cuda {

using detail::ceil_div;
using detail::round_up;

/// Throws `std::runtime_error` unless `status` is success.
void check(cudaError_t status);

/// Throws `std::runtime_error` for a GPU that is too old.
detail::Chip chip_of(Device device);

/// Cuts arrays out of one block of memory, since each allocation costs as much host time as a launch.
class Arena {
 public:
  explicit Arena(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  /// Without memory, an arena only measures and its arrays are null.
  template <class T>
  T* take(std::int64_t count) {
    std::byte* array = memory_ == nullptr ? nullptr : memory_ + bytes_;
    bytes_ += round_up<std::size_t>(count * sizeof(T), 256);
    return reinterpret_cast<T*>(array);
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  std::size_t bytes_ = 0;
};

struct Launch {
  int blocks, threads, shared_bytes = 0;
  int cluster = 1;  ///< Blocks that run together.
  /// Whether the kernel may run alongside those before it, because it reads nothing that was written since the last
  /// `Queue::pdl_fence`. The kernel must also pass this to `ptx::pdl_wait_and_trigger`, or it waits all the same.
  bool pdl_skip_wait = false;
  /// Whether to use PDL even on a queue without it, or with a grid that `would_crowd`. The kernel must start with
  /// `ptx::pdl_wait`, which does not let the next kernel start early.
  bool pdl_waits = false;
};

/// Makes the device current while it lives, and holds the call's scratch memory.
class Queue {
 public:
  /// With `pdl`, kernels use programmatic dependent launch where the chip has it: each may start before the one ahead
  /// of it has ended, which saves a microsecond or two. They must then all call `ptx::pdl_wait_and_trigger`.
  Queue(const Context& context, Device device, bool pdl = false);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;

  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const detail::Chip& chip() const { return chip_; }
  [[nodiscard]] cudaStream_t stream() const { return static_cast<cudaStream_t>(context_.stream); }

  /// Gives the context's log the line that `describe()` returns. Without a log, `describe` is not called.
  template <class Describe>
  void log(Describe describe) const {
    if (context_.log) context_.log(describe());
  }

  /// Memory that may outlive the call.
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  /// Memory that is released with the queue.
  template <class T = std::byte>
  T* scratch(std::int64_t count) {
    return static_cast<T*>(scratch_.emplace_back(allocate(count * sizeof(T))).get());
  }

  /// Calls `lay_out(arena)` twice: to measure the arrays that it takes, and then with memory for them.
  template <class LayOut>
  [[nodiscard]] Buffer allocate_arrays(LayOut lay_out) const {
    Arena measure;
    lay_out(measure);
    Buffer memory = allocate(measure.bytes());
    Arena arena(memory.get());
    lay_out(arena);
    return memory;
  }
  template <class LayOut>
  const Buffer& scratch_arrays(LayOut lay_out) {
    return scratch_.emplace_back(allocate_arrays(lay_out));
  }

  /// Lets a kernel ask for all of the shared memory that a block may have.
  void allow_shared_memory(const void* kernel) const;
  /// Whether a grid of small blocks is too large for PDL. The blocks of a kernel that starts early pile up on whichever
  /// multiprocessors are free. That costs more than the overlap gains if they are many and small, or if many small
  /// blocks before them leave few multiprocessors free.
  [[nodiscard]] bool would_crowd(int small_blocks) const { return small_blocks > chip_.multiprocessors / 2; }
  /// Launches the next kernel without PDL, so that it starts only when all before it have ended. Later kernels that
  /// skip their wait rely on this to see the earlier writes.
  void pdl_fence() const { pdl_fenced_ = true; }
  void launch_blocks(const void* kernel, const Launch& launch, void** arguments) const;

  void fill(void* data, int byte, std::size_t bytes) const;
  void wait() const { check(cudaStreamSynchronize(stream())); }
  /// Waits for the work so far, but not for that which `queue_more` adds.
  void wait_while(const std::function<void()>& queue_more) const;

  /// Host memory for a kernel's answer, which may be read after `wait`. That is quicker than a copy from the device.
  template <class T>
  T* mailbox() {
    static_assert(sizeof(T) <= kMailboxBytes);
    if (!mailbox_) mailbox_ = borrow_mailbox();
    return static_cast<T*>(mailbox_.get());
  }
  /// Copies a value to the host, which waits for the stream.
  template <class T>
  T read(const T* value) {
    check(cudaMemcpyAsync(mailbox<T>(), value, sizeof(T), cudaMemcpyDeviceToHost, stream()));
    wait();
    return *mailbox<T>();
  }

#ifdef __CUDACC__
  static constexpr int kThreads = 256;

  /// Runs `kernel` on at least `threads` threads, in whole blocks of `kThreads`.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), std::int64_t threads, const Arguments&... arguments) const {
    launch_as({static_cast<int>(ceil_div<std::int64_t>(threads, kThreads)), kThreads}, kernel, arguments...);
  }

  template <class... Parameters>
  void launch_as(const Launch& launch, void (*kernel)(Parameters...),
                 std::type_identity_t<Parameters>... arguments) const {
    std::array<void*, sizeof...(arguments)> addresses{static_cast<void*>(&arguments)...};
    if (launch.blocks > 0) launch_blocks(reinterpret_cast<const void*>(kernel), launch, addresses.data());
  }

  /// Runs a kernel whose blocks wait for one another. Returns false if the GPU, being shared, cannot hold them all.
  template <class... Parameters>
  bool try_launch_together(void (*kernel)(Parameters...), int blocks, int threads, std::size_t shared_bytes,
                           Parameters... arguments) const {
    std::array<void*, sizeof...(arguments)> addresses{static_cast<void*>(&arguments)...};
    const cudaError_t status = cudaLaunchCooperativeKernel(reinterpret_cast<const void*>(kernel), blocks, threads,
                                                           addresses.data(), shared_bytes, stream());
    if (status == cudaErrorCooperativeLaunchTooLarge) {
      cudaGetLastError();
      return false;
    }
    check(status);
    return true;
  }
#endif

 private:
  static constexpr std::size_t kMailboxBytes = 4096;
  static Buffer borrow_mailbox();

  const Context& context_;
  Device device_;
  detail::Chip chip_;
  bool pdl_;
  mutable bool crowded_ = false;  // Whether the last launch `would_crowd`.
  mutable bool pdl_fenced_ = false;
  DeviceGuard guard_;
  std::vector<Buffer> scratch_;
  Buffer mailbox_;
};

#ifdef __CUDACC__
inline constexpr unsigned kWholeWarp = 0xffffffff;

__device__ inline bool lies_within(int position, int extent) {
  return static_cast<unsigned>(position) < static_cast<unsigned>(extent);
}

__device__ inline std::int64_t thread_index() { return std::int64_t{blockIdx.x} * Queue::kThreads + threadIdx.x; }
#endif

}  // namespace tapconv::cuda
