// The part of DLPack's binary interface, major version 1, that the bindings use.
// The layouts are fixed by https://github.com/dmlc/dlpack/blob/main/include/dlpack/dlpack.h.
#pragma once

#include <cstdint>

namespace tapconv::python::dlpack {

inline constexpr std::uint32_t kMajorVersion = 1;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

struct Device {
  enum Type : std::int32_t { kCpu = 1, kCuda = 2 } type;
  std::int32_t index;
};

struct DataType {
  enum Code : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4 } code;
  std::uint8_t bits;
  std::uint16_t lanes = 1;

  friend bool operator==(const DataType&, const DataType&) = default;
};

struct Tensor {
  void* data;
  Device device;
  std::int32_t rank;
  DataType dtype;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;

  [[nodiscard]] void* begin() const { return static_cast<char*>(data) + byte_offset; }
};

struct ManagedTensor {
  Version version;
  void* manager;
  void (*release)(ManagedTensor* self);
  std::uint64_t flags;
  Tensor tensor;
};

/// A framework's table of functions. Each returns zero on success.
struct ExchangeApi {
  using SetError = void (*)(void* error_context, const char* kind, const char* message);

  Version version;
  const void* previous_api;
  /// Needs no GIL.
  int (*allocate)(Tensor* prototype, ManagedTensor** result, void* error_context, SetError set_error);
  int (*export_managed)(void* object, ManagedTensor** result);
  int (*import_managed)(ManagedTensor* tensor, void** result);
  /// Describes a Python tensor without owning it, or sets a Python error. May be null.
  int (*describe)(void* object, Tensor* result);
  int (*current_stream)(Device::Type type, std::int32_t index, void** result);
};

}  // namespace tapconv::python::dlpack
