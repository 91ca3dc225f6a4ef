#include "tensor.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace tapconv::python {
namespace {

using namespace nb::literals;

struct KnownDType {
  DType ours;
  dlpack::DataType theirs;
};

constexpr std::array<KnownDType, 6> kDTypes{{
    {DType::kFloat16, {dlpack::DataType::kFloat, 16}},
    {DType::kBFloat16, {dlpack::DataType::kBFloat, 16}},
    {DType::kFloat32, {dlpack::DataType::kFloat, 32}},
    {DType::kFloat64, {dlpack::DataType::kFloat, 64}},
    {DType::kInt32, {dlpack::DataType::kInt, 32}},
    {DType::kInt64, {dlpack::DataType::kInt, 64}},
}};

void require_tensor(nb::handle object, const char* name) {
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(pytorch().tensor_type.ptr())) == 0) {
    throw nb::type_error((std::string(name) + " must be a tensor, not " + nb::inst_name(object).c_str()).c_str());
  }
}

/// Whether this is autograd's ZeroTensor, which has no memory: its address is only its offset. Asking takes time, so
/// only tensors at addresses that are low enough for an offset are asked.
bool is_zero_tensor(nb::handle tensor, const void* data) {
  constexpr std::uint64_t kOffsetLimit = std::uint64_t{1} << 40;
  return reinterpret_cast<std::uintptr_t>(data) < kOffsetLimit && nb::cast<bool>(tensor.attr("_is_zerotensor")());
}

/// Views a tensor through DLPack, which is fast. It gives up on anything unusual, and leaves the explanation to
/// `view_by_attributes`.
std::optional<StridedView> view_by_dlpack(nb::handle object) {
  const dlpack::ExchangeApi* exchange = pytorch().exchange;
  // PyTorch takes milliseconds to refuse a meta tensor. Asking takes time too, so it starts with the first refusal.
  static bool has_refused = false;  // The GIL guards it.
  if (exchange == nullptr || (has_refused && object.attr(pytorch().is_meta).is(Py_True))) return {};
  dlpack::Tensor tensor{};
  if (exchange->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    has_refused = true;
    return {};
  }
  const auto* dtype = std::ranges::find(kDTypes, tensor.dtype, &KnownDType::theirs);
  const bool on_gpu = tensor.device.type == dlpack::Device::kCuda;
  if (dtype == kDTypes.end() || (!on_gpu && tensor.device.type != dlpack::Device::kCpu)) return {};
  if (tensor.data == nullptr || tensor.rank > Shape::kMaxRank || is_zero_tensor(object, tensor.begin())) return {};
  return StridedView{{tensor.begin(), dtype->ours, on_gpu ? Device::cuda(tensor.device.index) : Device::cpu(),
                      Shape(std::span<const std::int64_t>(tensor.shape, tensor.rank))},
                     Shape(std::span<const std::int64_t>(tensor.strides, tensor.rank))};
}

void* data_of(nb::handle tensor) {
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(tensor.attr("data_ptr")()));
}

/// Memory for a ZeroTensor: zeros with its strides, which live as long as it does.
void* zeros_for(nb::handle tensor) {
  constexpr const char* kAttribute = "_tapconv_zeros";
  if (!nb::hasattr(tensor, kAttribute)) {
    const nb::object zeros =
        pytorch().module.attr("empty_strided")(tensor.attr("shape"), tensor.attr("stride")(),
                                               "dtype"_a = tensor.attr("dtype"), "device"_a = tensor.attr("device"));
    zeros.attr("untyped_storage")().attr("fill_")(0);
    // PyTorch releases the GIL meanwhile, and zeros that another thread has attached may already be in use.
    tensor.attr("__dict__").attr("setdefault")(kAttribute, zeros);
  }
  return data_of(tensor.attr(kAttribute));
}

std::invalid_argument refusal(const std::string& name, const char* rule, nb::handle actual) {
  return std::invalid_argument(name + " must " + rule + ", not " + nb::str(actual).c_str());
}

