#include "cuda/conv/explicit.h"

#include <climits>

#include "core/check.h"
#include "cuda/conv/repeat_sums.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"
#include "cuda/support/operands.h"

namespace tapconv::cuda {
namespace {

// Slots come in runs, so both kernels fill a whole number of blocks.

/// A thread writes one chunk of [slots, groups, taps, chunks].
__global__ void gather_chunks(Table table, Matrix source, int groups, uint4* to, int* identity) {
  ptx::pdl_wait_and_trigger();
  const std::int64_t line = thread_index() / source.chunks();
  const int row = *table.at(static_cast<int>(line % table.taps), static_cast<int>(line / table.taps / groups));
  const std::byte* from =
      source.group(static_cast<int>(line / table.taps % groups)) + std::int64_t{row} * source.row_bytes;
  to[thread_index()] = row >= 0 ? reinterpret_cast<const uint4*>(from)[thread_index() % source.chunks()] : uint4{};
  if (thread_index() < table.slots) identity[thread_index()] = static_cast<int>(thread_index());
}

template <class Element>
__global__ void add_readers(Adjoint adjoint, Matrix terms, std::int64_t channels, Element* to) {
  ptx::pdl_wait_and_trigger();
  const int slot = static_cast<int>(thread_index() / channels);
  const std::int64_t channel = thread_index() % channels;
  const int row = adjoint.table.outputs[slot];
  if (row < 0) return;
  using Sum = SumOf<Element>;
  Sum sum = 0;
  adjoint.for_each_tap(slot, [&](int tap, int reader, Repeats::Span span) {
    const std::byte* column = terms.data + (channel * adjoint.table.taps + tap) * sizeof(Sum);
    sum += *reinterpret_cast<const Sum*>(column + std::int64_t{reader} * terms.row_bytes);
    for (int pass = 1; pass <= span.passes(); ++pass) {
      sum += *reinterpret_cast<const Sum*>(adjoint.repeats.find(reader, pass, column, terms.row_bytes));
    }
  });
  to[row * channels + channel] = sum;
}

}  // namespace

Gathered materialize(Queue& queue, const Gathered& gathered, int groups) {
  const Table& table = gathered.table;
  const std::int64_t row_bytes = std::int64_t{table.taps} * gathered.source.row_bytes;
  detail::require(row_bytes <= INT_MAX, "the explicit algorithm cannot gather ", row_bytes, " bytes for each row");
  const std::int64_t count = row_bytes / kChunkBytes * table.slots;
  auto* matrix = queue.scratch<uint4>(count);
  int* identity = queue.scratch<int>(table.slots);
  queue.launch(gather_chunks, count, table, gathered.source, groups, matrix, identity);
  return {.table = {.inputs = identity, .outputs = table.outputs, .taps = 1, .slots = table.slots},
          .source = {reinterpret_cast<std::byte*>(matrix), static_cast<int>(row_bytes / groups),
                     static_cast<int>(row_bytes)}};
}

void add_terms(Queue& queue, const Adjoint& adjoint, const View& terms, const View& input_grad) {
  const std::int64_t row_bytes = terms.shape[1] * size_of(terms.dtype);
  detail::require(row_bytes <= INT_MAX - kChunkBytes, "the explicit algorithm cannot scatter ", row_bytes,
                  " bytes for each row");
  const Matrix matrix = as_matrix(queue, terms);
  Adjoint summed = adjoint;
  summed.repeats = sum_repeats(queue, adjoint, matrix, terms.shape[0], terms.dtype);
  const std::int64_t channels = input_grad.shape[1];
  with_element(input_grad.dtype, [&]<class Element>(Element) {
    queue.launch(add_readers<Element>, adjoint.table.slots * channels, summed, matrix, channels,
                 input_grad.as<Element>());
  });
}

}  // namespace tapconv::cuda
