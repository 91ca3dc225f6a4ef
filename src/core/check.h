// Refusing bad arguments. Small layers are bound by the host, so a message is only built once a check has failed.
#pragma once

#include <concepts>
#include <stdexcept>
#include <string>
#include <string_view>

#include "tapconv/epilogue.h"
#include "tapconv/view.h"

namespace tapconv::detail {

inline std::string spell(const char* text) { return text; }
inline std::string spell(const std::string& text) { return text; }
std::string spell(double value);
std::string spell(std::integral auto value) { return std::to_string(value); }
inline std::string spell(DType dtype) { return to_string(dtype); }
inline std::string spell(Device device) { return to_string(device); }
inline std::string spell(const Shape& shape) { return to_string(shape); }

/// Throws `std::invalid_argument` with the parts joined as its message.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  std::string message;
  ((message += spell(parts)), ...);
  throw std::invalid_argument(message);
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

/// A view, and what messages call it.
struct Argument {
  const char* name;
  const View& view;
};

void check_floating(const char* name, DType dtype);

/// Requires the device and the dtype of `model`.
void check_like(const Argument& argument, const Argument& model);

/// Requires no negative extent and, except on the meta device, data that is aligned and is not null unless empty.
void check_memory(const Argument& argument);

/// Requires a [rows, columns] shape with at most `kMaxRows` rows. `columns` is what messages call the second axis.
void check_table(const Argument& argument, const char* columns);

/// Requires that `result` shares no byte with `operand`.
void check_apart(const Argument& result, const Argument& operand);

/// Requires an array of exactly this dtype and shape, on the device of `other`.
void check_array(const Argument& argument, DType dtype, const Shape& shape, const Argument& other);

void check_channel_limit(const char* name, std::int64_t channels);

void check_epilogue(const Epilogue& epilogue, const Argument& output, bool takes_norm = false);

/// Checks the `kernel` and `splits` of an operation's options. The meta device stands for any, so it takes any kernel.
void check_kernel_choice(Device device, std::string_view kernel, int splits);

}  // namespace tapconv::detail
