#include "cuda/direct/operands.h"

#include <stdexcept>

#include "cuda/direct/elements.cuh"

namespace tapconv::cuda {
namespace {

using Halves = Vector<std::uint16_t>;

/// Every element is some number of 16-bit halves, so one kernel pads them all. A thread writes one chunk.
__global__ void pad_rows(const std::uint16_t* from, int halves, int chunks, std::int64_t count, Halves* to) {
  if (thread_index() >= count) return;
  const std::int64_t row = thread_index() / chunks;
  const int first = static_cast<int>(thread_index() - row * chunks) * Halves::kSize;
  Halves chunk;
#pragma unroll
  for (int i = 0; i < Halves::kSize; ++i) chunk.values[i] = first + i < halves ? from[row * halves + first + i] : 0;
  to[thread_index()] = chunk;
}

constexpr int kSquare = 64;

/// A block turns one square of one tap, reading `kRead` elements at a time and writing whole chunks.
template <class Element, int kRead>
__global__ void turn_weights(const Element* from, int outputs, int taps, int inputs, int padded_outputs, Element* to) {
  using Chunk = Vector<Element>;
  __shared__ Element square[kSquare][kSquare + 1];
  const int squares_across = ceil_div(inputs, kSquare);
  const int left = blockIdx.x % squares_across * kSquare;
  const int tap = blockIdx.x / squares_across % taps;
  const int top = blockIdx.x / squares_across / taps * kSquare;
#pragma unroll 4
  for (int i = threadIdx.x * kRead; i < kSquare * kSquare; i += Queue::kThreads * kRead) {
    const int output = i / kSquare;
    const int input = i % kSquare;
    Vector<Element, kRead> vector{};
    if (top + output < outputs && left + input < inputs) {
      vector = *reinterpret_cast<const Vector<Element, kRead>*>(
          from + (std::int64_t{top + output} * taps + tap) * inputs + left + input);
    }
#pragma unroll
    for (int j = 0; j < kRead; ++j) square[output][input + j] = vector.values[j];
  }
  __syncthreads();
  for (int i = threadIdx.x * Chunk::kSize; i < kSquare * kSquare; i += Queue::kThreads * Chunk::kSize) {
    const int input = i / kSquare;
    const int output = i % kSquare;
    if (left + input >= inputs || top + output >= padded_outputs) continue;
    Chunk chunk;
#pragma unroll
    for (int j = 0; j < Chunk::kSize; ++j) chunk.values[j] = square[output + j][input];
    *reinterpret_cast<Chunk*>(to + (std::int64_t{left + input} * taps + taps - 1 - tap) * padded_outputs + top +
                              output) = chunk;
  }
}

template <class Element>
__global__ void add_repeats(Repeats repeats, const Vector<Element>* from, int rows, int chunks, Vector<Element>* to) {
  constexpr int kSize = Vector<Element>::kSize;
  if (*repeats.count == 0) return;
  for (std::int64_t i = thread_index(); i < std::int64_t{rows} * chunks; i += gridDim.x * Queue::kThreads) {
    const std::uint32_t key = Repeats::kFlag | static_cast<std::uint32_t>(i / chunks);
    int place = rows - *repeats.count;
    for (int end = rows; place < end;) {
      const int middle = place + (end - place) / 2;
      if (repeats.keys[middle] < key) {
        place = middle + 1;
      } else {
        end = middle;
      }
    }
    Vector<Element> chunk = from[i];
    SumOf<Element> sums[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums[j] = chunk.values[j];
    for (; place < rows && repeats.keys[place] == key; ++place) {
      chunk = from[std::int64_t{repeats.rows[place]} * chunks + i % chunks];
#pragma unroll
      for (int j = 0; j < kSize; ++j) sums[j] += static_cast<SumOf<Element>>(chunk.values[j]);
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) chunk.values[j] = sums[j];
    to[i] = chunk;
  }
}

/// A thread writes one chunk. There is a whole number of blocks, as slots come in runs.
__global__ void gather_chunks(Gathered gathered, uint4* to, int* identity) {
  const Table& table = gathered.table;
  const int chunks = gathered.source.chunks();
  const std::int64_t entry = thread_index() / chunks;
  const int slot = static_cast<int>(entry / table.taps);
  const int tap = static_cast<int>(entry % table.taps);
  const bool merging = gathered.merged != nullptr && *gathered.repeats.count > 0 && tap != table.taps / 2;
  const int row = merging && gathered.repeats.in_slab[slot / kSlabRows] ? -1 : *table.at(tap, slot);
  const auto* source = reinterpret_cast<const uint4*>(merging ? gathered.merged : gathered.source.data);
  to[thread_index()] = row >= 0 ? source[std::int64_t{row} * chunks + thread_index() % chunks] : uint4{};
  if (thread_index() < table.slots) identity[thread_index()] = static_cast<int>(thread_index());
}

bool lies_in_chunks(const View& array) {
  return array.shape.back() * size_of(array.dtype) % kChunkBytes == 0 &&
         reinterpret_cast<std::uintptr_t>(array.data) % kChunkBytes == 0;
}

}  // namespace

Matrix as_matrix(Queue& queue, const View& array) {
  const int bytes = static_cast<int>(array.shape.back()) * size_of(array.dtype);
  if (lies_in_chunks(array)) return {array.as<std::byte>(), static_cast<std::uint32_t>(bytes)};
  const int chunks = ceil_div(bytes, kChunkBytes);
  const std::int64_t count = array.shape.volume() / array.shape.back() * chunks;
  auto* padded = queue.scratch<Halves>(count);
  queue.launch(pad_rows, count, array.as<std::uint16_t>(), bytes / 2, chunks, count, padded);
  return {reinterpret_cast<std::byte*>(padded), static_cast<std::uint32_t>(chunks * kChunkBytes)};
}

Matrix adjoint_weights(Queue& queue, const View& weight) {
  const int outputs = static_cast<int>(weight.shape[0]);
  const int inputs = static_cast<int>(weight.shape.back());
  const int taps = static_cast<int>(weight.shape.volume() / outputs / inputs);
  const int row_bytes = round_up(outputs * size_of(weight.dtype), kChunkBytes);
  std::byte* turned = queue.scratch(std::int64_t{inputs} * taps * row_bytes);
  const std::int64_t squares = std::int64_t{ceil_div(outputs, kSquare)} * taps * ceil_div(inputs, kSquare);
  with_element(weight.dtype, [&]<class Element>(Element) {
    queue.launch(lies_in_chunks(weight) ? turn_weights<Element, Vector<Element>::kSize> : turn_weights<Element, 1>,
                 squares * Queue::kThreads, weight.as<Element>(), outputs, taps, inputs,
                 row_bytes / size_of(weight.dtype), reinterpret_cast<Element*>(turned));
  });
  return {turned, static_cast<std::uint32_t>(row_bytes)};
}

const std::byte* merge_repeats(Queue& queue, const Repeats& repeats, const Matrix& source, int rows, DType dtype) {
  std::byte* merged = queue.scratch(std::int64_t{rows} * source.row_bytes);
  // A small grid, because most maps have no repeats and it then only starts and stops.
  const auto threads =
      std::min<std::int64_t>(std::int64_t{rows} * source.chunks(), queue.chip().multiprocessors * 1024);
  with_element(dtype, [&]<class Element>(Element) {
    queue.launch(add_repeats<Element>, threads, repeats, reinterpret_cast<const Vector<Element>*>(source.data), rows,
                 source.chunks(), reinterpret_cast<Vector<Element>*>(merged));
  });
  return merged;
}

Gathered materialize(Queue& queue, const Gathered& gathered) {
  const Table& table = gathered.table;
  const std::int64_t row_bytes = std::int64_t{table.taps} * gathered.source.row_bytes;
  if (row_bytes > UINT32_MAX) throw std::invalid_argument("the explicit algorithm cannot gather 4 GiB for each row");
  const std::int64_t count = row_bytes / kChunkBytes * table.slots;
  auto* matrix = queue.scratch<uint4>(count);
  int* identity = queue.scratch<int>(table.slots);
  queue.launch(gather_chunks, count, gathered, matrix, identity);
  return {.table = {.inputs = identity, .outputs = table.outputs, .taps = 1, .slots = table.slots},
          .source = {reinterpret_cast<std::byte*>(matrix), static_cast<std::uint32_t>(row_bytes)}};
}

}  // namespace tapconv::cuda
