#include "weight_copies.h"

#include <array>
#include <limits>

#include "core/backend.h"
#include "core/check.h"
#include "module.h"

namespace tapconv::python {
namespace {

nb::object strided(const Operand& array, const Shape& shape, const Shape& strides, std::int64_t first) {
  const std::int64_t offset = nb::cast<std::int64_t>(array.tensor.attr("storage_offset")()) + first;
  return array.tensor.attr("as_strided")(Extents(shape.begin(), shape.end()), Extents(strides.begin(), strides.end()),
                                         offset);
}

}  // namespace

void check_reach(const View& array, const Shape& shape, const Shape& strides, std::int64_t first) {
  detail::check_floating("weight", array.dtype);
  detail::require(strides.rank() == shape.rank(), "a weight of shape ", shape, " cannot have the strides ", strides);
  std::int64_t last = first;
  for (int axis = 0; axis < shape.rank(); ++axis) last += (shape[axis] - 1) * strides[axis];
  detail::require(last < array.shape.volume(), "a weight of shape ", array.shape, " cannot be read as ", shape);
}

Shape strides_of(const Shape& shape) {
  std::array<std::int64_t, Shape::kMaxRank> strides{};
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) strides[axis] = std::exchange(stride, stride * shape[axis]);
  return Shape(std::span(strides).first(shape.rank()));
}

View WeightCopies::gather(const Operand& from, const Shape& shape, const Shape& strides, const Operand& to,
                          std::int64_t first) {
  add(&from, strides, to, strides_of(shape), first, shape);
  return part_of(to.view, first, shape);
}

void WeightCopies::scatter(const Operand& from, const Shape& strides, const Operand& to) {
  add(&from, strides_of(from.view.shape), to, strides, 0, from.view.shape);
}

void WeightCopies::clear(const Operand& to) { add(nullptr, {1}, to, {1}, 0, {to.view.shape.volume()}); }

void WeightCopies::add(const Operand* from, const Shape& from_strides, const Operand& to, const Shape& to_strides,
                       std::int64_t first, const Shape& shape) {
  if (shape.volume() == 0) return;
  const View& source = (from != nullptr ? *from : to).view;
  detail::require(source.device == to.view.device, "weight is on ", source.device, ", but input is on ",
                  to.view.device);
  check_reach(source, shape, from_strides, 0);
  check_reach(to.view, shape, to_strides, first);
  if (source.device.kind == Device::Kind::kCuda && source.shape.volume() < std::numeric_limits<int>::max() / 2) {
    copies_.push_back({from != nullptr ? source.data : nullptr, part_of(to.view, first, shape).data, source.dtype,
                       to.view.dtype, shape, from_strides, to_strides});
    if (from != nullptr) sources_.push_back(from->tensor);
  } else {
    left_to_pytorch_.emplace_back(strided(to, shape, to_strides, first),
                                  from != nullptr ? strided(*from, shape, from_strides, 0) : nb::none());
  }
}

void WeightCopies::run(Device device) const {
  if (!copies_.empty()) detail::run(current_context(device), device, detail::CopyWeights{copies_});
  for (const auto& [to, from] : left_to_pytorch_) from.is_none() ? to.attr("zero_")() : to.attr("copy_")(from);
}

}  // namespace tapconv::python
