#include "cuda/maps/site_index.cuh"

namespace tapconv::cuda {
namespace {

/// Marks each row's cell. The row that claims an entry notes it in `claims`; the others leave all ones there.
__global__ void mark_cells(SiteIndex index, unsigned* claims) {
  const std::int64_t row = thread_index();
  const std::int64_t cell = index.site(row).cell;
  if (cell < 0) return;
  const unsigned long long strip = cell >> 5;
  for (unsigned at = index.home(strip);; at = index.after(at)) {
    const unsigned long long found = atomicCAS(&index.entries[at].strip, IndexEntry::kFree, strip);
    if (found == IndexEntry::kFree) {
      claims[row] = at;
    } else if (found != strip) {
      continue;
    }
    atomicAnd(&index.entries[at].vacant, ~(1U << (cell & 31)));
    return;
  }
}

/// Gives each entry room for its rows. Where that room lies varies from run to run, but no look-up's answer does.
__global__ void allot_places(SiteIndex index, const unsigned* claims, unsigned* last_place) {
  __shared__ unsigned places, first_place;
  if (threadIdx.x == 0) places = 0;
  __syncthreads();
  const unsigned at = thread_index() < index.count ? claims[thread_index()] : ~0U;
  const unsigned offset = at != ~0U ? atomicAdd(&places, __popc(~index.entries[at].vacant)) : 0;
  __syncthreads();
  if (threadIdx.x == 0) first_place = atomicAdd(last_place, places) + 1;
  __syncthreads();
  if (at != ~0U) index.entries[at].first = first_place + offset;
}

__global__ void place_rows(SiteIndex index) {
  const std::int64_t row = thread_index();
  const std::int64_t cell = index.site(row).cell;
  if (cell >= 0) atomicMin(index.rows + index.find(cell).place(cell), static_cast<unsigned>(row));
}

}  // namespace

SiteIndex build_index(Queue& queue, const View& coords, const detail::Grid& grid) {
  const int count = static_cast<int>(coords.shape[0]);
  const unsigned capacity = 2U * count;
  Arena arena;
  const auto entries = arena.add<IndexEntry>(capacity);
  const auto rows = arena.add<unsigned>(count);
  const auto claims = arena.add<unsigned>(count);
  const auto last_place = arena.add<unsigned>(1);
  void* memory = queue.scratch(static_cast<std::int64_t>(arena.bytes()));
  queue.fill(memory, 0xff, arena.bytes());

  const SiteIndex index{coords.as<int>(), count, grid, entries.in(memory), capacity, rows.in(memory)};
  queue.launch(mark_cells, count, index, claims.in(memory));
  queue.launch(allot_places, count, index, claims.in(memory), last_place.in(memory));
  queue.launch(place_rows, count, index);
  return index;
}

}  // namespace tapconv::cuda
