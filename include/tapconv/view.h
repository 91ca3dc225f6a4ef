// Views: how arrays reach the library. A view owns nothing.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace tapconv {

enum class DType : std::uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda, kMeta };
  Kind kind = Kind::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  /// Validates without computing. Its views need no memory, and an operation on them makes every check that needs no
  /// values or addresses. Results whose size depends on values have no rows.
  static constexpr Device meta() { return {Kind::kMeta, 0}; }
  friend bool operator==(const Device&, const Device&) = default;
};

/// A short list of extents, held by value.
class Shape {
 public:
  static constexpr int kMaxRank = 6;

  Shape() = default;
  /// These two constructors throw `std::invalid_argument` for more than `kMaxRank` extents.
  Shape(std::initializer_list<std::int64_t> extents);
  explicit Shape(std::span<const std::int64_t> extents);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] const std::int64_t* begin() const { return extents_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return begin() + rank_; }
  [[nodiscard]] std::int64_t back() const { return extents_[rank_ - 1]; }
  /// The product of the extents, saturating at the largest `int64_t`.
  [[nodiscard]] std::int64_t volume() const;
  std::int64_t operator[](int axis) const { return extents_[axis]; }
  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  std::array<std::int64_t, kMaxRank> extents_{};
  int rank_ = 0;
};

/// A contiguous row-major array, aligned to its element at least.
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  Shape shape;

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
  [[nodiscard]] std::size_t bytes() const { return static_cast<std::size_t>(shape.volume()) * size_of(dtype); }
};

std::string to_string(DType dtype);         ///< "float16"
std::string to_string(Device device);       ///< "cpu", "cuda:0", "meta"
std::string to_string(const Shape& shape);  ///< "[100, 32]"

}  // namespace tapconv
