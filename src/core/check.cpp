#include "core/check.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "core/generic/activation.h"
#include "tapconv/runtime.h"
#include "tapconv/sites.h"

namespace tapconv::detail {

std::string spell(double value) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%g", value);
  return text.data();
}

void check_floating(const char* name, DType dtype) {
  require(dtype == DType::kFloat16 || dtype == DType::kBFloat16 || dtype == DType::kFloat32 || dtype == DType::kFloat64,
          name, " must be float16, bfloat16, float32 or float64, not ", dtype);
}

void check_like(const Argument& argument, const Argument& model) {
  const auto& [name, view] = argument;
  require(view.device == model.view.device, name, " is on ", view.device, ", but ", model.name, " is on ",
          model.view.device);
  require(view.dtype == model.view.dtype, name, " is ", view.dtype, ", but ", model.name, " is ", model.view.dtype);
}

void check_memory(const Argument& argument) {
  const auto& [name, view] = argument;
  for (const std::int64_t extent : view.shape) require(extent >= 0, name, " has a negative extent: ", view.shape);
  if (view.shape.volume() == 0 || view.device.kind == Device::Kind::kMeta) return;
  require(view.data != nullptr, name, " has shape ", view.shape, " but null data");
  require(reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) == 0, name, " is not aligned to its ",
          size_of(view.dtype), "-byte elements");
}

void check_table(const Argument& argument, const char* columns) {
  const auto& [name, view] = argument;
  require(view.shape.rank() == 2, name, " must have shape [rows, ", columns, "], not ", view.shape);
  require(view.shape[0] <= kMaxRows, name, " has ", view.shape[0], " rows, but the limit is ", kMaxRows);
  check_memory(argument);
}

void check_apart(const Argument& result, const Argument& operand) {
  const auto first = reinterpret_cast<std::uintptr_t>(result.view.data);
  const auto second = reinterpret_cast<std::uintptr_t>(operand.view.data);
  const std::size_t first_bytes = result.view.bytes();
  const std::size_t second_bytes = operand.view.bytes();
  if (first_bytes == 0 || second_bytes == 0 || result.view.device.kind == Device::Kind::kMeta) return;
  require(first + first_bytes <= second || second + second_bytes <= first, result.name, " overlaps ", operand.name,
          " in memory");
}

void check_array(const Argument& argument, DType dtype, const Shape& shape, const Argument& other) {
  const auto& [name, view] = argument;
  require(view.device == other.view.device, name, " is on ", view.device, ", but ", other.name, " is on ",
          other.view.device);
  require(view.dtype == dtype, name, " must be ", dtype, ", not ", view.dtype);
  require(view.shape == shape, name, " must have shape ", shape, ", not ", view.shape);
  check_memory(argument);
}

void check_channel_limit(const char* name, std::int64_t channels) {
  require(channels <= kMaxChannels, name, " has ", channels, " channels, but the limit is ", kMaxChannels);
}

void check_epilogue(const Epilogue& epilogue, const Argument& output, bool takes_norm) {
  require(Activator(epilogue).is_known(), "unknown activation ", static_cast<int>(epilogue.activation));
  if (epilogue.norm) {
    require(takes_norm, "only a sparse convolution of one group takes a folded norm");
    const DType sums = output.view.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    check_array({"norm", *epilogue.norm}, sums, {output.view.shape[1], 2}, output);
    require(reinterpret_cast<std::uintptr_t>(epilogue.norm->data) % (std::uintptr_t{2} * size_of(sums)) == 0,
            "norm must be aligned to its rows");
    check_apart(output, {"norm", *epilogue.norm});
  }
  if (!epilogue.residual) return;
  const Argument residual{"residual", *epilogue.residual};
  check_like(residual, output);
  require(residual.view.shape == output.view.shape, "residual must have the output's shape ", output.view.shape,
          ", not ", residual.view.shape);
  check_memory(residual);
  check_apart(output, residual);
}

void check_kernel_choice(Device device, std::string_view kernel, int splits) {
  require(splits >= 0, "splits must not be negative, but is ", splits);
  if (kernel.empty() || device.kind == Device::Kind::kMeta) return;
  const std::vector<std::string> names = kernel_names(device);
  if (std::ranges::any_of(names, [&](const std::string& name) { return name.starts_with(kernel); })) return;
  std::string known;
  for (const std::string& name : names) known += (known.empty() ? "" : ", ") + name;
  refuse("no kernel on ", device, " starts with \"", std::string(kernel), "\"; there are: ", known);
}

}  // namespace tapconv::detail
