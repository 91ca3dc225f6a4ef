#include "cpu/runtime/memory.h"

#include <sys/mman.h>

#include <memory>
#include <new>

namespace tapconv::cpu {

Buffer allocate(const Context& context, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (context.allocator) return context.allocator(bytes, Device::cpu());
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  constexpr std::size_t kLeastBytes = 2 * kHugePage;  // A range of this size contains an aligned huge page.
  if (bytes < kLeastBytes) return;
  std::align(kHugePage, kHugePage, data, bytes);
  madvise(data, bytes - bytes % kHugePage, MADV_HUGEPAGE);  // It is only advice, so a refusal does not matter.
#endif
}

Array make_array(const Context& context, DType dtype, const Shape& shape) {
  Array array{{nullptr, dtype, Device::cpu(), shape}, nullptr};
  array.memory = allocate(context, array.view.bytes());
  array.view.data = array.memory.get();
  return array;
}

}  // namespace tapconv::cpu
