#include "cuda/support/copy_weights.h"

#include <algorithm>
#include <utility>

#include "core/divisor.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"
#include "cuda/support/runtime.h"

namespace tapconv::cuda {
namespace {

constexpr int kSpan = 8;  // A thread's values, along the axis on which the target's lie closest.

struct Axis {
  detail::Divisor steps;
  int from = 0, to = 0;
};

struct Copy {
  const void* from = nullptr;
  void* to = nullptr;
  std::array<Axis, Shape::kMaxRank> axes;  ///< From the fastest among the threads to the slowest.
  int rank = 0;
  int spanned = 0, extent = 1;  ///< Which axis is cut into spans, and its elements.
  int blocks = 0;

  Copy() = default;

  /// Neighbouring threads go along the axis on which the source's values lie closest.
  explicit Copy(const detail::WeightCopy& copy) : from(copy.from), to(copy.to) {
    std::array<std::array<int, 3>, Shape::kMaxRank> found{{{1, 1, 1}}};  // The two strides, and the extent.
    for (int axis = copy.shape.rank() - 1; axis >= 0; --axis) {
      const std::array next{static_cast<int>(copy.from_strides[axis]), static_cast<int>(copy.to_strides[axis]),
                            static_cast<int>(copy.shape[axis])};
      auto& last = found[std::max(rank - 1, 0)];
      if (next[2] == 1) continue;
      if (rank > 0 && next[0] == last[0] * last[2] && next[1] == last[1] * last[2]) {
        last[2] *= next[2];
      } else {
        found[rank++] = next;
      }
    }
    rank = std::max(rank, 1);
    const auto used = std::span(found).first(rank);
    std::ranges::sort(used, {}, [](const auto& axis) { return axis[1]; });
    const auto closest = std::ranges::min_element(used);
    spanned = closest == used.begin() ? 0 : 1;
    std::rotate(used.begin(), closest, closest + 1);
    extent = used[spanned][2];
    std::int64_t threads = 1;
    for (int axis = 0; axis < rank; ++axis) {
      const int steps = axis == spanned ? ceil_div(extent, kSpan) : used[axis][2];
      axes[axis] = {detail::Divisor(steps), used[axis][0], used[axis][1]};
      threads *= steps;
    }
    blocks = static_cast<int>(ceil_div<std::int64_t>(threads, Queue::kThreads));
  }
};

using Copies = std::array<Copy, 16>;

template <class From, class To>
__global__ void copy_weights(const __grid_constant__ Copies copies) {
  int block = static_cast<int>(blockIdx.x);
  int which = 0;
  for (; block >= copies[which].blocks; ++which) block -= copies[which].blocks;
  const Copy& copy = copies[which];
  int rest = block * Queue::kThreads + static_cast<int>(threadIdx.x);
  int from = 0, to = 0, count = 0;
  for (int axis = 0; axis < copy.rank; ++axis) {
    const int index = copy.axes[axis].steps.take(rest) * (axis == copy.spanned ? kSpan : 1);
    if (axis == copy.spanned) count = copy.extent - index;
    from += index * copy.axes[axis].from;
    to += index * copy.axes[axis].to;
  }
  ptx::pdl_wait_and_trigger();
  if (rest > 0) return;

  using Span = Vector<To, kSpan>;
  const Axis& along = copy.axes[copy.spanned];
  Span span;
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    const bool reads = i < count && copy.from != nullptr;
    const SumOf<From> value = reads ? SumOf<From>(static_cast<const From*>(copy.from)[from + i * along.from]) : 0;
    span.values[i] = static_cast<To>(value);
  }
  To* target = static_cast<To*>(copy.to) + to;
  if (count >= kSpan && along.to == 1 && reinterpret_cast<std::uintptr_t>(target) % alignof(Span) == 0) {
    *reinterpret_cast<Span*>(target) = span;
    return;
  }
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    if (i < count) target[i * along.to] = span.values[i];
  }
}

}  // namespace

void run_copy_weights(const Context& context, Device device, const detail::CopyWeights& job) {
  const Queue queue(context, device, true);
  Copies copies;
  int count = 0;
  int blocks = 0;
  for (auto copy = job.copies.begin(); copy != job.copies.end(); ++copy) {
    blocks += (copies[count++] = Copy(*copy)).blocks;
    const auto next = copy + 1;
    if (next != job.copies.end() && count < std::ssize(copies) && next->from_dtype == copy->from_dtype &&
        next->to_dtype == copy->to_dtype)
      continue;
    with_element(copy->from_dtype, [&]<class From>(From) {
      with_element(copy->to_dtype, [&]<class To>(To) {
        queue.launch_as({blocks, Queue::kThreads}, copy_weights<From, To>, copies);
      });
    });
    count = blocks = 0;
  }
}

}  // namespace tapconv::cuda
