// Finds the sites that a layer creates, in lexicographic order.
//
// There are two methods. Both make a sorted list of words, each with a bit for some of 32 consecutive cells (`Strips`);
// counting the bits then gives every site its row. For a grid of modest size, that list is a bitmap of the whole grid.
// In a larger one, every cell that an input reaches is written down and sorted.

#include <bit>
#include <numeric>

#include "cuda/maps/lines.cuh"
#include "cuda/maps/map.h"
#include "cuda/maps/sort.h"

namespace tapconv::cuda {
namespace {

struct Reach {
  DeviceSites input;
  detail::Grid grid;        ///< Of the output.
  detail::Stencil stencil;  ///< From the inputs to the outputs.

  template <class Visit>
  __device__ void for_each_cell(std::int64_t row, Visit visit) const {
    const detail::Site site = input[row];
    for_each_line(stencil, grid, site, [&](std::int64_t line, int /*x*/, int /*y*/) {
      if (line < 0) return;
      for (int index = 0; index < stencil.size[3]; ++index) {
        const int position = stencil.source(3, site.position[3], index);
        if (lies_within(position, grid.extent[3])) visit(static_cast<std::uint64_t>(line + position));
      }
    });
  }
};

struct Strips {
  int count = 0;
  std::uint32_t* bitmap = nullptr;
  std::uint64_t* cells = nullptr;  ///< The sorted cells, if there is no bitmap. `kNone` comes last.

  static constexpr std::uint64_t kNone = ~0ULL;

  [[nodiscard]] __device__ std::uint64_t first_cell(std::int64_t index) const {
    return bitmap != nullptr ? index * 32 : cells[index];
  }
  [[nodiscard]] __device__ std::uint32_t bits(std::int64_t index) const {
    if (bitmap != nullptr) return bitmap[index];
    return cells[index] != kNone && (index == 0 || cells[index - 1] != cells[index]);
  }
};

__global__ void mark_bitmap(const __grid_constant__ Reach reach, std::uint32_t* bitmap) {
  reach.for_each_cell(thread_index(), [&](std::uint64_t cell) { atomicOr(bitmap + cell / 32, 1U << cell % 32); });
}

__global__ void list_cells(const __grid_constant__ Reach reach, std::uint64_t* cells) {
  std::int64_t place = thread_index();
  reach.for_each_cell(thread_index(), [&](std::uint64_t cell) {
    cells[place] = cell;
    place += reach.input.count;
  });
}

__global__ void count_bits(Strips strips, int* counts) {
  if (thread_index() < strips.count) counts[thread_index()] = __popc(strips.bits(thread_index()));
}

/// A thread finds the strip that its row is in, by the running count of sites in `ends`.
__global__ void write_coords(Strips strips, const int* ends, int rows, detail::Grid grid, int* coords) {
  if (thread_index() >= rows) return;
  const int row = static_cast<int>(thread_index());
  const int strip = lower_bound(ends, 0, strips.count, row + 1);
  std::uint32_t bits = strips.bits(strip);
  for (int earlier = row - ends[strip] + __popc(bits); earlier > 0; --earlier) bits &= bits - 1;
  grid.write_coords(static_cast<std::int64_t>(strips.first_cell(strip) + __ffs(bits) - 1),
                    coords + thread_index() * (1 + grid.dimensions));
}

Strips find_strips(Queue& queue, const Reach& reach) {
  const auto& extent = reach.grid.extent;
  const std::int64_t cells = std::accumulate(extent.begin(), extent.end(), reach.grid.samples, std::multiplies{});
  const std::int64_t words = ceil_div<std::int64_t>(cells, 32);
  const std::int64_t candidates = std::int64_t{reach.input.count} * reach.stencil.most_sources();
  // A word of the bitmap costs about a quarter of what a sorted candidate does, and the first million words cost less
  // than a sort's launches.
  const bool bitmap = words <= std::clamp<std::int64_t>(4 * candidates, 1 << 20, kMaxRows);

  Strips strips{static_cast<int>(bitmap ? words : candidates)};
  if (bitmap) {
    strips.bitmap = queue.scratch<std::uint32_t>(words);
    queue.fill(strips.bitmap, 0, words * sizeof(std::uint32_t));
    queue.launch(mark_bitmap, reach.input.count, reach, strips.bitmap);
    return strips;
  }
  auto* listed = queue.scratch<std::uint64_t>(candidates);
  strips.cells = queue.scratch<std::uint64_t>(candidates);
  queue.fill(listed, 0xff, candidates * sizeof(std::uint64_t));
  queue.launch(list_cells, reach.input.count, reach, listed);
  // The sort needs values to carry along with the keys, but they are never read.
  const auto* ballast = reinterpret_cast<const int*>(listed);
  sort_pairs(queue, listed, ballast, strips.cells, queue.scratch<int>(candidates), strips.count,
             static_cast<int>(std::bit_width(static_cast<std::uint64_t>(cells))));
  return strips;
}

}  // namespace

Array reached_sites(Queue& queue, const detail::SiteSet& input, const detail::Grid& output_grid,
                    const detail::Stencil& stencil) {
  Array coords{{nullptr, DType::kInt32, queue.device(), {0, 1 + output_grid.dimensions}}, {}};
  if (input.coords.shape[0] == 0 || output_grid.samples == 0) return coords;
  const Strips strips = find_strips(queue, {DeviceSites(input), output_grid, stencil.reversed()});
  int* ends = queue.scratch<int>(strips.count);
  queue.launch(count_bits, strips.count, strips, ends);
  inclusive_sum(queue, ends, strips.count);
  const int rows = queue.read(ends + strips.count - 1);
  if (rows == 0) return coords;

  coords.view.shape = {rows, 1 + output_grid.dimensions};
  coords.memory = queue.allocate(coords.view.bytes());
  coords.view.data = coords.memory.get();
  queue.launch(write_coords, rows, strips, ends, rows, output_grid, coords.view.as<int>());
  return coords;
}

}  // namespace tapconv::cuda
