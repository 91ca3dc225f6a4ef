#include "cpu/runtime/parallel.h"

#include <atomic>
#include <exception>

#include "cpu/runtime/pool.h"

namespace tapconv::cpu {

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

  std::atomic<std::int64_t> next_task = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  // The caller's parallel_for may cross a C interface, which an exception must not.
  const auto work = [&](int worker) noexcept {
    try {
      for (std::int64_t task = next_task++; task < tasks && !failed; task = next_task++) body(task, worker);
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
