// The bytes of a network file: its header, its checksum, and the fields that follow. docs/network-format.md has them
// all.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "tapconv/view.h"

namespace tapconv::detail::network {

using Bytes = std::span<const std::byte>;

/// Reads a file, but only its header unless that is in order.
std::vector<std::byte> read_file(const std::filesystem::path& path, std::int64_t max_bytes);

/// What follows the header, once the version, the length and the checksum have been found right.
Bytes checked_body(Bytes file, std::int64_t max_bytes);

/// Takes fields in turn. Each is checked against the bytes that are left before anything is allocated for it.
class FieldReader {
 public:
  explicit FieldReader(Bytes body) : left_(body) {}

  std::int64_t integer();
  /// `name` is what a message calls it.
  std::int64_t integer(const char* name, std::int64_t least, std::int64_t most);
  bool flag() { return integer("a flag", 0, 1) != 0; }
  /// The length of a list, whose members take a word or more each.
  int count();
  double real();
  Shape shape();
  /// Printable ASCII.
  std::string text();
  /// A floating dtype.
  DType dtype();
  /// Also skips the padding after them.
  Bytes bytes(std::int64_t count);

  [[nodiscard]] std::int64_t bytes_left() const { return std::ssize(left_); }

 private:
  Bytes left_;
};

}  // namespace tapconv::detail::network
