// Copies of parts of arrays, on any device.
#pragma once

#include <cstddef>
#include <cstdint>

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv::detail::network {

/// Null, as on the meta device, stays null.
inline void* advanced(void* data, std::size_t bytes) {
  return data == nullptr ? nullptr : static_cast<std::byte*>(data) + bytes;
}

/// Copies `count` entries of the second axis between arrays that are alike but for the extent of that axis. With
/// `used_rows` it leaves padding out.
void copy_channels(const Context& context, const View& from, std::int64_t from_first, const View& to,
                   std::int64_t to_first, std::int64_t count, const std::int32_t* used_rows = nullptr);

/// Copies the rows of a matrix into another of the same width, as far as that has room.
void copy_rows(const Context& context, const View& from, const View& to, std::int64_t to_first);

/// Axis `i` of `to` is axis `axes[i]` of `from`.
void copy_permuted(const Context& context, const View& from, const Shape& axes, const View& to);

}  // namespace tapconv::detail::network
