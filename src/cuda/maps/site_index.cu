#include "cuda/maps/site_index.cuh"

namespace tapconv::cuda {
namespace {

/// Marks each row's cell. The row that claims an entry notes it in `claims`; the others leave all ones there.
__global__ void mark_cells(SiteIndex index, unsigned* claims) {
  const std::int64_t row = thread_index();
  const detail::Site site = index.sites[row];
  if (site.cell < 0) return;
  const unsigned long long strip = SiteIndex::strip_of(site);
  for (unsigned at = index.home(strip);; at = index.after(at)) {
    const unsigned long long found = atomicCAS(&index.entries[at].strip, IndexEntry::kFree, strip);
    if (found == IndexEntry::kFree) {
      claims[row] = at;
    } else if (found != strip) {
      continue;
    }
    atomicAnd(&index.entries[at].vacant, ~(1U << (site.position[3] & 31)));
    return;
  }
}

/// Gives each entry room for its rows. Where that room lies varies from run to run, but no look-up's answer does.
__global__ void allot_places(SiteIndex index, const unsigned* claims, unsigned* last_place) {
  __shared__ unsigned places, first_place;
  if (threadIdx.x == 0) places = 0;
  __syncthreads();
  const unsigned at = thread_index() < index.sites.count ? claims[thread_index()] : ~0U;
  const unsigned offset = at != ~0U ? atomicAdd(&places, __popc(~index.entries[at].vacant)) : 0;
  __syncthreads();
  if (threadIdx.x == 0) first_place = atomicAdd(last_place, places) + 1;
  __syncthreads();
  if (at != ~0U) index.entries[at].first = first_place + offset;
}

__global__ void place_rows(SiteIndex index) {
  const detail::Site site = index.sites[thread_index()];
  if (site.cell >= 0) atomicMin(index.lowest(site), static_cast<unsigned>(thread_index()));
}

}  // namespace

SiteIndex build_index(Queue& queue, const DeviceSites& sites) {
  const int count = sites.count;
  SiteIndex index{.sites = sites, .capacity = 2U * count + 1};
  unsigned* claims = nullptr;
  unsigned* last_place = nullptr;
  std::size_t bytes = 0;
  queue.scratch_arrays([&](Arena& arena) {
    index.entries = arena.take<IndexEntry>(index.capacity);
    index.rows = arena.take<unsigned>(count);
    claims = arena.take<unsigned>(count);
    last_place = arena.take<unsigned>(1);
    bytes = arena.bytes();
  });
  queue.fill(index.entries, 0xff, bytes);
  queue.launch(mark_cells, count, index, claims);
  queue.launch(allot_places, count, index, claims, last_place);
  queue.launch(place_rows, count, index);
  return index;
}

}  // namespace tapconv::cuda
