#include "core/network/heap.h"

#include <algorithm>
#include <cstdint>

#include "core/generic/arrays.h"
#include "core/network/memory_plan.h"

namespace tapconv::detail::network {

Heap::Heap(const Context& outer, std::span<std::byte> memory) : outer_(outer), context_(outer), memory_(memory) {
  context_.allocator = [this](std::size_t bytes, Device device) { return take(bytes, device); };
}

Buffer Heap::take(std::size_t bytes, Device device) {
  bytes = round_up(bytes, kAlignment);
  std::size_t start = 0;
  for (const auto& [next, end] : ends_) {
    if (next - start >= bytes) break;
    start = end;
  }
  Buffer borrowed;
  if (start + bytes > memory_.size()) {
    const auto words = static_cast<std::int64_t>(bytes / size_of(DType::kInt32));
    borrowed = run(outer_, device, Allocate{DType::kInt32, {words}}).memory;
  }
  ends_.emplace(start, start + bytes);
  peak_bytes_ = std::max(peak_bytes_, start + bytes);
  void* data = borrowed ? borrowed.get() : memory_.data() + start;
  return {data, [this, start, borrowed](void* /*data*/) { ends_.erase(start); }};
}

}  // namespace tapconv::detail::network
