#include "tapconv/runtime.h"

#include "module.h"

namespace tapconv::python {
namespace {

bool supports_type(std::string_view device_type, std::string_view operation) {
  if (!supports(Device::meta(), operation))
    return false;  // The meta device has every operation, so this checks the name.
  if (device_type == "cpu") return supports(Device::cpu(), operation);
  if (device_type == "cuda") return supports(Device::cuda(), operation);
  return device_type == "meta";
}

bool have_referents(const nb::list& containers, const nb::list& referents) {
  struct Walk {
    PyObject* expected;
    Py_ssize_t size, next = 0;
  } walk{referents.ptr(), static_cast<Py_ssize_t>(referents.size())};
  const auto differs = [](PyObject* referent, void* state) -> int {
    Walk& at = *static_cast<Walk*>(state);
    if (at.next == at.size) return 1;
    return static_cast<int>(PyList_GetItem(at.expected, at.next++) != referent);
  };
  // The containers are thousands, and have left the cache since the last call.
  constexpr Py_ssize_t kAhead = 8;
  const auto count = static_cast<Py_ssize_t>(containers.size());
  for (Py_ssize_t index = 0; index < count; ++index) {
    if (index + kAhead < count) {
      const auto* later = reinterpret_cast<const char*>(PyList_GetItem(containers.ptr(), index + kAhead));
      __builtin_prefetch(later), __builtin_prefetch(later + 64);
    }
    PyObject* container = PyList_GetItem(containers.ptr(), index);
    const auto traverse = reinterpret_cast<traverseproc>(PyType_GetSlot(Py_TYPE(container), Py_tp_traverse));
    if (traverse == nullptr || traverse(container, differs, &walk) != 0) return false;
  }
  return walk.next == walk.size;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  module.attr("__version__") = TAPCONV_VERSION;
  module.def("cuda_architectures", cuda_architectures);
  module.def(
      "kernel_names", [](int gpu) { return kernel_names(gpu < 0 ? Device::cpu() : Device::cuda(gpu)); }, "gpu"_a,
      "`gpu` is a CUDA device's index, or -1 for the CPU.");
  nb::class_<CapturedGraph>(module, "CapturedGraph", nb::is_final())
      .def_ro("id", &CapturedGraph::id)
      .def_prop_ro("expired", [](const CapturedGraph& graph) { return graph.lifetime.expired(); });
  module.def(
      "captured_graph", [](int gpu) { return captured_graph(current_context(Device::cuda(gpu)), Device::cuda(gpu)); },
      "gpu"_a, "The graph that is capturing this GPU's current stream.");
  module.def("use_c_interfaces", use_c_interfaces, "enabled"_a,
             "For tests: with False, takes the paths that serve PyTorch before 2.10.");

  module.def("supports", supports_type, "device_type"_a, "operation"_a,
             "Whether this build runs the C++ function of this name on a `torch.device.type`. Starts no CUDA.");
  module.def("have_referents", have_referents, "containers"_a, "referents"_a,
             nb::sig("def have_referents(containers: list[object], referents: list[object]) -> bool"),
             "Whether `gc.get_referents(*containers)` would give these very objects. It touches none of them.");
  module.def("print_plans", print_plans, "enabled"_a, "With True, each kernel choice is printed to stderr.");
}

}  // namespace tapconv::python
