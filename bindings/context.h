// Lends PyTorch's allocator, current stream and threads to the library.
#pragma once

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv::python {

/// The context for one call on `device`. Making it needs the GIL; using it and dropping its buffers do not.
Context current_context(Device device);

}  // namespace tapconv::python
