// The part of a GPU's workspace that holds maps and scratch space.
//
// All shapes there are those of the capacities, so every frame takes and returns the same blocks in the same order.
// Loading runs one frame on a heap without memory, and so learns how large the heap must be.
#pragma once

#include <cstddef>
#include <map>
#include <span>

#include "tapconv/context.h"

namespace tapconv::detail::network {

/// Gives out the lowest place that fits. A block that would end beyond the memory comes from the caller's allocator.
class Heap {
 public:
  Heap(const Context& outer, std::span<std::byte> memory);
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  /// The outer context, with this heap as its allocator. Buffers must not outlive the heap.
  [[nodiscard]] const Context& context() const { return context_; }
  /// The memory that would have held every block so far.
  [[nodiscard]] std::size_t peak_bytes() const { return peak_bytes_; }

 private:
  Buffer take(std::size_t bytes, Device device);

  const Context& outer_;
  Context context_;
  std::span<std::byte> memory_;
  std::map<std::size_t, std::size_t> ends_;  // Of the blocks in use, by their starts.
  std::size_t peak_bytes_ = 0;
};

}  // namespace tapconv::detail::network
