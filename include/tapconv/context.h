// The context: the memory, stream and threads that the caller lends to an operation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "tapconv/view.h"

namespace tapconv {

/// Memory that goes back to its allocator when the last copy is dropped.
using Buffer = std::shared_ptr<void>;

/// An array that the library allocated, and the memory that it lives in. An empty one has no memory and null data.
struct Array {
  View view;
  Buffer memory;
};

/// Returns `bytes` (never zero) of memory on `device`, aligned to 64 bytes on the CPU and 256 on a GPU, or throws.
/// The library drops a GPU buffer as soon as the work that uses it is queued, so its release must be ordered on the
/// context's stream, as it is with `cudaFreeAsync` and with PyTorch's allocator. Called on the calling thread only.
using Allocator = std::function<Buffer(std::size_t bytes, Device device)>;

/// Calls `body(begin, end)` on disjoint ranges that cover [0, count), on any threads, and returns when all are done.
using ParallelFor =
    std::function<void(std::int64_t count, const std::function<void(std::int64_t begin, std::int64_t end)>& body)>;

struct Context {
  Allocator allocator;       ///< If empty: the C++ heap, or `cudaMallocAsync`.
  void* stream = nullptr;    ///< The `cudaStream_t` that GPU work is queued on.
  ParallelFor parallel_for;  ///< If empty: the library's own pool.
  int threads = 1;           ///< How many threads CPU work is divided among. Results do not depend on it.
  /// If set, receives a line of text, without a newline, for each kernel choice. Called on the calling thread only.
  std::function<void(std::string_view)> log{};
};

}  // namespace tapconv
