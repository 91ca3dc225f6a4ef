// Finds the sites that a chain of layers creates, each level in lexicographic order.
//
// There are two methods. Both make a sorted list of words, each with a bit for some of 32 consecutive cells (`Strips`);
// counting the bits then gives every site its row. For a grid of modest size, that list is a bitmap of the whole grid.
// In a larger one, every cell that an input reaches is written down and sorted.
//
// A level reads its inputs from the strips of the level before, and so need not wait for their count.

#include "cuda/maps/reached.h"

#include <bit>
#include <stdexcept>

#include "cuda/maps/block_sum.cuh"
#include "cuda/maps/lines.cuh"
#include "cuda/maps/sort.h"

namespace tapconv::cuda {
namespace {

using detail::SiteStep;

constexpr int kMostLevels = 8;

/// Calls `visit(cell)` for each output that an input site reaches.
template <class Visit>
__device__ void for_each_cell(const SiteStep& step, const detail::Site& site, Visit visit) {
  const detail::Stencil stencil = step.stencil.reversed();
  for_each_line(stencil, step.output, site, [&](std::int64_t line, int /*x*/, int /*y*/) {
    if (line < 0) return;
    for (int index = 0; index < stencil.size[3]; ++index) {
      const int position = stencil.source(3, site.position[3], index);
      if (lies_within(position, step.output.extent[3])) visit(static_cast<std::uint64_t>(line + position));
    }
  });
}

struct Strips {
  detail::Grid grid;
  int count = 0;
  int first = 0;  ///< The strips of earlier levels.
  bool is_bitmap = false;
  std::uint32_t* bitmap = nullptr;
  std::uint64_t* cells = nullptr;  ///< The sorted cells, if there is no bitmap. `kNone` comes last.

  static constexpr std::uint64_t kNone = ~0ULL;

  [[nodiscard]] __device__ std::uint32_t bits(std::int64_t index) const {
    if (is_bitmap) return bitmap[index];
    return cells[index] != kNone && (index == 0 || cells[index - 1] != cells[index]);
  }
  /// Writes the coordinates of the one of a strip's `bits` that has this many `before` it.
  __device__ void write_coords(std::int64_t index, std::uint32_t bits, int before, int* coords) const {
    for (; before > 0; --before) bits &= bits - 1;
    grid.write_coords((is_bitmap ? index * 32 : static_cast<std::int64_t>(cells[index])) + __ffs(bits) - 1, coords);
  }
};

struct Chain {
  std::array<Strips, kMostLevels> levels;
  int count = 0;

  [[nodiscard]] constexpr int strips() const {
    return count == 0 ? 0 : levels[count - 1].first + levels[count - 1].count;
  }
};

/// What the host reads after its wait.
struct Report {
  std::array<int, kMostLevels> ends{};  ///< The sites up to the end of each level.
  bool has_outside = false;

  [[nodiscard]] constexpr int start(int level) const { return level == 0 ? 0 : ends[level - 1]; }
};

/// The inputs of the first level: a row to a thread.
struct GivenInputs {
  DeviceSites sites;
  Report* report;  ///< Null if rows outside the grid are padding.

  [[nodiscard]] constexpr std::int64_t threads() const { return sites.count; }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const detail::Site site = sites[thread_index()];
    if (site.cell >= 0) return visit(site);
    if (thread_index() < sites.count && report != nullptr) report->has_outside = true;
  }
};

/// The inputs of a later level. Most bits of a large bitmap are clear, so a warp deals its sites out to its lanes.
/// Small bitmaps tend to be full, so several threads share each of their words.
struct FoundInputs {
  Strips strips;
  detail::Grid grid;
  int sharing_bits =
      strips.is_bitmap ? std::clamp(19 - static_cast<int>(std::bit_width<unsigned>(strips.count)), 0, 5) : 0;

  [[nodiscard]] constexpr std::int64_t threads() const { return std::int64_t{strips.count} << sharing_bits; }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    const int span = 32 >> sharing_bits;
    const std::uint32_t share = ~0U >> (32 - span) << threadIdx.x * span % 32;
    const std::uint32_t own = thread_index() < threads() ? strips.bits(thread_index() >> sharing_bits) & share : 0;
    const int end = warp_inclusive_sum(__popc(own));
    const int sites = __shfl_sync(kWholeWarp, end, 31);
    for (int site = lane; site - lane < sites; site += 32) {
      int owner = 0;
#pragma unroll
      for (int step = 16; step > 0; step /= 2)
        owner += __shfl_sync(kWholeWarp, end, owner + step - 1) <= site ? step : 0;
      const std::uint32_t bits = __shfl_sync(kWholeWarp, own, owner);
      const int before = site - __shfl_sync(kWholeWarp, end, owner) + __popc(bits);
      if (site >= sites) continue;
      int coords[1 + kMaxDimensions];
      strips.write_coords((thread_index() - lane + owner) >> sharing_bits, bits, before, coords);
      visit(grid.locate(coords));
    }
  }
};

