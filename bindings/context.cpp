#include "context.h"

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <stdexcept>
#include <string_view>

#include "pytorch.h"
#include "tensor.h"

namespace tapconv::python {
namespace {

Buffer allocate(std::size_t bytes, Device device) {
  if (const dlpack::ExchangeApi* exchange = pytorch().exchange) {
    auto extent = static_cast<std::int64_t>(bytes);
    std::int64_t stride = 1;
    const auto type = device.kind == Device::Kind::kCuda ? dlpack::Device::kCuda : dlpack::Device::kCpu;
    dlpack::Tensor prototype{nullptr, {type, device.index}, 1, {dlpack::DataType::kUInt, 8}, &extent, &stride, 0};
    dlpack::ManagedTensor* managed = nullptr;
    const auto ignore_error = [](void*, const char*, const char*) {};
    if (exchange->allocate(&prototype, &managed, nullptr, ignore_error) == 0) {
      return {managed->tensor.begin(), [managed](void*) { managed->release(managed); }};
    }
    // DLPack reduces an error to its text. Asking again through Python raises the real `torch.OutOfMemoryError`.
  }
  return allocate_tensor(bytes, device);
}

void free_raw(void* data) {
  if (!nb::is_alive()) return;  // The process is ending, and takes the memory with it.
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending;  // Sets aside any error that is being raised, and drops one of this call.
  Py_XDECREF(PyObject_CallFunction(pytorch().raw_free.ptr(), "K", reinterpret_cast<std::uintptr_t>(data)));
}

/// On the current GPU. A small layer makes several allocations, and would spend most of their time on the tensors.
Buffer allocate_raw(std::size_t bytes, std::uintptr_t stream) {
  const nb::gil_scoped_acquire gil;
  return {reinterpret_cast<void*>(nb::cast<std::uintptr_t>(pytorch().raw_allocate(bytes, stream))), free_raw};
}

void parallel_for(std::int64_t count, const std::function<void(std::int64_t, std::int64_t)>& body) {
  // PyTorch would reduce an exception to a status, so the first one is carried past it.
  struct Loop {
    decltype(body) run;
    std::atomic_flag failed{};
    std::exception_ptr error{};
  } loop{body};
  const auto run_range = [](std::int64_t begin, std::int64_t end, void* state) {
    Loop& shared = *static_cast<Loop*>(state);
    try {
      shared.run(begin, end);
    } catch (...) {
      if (!shared.failed.test_and_set()) shared.error = std::current_exception();
    }
  };
  if (pytorch().parallel_for(0, count, 1, run_range, &loop) != 0) throw std::runtime_error("torch_parallel_for failed");
  if (loop.error) std::rethrow_exception(loop.error);
}

bool printing_plans = false;  // The GIL guards it.

void print_plan(std::string_view line) {
  std::fprintf(stderr, "tapconv: %.*s\n", static_cast<int>(line.size()), line.data());
}

}  // namespace

void print_plans(bool enabled) { printing_plans = enabled; }

Context current_context(Device device) {
  const PyTorch& torch = pytorch();
  Context context;
  context.allocator = allocate;
  if (printing_plans) context.log = print_plan;
  if (device.kind == Device::Kind::kCuda) {
    const auto stream = nb::cast<std::uintptr_t>(torch.get_raw_stream(device.index));
    context.stream = reinterpret_cast<void*>(stream);
    if (can_allocate_quickly(device) && !torch.raw_allocate.is_none() && !torch.raw_free.is_none()) {
      context.allocator = [stream](std::size_t bytes, Device /*device*/) { return allocate_raw(bytes, stream); };
    }
  } else {
    context.threads = nb::cast<int>(torch.get_num_threads());
    if (torch.parallel_for != nullptr) context.parallel_for = parallel_for;
  }
  return context;
}

}  // namespace tapconv::python
