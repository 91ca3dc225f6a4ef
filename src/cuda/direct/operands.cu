#include "cuda/direct/operands.h"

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
__global__ void turn_weights(const Element* from, int outputs, int taps, int inputs, bool mirrored, int padded_outputs,
                             Element* to) {
  using Chunk = Vector<Element>;
  __shared__ Element square[kSquare][kSquare + 1];
  const int squares_across = ceil_div(inputs, kSquare);
  const int left = blockIdx.x % squares_across * kSquare;
  const int tap = blockIdx.x / squares_across % taps;
  const int top = blockIdx.x / squares_across / taps % ceil_div(outputs, kSquare) * kSquare;
  const std::int64_t group = blockIdx.x / squares_across / taps / ceil_div(outputs, kSquare);
  from += (group * outputs * taps + tap) * inputs;
  to += (group * inputs * taps + (mirrored ? taps - 1 - tap : tap)) * padded_outputs;
#pragma unroll 4
  for (int i = threadIdx.x * kRead; i < kSquare * kSquare; i += Queue::kThreads * kRead) {
    const int output = i / kSquare;
    const int input = i % kSquare;
    Vector<Element, kRead> vector{};
    if (top + output < outputs && left + input < inputs) {
      vector = *reinterpret_cast<const Vector<Element, kRead>*>(from + std::int64_t{top + output} * taps * inputs +
                                                                left + input);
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
    *reinterpret_cast<Chunk*>(to + std::int64_t{left + input} * taps * padded_outputs + top + output) = chunk;
  }
}

bool lies_in_chunks(const View& array, int groups = 1) {
  return array.shape.back() / groups * size_of(array.dtype) % kChunkBytes == 0 &&
         reinterpret_cast<std::uintptr_t>(array.data) % kChunkBytes == 0;
}

}  // namespace

Matrix as_matrix(Queue& queue, const View& array, int groups) {
  const int bytes = static_cast<int>(array.shape.back()) / groups * size_of(array.dtype);
  if (lies_in_chunks(array, groups)) return {array.as<std::byte>(), bytes, groups * bytes};
  const int chunks = ceil_div(bytes, kChunkBytes);
  const std::int64_t count = array.shape.volume() / array.shape.back() * groups * chunks;
  auto* padded = queue.scratch<Halves>(count);
  queue.launch(pad_rows, count, array.as<std::uint16_t>(), bytes / 2, chunks, count, padded);
  return {reinterpret_cast<std::byte*>(padded), chunks * kChunkBytes, groups * chunks * kChunkBytes};
}

Matrix adjoint_weights(Queue& queue, const View& weight, int groups, bool mirrored) {
  const int outputs = static_cast<int>(weight.shape[0]) / groups;
  const int inputs = static_cast<int>(weight.shape.back());
  const int taps = static_cast<int>(weight.shape.volume() / weight.shape[0] / inputs);
  const int row_bytes = round_up(outputs * size_of(weight.dtype), kChunkBytes);
  std::byte* turned = queue.scratch(std::int64_t{groups} * inputs * taps * row_bytes);
  const std::int64_t squares = std::int64_t{groups} * ceil_div(outputs, kSquare) * taps * ceil_div(inputs, kSquare);
  with_element(weight.dtype, [&]<class Element>(Element) {
    queue.launch(lies_in_chunks(weight) ? turn_weights<Element, Vector<Element>::kSize> : turn_weights<Element, 1>,
                 squares * Queue::kThreads, weight.as<Element>(), outputs, taps, inputs, mirrored,
                 row_bytes / size_of(weight.dtype), reinterpret_cast<Element*>(turned));
  });
  return {turned, row_bytes, row_bytes};
}

}  // namespace tapconv::cuda
