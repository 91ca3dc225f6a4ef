#include "core/network/node_reader.h"

#include <algorithm>
#include <array>

#include "core/check.h"
#include "core/geometry.h"
#include "core/network/memory_plan.h"

namespace tapconv::detail::network {

Source NodeReader::source() {
  const auto source = static_cast<NodeId>(integer("the index of an earlier node", 0, id() - 1));
  sources_.push_back(source);
  return {program_.nodes[source].value, source};
}

Source NodeReader::source(Value::Kind kind) {
  constexpr std::array kNames{"sites", "a map", "an array"};
  const Source found = source();
  require(found.kind == kind, "it needs ", kNames[static_cast<int>(kind)], ", but node ", found.id, " is ",
          kNames[static_cast<int>(found.kind)]);
  return found;
}

Source NodeReader::features(int level) {
  const Source found = array();
  require(found.level == level, "it needs features on level ", level, ", but those of node ", found.id, " are not");
  return found;
}

Weight NodeReader::weight() {
  const Weight weight{dtype(), shape(), program_.weight_bytes};
  const std::int64_t elements = weight.shape.volume();
  require(weight.shape.rank() > 0 && elements > 0, "a constant is empty: ", weight.shape);
  require(elements <= bytes_left(), "a constant of shape ", weight.shape, " does not fit the rest of the file");
  const Bytes values = bytes(elements * size_of(weight.dtype));
  constants_.push_back({values, weight.offset});
  program_.weight_bytes += round_up(values.size(), kAlignment);
  return weight;
}

Geometry NodeReader::geometry() { return {shape(), shape(), shape(), shape(), flag()}; }

StoredEpilogue NodeReader::epilogue(const Value& result) {
  constexpr std::array kCodes{Activation::kNone, Activation::kRelu, Activation::kLeakyRelu,
                              Activation::kSilu, Activation::kGelu, Activation::kGeluTanh};
  std::optional<NodeId> residual;
  if (flag()) {
    const Source found = array();
    require(found.level == result.level && found.shape == result.shape && found.dtype == result.dtype,
            "its residual, node ", found.id, ", differs from its result in level, shape or dtype");
    residual = found.id;
  }
  return {residual, kCodes[integer("an activation", 0, std::ssize(kCodes) - 1)], real()};
}

Value array_value(DType dtype, const Shape& shape, int level) {
  require(shape.rank() >= 2 && shape.volume() > 0, "an array needs two axes or more, and no empty one, not ", shape);
  require(shape[0] <= kMaxRows && shape[1] <= kMaxRows && shape.volume() <= kMaxCells / size_of(dtype) &&
              Shape(std::span(shape.begin() + 2, shape.end())).volume() <= kMaxRows,
          "an array of shape ", shape, " is beyond the limit of ", kMaxRows, " rows, channels or cells");
  return {.dtype = dtype, .shape = shape, .level = level};
}

Value with_channels(const Value& array, std::int64_t channels) {
  std::array<std::int64_t, Shape::kMaxRank> extents{};
  std::ranges::copy(array.shape, extents.begin());
  extents[1] = channels;
  return array_value(array.dtype, Shape(std::span(extents).first(array.shape.rank())), array.level);
}

Shape permuted(const Shape& shape, const Shape& axes) {
  std::array<std::int64_t, Shape::kMaxRank> extents{};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const auto* place = std::ranges::find(axes, axis);
    require(axes.rank() == shape.rank() && place != axes.end(), axes, " is not an order of the axes of ", shape);
    extents[place - axes.begin()] = shape[axis];
  }
  return Shape(std::span(extents).first(shape.rank()));
}

}  // namespace tapconv::detail::network
