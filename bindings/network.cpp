#include "tapconv/network.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>

#include <functional>
#include <span>

#include "module.h"

namespace tapconv::python {
namespace {

Extents extents_of(const Shape& shape) { return {shape.begin(), shape.end()}; }

template <std::span<const NodeInfo> (Network::*kList)() const>
std::vector<NodeInfo> infos(const Network& network) {
  const std::span<const NodeInfo> list = (network.*kList)();
  return {list.begin(), list.end()};
}

using AfterNode = std::function<void(std::size_t)>;

void enqueue(const Network& network, const Tensor& workspace, const std::vector<Tensor>& inputs,
             const std::optional<Tensor>& rows, bool allow_tf32, const std::optional<AfterNode>& after_node) {
  std::vector<View> views;
  views.reserve(inputs.size());
  for (const Tensor& input : inputs) views.push_back(to_view(input, "an input"));
  const View memory = to_view(workspace, "workspace");
  RunOptions options{.allow_tf32 = allow_tf32};
  if (rows) options.rows = to_view(*rows, "rows").as<const std::int32_t>();
  if (after_node) options.after_node = std::cref(*after_node);
  run_unlocked(current_context(network.device()),
               [&](const Context& context) { network.enqueue(context, memory, views, options); });
}

/// Each output's place in the workspace in bytes, and each level's rows.
std::pair<Extents, Extents> result(const Network& network, const Tensor& workspace) {
  const View memory = to_view(workspace, "workspace");
  const FrameResult result = run_unlocked(current_context(network.device()),
                                          [&](const Context& context) { return network.result(context, memory); });
  Extents places;
  for (const View& output : result.outputs()) places.push_back(output.as<std::byte>() - memory.as<std::byte>());
  return {places, result.level_rows()};
}

}  // namespace

void bind_network(nb::module_& module) {
  nb::class_<NodeInfo>(module, "NodeInfo")
      .def_ro("name", &NodeInfo::name)
      .def_ro("kind", &NodeInfo::kind)
      .def_prop_ro("dtype", [](const NodeInfo& info) { return nb::borrow<TorchDType>(to_torch(info.dtype)); })
      .def_prop_ro("shape", [](const NodeInfo& info) { return extents_of(info.shape); })
      .def_ro("level", &NodeInfo::level)
      .def_prop_ro("grid", [](const NodeInfo& info) { return extents_of(info.grid); })
      .def_ro("batch_size", &NodeInfo::batch_size);

  nb::class_<Network>(module, "Network")
      .def_static(
          "from_bytes",
          [](const nb::bytes& file, const Tensor& like, std::optional<std::int64_t> max_bytes) {
            const Device device = to_view(like, "like").device;
            const std::span bytes(static_cast<const std::byte*>(file.data()), file.size());
            const LoadOptions options{max_bytes.value_or(LoadOptions{}.max_bytes)};
            return run_unlocked(current_context(device), Network::from_bytes, bytes, device, options);
          },
          "file"_a, "like"_a, "max_bytes"_a.none(), "On the device of `like`.")
      .def_static(
          "load",
          [](const nb::bytes& path, const Tensor& like, std::optional<std::int64_t> max_bytes) {
            const Device device = to_view(like, "like").device;
            const LoadOptions options{max_bytes.value_or(LoadOptions{}.max_bytes)};
            return run_unlocked(current_context(device), Network::load, std::string(path.c_str()), device, options);
          },
          "path"_a, "like"_a, "max_bytes"_a.none(), "On the device of `like`.")
      .def_prop_ro("inputs", infos<&Network::inputs>, nb::rv_policy::move)
      .def_prop_ro("nodes", infos<&Network::nodes>, nb::rv_policy::move)
      .def_prop_ro("outputs", infos<&Network::outputs>, nb::rv_policy::move)
      .def_prop_ro("output_structure", &Network::output_structure)
      .def_prop_ro("weight_bytes", &Network::weight_bytes)
      .def_prop_ro("workspace_bytes", &Network::workspace_bytes)
      .def("enqueue", enqueue, "workspace"_a, "inputs"_a, "rows"_a.none(), "allow_tf32"_a, "after_node"_a.none())
      .def("result", result, "workspace"_a,
           "Each output's offset in bytes, and each level's rows. An overflow raises `OverflowError`.");
}

}  // namespace tapconv::python
