// The public face of a program, which validates each frame's arguments.

#include "tapconv/network.h"

#include <stdexcept>

#include "core/check.h"
#include "core/generic/arrays.h"
#include "core/network/frame.h"
#include "core/network/memory_plan.h"

namespace tapconv {
namespace {

using detail::require;
using detail::network::Program;
using detail::network::Report;

void check_workspace(const Program& program, const View& workspace) {
  require(workspace.device == program.device, "the workspace is on ", workspace.device, ", but the network is on ",
          program.device);
  detail::check_memory({"the workspace", workspace});
  const std::size_t bytes = program.array_bytes + program.heap_bytes;
  require(workspace.bytes() >= bytes, "the workspace has ", workspace.bytes(), " bytes, but the network needs ", bytes);
  const std::uintptr_t alignment = program.device == Device::cpu() ? 64 : detail::network::kAlignment;
  require(reinterpret_cast<std::uintptr_t>(workspace.data) % alignment == 0, "the workspace must be aligned to ",
          alignment, " bytes");
}

void check_inputs(const Program& program, const std::vector<View>& inputs, const View& workspace) {
  require(inputs.size() == program.input_infos.size(), "the network takes ",
          program.input_infos.size() == 1 ? "points" : "features and coords", ", but was given ", inputs.size(),
          inputs.size() == 1 ? " input" : " inputs");
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const View& view = inputs[index];
    const NodeInfo& info = program.input_infos[index];
    const char* name = info.name.c_str();
    require(view.device == program.device, name, " is on ", view.device, ", but the network is on ", program.device);
    require(view.dtype == info.dtype, name, " must be ", info.dtype, ", not ", view.dtype);
    require(view.shape.rank() == 2 && view.shape[1] == info.shape[1], name, " must have shape [rows, ", info.shape[1],
            "], not ", view.shape);
    detail::check_table({name, view}, "columns");
    require(view.shape[0] == inputs.front().shape[0], "there are ", inputs.front().shape[0], " rows of features, but ",
            view.shape[0], " of coords");
    detail::check_apart({"the workspace", workspace}, {name, view});
  }
}

std::vector<View> outputs_in(const Program& program, const View& workspace, const Report* report) {
  std::vector<View> outputs;
  outputs.reserve(program.outputs.size());
  for (const int output : program.outputs) outputs.push_back(result_of(program.nodes[output], workspace, report));
  return outputs;
}

/// Views are made from these counts, so memory that no frame has written must not pass for a report.
void check_report(const Program& program, const Report& report) {
  bool is_written = (report.input()->has_outside & ~1) == 0;
  for (const auto& node : program.nodes) {
    if (!node.starts_level) continue;
    const int rows = *report.used_rows(node.value.level);
    is_written = is_written && rows >= 0 && rows <= node.value.shape[0];
  }
  require(is_written, "the workspace holds no frame of this network: call enqueue before result");
}

std::optional<Overflow> first_overflow(const Program& program, const Report& report) {
  for (std::size_t id = 0; id < program.nodes.size(); ++id) {
    if (!program.nodes[id].starts_level) continue;
    const NodeInfo& info = program.node_infos[id];
    const int rows = info.kind == "coords" ? report.input()->given_rows : *report.found_rows(info.level);
    if (rows > info.shape[0]) return Overflow{info.level, info.name, rows, info.shape[0]};
  }
  return {};
}

}  // namespace

std::string to_string(const Overflow& overflow) {
  return "the frame has " + std::to_string(overflow.rows) + " sites on level " + std::to_string(overflow.level) + " (" +
         overflow.name + "), whose capacity is " + std::to_string(overflow.capacity) +
         ": export the network with a larger max_sites";
}

std::vector<View> FrameResult::outputs() const {
  if (overflow_) throw std::overflow_error(to_string(*overflow_));
  return outputs_;
}

Network Network::load(const Context& context, const std::filesystem::path& path, Device device,
                      const LoadOptions& options) {
  try {
    return from_bytes(context, detail::network::read_file(path, options.max_bytes), device, options);
  } catch (const std::invalid_argument& error) {
    detail::refuse(path.string(), ": ", error.what());
  }
}

Network Network::from_bytes(const Context& context, std::span<const std::byte> file, Device device,
                            const LoadOptions& options) {
  const auto body = detail::network::checked_body(file, options.max_bytes);
  return Network(std::make_shared<Program>(detail::network::load_program(context, body, device, options.max_bytes)));
}

Device Network::device() const { return program_->device; }
std::span<const NodeInfo> Network::inputs() const { return program_->input_infos; }
std::span<const NodeInfo> Network::nodes() const { return program_->node_infos; }
std::span<const NodeInfo> Network::outputs() const { return program_->output_infos; }
const std::string& Network::output_structure() const { return program_->output_structure; }
std::size_t Network::weight_bytes() const { return program_->weight_bytes; }
std::size_t Network::workspace_bytes() const { return program_->array_bytes + program_->heap_bytes; }

Array Network::make_workspace(const Context& context) const {
  const auto words = static_cast<std::int64_t>(workspace_bytes() / size_of(DType::kInt32));
  Array workspace = detail::run(context, device(), detail::Allocate{DType::kInt32, {words}});
  const std::vector<std::int32_t> no_frame(Report::words(program_->levels), -1);
  if (device() != Device::meta()) {
    detail::run(context, device(),
                detail::Transfer{no_frame.data(), workspace.view.data, no_frame.size() * sizeof(no_frame[0])});
  }
  return workspace;
}

void Network::enqueue(const Context& context, const View& workspace, const std::vector<View>& inputs,
                      const RunOptions& options) const {
  check_workspace(*program_, workspace);
  check_inputs(*program_, inputs, workspace);
  run_frame(*program_, context, workspace, inputs, options);
}

FrameResult Network::result(const Context& context, const View& workspace) const {
  check_workspace(*program_, workspace);
  const int levels = program_->levels;
  std::vector<std::int32_t> words(Report::words(levels));
  detail::run(context, device(), detail::Transfer{workspace.data, words.data(), words.size() * sizeof(words[0])});
  const Report report(words.data(), levels);
  check_report(*program_, report);
  const auto& [given_rows, input_rows, has_outside] = *report.input();
  if (has_outside != 0) {
    const NodeInfo& coords = inputs().back();
    check_sites(context, {result_of(program_->nodes.front(), workspace, &report), coords.grid}, coords.batch_size);
  }
  if (std::optional<Overflow> overflow = first_overflow(*program_, report)) return FrameResult(std::move(*overflow));
  require(given_rows == input_rows, "the frame's count of rows is ", given_rows,
          given_rows < 0 ? ", which is negative" : ", but its inputs have fewer");
  return {outputs_in(*program_, workspace, &report), {report.used_rows(0), report.used_rows(levels)}};
}

FrameResult Network::run(const Context& context, const View& workspace, const std::vector<View>& inputs,
                         const RunOptions& options) const {
  enqueue(context, workspace, inputs, options);
  return result(context, workspace);
}

std::vector<View> Network::output_buffers(const View& workspace) const {
  check_workspace(*program_, workspace);
  return outputs_in(*program_, workspace, nullptr);
}

View Network::level_rows(const View& workspace) const {
  check_workspace(*program_, workspace);
  return {Report(workspace.data, program_->levels).used_rows(0), DType::kInt32, device(), {program_->levels}};
}

}  // namespace tapconv
