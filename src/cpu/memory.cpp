#include "cpu/memory.h"

#include <new>

namespace tapconv::cpu {

Buffer allocate(const Context& context, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (context.allocator) return context.allocator(bytes, Device::cpu());
  static constexpr std::align_val_t kAlignment{kCacheLine};
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

Array make_array(const Context& context, DType dtype, const Shape& shape) {
  Array array{{nullptr, dtype, Device::cpu(), shape}, nullptr};
  array.memory = allocate(context, array.view.bytes());
  array.view.data = array.memory.get();
  return array;
}

}  // namespace tapconv::cpu
