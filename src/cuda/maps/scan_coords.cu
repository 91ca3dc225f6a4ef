// The scans of coordinates and the count of a map's pairs, whose results are read back by the host.

#include <limits>

#include "cuda/maps/lines.cuh"
#include "cuda/maps/map.h"
#include "cuda/maps/site_index.cuh"

namespace tapconv::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kMostBlocks = 128;

struct alignas(8) Findings {
  int last_sample = -1;
  unsigned bad_row = ~0U;

  __host__ __device__ void add(const Findings& other) {
    last_sample = std::max(last_sample, other.last_sample);
    bad_row = std::min(bad_row, other.bad_row);
  }
  [[nodiscard]] __device__ Findings over_warp() const {
    return {__reduce_max_sync(kWholeWarp, last_sample), __reduce_min_sync(kWholeWarp, bad_row)};
  }
};

template <class Index>
__global__ void __launch_bounds__(kThreads)
    inspect_rows(const Index* coords, std::int64_t rows, detail::Grid grid, int* copy, Findings* by_block) {
  Findings found;
#pragma unroll 4
  for (std::int64_t row = blockIdx.x * kThreads + threadIdx.x; row < rows; row += gridDim.x * kThreads) {
    const int sample = locate(grid, coords, row).sample;
    found.add({sample, sample < 0 ? static_cast<unsigned>(row) : ~0U});
  }
  const std::int64_t values = copy != nullptr ? rows * (1 + grid.dimensions) : 0;
#pragma unroll 8
  for (std::int64_t i = blockIdx.x * kThreads + threadIdx.x; i < values; i += gridDim.x * kThreads)
    copy[i] = static_cast<int>(__ldg(coords + i));
  __shared__ int2 by_warp[kThreads / 32];
  found = found.over_warp();
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = {found.last_sample, static_cast<int>(found.bad_row)};
  __syncthreads();
  const int2 of_warp = by_warp[threadIdx.x % 32];
  found = Findings{of_warp.x, static_cast<unsigned>(of_warp.y)}.over_warp();
  if (threadIdx.x == 0) by_block[blockIdx.x] = found;
}

template <class Index>
detail::CoordsScan scan_as(Queue& queue, const View& coords, const detail::Grid& grid, const detail::SiteSet* own) {
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(coords.shape[0], 2 * kThreads), kMostBlocks));
  Findings* by_block = queue.mailbox<std::array<Findings, kMostBlocks>>()->data();
  queue.launch_as({blocks, kThreads}, inspect_rows<Index>, coords.as<Index>(), coords.shape[0], grid,
                  own != nullptr ? own->coords.as<int>() : nullptr, by_block);
  own != nullptr && own->index != nullptr ? queue.wait_while([&] { index_sites(queue, *own); }) : queue.wait();
  Findings found;
  for (int block = 0; block < blocks; ++block) found.add(by_block[block]);
  detail::CoordsScan scan{.batch_size = std::int64_t{found.last_sample} + 1};
  if (found.bad_row == ~0U) return scan;
  scan.bad_row = found.bad_row;
  for (int column = 0; column <= grid.dimensions; ++column) {
    scan.bad[column] = queue.read(coords.as<Index>() + scan.bad_row * coords.shape[1] + column);
  }
  return scan;
}

using Range = detail::CoordsRange::Result;

/// Each warp keeps to one column.
__global__ void __launch_bounds__(kThreads)
    find_range(const int* coords, std::int64_t rows, int columns, Range* by_block) {
  const int column = threadIdx.x / 32 % columns;
  const int height = static_cast<int>(blockDim.x) / columns;
  int least = std::numeric_limits<int>::max();
  int greatest = std::numeric_limits<int>::min();
#pragma unroll 8
  for (std::int64_t row = blockIdx.x * height + threadIdx.x / 32 / columns * 32 + threadIdx.x % 32; row < rows;
       row += gridDim.x * height) {
    const int value = __ldg(coords + row * columns + column);
    least = min(least, value);
    greatest = max(greatest, value);
  }
  __shared__ int2 by_warp[kThreads / 32];
  const int2 found{__reduce_min_sync(kWholeWarp, least), __reduce_max_sync(kWholeWarp, greatest)};
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = found;
  __syncthreads();
  if (threadIdx.x >= columns) return;
  int2 range = by_warp[threadIdx.x];
  for (unsigned warp = threadIdx.x + columns; warp < blockDim.x / 32; warp += columns)
    range = {min(range.x, by_warp[warp].x), max(range.y, by_warp[warp].y)};
  by_block[blockIdx.x][0][threadIdx.x] = range.x;
  by_block[blockIdx.x][1][threadIdx.x] = range.y;
}

__global__ void count_inputs(Table table, unsigned long long* total) {
  int count = 0;
  for (int tap = 0; tap < table.taps; ++tap) count += *table.at(tap, static_cast<int>(thread_index())) >= 0;
  count = __reduce_add_sync(kWholeWarp, count);
  if (threadIdx.x % 32 == 0) atomicAdd(total, static_cast<unsigned long long>(count));
}

}  // namespace

detail::CoordsScan scan_coords(Queue& queue, const View& coords, const detail::Grid& grid, const detail::SiteSet* own) {
  if (coords.shape[0] == 0) return {};
  return coords.dtype == DType::kInt32 ? scan_as<std::int32_t>(queue, coords, grid, own)
                                       : scan_as<std::int64_t>(queue, coords, grid, own);
}

Range coords_range(Queue& queue, const View& coords) {
  constexpr int kMostRanges = 100;  // A mailbox holds them.
  const auto columns = static_cast<int>(coords.shape[1]);
  const auto blocks =
      static_cast<int>(std::min<std::int64_t>(ceil_div<std::int64_t>(coords.shape[0], 2 * kThreads), kMostRanges));
  Range* by_block = queue.mailbox<std::array<Range, kMostRanges>>()->data();
  queue.launch_as({blocks, kThreads / 32 / columns * columns * 32}, find_range, coords.as<int>(), coords.shape[0],
                  columns, by_block);
  queue.wait();
  Range range = by_block[0];
  for (const auto& [least, greatest] : std::span(by_block, blocks)) {
    for (int column = 0; column < columns; ++column) {
      range[0][column] = std::min(range[0][column], least[column]);
      range[1][column] = std::max(range[1][column], greatest[column]);
    }
  }
  return range;
}

std::int64_t count_pairs(Queue& queue, const Table& table) {
  auto* total = queue.scratch<unsigned long long>(1);
  queue.fill(total, 0, sizeof(*total));
  queue.launch(count_inputs, table.slots, table, total);
  return static_cast<std::int64_t>(queue.read(total));
}

}  // namespace tapconv::cuda
