#include "cuda/support/sums.h"

#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"
#include "cuda/support/epilogue.cuh"
#include "cuda/support/operands.h"

namespace tapconv::cuda {
namespace {

/// Where the elements of a result lie.
struct Layout {
  /// A row's number is split into indices on `count` axes, fastest first. What remains is the index on the slowest.
  std::array<Divisor, Shape::kMaxRank - 2> extents;
  std::array<std::int64_t, Shape::kMaxRank - 1> strides{};
  std::int64_t column_stride = 1;
  int count = 0;

  Layout(const Shape& shape, const Adding& adding) {
    if (const auto& given = adding.strides) {
      for (int axis = shape.rank() - 2; axis > 0; --axis) add(shape[axis], (*given)[axis]);
      strides[count] = (*given)[0];
      column_stride = given->back();
      return;
    }
    if (adding.cells > 1) add(adding.cells, 1);
    strides[count] = shape.back() * adding.cells;
    column_stride = adding.cells;
  }

  [[nodiscard]] __device__ std::int64_t offset(std::int64_t row, int column) const {
    std::int64_t offset = column * column_stride;
    for (int axis = 0; axis < count; ++axis) offset += extents[axis].take(row) * strides[axis];
    return offset + row * strides[count];
  }

 private:
  void add(std::int64_t extent, std::int64_t stride) {
    extents[count] = Divisor(static_cast<int>(extent));
    strides[count++] = stride;
  }
};

/// The split-K reduction. A block takes neighbouring chunks, and `lanes` of its threads, a power of two, share the
/// parts of each.
template <class Element, class Chunk = Vector<SumOf<Element>>>
__global__ void add_chunks(const Chunk* from, int parts, int lanes, std::int64_t count, Divisor chunks, int width,
                           const __grid_constant__ Layout layout, detail::Activator activator, bool pdl_skip_wait,
                           const int* used_rows, Element* to) {
  ptx::pdl_wait_and_trigger(pdl_skip_wait);
  const std::int64_t used = used_rows != nullptr ? std::int64_t{*used_rows} * chunks.value : count;
  const int across = Queue::kThreads >> (__ffs(lanes) - 1);
  const std::int64_t index = std::int64_t{blockIdx.x} * across + (threadIdx.x & (across - 1));
  const int lane = static_cast<int>(threadIdx.x) >> (__ffs(across) - 1);
  std::int64_t row = index;
  const int column = chunks.take(row) * Chunk::kSize;
  Chunk sums{};
  const auto add_chunk = [&](const Chunk& chunk) {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) sums.values[i] += chunk.values[i];
  };
  const auto add = [&](auto load) {
    constexpr int kBatch = 10;
    for (int first = index < used ? lane : parts; first < parts; first += kBatch * lanes) {
      Chunk batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (const int part = first + i * lanes; part < parts) batch[i] = load(from + part * count + index);
      }
#pragma unroll
      for (const Chunk& chunk : batch) add_chunk(chunk);
    }
  };
  if (width % Chunk::kSize == 0) {
    add([](const Chunk* chunk) { return *chunk; });
  } else {
    add([&](const Chunk* chunk) {
      Chunk part{};  // The parts' padding is uninitialised, so it is not read.
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        if (column + i < width) part.values[i] = chunk->values[i];
      }
      return part;
    });
  }
  for (int distance = across; distance < 32; distance *= 2) {
#pragma unroll
    for (auto& sum : sums.values) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  }
  if (lanes > 1) {
    __shared__ Chunk shared[Queue::kThreads];
    shared[threadIdx.x] = sums;
    __syncthreads();
    const int step = max(across, 32);
    for (int other = static_cast<int>(threadIdx.x) + step; lane == 0 && other < Queue::kThreads; other += step)
      add_chunk(shared[other]);
  }
  if (pdl_skip_wait) ptx::pdl_wait_before_exit();
  if (index >= used || lane != 0) return;

  apply_epilogue(activator, sums.values);
  Vector<Element, Chunk::kSize> rounded;
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) rounded.values[i] = sums.values[i];
  to += layout.offset(row, column);
  if (layout.column_stride == 1 && column + Chunk::kSize <= width &&
      reinterpret_cast<std::uintptr_t>(to) % sizeof(rounded) == 0) {
    *reinterpret_cast<decltype(rounded)*>(to) = rounded;
    return;
  }
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    if (column + i < width) to[i * layout.column_stride] = rounded.values[i];
  }
}

/// In `finish_chunks` a warp takes this many rows of two chunks, which are whole sectors of a transposed result too.
constexpr int kFinishRows = 16;

