// Lends PyTorch's allocator, current stream and threads to the library.
#pragma once

#include "pytorch.h"
#include "tapconv/context.h"
#include "tapconv/view.h"
#include "tensor.h"

namespace tapconv::python {

/// The context for one call on `device`. Making it needs the GIL; using it and dropping its buffers do not: they take
/// it if they must.
Context current_context(Device device);

/// Whether contexts get a `log` that prints to stderr.
void print_plans(bool enabled);

/// Calls `operation(context, arguments...)` without the GIL.
template <class Operation, class... Arguments>
auto run_unlocked(const Context& context, Operation operation, const Arguments&... arguments) {
  const nb::gil_scoped_release unlocked;
  return operation(context, arguments...);
}

/// Runs an operation that never waits for a GPU. On a GPU it keeps the GIL, since queueing the work can take less time
/// than getting the GIL back.
template <class Operation, class... Arguments>
auto run_in(const Context& context, Device device, Operation operation, const Arguments&... arguments) {
  if (device.kind == Device::Kind::kCuda) return operation(context, arguments...);
  return run_unlocked(context, operation, arguments...);
}

/// The same, in the current context.
template <class Operation, class... Arguments>
auto run(Device device, Operation operation, const Arguments&... arguments) {
  return run_in(current_context(device), device, operation, arguments...);
}

/// Runs an operation that allocates its results, which `to_tensor` can then hand out.
template <class Operation, class... Arguments>
auto run_for_tensors(Device device, Operation operation, const Arguments&... arguments) {
  Context context = current_context(device);
  context.allocator = allocate_tensor;
  return run_unlocked(context, operation, arguments...);
}

}  // namespace tapconv::python
