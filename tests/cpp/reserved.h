// Huge arrays for tests of 64-bit offsets.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace tapconv::test {

/// Zeros that take memory only where they are written.
template <class T>
class Reserved {
 public:
  explicit Reserved(std::int64_t count)
      : bytes_(count * sizeof(T)),
        memory_(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
  }
  Reserved(const Reserved&) = delete;
  Reserved& operator=(const Reserved&) = delete;
  ~Reserved() { munmap(memory_, bytes_); }

  T& operator[](std::int64_t index) const { return static_cast<T*>(memory_)[index]; }

 private:
  std::size_t bytes_;
  void* memory_;
};

}  // namespace tapconv::test