/// The reduction that finishes a dense layer's epilogue. Its result is mostly large and has one part, so a thread adds
/// up one chunk of all parts, and any residual.
template <class Element, class Chunk = Vector<SumOf<Element>>>
__global__ void finish_chunks(const Chunk* from, int parts, std::int64_t rows, Divisor chunks, int width, Divisor cells,
                              const __grid_constant__ DeviceEpilogue epilogue, Element* to) {
  const int band = cells.value > 1 ? kFinishRows : 1;
  std::int64_t row = cells.value > 1 ? thread_index() / kFinishRows : thread_index();
  const int chunk = chunks.take(row);
  row = row * band + (threadIdx.x & (band - 1));
  std::int64_t sample = row;
  const int cell = cells.take(sample);
  const int column = chunk * Chunk::kSize;
  const std::int64_t first = (sample * width + column) * cells.value + cell;
  const int count = width - column;  // Beyond the width, the parts are uninitialised.
  ptx::pdl_wait_and_trigger();
  if (row >= rows) return;

  Chunk sums{};
  from += row * chunks.value + chunk;
  for (int part = 0; part < parts; ++part, from += rows * chunks.value) {
    Chunk terms{};
    if (count >= Chunk::kSize) {
      terms = *from;
    } else {
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        if (i < count) terms.values[i] = from->values[i];
      }
    }
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) sums.values[i] += terms.values[i];
  }
  apply_epilogue(epilogue, sums.values, [&](const Matrix& residual) {
    const Element* added = reinterpret_cast<const Element*>(residual.data) + first;
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      sums.values[i] += static_cast<SumOf<Element>>(i < count ? added[std::int64_t{i} * cells.value] : Element{});
    }
  });
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    if (i < count) to[first + std::int64_t{i} * cells.value] = sums.values[i];
  }
}

/// A block sums a band `across` chunks wide, over every `parts`-th group of rows, into one part.
template <class Element, class Chunk = Vector<Element>>
__global__ void add_bands(const Chunk* from, std::int64_t rows, int chunks, int across, int parts, bool pdl_skip_wait,
                          SumOf<Element>* to) {
  ptx::pdl_wait_and_trigger(pdl_skip_wait);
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
  if (pdl_skip_wait) ptx::pdl_wait_before_exit();
}

/// A block sums every `parts`-th batch of one channel's vectors into [parts, pitch], or alone into the result.
template <class Element, int kCount, class Cells = Vector<Element, kCount>>
__global__ void add_cells(const Cells* from, int samples, int channels, Divisor vectors, int parts, int pitch,
                          bool pdl_skip_wait, SumOf<Element>* sums, Element* result) {
  ptx::pdl_wait_and_trigger(pdl_skip_wait);
  const int channel = static_cast<int>(blockIdx.x / parts);
  const int part = static_cast<int>(blockIdx.x % parts);
  SumOf<Element> sum = 0;
#pragma unroll 4
  for (unsigned index = part * Queue::kThreads + threadIdx.x; index < samples * vectors.value;
       index += parts * Queue::kThreads) {
    int sample = static_cast<int>(index);
    const int vector = vectors.take(sample);
    const Cells cells = from[(std::int64_t{sample} * channels + channel) * vectors.value + vector];
#pragma unroll
    for (const Element& value : cells.values) sum += static_cast<SumOf<Element>>(value);
  }
  __shared__ SumOf<Element> by_warp[Queue::kThreads / 32];
  for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < Queue::kThreads / 32; ++warp) sum += by_warp[warp];
  if (parts == 1) {
    result[channel] = sum;
  } else {
    sums[part * pitch + channel] = sum;
  }
  if (pdl_skip_wait) ptx::pdl_wait_before_exit();
}

template <class Element, int kCount>
void add_vectors(Queue& queue, SideBySide& work, const View& planes, const View& result) {
  constexpr int kVectorsPerThread = 16;
  const auto samples = static_cast<int>(planes.shape[0]);
  const auto channels = static_cast<int>(planes.shape[1]);
  const auto vectors = static_cast<int>(planes.shape[2] / kCount);
  const int parts = std::min((samples * vectors - 1) / (Queue::kThreads * kVectorsPerThread) + 1,
                             ceil_div(8 * queue.chip().multiprocessors, channels));
  const int pitch = round_up(channels, 4);
  auto* sums = parts > 1 ? queue.scratch<SumOf<Element>>(std::int64_t{parts} * pitch) : nullptr;
  const auto start = [=, &queue](bool pdl_skip_wait) {
    queue.launch_as({.blocks = channels * parts, .threads = Queue::kThreads, .pdl_skip_wait = pdl_skip_wait},
                    add_cells<Element, kCount>, planes.as<Vector<Element, kCount>>(), samples, channels,
                    Divisor(vectors), parts, pitch, pdl_skip_wait, sums, result.as<Element>());
  };
  work.add(start, parts > 1 ? parts_adder(queue, sums, parts, pitch, result) : nullptr);
}

}  // namespace

