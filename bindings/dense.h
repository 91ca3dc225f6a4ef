// Binds dense_conv.h and tiled_matmul.h.
#pragma once

#include "pytorch.h"

namespace tapconv::python {

void bind_dense(nb::module_& module);

}  // namespace tapconv::python
