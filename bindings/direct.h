// Binds the operations that are no matrix product: reduce.h, lookup.h, dense.h and curves.h.
#pragma once

#include "pytorch.h"

namespace tapconv::python {

void bind_direct(nb::module_& module);

}  // namespace tapconv::python
