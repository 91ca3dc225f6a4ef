// Questions about sites and maps whose answers go back to the host.

#include "cuda/maps/map.h"

namespace tapconv::cuda {
namespace {

/// Both start as all ones.
struct Findings {
  int last_sample;
  unsigned bad_row;
};

template <class Index>
__global__ void inspect_rows(const Index* coords, std::int64_t rows, detail::Grid grid, Findings* findings) {
  const std::int64_t row = thread_index();
  const int sample = row < rows ? grid.locate(coords + row * (1 + grid.dimensions)).sample : -1;
  const int last_sample = __reduce_max_sync(kWholeWarp, sample);
  const unsigned bad_row = __reduce_min_sync(kWholeWarp, row < rows && sample < 0 ? static_cast<unsigned>(row) : ~0U);
  if (threadIdx.x % 32 != 0) return;
  // A stale reading only costs a needless atomic.
  if (last_sample > findings->last_sample) atomicMax(&findings->last_sample, last_sample);
  if (bad_row < findings->bad_row) atomicMin(&findings->bad_row, bad_row);
}

template <class Index>
detail::SiteSurvey survey_as(Queue& queue, const View& coords, const detail::Grid& grid) {
  auto* findings = queue.scratch<Findings>(1);
  queue.fill(findings, 0xff, sizeof(Findings));
  queue.launch(inspect_rows<Index>, coords.shape[0], coords.as<Index>(), coords.shape[0], grid, findings);
  const Findings found = queue.read(findings);
  detail::SiteSurvey survey{.batch_size = std::int64_t{found.last_sample} + 1};
  if (found.bad_row == ~0U) return survey;
  survey.bad_row = found.bad_row;
  for (int column = 0; column <= grid.dimensions; ++column) {
    survey.bad[column] = queue.read(coords.as<Index>() + survey.bad_row * coords.shape[1] + column);
  }
  return survey;
}

__global__ void count_inputs(Table table, unsigned long long* total) {
  int count = 0;
  for (int tap = 0; tap < table.taps; ++tap) count += *table.at(tap, static_cast<int>(thread_index())) >= 0;
  count = __reduce_add_sync(kWholeWarp, count);
  if (threadIdx.x % 32 == 0) atomicAdd(total, static_cast<unsigned long long>(count));
}

}  // namespace

detail::SiteSurvey survey(Queue& queue, const View& coords, const detail::Grid& grid) {
  if (coords.shape[0] == 0) return {};
  return coords.dtype == DType::kInt32 ? survey_as<std::int32_t>(queue, coords, grid)
                                       : survey_as<std::int64_t>(queue, coords, grid);
}

std::int64_t count_pairs(Queue& queue, const Table& table) {
  auto* total = queue.scratch<unsigned long long>(1);
  queue.fill(total, 0, sizeof(*total));
  queue.launch(count_inputs, table.slots, table, total);
  return static_cast<std::int64_t>(queue.read(total));
}

}  // namespace tapconv::cuda