template <class Inputs>
__global__ void mark_bitmap(const __grid_constant__ Inputs inputs, const __grid_constant__ SiteStep step,
                            std::uint32_t* bitmap) {
  inputs.for_each([&](const detail::Site& site) {
    for_each_cell(step, site, [&](std::uint64_t cell) { atomicOr(bitmap + cell / 32, 1U << cell % 32); });
  });
}

/// A thread must have no more than one input.
template <class Inputs>
__global__ void list_cells(const __grid_constant__ Inputs inputs, const __grid_constant__ SiteStep step,
                           std::uint64_t* cells) {
  std::int64_t place = thread_index();
  inputs.for_each([&](const detail::Site& site) {
    for_each_cell(step, site, [&](std::uint64_t cell) {
      cells[place] = cell;
      place += inputs.threads();
    });
  });
}

__global__ void count_bits(const __grid_constant__ Chain chain, int* counts) {
  if (thread_index() >= chain.strips()) return;
  int level = chain.count - 1;
  while (thread_index() < chain.levels[level].first) --level;
  counts[thread_index()] = __popc(chain.levels[level].bits(thread_index() - chain.levels[level].first));
}

__global__ void report_ends(const __grid_constant__ Chain chain, const int* ends, Report* report) {
  if (threadIdx.x >= chain.count) return;
  const Strips& strips = chain.levels[threadIdx.x];
  report->ends[threadIdx.x] = ends[strips.first + strips.count - 1];
}

/// Finds the strip that a row is in, by the running count of sites in `ends`.
__device__ void write_site(const Strips& strips, const int* ends, int row, int* coords) {
  const int strip = lower_bound(ends, 0, strips.count, row + 1);
  const std::uint32_t bits = strips.bits(strip);
  strips.write_coords(strip, bits, row - ends[strip] + __popc(bits), coords);
}

/// A thread for each site of any level.
__global__ void write_coords(const __grid_constant__ Chain chain, const int* ends,
                             const __grid_constant__ Report report,
                             const __grid_constant__ std::array<int*, kMostLevels> coords) {
  if (thread_index() >= report.ends[chain.count - 1]) return;
  const auto site = static_cast<int>(thread_index());
  int level = 0;
  while (site >= report.ends[level]) ++level;
  const Strips& strips = chain.levels[level];
  const std::int64_t row = site - report.start(level);
  write_site(strips, ends + strips.first, site, coords[level] + row * (1 + strips.grid.dimensions));
}

__global__ void write_level(Strips strips, const int* ends, detail::LevelRoom level) {
  const std::int64_t row = thread_index();
  if (row < level.capacity && level.settle(row, ends[strips.count - 1]))
    write_site(strips, ends, static_cast<int>(row), level.at(row));
}

/// Chooses the method of each level, for as many as can go without knowing how many inputs they have.
Chain plan_chain(std::int64_t rows, std::span<const SiteStep> steps) {
  Chain chain;
  for (const SiteStep& step : steps.first(std::min<std::size_t>(steps.size(), kMostLevels))) {
    const std::int64_t words = ceil_div<std::int64_t>(step.output.cells(), 32);
    const int reach = step.stencil.reversed().most_sources();
    const std::int64_t candidates = rows * reach;  // For later levels, an estimate.
    // A word of the bitmap costs about a quarter of what a sorted candidate does, and the first million words cost less
    // than a sort's launches.
    const bool is_bitmap = words <= std::clamp<std::int64_t>(4 * candidates, 1 << 20, kMaxRows);
    std::int64_t count = is_bitmap ? words : candidates;
    if (chain.count > 0 && !is_bitmap) {
      const Strips& previous = chain.levels[chain.count - 1];
      if (previous.is_bitmap || reach > 1) break;
      count = previous.count;
    }
    if (count == 0 || chain.strips() + count > kMaxRows) break;
    chain.levels[chain.count] = {step.output, static_cast<int>(count), chain.strips(), is_bitmap};
    ++chain.count;
  }
  return chain;
}

