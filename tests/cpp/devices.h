// The devices that a test can use, and copies to and from them.
#pragma once

#ifdef TAPCONV_TEST_CUDA
#include <cuda_runtime.h>
#endif

#include <cstring>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "support.h"

namespace tapconv::test {

/// The CPU, and a GPU where there is one.
inline std::vector<Device> devices() {
#ifdef TAPCONV_TEST_CUDA
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) return {Device::cpu(), Device::cuda()};
#endif
  return {Device::cpu()};
}

/// One thread's use of a device: a stream of its own, and an allocator that counts what it has lent.
class Session {
 public:
  explicit Session(Device device) : device_(device) {
#ifdef TAPCONV_TEST_CUDA
    if (device.kind == Device::Kind::kCuda) {
      cudaStream_t created = nullptr;
      check(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking));
      stream_ = {created, cudaStreamDestroy};
    }
#endif
    context_.stream = stream_.get();
    context_.allocator = [stream = stream_, lent = lent_](std::size_t bytes, Device /*device*/) {
      *lent += bytes;
      return Buffer(allocate(stream.get(), bytes), [=](void* memory) {
        *lent -= bytes;
        release(stream.get(), memory);
      });
    };
  }

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] std::size_t lent_bytes() const { return *lent_; }

  [[nodiscard]] Array upload(const View& host) const {
    Array array{{nullptr, host.dtype, device_, host.shape}, nullptr};
    if (host.bytes() > 0) array.memory = context_.allocator(host.bytes(), device_);
    array.view.data = array.memory.get();
    copy(array.view.data, host.data, host.bytes());
    return array;
  }

  void overwrite(const View& view, const View& host) const { copy(view.data, host.data, host.bytes()); }

  /// A function that does `work` again: on a GPU by replaying a graph of it.
  [[nodiscard]] std::function<void()> capture(const std::function<void()>& work) const {
#ifdef TAPCONV_TEST_CUDA
    if (auto* stream = static_cast<cudaStream_t>(stream_.get())) {
      cudaGraph_t graph = nullptr;
      cudaGraphExec_t created = nullptr;
      check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
      work();
      check(cudaStreamEndCapture(stream, &graph));
      check(cudaGraphInstantiate(&created, graph));
      check(cudaGraphDestroy(graph));
      const std::shared_ptr<CUgraphExec_st> executable(created, cudaGraphExecDestroy);
      return [=] { check(cudaGraphLaunch(executable.get(), stream)); };
    }
#endif
    return work;
  }

  [[nodiscard]] Values download(const View& view) const {
    const Tensor host(view.dtype, view.shape);
    copy(host.view().data, view.data, view.bytes());
    return host.values();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};

  // Only a GPU has a stream.
  static void* allocate([[maybe_unused]] void* stream, std::size_t bytes) {
#ifdef TAPCONV_TEST_CUDA
    if (void* memory = nullptr; stream != nullptr) {
      check(cudaMallocAsync(&memory, bytes, static_cast<cudaStream_t>(stream)));
      return memory;
    }
#endif
    return ::operator new(bytes, kAlignment);
  }

  static void release([[maybe_unused]] void* stream, void* memory) {
#ifdef TAPCONV_TEST_CUDA
    if (stream != nullptr) return static_cast<void>(cudaFreeAsync(memory, static_cast<cudaStream_t>(stream)));
#endif
    ::operator delete(memory, kAlignment);
  }

  void copy(void* to, const void* from, std::size_t bytes) const {
    if (bytes == 0) return;
#ifdef TAPCONV_TEST_CUDA
    if (auto* stream = static_cast<cudaStream_t>(stream_.get())) {
      check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
      return check(cudaStreamSynchronize(stream));
    }
#endif
    std::memcpy(to, from, bytes);
  }

#ifdef TAPCONV_TEST_CUDA
  static void check(cudaError_t status) {
    if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
  }
#endif

  Device device_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<std::size_t> lent_ = std::make_shared<std::size_t>(0);
  Context context_;
};

}  // namespace tapconv::test
