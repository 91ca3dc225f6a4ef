#include "cpu/runtime/pool.h"

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace tapconv::cpu {
namespace {

/// A caller works on its own job too, so every job finishes even if all threads are busy or none could be started.
class Pool {
 public:
  void run(int workers, const std::function<void(int)>& body) {
    Job job{body, workers};
    std::unique_lock lock(mutex_);
    grow(workers - 1);
    waiting_.push_back(&job);
    for (int worker = 1; worker < workers; ++worker) job_added_.notify_one();
    while (job.started < workers) work_on(job, lock);
    job_finished_.wait(lock, [&] { return job.finished == workers; });
  }

 private:
  /// A job lives on its caller's stack. The mutex guards the counts.
  struct Job {
    const std::function<void(int)>& body;
    int workers;
    int started = 0;
    int finished = 0;
  };

  void grow(int threads) {
    try {
      for (; threads_ < threads; ++threads_) std::thread([this] { serve(); }).detach();
    } catch (const std::system_error&) {
      return;  // The system has no more threads to give, and those we have will do.
    }
  }

  [[noreturn]] void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      job_added_.wait(lock, [&] { return !waiting_.empty(); });
      work_on(*waiting_.front(), lock);
    }
  }

  void work_on(Job& job, std::unique_lock<std::mutex>& lock) {
    const int worker = job.started++;
    if (job.started == job.workers) std::erase(waiting_, &job);
    lock.unlock();
    job.body(worker);
    lock.lock();
    if (++job.finished == job.workers) job_finished_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::condition_variable job_finished_;
  std::deque<Job*> waiting_;  ///< Jobs with a worker still to start.
  int threads_ = 0;
};

/// The pool is never destroyed, because joining threads at exit can hang. Its idle threads only sleep.
std::atomic<Pool*> current_pool = nullptr;

/// A child inherits the pool without its threads, and perhaps with its mutex held, so it starts a new one.
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { current_pool = nullptr; });

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto fresh = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, fresh.get()) ? *fresh.release() : *existing;
}

}  // namespace

void run_on_pool(int workers, const std::function<void(int worker)>& job) { pool().run(workers, job); }

}  // namespace tapconv::cpu
