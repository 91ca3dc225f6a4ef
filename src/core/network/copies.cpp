#include "core/network/copies.h"

#include <algorithm>
#include <span>

#include "core/generic/arrays.h"

namespace tapconv::detail::network {
namespace {

/// In elements.
std::int64_t stride_of(const Shape& shape, std::int64_t axis) {
  return Shape(std::span(shape.begin() + axis + 1, shape.end())).volume();
}

}  // namespace

void copy_channels(const Context& context, const View& from, std::int64_t from_first, const View& to,
                   std::int64_t to_first, std::int64_t count, const std::int32_t* used_rows) {
  if (from.shape[0] == 0) return;
  const std::int64_t channel_bytes = stride_of(from.shape, 1) * size_of(from.dtype);
  const void* source = advanced(from.data, from_first * channel_bytes);
  void* target = advanced(to.data, to_first * channel_bytes);
  const std::int64_t run = count * channel_bytes;
  const std::int64_t from_pitch = from.shape[1] * channel_bytes;
  const std::int64_t to_pitch = to.shape[1] * channel_bytes;

  // The widest unit that divides all addresses and lengths is the lowest bit that any of them has.
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(source) | reinterpret_cast<std::uintptr_t>(target) |
                              static_cast<std::uintptr_t>(run | from_pitch | to_pitch | 16);
  const auto unit = static_cast<int>(bits & (~bits + 1));
  detail::run(context, from.device,
              CopyStrided{source,
                          target,
                          unit,
                          2,
                          {from.shape[0], run / unit},
                          {from_pitch / unit, 1},
                          {to_pitch / unit, 1},
                          used_rows});
}

void copy_rows(const Context& context, const View& from, const View& to, std::int64_t to_first) {
  const Shape shape{std::min(from.shape[0], to.shape[0] - to_first), from.shape[1]};
  const View part{advanced(to.data, to_first * to.shape[1] * size_of(to.dtype)), to.dtype, to.device, shape};
  copy_channels(context, {from.data, from.dtype, from.device, shape}, 0, part, 0, shape[1]);
}

void copy_permuted(const Context& context, const View& from, const Shape& axes, const View& to) {
  CopyStrided job{from.data, to.data, size_of(from.dtype), axes.rank(), {}, {}, {}};
  for (int axis = 0; axis < axes.rank(); ++axis) {
    job.extents[axis] = to.shape[axis];
    job.from_strides[axis] = stride_of(from.shape, axes[axis]);
    job.to_strides[axis] = stride_of(to.shape, axis);
  }
  detail::run(context, from.device, job);
}

}  // namespace tapconv::detail::network
