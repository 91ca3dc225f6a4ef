// Memory from the caller's allocator, or else from the heap.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tapconv/context.h"

namespace tapconv::cpu {

inline constexpr int kCacheLine = 64;

/// A stride for rows of `columns`: an odd number of cache lines, so that a column does not crowd into a few cache sets.
constexpr std::int64_t spread_stride(std::int64_t columns, int value_bytes) {
  const std::int64_t line = kCacheLine / value_bytes;
  return ((columns + line - 1) / line | 1) * line;
}

/// Uninitialised memory aligned to a cache line, or null for zero bytes. Call it on the caller's thread only.
Buffer allocate(const Context& context, std::size_t bytes);

/// Asks for huge pages for a result of which every byte is about to be written. A large result is fresh from the system
/// on every call, and faulting it in by small pages adds a third to the time of a narrow layer.
void prefer_huge_pages(void* data, std::size_t bytes);

/// An uninitialised result from `allocate`, to be handed to the caller.
Array make_array(const Context& context, DType dtype, const Shape& shape);

/// An uninitialised array from `allocate`.
template <class T>
class Storage {
 public:
  Storage(const Context& context, std::int64_t count) : memory_(allocate(context, count * sizeof(T))) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](std::int64_t index) const { return data()[index]; }

 private:
  Buffer memory_;
};

}  // namespace tapconv::cpu
