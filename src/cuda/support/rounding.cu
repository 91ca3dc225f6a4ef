#include "cuda/support/rounding.h"

#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"

namespace tapconv::cuda {
namespace {

constexpr int kSpan = 8;  // A thread's values.

struct Rounding {
  const float* from = nullptr;
  std::uint16_t* to = nullptr;
  std::int64_t count = 0;

  [[nodiscard]] constexpr std::int64_t threads() const { return ceil_div<std::int64_t>(count, kSpan); }
};

template <class Element>
__global__ void round_arrays(Rounding first, Rounding second) {
  const bool is_first = thread_index() < first.threads();
  const Rounding array = is_first ? first : second;
  const std::int64_t start = (thread_index() - (is_first ? 0 : first.threads())) * kSpan;
  ptx::pdl_wait_and_trigger();
  if (start >= array.count) return;
  Vector<Element, kSpan> rounded;
#pragma unroll
  for (int i = 0; i < kSpan; ++i) rounded.values[i] = start + i < array.count ? __ldg(array.from + start + i) : 0.0F;
  *reinterpret_cast<uint4*>(array.to + start) = reinterpret_cast<const uint4&>(rounded);  // An arena pads its arrays.
}

}  // namespace

Parameters rounded_to(Queue& queue, DType dtype, Parameters parameters) {
  std::array<Rounding, 2> arrays;
  const std::array views{&parameters.weight, parameters.bias ? &*parameters.bias : nullptr};
  for (int i = 0; i < 2; ++i) {
    if (views[i] != nullptr && views[i]->dtype != dtype)
      arrays[i] = {views[i]->as<const float>(), nullptr, views[i]->shape.volume()};
  }
  const std::int64_t threads = arrays[0].threads() + arrays[1].threads();
  if (threads == 0) return parameters;
  queue.scratch_arrays([&](Arena& arena) {
    for (Rounding& array : arrays) array.to = arena.take<std::uint16_t>(array.count);
  });
  queue.launch(dtype == DType::kFloat16 ? round_arrays<half> : round_arrays<nv_bfloat16>, threads, arrays[0],
               arrays[1]);
  for (int i = 0; i < 2; ++i) {
    if (arrays[i].count > 0) *views[i] = {arrays[i].to, dtype, views[i]->device, views[i]->shape};
  }
  return parameters;
}

}  // namespace tapconv::cuda
