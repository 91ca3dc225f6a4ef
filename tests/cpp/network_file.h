// Writes network files from their documentation. It shares no code with the library.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <span>
#include <string_view>
#include <vector>

#include "tapconv/view.h"

namespace tapconv::test {

using File = std::vector<std::byte>;

inline constexpr std::size_t kHeaderBytes = 24;

/// Puts a header with the right length and checksum in front of a body.
inline File sealed(std::span<const std::byte> body) {
  std::uint32_t sum = 0xffffffff;
  for (const std::byte byte : body) {
    sum ^= std::to_integer<std::uint32_t>(byte);
    for (int bit = 0; bit < 8; ++bit) sum = (sum >> 1) ^ (0xedb88320 * (sum & 1));
  }
  const std::uint64_t header[]{0x0a1a0a0d50415489, 1 | std::uint64_t{~sum} << 32, body.size()};
  File file(kHeaderBytes + body.size());
  std::memcpy(file.data(), header, kHeaderBytes);
  if (!body.empty()) std::memcpy(file.data() + kHeaderBytes, body.data(), body.size());
  return file;
}

/// One of the files in tests/data.
inline std::filesystem::path stored_path(std::string_view name) {
  return std::filesystem::path(TAPCONV_TEST_DATA) / name;
}

inline File stored_file(std::string_view name) {
  File file(std::filesystem::file_size(stored_path(name)));
  std::ifstream(stored_path(name), std::ios::binary).read(reinterpret_cast<char*>(file.data()), std::ssize(file));
  return file;
}

/// Appends fields by their types. A `View` is a constant.
class Body {
 public:
  template <class... Fields>
  Body& add(const Fields&... fields) {
    (put(fields), ...);
    return *this;
  }
  [[nodiscard]] File file() const { return sealed(bytes_); }

 private:
  void put_bytes(const void* data, std::size_t count) {
    bytes_.insert(bytes_.end(), static_cast<const std::byte*>(data), static_cast<const std::byte*>(data) + count);
    bytes_.resize((bytes_.size() + 7) / 8 * 8);
  }
  void put(std::int64_t integer) { put_bytes(&integer, sizeof(integer)); }
  void put(int integer) { put(std::int64_t{integer}); }
  void put(double real) { put(std::bit_cast<std::int64_t>(real)); }
  void put(DType dtype) { put(static_cast<int>(dtype)); }
  void put(std::string_view text) {
    put(std::ssize(text));
    put_bytes(text.data(), text.size());
  }
  void put(const Shape& shape) {
    put(shape.rank());
    for (const std::int64_t extent : shape) put(extent);
  }
  void put(const View& constant) {
    add(constant.dtype, constant.shape);
    put_bytes(constant.data, constant.bytes());
  }

  File bytes_;
};

}  // namespace tapconv::test