void add_parts(const Queue& queue, const void* data, int parts, int pitch, const View& result, const Adding& adding) {
  with_element(result.dtype, [&]<class Element>(Element) {
    using Chunk = Vector<SumOf<Element>>;
    const int chunks = pitch / Chunk::kSize;
    const std::int64_t rows = result.shape.volume() / result.shape.back();
    if (adding.epilogue.residual.data != nullptr || (parts == 1 && is_costly(adding.epilogue.activator))) {
      return queue.launch(finish_chunks<Element>, round_up<std::int64_t>(rows, kFinishRows) * chunks,
                          static_cast<const Chunk*>(data), parts, rows, Divisor(chunks),
                          static_cast<int>(result.shape.back()), Divisor(adding.cells), adding.epilogue,
                          result.as<Element>());
    }
    const std::int64_t count = rows * chunks;
    int lanes = 1;
    while (lanes < 128 && lanes * 5 < parts && count * lanes < queue.chip().multiprocessors * 1024) lanes *= 2;
    const auto blocks_for = [&] { return static_cast<int>(ceil_div<std::int64_t>(count * lanes, Queue::kThreads)); };
    // Half as many lanes are better if the kernel can then use PDL, and each lane still needs only one batch of loads.
    if (lanes > 1 && lanes * 5 >= parts && queue.would_crowd(blocks_for()) && !queue.would_crowd(blocks_for() / 2 + 1))
      lanes /= 2;
    const int blocks = blocks_for();
    queue.launch_as({.blocks = blocks, .threads = Queue::kThreads, .pdl_skip_wait = adding.pdl_skip_wait},
                    add_chunks<Element>, static_cast<const Chunk*>(data), parts, lanes, count, Divisor(chunks),
                    static_cast<int>(result.shape.back()), Layout(result.shape, adding), adding.epilogue.activator,
                    adding.pdl_skip_wait, adding.used_rows, result.as<Element>());
  });
}

SideBySide::Launcher parts_adder(const Queue& queue, const void* data, int parts, int pitch, const View& result) {
  return [=, &queue](bool pdl_skip_wait) {
    add_parts(queue, data, parts, pitch, result, {.pdl_skip_wait = pdl_skip_wait});
  };
}

void add_rows(Queue& queue, SideBySide& work, const Matrix& rows, const View& array, const View& result) {
  constexpr int kRowsPerThread = 8;
  const std::int64_t count = array.shape[0];
  const int across = std::min(rows.chunks(), 32);
  const int bands = ceil_div(rows.chunks(), across);
  const int pitch = rows.row_bytes / size_of(array.dtype);
  const auto parts =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(count, Queue::kThreads / across * kRowsPerThread),
                                              ceil_div(4 * queue.chip().multiprocessors, bands)));
  with_element(array.dtype, [&]<class Element>(Element) {
    auto* sums = queue.scratch<SumOf<Element>>(std::int64_t{parts} * pitch);
    const auto start = [=, &queue](bool pdl_skip_wait) {
      queue.launch_as({.blocks = bands * parts, .threads = Queue::kThreads, .pdl_skip_wait = pdl_skip_wait},
                      add_bands<Element>, reinterpret_cast<const Vector<Element>*>(rows.data), count, rows.chunks(),
                      across, parts, pdl_skip_wait, sums);
    };
    work.add(start, parts_adder(queue, sums, parts, pitch, result));
  });
}

void add_rows(Queue& queue, const View& array, const View& result) {
  SideBySide work;
  add_rows(queue, work, as_matrix(queue, array), array, result);
  work.run(queue);
}

void add_planes(Queue& queue, SideBySide& work, const View& planes, const View& result) {
  with_element(planes.dtype, [&]<class Element>(Element) {
    constexpr int kWhole = Vector<Element>::kSize;
    const auto fits = [&](int count) { return planes.shape[2] % count == 0 && lies_on_chunk(planes.data); };
    if (fits(kWhole)) return add_vectors<Element, kWhole>(queue, work, planes, result);
    if (fits(kWhole / 2)) return add_vectors<Element, kWhole / 2>(queue, work, planes, result);
    add_vectors<Element, 1>(queue, work, planes, result);
  });
}

}  // namespace tapconv::cuda
