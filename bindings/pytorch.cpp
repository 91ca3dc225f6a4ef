#include "pytorch.h"

#include <dlfcn.h>
#include <pthread.h>

namespace tapconv::python {
namespace {

PyTorch found;
bool forked = false;

const dlpack::ExchangeApi* find_exchange_api() {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(found.tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return nullptr;
  const auto* api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  return api->version.major == dlpack::kMajorVersion && api->describe != nullptr ? api : nullptr;
}

PyTorch::ParallelFor find_parallel_for() {
  // PyTorch's symbols are not global, but a search from its extension module covers the libraries that it loaded.
  const nb::str path(found.module.attr("_C").attr("__file__"));
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr ? reinterpret_cast<PyTorch::ParallelFor>(dlsym(library, "torch_parallel_for")) : nullptr;
}

// OpenMP would wait for ever for threads that only the parent has. The library's own pool survives a fork.
void leave_parents_threads() {
  forked = true;
  found.parallel_for = nullptr;
}

}  // namespace

const PyTorch& pytorch() { return found; }

void find_pytorch() {
  found.module = nb::module_::import_("torch").release();
  found.tensor_type = nb::getattr(found.module, "Tensor").release();
  found.new_empty = PyUnicode_InternFromString("new_empty");
  found.get_num_threads = nb::getattr(found.module, "get_num_threads").release();
  found.get_raw_stream = nb::getattr(found.module.attr("_C"), "_cuda_getCurrentRawStream", nb::none()).release();
  use_c_interfaces(true);
  pthread_atfork(nullptr, nullptr, leave_parents_threads);
}

void use_c_interfaces(bool enabled) {
  found.exchange = enabled ? find_exchange_api() : nullptr;
  found.parallel_for = enabled && !forked ? find_parallel_for() : nullptr;
}

}  // namespace tapconv::python
