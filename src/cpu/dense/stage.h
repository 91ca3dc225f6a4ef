// One worker's memory for a dense pass: the window of a box, and the box's results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "cpu/dense/strided.h"
#include "cpu/dense/window.h"
#include "cpu/runtime/memory.h"

namespace tapconv::cpu {

/// A `member` is a group, counted from the first that was loaded.
template <class T>
class Stage {
 public:
  Stage(const Context& context, const Windows& windows)
      : windows_(windows),
        planes_(context, window_size()),
        results_(context, windows.bundle() * windows.rows() * windows.result_stride()) {}

  [[nodiscard]] const Box& box() const { return box_; }

  void move_to(std::int64_t index) {
    if (index == index_) return;
    windows_.locate(index, box_);
    // Loads do not write the padding, so it is zeroed here. The first box is always zeroed, since unused lanes of fresh
    // memory could hold subnormals, which are slow.
    if (box_.padded || index_ < 0) std::fill_n(planes_.data(), window_size(), T{0});
    index_ = index;
  }

  void load_window(const StridedMatrix<T>& source, Range channels) const {
    source.load(channels, box_.sources, planes_.data(), windows_.plane_stride());
  }
  [[nodiscard]] Window<T> window(std::int64_t member, std::int64_t channels) const {
    return windows_.window(box_, &planes_[member * windows_.depth() * windows_.plane_stride()], channels);
  }

  /// Loads the box's cells of `result`, with zeros in the unused lanes.
  void load_results(const StridedMatrix<T>& result, Range channels) const {
    std::fill_n(results_.data(), channels.size() * windows_.result_stride(), T{0});
    result.load(channels, box_.results, results_.data(), windows_.result_stride());
  }
  void store_results(const StridedMatrix<T>& result, Range channels) const {
    result.store(channels, box_.results, results_.data(), windows_.result_stride());
  }
  [[nodiscard]] Rows<T> results(std::int64_t member) const {
    return {&results_[member * windows_.rows() * windows_.result_stride()], windows_.result_stride()};
  }

 private:
  [[nodiscard]] std::int64_t window_size() const {
    return windows_.bundle() * windows_.depth() * windows_.plane_stride();
  }

  Box box_;
  const Windows& windows_;
  std::int64_t index_ = -1;
  Storage<T> planes_, results_;
};

/// A stage for each worker that `tasks` will have.
template <class T>
std::vector<Stage<T>> make_stages(const Context& context, const Windows& windows, std::int64_t tasks) {
  std::vector<Stage<T>> stages;
  stages.reserve(worker_count(context, tasks));
  while (std::ssize(stages) < worker_count(context, tasks)) stages.emplace_back(context, windows);
  return stages;
}

/// How many of a group's `rows` a task takes, when there are `others` tasks for each such block. Fewer rows than `most`
/// make each window be staged more often, which is worth it only to keep all threads busy. Rows have separate sums, so
/// this division does not change the results' bits.
inline std::int64_t rows_per_task(const Context& context, std::int64_t rows, std::int64_t most, std::int64_t others) {
  constexpr std::int64_t kWholePatches = 24, kRowsLikeStaging = 16;
  const auto rows_for = [&](std::int64_t tasks_per_thread) {
    const std::int64_t wanted = context.threads > 1 ? ceil_div(tasks_per_thread * context.threads, others) : 1;
    return std::min(most, round_up(ceil_div(rows, std::max(wanted, ceil_div(rows, most))), kWholePatches));
  };
  const auto duration = [&](std::int64_t block) {
    return ceil_div<std::int64_t>(others * ceil_div(rows, block), context.threads) * (block + kRowsLikeStaging);
  };
  return std::ranges::min({rows_for(2), rows_for(4)}, {}, duration);
}

/// The channels of some groups that have `per_group` each: `part` of a single group, or all of several.
inline Range channels_of(Range groups, Range part, std::int64_t per_group) {
  return {groups.begin * per_group + part.begin, (groups.end - 1) * per_group + part.end};
}

}  // namespace tapconv::cpu