StridedView view_by_attributes(nb::handle tensor, const std::string& name) {
  const DType dtype = to_dtype(tensor.attr("dtype"), name);
  Device device = Device::cpu();
  if (nb::cast<bool>(tensor.attr("is_cuda"))) {
    device = Device::cuda(nb::cast<int>(tensor.attr("get_device")()));
  } else if (nb::cast<bool>(tensor.attr("is_meta"))) {
    device = Device::meta();
  } else if (!nb::cast<bool>(tensor.attr("is_cpu"))) {
    throw refusal(name, "be on the CPU or a CUDA device", tensor.attr("device"));
  }

  const auto extents = nb::cast<std::vector<std::int64_t>>(tensor.attr("shape"));
  View view{nullptr, dtype, device, Shape(extents)};
  if (device != Device::meta()) {
    view.data = data_of(tensor);
    if (is_zero_tensor(tensor, view.data)) view.data = zeros_for(tensor);
    if (view.data == nullptr && view.shape.volume() != 0) throw std::invalid_argument(name + " has no memory");
  }
  return {view, Shape(nb::cast<std::vector<std::int64_t>>(tensor.attr("stride")()))};
}

/// Whether PyTorch has yet to negate the values in memory, as in `z.conj().imag`. Asking takes time, so only tensors
/// that could be one half of complex numbers are asked.
bool is_negated(nb::handle tensor, const StridedView& strided) {
  for (int axis = 0; axis < strided.strides.rank(); ++axis) {
    if (strided.strides[axis] == 1 && strided.view.shape[axis] > 1) return false;
  }
  return nb::cast<bool>(tensor.attr("is_neg")());
}

nb::tuple to_tuple(std::span<const std::int64_t> values) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(values)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (int i = 0; i < std::ssize(values); ++i) PyTuple_SetItem(tuple.ptr(), i, nb::int_(values[i]).release().ptr());
  return tuple;
}

nb::object empty_vector(std::size_t size, nb::handle dtype, Device device) {
  if (can_allocate_quickly(device)) return pytorch().empty_on_gpu(nb::make_tuple(size), nb::make_tuple(1), dtype);
  return pytorch().module.attr("empty")(size, "dtype"_a = dtype, "device"_a = to_string(device));
}

nb::object empty_bytes(std::size_t bytes, Device device) {
  return empty_vector(bytes, nb::object(pytorch().module.attr("uint8")), device);
}

/// The deleter of a buffer that lives in a Python tensor.
struct TensorOwner {
  nb::handle tensor;

  void operator()(void* /*data*/) const {
    if (!nb::is_alive()) return;  // The process is ending, and takes the memory with it.
    const nb::gil_scoped_acquire gil;
    tensor.dec_ref();
  }
};

}  // namespace

bool can_allocate_quickly(Device device) {
  const PyTorch& torch = pytorch();
  return device.kind == Device::Kind::kCuda && !torch.empty_on_gpu.is_none() &&
         nb::cast<int>(torch.get_current_gpu()) == device.index && torch.is_deterministic().is(Py_False);
}

bool StridedView::is_contiguous(std::optional<int> innermost) const {
  std::int64_t stride = 1;
  const auto comes_next = [&](int axis) {
    const bool fits = view.shape[axis] == 1 || strides[axis] == stride;
    stride *= view.shape[axis];
    return fits;
  };
  bool contiguous = !innermost || (*innermost < view.shape.rank() && comes_next(*innermost));
  for (int axis = view.shape.rank() - 1; axis >= 0; --axis) {
    if (axis != innermost) contiguous = contiguous && comes_next(axis);
  }
  return contiguous || view.shape.volume() == 0;
}

StridedView to_strided_view(nb::handle tensor, const char* name) {
  require_tensor(tensor, name);
  std::optional<StridedView> view = view_by_dlpack(tensor);
  if (!view) view = view_by_attributes(tensor, name);
  if (is_negated(tensor, *view)) {
    throw std::invalid_argument(std::string(name) + " is a negative view: call resolve_neg() on it first");
  }
  return *view;
}

