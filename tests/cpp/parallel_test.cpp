// Threads and memory: the library's own, and those that a context lends.

#include "cpu/runtime/parallel.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <barrier>
#include <cstdlib>
#include <new>
#include <stdexcept>
#include <thread>

#include "support.h"

namespace tapconv::test {
namespace {

using cpu::for_each_task;

bool runs_each_task_once(const Context& context, std::int64_t tasks) {
  std::vector<std::atomic<int>> runs(tasks);
  for_each_task(context, tasks, [&](std::int64_t task, int /*worker*/) { ++runs[task]; });
  return std::all_of(runs.begin(), runs.end(), [](const std::atomic<int>& count) { return count == 1; });
}

/// Returns the workers that ran, and only if that many threads ran at once.
std::vector<int> meet(int threads) {
  std::barrier everyone(threads);
  std::vector<int> workers(threads);
  for_each_task(with_threads(threads), threads, [&](std::int64_t task, int worker) {
    everyone.arrive_and_wait();
    workers[task] = worker;
  });
  std::sort(workers.begin(), workers.end());
  return workers;
}

TEST(Pool, RunsEachTaskOnce) {
  for (const int threads : {0, 1, 2, 7}) {
    for (const std::int64_t tasks : {0, 1, 3, 1000}) EXPECT_TRUE(runs_each_task_once(with_threads(threads), tasks));
  }
}

TEST(Pool, WorkersRunAtOnceUnderDifferentNumbers) { EXPECT_EQ(meet(4), (std::vector{0, 1, 2, 3})); }

TEST(Pool, ServesSeveralCallersAtOnce) {
  std::atomic<int> successes = 0;
  std::vector<std::thread> callers(4);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      for (int call = 0; call < 100; ++call) successes += runs_each_task_once(with_threads(3), 50) ? 1 : 0;
    });
  }
  for (std::thread& caller : callers) caller.join();
  EXPECT_EQ(successes, 400);
}

TEST(Pool, HasThreadsAgainAfterAFork) {
  meet(3);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);  // Turns a hang into a failure.
    _exit(meet(3) == std::vector{0, 1, 2} ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(meet(3), (std::vector{0, 1, 2}));
}

TEST(Pool, PassesAnExceptionToTheCaller) {
  const auto fail = [](std::int64_t task, int /*worker*/) {
    if (task % 10 == 9) throw std::bad_alloc();
  };
  EXPECT_THROW(for_each_task(with_threads(3), 100, fail), std::bad_alloc);
  EXPECT_TRUE(runs_each_task_once(with_threads(3), 100));
}

TEST(Context, ParallelForMayDivideItsRangeAnyWay) {
  for (const std::int64_t length : {1, 2, 100}) {
    int calls = 0;
    Context context = with_threads(5);
    context.parallel_for = [&](std::int64_t count, const std::function<void(std::int64_t, std::int64_t)>& body) {
      ++calls;
      for (std::int64_t end = count; end > 0; end -= length) body(std::max<std::int64_t>(0, end - length), end);
    };
    EXPECT_TRUE(runs_each_task_once(context, 40));
    EXPECT_EQ(calls, 1);
  }
}

TEST(Context, AllocatorIsCalledOnTheCallersThreadAndGetsEverythingBack) {
  std::mt19937 random(1);
  const Wiring wiring{{40, 40}, {3, 3}, {1, 1}, random_coords({40, 40}, 2000, Repeats::kAllowed, random)};
  const Tensor features(DType::kFloat32, {2000, 4}, Values(8000, 1));
  const Tensor output(DType::kFloat32, {2000, 4});
  const Tensor weight(DType::kFloat32, {4, 3, 3, 4});

  int live = 0;
  int budget = 0;
  Context context = with_threads(3);
  context.allocator = [&, caller = std::this_thread::get_id()](std::size_t bytes, Device device) -> Buffer {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    EXPECT_EQ(device, Device::cpu());
    EXPECT_GT(bytes, 0);
    if (budget-- == 0) throw std::length_error("out of memory");
    ++live;
    return {std::aligned_alloc(64, (bytes + 63) / 64 * 64), [&](void* memory) {
              --live;
              std::free(memory);
            }};
  };

  // Runs out of memory at each allocation in turn, until the step gets through.
  int failures = 0;
  for (bool done = false; !done;) {
    budget = failures;
    try {
      const Map map = wiring.map(context);
      conv_grads(context, map, features.view(), {}, features.view(), {.weight = weight.view()});
      conv(context, map, features.view(), weight.view(), {}, output.view());
      done = true;
    } catch (const std::length_error&) {
      ++failures;
    }
    EXPECT_EQ(live, 0);
  }
  EXPECT_GT(failures, 0);
}

}  // namespace
}  // namespace tapconv::test
