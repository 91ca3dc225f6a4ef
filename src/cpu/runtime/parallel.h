// Dividing work among the context's threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "core/geometry.h"
#include "tapconv/context.h"

namespace tapconv::cpu {

using detail::ceil_div;
using detail::round_up;

/// The indices from `begin` up to `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  /// Piece `index` of [0, total) cut into pieces of `length`, of which the last may be shorter.
  static Range piece(std::int64_t index, std::int64_t length, std::int64_t total) {
    return {index * length, std::min(total, (index + 1) * length)};
  }
  /// Share `index` of [0, total) divided evenly among `shares`.
  static Range share(std::int64_t index, std::int64_t shares, std::int64_t total) {
    return {total * index / shares, total * (index + 1) / shares};
  }
  [[nodiscard]] std::int64_t size() const { return end - begin; }
  [[nodiscard]] Range shifted(std::int64_t offset) const { return {begin + offset, end + offset}; }
};

/// The length of the fewest pieces, all about equal and of at most `most`, that cover `total`.
inline std::int64_t even_piece(std::int64_t total, std::int64_t most) {
  return ceil_div(total, ceil_div(total, std::max<std::int64_t>(most, 1)));
}

/// How many workers `for_each_task` uses for this many tasks: at least one.
int worker_count(const Context& context, std::int64_t tasks);

/// Calls `body(task, worker)` for each task. A worker starts on its own share of them, whose memory may still be in its
/// cache from the last call, and then helps the others. It runs one task at a time, so `worker` can index scratch
/// memory. The first exception is rethrown here, on the caller's thread.
void for_each_task(const Context& context, std::int64_t tasks,
                   const std::function<void(std::int64_t task, int worker)>& body);

/// Calls `body` on the pieces of [0, total) that have this `length`.
void for_each_piece(const Context& context, std::int64_t total, std::int64_t length,
                    const std::function<void(Range)>& body);

}  // namespace tapconv::cpu
