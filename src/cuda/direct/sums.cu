#include "cuda/direct/sums.h"

#include "cuda/direct/elements.cuh"
#include "cuda/direct/operands.h"

namespace tapconv::cuda {
namespace {

/// `lanes` neighbouring threads, a power of two, share the parts of one chunk.
template <class Element, class Chunk = Vector<SumOf<Element>>>
__global__ void add_chunks(const Chunk* from, int parts, int lanes, std::int64_t count, int chunks, int width,
                           Element* to) {
  const std::int64_t index = thread_index() >> (__ffs(lanes) - 1);
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  Chunk sums{};
#pragma unroll 4
  for (int part = index < count ? lane : parts; part < parts; part += lanes) {
    const Chunk chunk = from[part * count + index];
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) sums.values[i] += chunk.values[i];
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (auto& sum : sums.values) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (index >= count || lane != 0) return;

  Vector<Element, Chunk::kSize> rounded;
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) rounded.values[i] = sums.values[i];
  if (width == chunks * Chunk::kSize && reinterpret_cast<std::uintptr_t>(to) % sizeof(rounded) == 0) {
    reinterpret_cast<decltype(rounded)*>(to)[index] = rounded;
    return;
  }
  const std::int64_t row = index / chunks;
  const int column = static_cast<int>(index % chunks) * Chunk::kSize;
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    if (column + i < width) to[row * width + column + i] = rounded.values[i];
  }
}

/// A block sums a band `across` chunks wide, over every `parts`-th group of rows, into one part.
template <class Element, class Chunk = Vector<Element>>
__global__ void add_bands(const Chunk* from, std::int64_t rows, int chunks, int across, int parts, SumOf<Element>* to) {
  const int down = Queue::kThreads / across;
  const int part = blockIdx.x % parts;
  const int column = blockIdx.x / parts * across + threadIdx.x % across;
  const int line = threadIdx.x / across;
  Vector<SumOf<Element>, Chunk::kSize> sums{};
  if (line < down && column < chunks) {
#pragma unroll 8
    for (std::int64_t row = part * down + line; row < rows; row += parts * down) {
      const Chunk chunk = from[row * chunks + column];
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) sums.values[i] += static_cast<SumOf<Element>>(chunk.values[i]);
    }
  }
  __shared__ decltype(sums) shared[Queue::kThreads];
  shared[threadIdx.x] = sums;
  __syncthreads();
  // Each of the band's columns then goes to one thread.
  const std::int64_t left = std::int64_t{blockIdx.x} / parts * across * Chunk::kSize;
  const std::int64_t pitch = std::int64_t{chunks} * Chunk::kSize;
  for (int i = threadIdx.x; i < across * Chunk::kSize && left + i < pitch; i += Queue::kThreads) {
    SumOf<Element> sum = 0;
    for (int j = 0; j < down; ++j) sum += shared[j * across + i / Chunk::kSize].values[i % Chunk::kSize];
    to[part * pitch + left + i] = sum;
  }
}

}  // namespace

void add_parts(const Queue& queue, const void* data, int parts, int pitch, const View& result) {
  with_element(result.dtype, [&]<class Element>(Element) {
    using Chunk = Vector<SumOf<Element>>;
    const int chunks = pitch / Chunk::kSize;
    const std::int64_t count = result.shape.volume() / result.shape.back() * chunks;
    int lanes = 1;
    while (lanes < 32 && lanes * 4 < parts && count * lanes < queue.chip().multiprocessors * 1024) lanes *= 2;
    queue.launch(add_chunks<Element>, count * lanes, static_cast<const Chunk*>(data), parts, lanes, count, chunks,
                 static_cast<int>(result.shape.back()), result.as<Element>());
  });
}

void add_rows(Queue& queue, const View& matrix, const View& result) {
  constexpr int kRowsPerThread = 8;
  const Matrix source = as_matrix(queue, matrix);
  const std::int64_t rows = matrix.shape[0];
  const int across = std::min(source.chunks(), 32);
  const int bands = ceil_div(source.chunks(), across);
  const auto parts =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(rows, Queue::kThreads / across * kRowsPerThread),
                                              ceil_div(4 * queue.chip().multiprocessors, bands)));
  with_element(matrix.dtype, [&]<class Element>(Element) {
    const int pitch = source.chunks() * Vector<Element>::kSize;
    auto* sums = queue.scratch<SumOf<Element>>(std::int64_t{parts} * pitch);
    queue.launch(add_bands<Element>, std::int64_t{bands} * parts * Queue::kThreads,
                 reinterpret_cast<const Vector<Element>*>(source.data), rows, source.chunks(), across, parts, sums);
    add_parts(queue, sums, parts, pitch, result);
  });
}

}  // namespace tapconv::cuda