template <class Inputs>
void find_strips(Queue& queue, const Inputs& inputs, const SiteStep& step, Strips& strips) {
  if (strips.is_bitmap) return queue.launch(mark_bitmap<Inputs>, inputs.threads(), inputs, step, strips.bitmap);
  auto* listed = queue.scratch<std::uint64_t>(strips.count);
  strips.cells = queue.scratch<std::uint64_t>(strips.count);
  queue.fill(listed, 0xff, strips.count * sizeof(std::uint64_t));
  queue.launch(list_cells<Inputs>, inputs.threads(), inputs, step, listed);
  // The sort needs values to carry along with the keys, but they are never read.
  const auto* ballast = reinterpret_cast<const int*>(listed);
  sort_pairs(queue, listed, ballast, strips.cells, queue.scratch<int>(strips.count), strips.count,
             static_cast<int>(std::bit_width(static_cast<std::uint64_t>(step.output.cells()))));
}

/// Gives the bitmaps one block of zeros.
void clear_bitmaps(Queue& queue, std::span<Strips> levels) {
  std::int64_t words = 0;
  for (const Strips& strips : levels) words += strips.is_bitmap ? strips.count : 0;
  auto* bitmap = queue.scratch<std::uint32_t>(words);
  queue.fill(bitmap, 0, words * sizeof(std::uint32_t));
  for (Strips& strips : levels) {
    if (strips.is_bitmap) strips.bitmap = std::exchange(bitmap, bitmap + strips.count);
  }
}

/// Finds the strips of all levels, and returns the running count of their sites.
const int* find_chain(Queue& queue, const View& coords, std::span<const SiteStep> steps, Chain& chain, Report* report) {
  const std::span<Strips> levels = std::span(chain.levels).first(chain.count);
  clear_bitmaps(queue, levels);
  find_strips(queue, GivenInputs{DeviceSites({coords, steps[0].input}), report}, steps[0], levels[0]);
  for (int level = 1; level < chain.count; ++level) {
    find_strips(queue, FoundInputs{levels[level - 1], steps[level].input}, steps[level], levels[level]);
  }
  int* ends = queue.scratch<int>(chain.strips());
  queue.launch(count_bits, chain.strips(), chain, ends);
  inclusive_sum(queue, ends, chain.strips());
  return ends;
}

Array coords_for(const Queue& queue, int rows, const detail::Grid& grid) {
  Array coords{{nullptr, DType::kInt32, queue.device(), {rows, 1 + grid.dimensions}}, {}};
  if (rows > 0) coords.memory = queue.allocate(coords.view.bytes());
  coords.view.data = coords.memory.get();
  return coords;
}

}  // namespace

detail::ReachedSites::Result reached_sites(Queue& queue, const detail::ReachedSites& job) {
  const auto& [coords, steps, meanwhile] = job;
  if (coords.shape[0] == 0 || steps[0].output.samples == 0) return {{coords_for(queue, 0, steps[0].output)}};
  Chain chain = plan_chain(coords.shape[0], steps);
  const std::span<const Strips> levels = chain.levels;
  Report* report = queue.mailbox<Report>();
  *report = {};
  const int* ends = find_chain(queue, coords, steps, chain, report);
  queue.launch(report_ends, chain.count, chain, ends, report);
  meanwhile ? queue.wait_while(meanwhile) : queue.wait();

  detail::ReachedSites::Result result{{}, !report->has_outside};
  std::array<int*, kMostLevels> written{};
  for (int level = 0; level < chain.count; ++level) {
    const int rows = report->ends[level] - report->start(level);
    written[level] = result.levels.emplace_back(coords_for(queue, rows, levels[level].grid)).view.as<int>();
  }
  queue.launch(write_coords, report->ends[chain.count - 1], chain, ends, *report, written);
  return result;
}

void reach_level(Queue& queue, const detail::ReachLevel& job) {
  const std::span steps(&job.step, 1);
  Chain chain = plan_chain(job.coords.shape[0], steps);
  if (chain.count == 0)
    throw std::invalid_argument("a level's capacity is too large for a GPU to find the sites it reaches");
  const int* ends = find_chain(queue, job.coords, steps, chain, nullptr);
  queue.launch(write_level, job.level.capacity, chain.levels[0], ends, job.level);
}

}  // namespace tapconv::cuda
