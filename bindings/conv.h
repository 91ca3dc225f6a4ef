// Sparse convolution and its gradients.
#pragma once

#include <nanobind/nanobind.h>

namespace tapconv::python {

void bind_conv(nanobind::module_& module);

}  // namespace tapconv::python
