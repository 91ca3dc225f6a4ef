// Between PyTorch's tensors and the library's views and buffers.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "pytorch.h"
#include "tapconv/context.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"

namespace tapconv::python {

// These two only give an argument or a result its type in signatures. They let any object through, so that the
// functions below can refuse it by name.

class Tensor : public nb::object {
  NB_OBJECT_DEFAULT(Tensor, object, "torch.Tensor", [](PyObject* /*object*/) { return true; })
  explicit Tensor(nb::object tensor) : object(std::move(tensor)) {}
};

class TorchDType : public nb::object {
  NB_OBJECT_DEFAULT(TorchDType, object, "torch.dtype", [](PyObject* /*object*/) { return true; })
};

/// A tensor as it lies in memory: `view` describes it correctly only if the strides are contiguous.
struct StridedView {
  View view;
  Shape strides;  ///< In elements.

  /// Whether the elements have no gaps and are in row-major order, once any `innermost` axis is moved to the end.
  [[nodiscard]] bool is_contiguous(std::optional<int> innermost = {}) const;
};

/// Views a tensor, which the caller keeps alive. `name` is for error messages.
StridedView to_strided_view(nb::handle tensor, const char* name);
/// Views a tensor that must be contiguous.
View to_view(nb::handle tensor, const char* name);
/// Views a contiguous tensor, or returns nothing for None.
std::optional<View> to_optional_view(nb::handle tensor, const char* name);

/// A view, and the tensor that keeps it alive.
struct Operand {
  nb::object tensor;
  View view;
  /// What `new_empty` has found out about its device, which holds for the rest of a call.
  mutable std::optional<bool> allocates_quickly{};
};

/// Views a tensor if it is contiguous and of any given `dtype`, and otherwise a copy that is.
Operand to_operand(nb::handle tensor, const char* name, std::optional<DType> dtype = {});
inline std::optional<Operand> to_optional_operand(nb::handle tensor, const char* name,
                                                  std::optional<DType> dtype = {}) {
  return tensor.is_none() ? std::nullopt : std::optional(to_operand(tensor, name, dtype));
}
inline std::optional<View> view_of(const std::optional<Operand>& operand) {
  return operand ? std::optional(operand->view) : std::nullopt;
}
/// Whether memory may bypass PyTorch's dispatcher, and with it the choice of device and any filling with NaN.
bool can_allocate_quickly(Device device);
/// `like.new_empty(shape, dtype=dtype)`.
Tensor new_empty(const Operand& like, const Shape& shape, std::optional<DType> dtype = {});
/// The same, with its view.
Operand new_operand(const Operand& like, const Shape& shape, std::optional<DType> dtype = {});
/// The array that starts at element `first` of another.
inline View part_of(const View& whole, std::int64_t first, const Shape& shape) {
  std::byte* data = whole.data == nullptr ? nullptr : whole.as<std::byte>() + first * size_of(whole.dtype);
  return {data, whole.dtype, whole.device, shape};
}
/// The `torch.dtype`.
nb::handle to_torch(DType dtype);
/// The reverse, for the dtype of the tensor with this `name`.
DType to_dtype(nb::handle dtype, const std::string& name);

inline Sites to_sites(nb::handle coords, std::span<const std::int64_t> grid) {
  return {to_view(coords, "coords"), Shape(grid)};
}

/// An `Allocator` whose buffers are Python tensors, so that `to_tensor` can hand them out.
/// It takes the GIL when it needs it, as do its buffers.
Buffer allocate_tensor(std::size_t bytes, Device device);
/// The tensor that shares the memory of `array`, which must come from `allocate_tensor` or be on the meta device.
Tensor to_tensor(const Array& array);

}  // namespace tapconv::python