View to_view(nb::handle tensor, const char* name) {
  const StridedView strided = to_strided_view(tensor, name);
  if (!strided.is_contiguous()) throw std::invalid_argument(std::string(name) + " must be contiguous");
  return strided.view;
}

std::optional<View> to_optional_view(nb::handle tensor, const char* name) {
  if (tensor.is_none()) return {};
  return to_view(tensor, name);
}

Operand to_operand(nb::handle tensor, const char* name, std::optional<DType> dtype) {
  require_tensor(tensor, name);
  const std::optional<StridedView> found = view_by_dlpack(tensor);
  if (found && found->is_contiguous() && (!dtype || dtype == found->view.dtype) && !is_negated(tensor, *found)) {
    return {nb::borrow(tensor), found->view};
  }
  const nb::object copy = (dtype ? tensor.attr("to")(to_torch(*dtype)) : nb::borrow(tensor)).attr("contiguous")();
  return {copy, to_view(copy, name)};
}

Tensor new_empty(const Operand& like, const Shape& shape, std::optional<DType> dtype) {
  const nb::handle type = to_torch(dtype.value_or(like.view.dtype));
  const PyTorch& torch = pytorch();
  if (!like.allocates_quickly) {
    const bool is_plain = like.tensor.type().is(torch.tensor_type) || like.tensor.type().is(torch.parameter_type);
    like.allocates_quickly = is_plain && can_allocate_quickly(like.view.device);
  }
  // Separate extents are parsed faster than a tuple of them.
  if (!*like.allocates_quickly) return Tensor(like.tensor.attr(torch.new_empty)(*to_tuple(shape), "dtype"_a = type));
  std::array<std::int64_t, Shape::kMaxRank> strides{};
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return Tensor(torch.empty_on_gpu(to_tuple(shape), to_tuple(std::span(strides).first(shape.rank())), type));
}

Operand new_operand(const Operand& like, const Shape& shape, std::optional<DType> dtype) {
  Tensor tensor = new_empty(like, shape, dtype);
  const View view = to_view(tensor, "result");
  return {std::move(tensor), view, like.allocates_quickly};
}

nb::handle to_torch(DType dtype) {
  static std::array<nb::handle, kDTypes.size()> known;  // The GIL guards it.
  nb::handle& found = known[static_cast<std::size_t>(dtype)];
  if (!found.is_valid()) found = nb::getattr(pytorch().module, to_string(dtype).c_str()).release();
  return found;
}

DType to_dtype(nb::handle dtype, const std::string& name) {
  const auto* found = std::ranges::find_if(kDTypes, [&](auto known) { return to_torch(known.ours).is(dtype); });
  if (found != kDTypes.end()) return found->ours;
  throw refusal(name, "be float16, bfloat16, float32 or float64 (for indices, int32 or int64)", dtype);
}

Buffer allocate_tensor(std::size_t bytes, Device device) {
  const nb::gil_scoped_acquire gil;
  nb::object tensor = empty_bytes(bytes, device);
  void* data = data_of(tensor);
  return {data, TensorOwner{tensor.release()}};
}

Tensor to_tensor(const Array& array) {
  const View& view = array.view;
  if (view.device == Device::meta()) {
    return Tensor(
        pytorch().module.attr("empty")(to_tuple(view.shape), "dtype"_a = to_torch(view.dtype), "device"_a = "meta"));
  }
  const auto* owner = std::get_deleter<TensorOwner>(array.memory);
  const nb::object bytes = owner != nullptr ? nb::borrow(owner->tensor) : empty_bytes(0, view.device);
  const std::ptrdiff_t offset = view.as<char>() - static_cast<char*>(data_of(bytes));
  const std::vector<std::int64_t> extents(view.shape.begin(), view.shape.end());
  // The result shares the storage of `bytes` without being its view, because autograd restricts what may be done to
  // views.
  return Tensor(empty_vector(0, to_torch(view.dtype), view.device)
                    .attr("set_")(bytes.attr("untyped_storage")(), offset / size_of(view.dtype), extents));
}

}  // namespace tapconv::python
