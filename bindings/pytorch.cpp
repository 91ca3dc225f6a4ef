#include "pytorch.h"

#include <dlfcn.h>
#include <pthread.h>

#include <initializer_list>

namespace tapconv::python {
namespace {

PyTorch found;
bool forked = false;

/// What lies at this path below `torch._C`, or None.
nb::handle find_private(std::initializer_list<const char*> path) {
  nb::object object = found.module.attr("_C");
  for (const char* name : path) object = nb::getattr(object, name, nb::none());
  return object.release();
}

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
  found.parameter_type = nb::getattr(found.module.attr("nn"), "Parameter").release();
  found.new_empty = PyUnicode_InternFromString("new_empty");
  found.is_meta = PyUnicode_InternFromString("is_meta");
  found.get_num_threads = nb::getattr(found.module, "get_num_threads").release();
  found.get_raw_stream = find_private({"_cuda_getCurrentRawStream"});
  found.get_current_gpu = find_private({"_cuda_getDevice"});
  found.is_deterministic = find_private({"_get_deterministic_algorithms"});
  const bool can_check = !found.get_current_gpu.is_none() && !found.is_deterministic.is_none();
  found.empty_on_gpu = can_check ? find_private({"_dynamo", "guards", "_empty_strided_cuda"}) : Py_None;
  found.raw_allocate = find_private({"_cuda_cudaCachingAllocator_raw_alloc"});
  found.raw_free = find_private({"_cuda_cudaCachingAllocator_raw_delete"});
  use_c_interfaces(true);
  pthread_atfork(nullptr, nullptr, leave_parents_threads);
}

void use_c_interfaces(bool enabled) {
  found.exchange = enabled ? find_exchange_api() : nullptr;
  found.parallel_for = enabled && !forked ? find_parallel_for() : nullptr;
}

}  // namespace tapconv::python
