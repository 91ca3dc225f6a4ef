#include "core/network/frame.h"

#include "core/network/copies.h"
#include "core/network/heap.h"

namespace tapconv::detail::network {

View result_of(const Node& node, const View& workspace, const Report* report) {
  const Value& value = node.value;
  const bool counted = report != nullptr && value.level != kNoLevel;
  return {node.storage == Storage::kExternal ? nullptr : advanced(workspace.data, node.offset), value.dtype,
          workspace.device, counted ? Shape{*report->used_rows(value.level), value.shape[1]} : value.shape};
}

Frame::Frame(const Program& program, const Context& context, const View& workspace, std::span<const View> inputs,
             const RunOptions& options)
    : context(context),
      device(workspace.device),
      inputs(inputs),
      options(options),
      report(workspace.data, program.levels),
      program_(program),
      workspace_(workspace),
      slots_(program.nodes.size()) {
  run(context, device, StartFrame{options.rows, static_cast<int>(inputs.front().shape[0]), report.input()});
}

void Frame::step() {
  ++current_;
  node().run(*this);
  for (const NodeId source : node().sources) {
    if (program_.nodes[source].last_reader == current_) slots_[source] = {};
  }
}

const std::int32_t* Frame::used_rows(NodeId id) const {
  const int level = program_.nodes[id].value.level;
  return is_padded() && level != kNoLevel ? report.used_rows(level) : nullptr;
}

View Frame::view(NodeId id) const {
  return result_of(program_.nodes[id], workspace_, device == Device::cpu() ? &report : nullptr);
}

View Frame::view(const Weight& weight) const {
  return {advanced(program_.weights.view.data, weight.offset), weight.dtype, device, weight.shape};
}

LevelRoom Frame::new_level() const {
  const View coords = result_of(node(), workspace_);
  const int level = node().value.level;
  return {coords.as<std::int32_t>(), static_cast<int>(coords.shape[0]), static_cast<int>(coords.shape[1]),
          report.used_rows(level), report.found_rows(level)};
}

std::size_t run_frame(const Program& program, const Context& context, const View& workspace,
                      std::span<const View> inputs, const RunOptions& options) {
  Heap heap(context, {static_cast<std::byte*>(advanced(workspace.data, program.array_bytes)), program.heap_bytes});
  Frame frame(program, program.device == Device::cpu() ? context : heap.context(), workspace, inputs, options);
  for (std::size_t id = 0; id < program.nodes.size(); ++id) {
    frame.step();
    if (options.after_node) options.after_node(id);
  }
  return heap.peak_bytes();
}

}  // namespace tapconv::detail::network
