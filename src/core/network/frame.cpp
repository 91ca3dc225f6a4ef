// Running a program's nodes in turn.

#include <utility>

#include "core/network/copies.h"
#include "core/network/program.h"

namespace tapconv::detail::network {

Frame::Frame(const Program& program, const Context& context, const View& workspace, std::span<const View> inputs,
             const RunOptions& options)
    : context(context),
      device(workspace.device),
      inputs(inputs),
      options(options),
      program_(program),
      workspace_(workspace.as<std::byte>()),
      slots_(program.nodes.size()),
      rows_(program.levels) {}

std::optional<Overflow> Frame::step() {
  const Node& node = program_.nodes[++current_];
  node.run(*this);
  if (node.starts_level) {
    const std::int64_t capacity = node.value.shape[0];
    const std::int64_t rows = device == Device::meta() ? capacity : slots_[current_].array.view.shape[0];
    if (rows > capacity) return Overflow{node.value.level, program_.node_infos[current_].name, rows, capacity};
    rows_[node.value.level] = rows;
  }
  for (const NodeId source : node.sources) {
    if (program_.nodes[source].last_reader == current_) slots_[source] = {};
  }
  return {};
}

View Frame::view(NodeId id) const {
  const Node& node = program_.nodes[id];
  const Value& value = node.value;
  const Shape shape = value.level == kNoLevel ? value.shape : Shape{rows_[value.level], value.shape[1]};
  void* data = node.storage == Storage::kPlanned ? advanced(workspace_, node.offset) : slots_[id].array.view.data;
  return {device == Device::meta() ? nullptr : data, value.dtype, device, shape};
}

View Frame::view(const Weight& weight) const {
  return {advanced(program_.weights.view.data, weight.offset), weight.dtype, device, weight.shape};
}

void Frame::set_result(Array array, Array byproduct) {
  slots_[current_].array = std::move(array);
  slots_[current_].byproduct = std::move(byproduct);
}

}  // namespace tapconv::detail::network
