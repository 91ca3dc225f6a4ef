#include "cpu/runtime/parallel.h"

#include <atomic>
#include <exception>
#include <vector>

#include "cpu/runtime/memory.h"
#include "cpu/runtime/pool.h"

namespace tapconv::cpu {
namespace {

/// How many of one worker's tasks have been started, by it or by others.
struct alignas(kCacheLine) Share {
  std::atomic<std::int64_t> taken = 0;
};

}  // namespace

int worker_count(const Context& context, std::int64_t tasks) {
  return static_cast<int>(std::max<std::int64_t>(1, std::min<std::int64_t>(context.threads, tasks)));
}

void for_each_task(const Context& context, std::int64_t tasks,
                   const std::function<void(std::int64_t task, int worker)>& body) {
  const int workers = worker_count(context, tasks);
  if (workers == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }

  std::vector<Share> shares(workers);
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  // The caller's parallel_for may cross a C interface, which an exception must not.
  const auto work = [&](int worker) noexcept {
    try {
      for (int turn = 0; turn < workers; ++turn) {
        const int owner = (worker + turn) % workers;
        const Range range = Range::share(owner, workers, tasks);
        std::atomic<std::int64_t>& taken = shares[owner].taken;
        while (!failed && taken < range.size()) {  // Checking first spares a finished share any more writes.
          const std::int64_t task = range.begin + taken++;
          if (task < range.end) body(task, worker);
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  if (context.parallel_for) {
    context.parallel_for(workers, [&](std::int64_t begin, std::int64_t end) {
      if (begin < end) work(static_cast<int>(begin));
    });
  } else {
    run_on_pool(workers, work);
  }
  if (failure) std::rethrow_exception(failure);
}

void for_each_piece(const Context& context, std::int64_t total, std::int64_t length,
                    const std::function<void(Range)>& body) {
  for_each_task(context, ceil_div(total, length),
                [&](std::int64_t piece, int /*worker*/) { body(Range::piece(piece, length, total)); });
}

}  // namespace tapconv::cpu
