#include "cpu/memory.h"

#include <new>

namespace tapconv::cpu {

Buffer allocate(const Context& context, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (context.allocator) return context.allocator(bytes, Device::cpu());
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

}  // namespace tapconv::cpu
