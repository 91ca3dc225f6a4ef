#pragma once

#include "context.h"

namespace tapconv::python {

/// The map of one tap, through which each row of `features` reads itself.
inline Map identity_map(const Operand& features) {
  const Operand sites = new_operand(features, {features.view.shape[0], 2}, DType::kInt32);
  // A GPU never reads the sites of such a map. The CPU orders the rows by them, and so the terms of a weight gradient.
  if (features.view.device.kind != Device::Kind::kCuda) sites.tensor.attr("fill_")(-1);
  return run(features.view.device, submanifold_map, Sites{sites.view, {1}}, Shape{1}, Shape{1}, MapOptions{});
}

}  // namespace tapconv::python
