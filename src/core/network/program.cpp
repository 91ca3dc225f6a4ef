// Loading a program: reading its nodes, checking them, planning their memory and uploading their weights.

#include "core/network/program.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/check.h"
#include "core/generic/arrays.h"
#include "core/network/memory_plan.h"
#include "core/network/node_reader.h"

namespace tapconv::detail::network {
namespace {

/// Planning takes time in the square of the number of nodes.
constexpr int kMaxNodes = 1 << 14;
/// Of a node's name. It is repeated in the infos of outputs.
constexpr std::size_t kMaxName = 1024;
/// No `max_bytes` counts for more, so that no sum of sizes can wrap.
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 46;

/// Adds the node's name to the message of a refusal.
template <class Body>
void naming_node(const NodeInfo& info, std::size_t index, const Body& body) {
  try {
    body();
  } catch (const std::invalid_argument& error) {
    refuse("node ", index, " (", info.kind, " \"", info.name, "\") is invalid: ", error.what());
  }
}

std::string read_name(FieldReader& in) {
  std::string name = in.text();
  require(name.size() <= kMaxName, "a name has ", name.size(), " letters, but the limit is ", kMaxName);
  return name;
}

const NodeKind& kind_named(std::string_view name) {
  for (const auto kinds : {site_kinds(), layer_kinds(), array_kinds()}) {
    if (const auto found = std::ranges::find(kinds, name, &NodeKind::name); found != kinds.end()) return *found;
  }
  refuse("this tapconv has no such kind of node");
}

void append(Program& program, Node node, NodeInfo info) {
  Value& value = node.value;
  node.starts_level = value.level == kNewLevel;
  if (node.starts_level) value.level = program.levels++;
  node.last_reader = static_cast<NodeId>(program.nodes.size());
  for (const NodeId source : node.sources) program.nodes[source].last_reader = node.last_reader;
  program.node_infos.push_back({std::move(info.name), std::move(info.kind), value.dtype, value.shape, value.level,
                                value.grid, value.batch_size});
  program.nodes.push_back(std::move(node));
}

void read_nodes(NodeReader& in, Program& program) {
  const auto count = in.integer("the number of nodes", 2, kMaxNodes);
  while (in.id() < count) {
    NodeInfo info;
    info.kind = read_name(in);
    info.name = read_name(in);
    Node node;
    naming_node(info, in.id(), [&] { node = kind_named(info.kind).read(in); });
    node.sources = in.take_sources();
    append(program, std::move(node), std::move(info));
  }
  require(program.input_infos.front().name != "coords", "the network's coordinates have no features");
}

void read_outputs(NodeReader& in, Program& program) {
  for (auto left = in.integer("the number of outputs", 1, kMaxNodes); left > 0; --left) {
    std::string name = read_name(in);
    const Source source = in.source();
    require(source.kind != Value::Kind::kMap, "the output \"", name, "\" is a map");
    program.outputs.push_back(source.id);
    program.output_infos.emplace_back(program.node_infos[source.id]).name = std::move(name);
  }
  // The input's sites stay too, so that one that is outside the grid can be named afterwards.
  if (program.input_infos.size() == 2) program.nodes.front().last_reader = in.id();
  for (const NodeId output : program.outputs) program.nodes[output].last_reader = in.id();
}

void plan_workspace(Program& program, std::int64_t max_bytes) {
  std::vector<Node>& nodes = program.nodes;
  std::vector<Lifetime> arrays(nodes.size());
  std::int64_t external_bytes = 0;
  for (auto id = static_cast<NodeId>(nodes.size()) - 1; id >= 0; --id) {
    const Node& node = nodes[id];
    if (node.storage == Storage::kShared) {
      NodeId& last = nodes[node.sources.front()].last_reader;
      last = std::max(last, node.last_reader);
    }
    const auto bytes = static_cast<std::int64_t>(
        node.storage == Storage::kPlanned ? View{nullptr, node.value.dtype, {}, node.value.shape}.bytes() : 0);
    require(bytes <= max_bytes, "node ", id, " (", program.node_infos[id].kind, " \"", program.node_infos[id].name,
            "\") needs ", bytes, " bytes for its shape ", node.value.shape, ", but max_bytes is ", max_bytes);
    arrays[id] = {static_cast<std::size_t>(bytes), id, node.last_reader};
    external_bytes += node.external_bytes;
    require(external_bytes <= max_bytes, "at their capacities the sites and maps may need ", external_bytes,
            " bytes or more, but max_bytes is ", max_bytes);
  }
  const MemoryPlan plan = plan_memory(arrays);
  const auto report_bytes = round_up<std::size_t>(Report::words(program.levels) * sizeof(std::int32_t), kAlignment);
  program.array_bytes = report_bytes + plan.bytes;
  require(std::cmp_less_equal(program.array_bytes, max_bytes), "the workspace needs ", program.array_bytes,
          " bytes, but max_bytes is ", max_bytes);
  for (std::size_t id = 0; id < nodes.size(); ++id) {
    const bool shared = nodes[id].storage == Storage::kShared;
    nodes[id].offset = shared ? nodes[nodes[id].sources.front()].offset : report_bytes + plan.offsets[id];
  }
}

/// Inputs without memory: full ones on the meta device, and elsewhere empty ones.
std::vector<View> blank_inputs(const Program& program, Device device) {
  std::vector<View> inputs;
  inputs.reserve(program.input_infos.size());
  for (const NodeInfo& input : program.input_infos)
    inputs.push_back({nullptr, input.dtype, device, {device == Device::meta() ? input.shape[0] : 0, input.shape[1]}});
  return inputs;
}

/// Has the operations check their arguments, on a full frame.
void run_on_meta(const Program& program) {
  const std::vector<View> inputs = blank_inputs(program, Device::meta());
  const View workspace{nullptr, DType::kInt32, Device::meta(), {}};
  const Context context;
  const RunOptions options;
  Frame frame(program, context, workspace, inputs, options);
  for (std::size_t id = 0; id < program.nodes.size(); ++id) {
    naming_node(program.node_infos[id], id, [&] { frame.step(); });
  }
}

void upload_weights(const Context& context, Program& program, std::span<const NodeReader::Constant> constants) {
  if (constants.empty() || program.device == Device::meta()) return;
  std::vector<std::byte> packed(program.weight_bytes);
  for (const auto& [bytes, offset] : constants) std::ranges::copy(bytes, packed.data() + offset);
  program.weights =
      run(context, program.device, Allocate{DType::kInt32, {std::ssize(packed) / size_of(DType::kInt32)}});
  run(context, program.device, Transfer{packed.data(), program.weights.view.data, packed.size()});
}

/// Runs empty frames, which also loads the kernels before any capture. TF32 changes the plans, and so their scratch.
void measure_heap(const Context& context, Program& program) {
  const auto words = static_cast<std::int64_t>(program.array_bytes / size_of(DType::kInt32));
  const Array workspace = run(context, program.device, Allocate{DType::kInt32, {words}});
  const std::vector<View> inputs = blank_inputs(program, program.device);
  const auto peak = [&](bool tf32) {
    return run_frame(program, context, workspace.view, inputs, {.allow_tf32 = tf32});
  };
  program.heap_bytes = std::max(peak(false), peak(true));
}

}  // namespace

Program load_program(const Context& context, Bytes body, Device device, std::int64_t max_bytes) {
  Program program;
  program.device = device;
  NodeReader in(body, program);
  read_nodes(in, program);
  read_outputs(in, program);
  program.output_structure = in.text();
  require(in.bytes_left() == 0, "the file has ", in.bytes_left(), " bytes after its last field");
  plan_workspace(program, std::min(max_bytes, kMaxBytes));
  run_on_meta(program);
  upload_weights(context, program, in.constants());
  if (device.kind == Device::Kind::kCuda) measure_heap(context, program);
  return program;
}

}  // namespace tapconv::detail::network
