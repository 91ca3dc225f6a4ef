// Runs the launches that emulator.py sends through standard input, and sends their buffers back.
//
// Each thread of a threadgroup is a fiber, and ThreadSanitizer is told that only barriers order them. So it finds a
// race whichever fiber happens to run first. This file is linked with a sanitizer, but is not itself instrumented.
#include <ucontext.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {
// compiler.py generates this for each library.
void emulated_entry(std::uint64_t kernel, void* const* buffers, unsigned group, unsigned index);

// Only the sanitizer that was linked has its functions. Only ThreadSanitizer's build has the section.
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] extern char __start_threadgroup_memory[], __stop_threadgroup_memory[];
}
// NOLINTEND(bugprone-reserved-identifier)

namespace {

constexpr int kThreads = 128, kLanes = 32;
constexpr std::size_t kStackBytes = 1 << 16;
constexpr std::ptrdiff_t kThreadgroupBytes = 32768;
constexpr int kRunning = 0, kFinished = -1;

struct Fiber {
  ucontext_t context;
  void* sanitizer;
  int waits_at = kRunning;    // Or the line of a barrier.
  std::uint64_t history = 0;  // A hash of its matrix operations.
};

struct Launch {
  std::uint64_t kernel, groups, buffers;
};

Fiber scheduler, fibers[kThreads];
Fiber* current = &scheduler;
Launch launch;
std::vector<void*> buffers;
unsigned group;

const bool finds_races = __tsan_create_fiber != nullptr;
const std::ptrdiff_t threadgroup_bytes = __stop_threadgroup_memory - __start_threadgroup_memory;
// What the fibers synchronise on. Barriers take turns with two clocks, or a fiber that leaves one late would be ordered
// after another that has already come to the next.
std::uint64_t started, finished, barriers[2];
int turn;

void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::_Exit(1);
}

void release(std::uint64_t& clock) {
  if (finds_races) __tsan_release(&clock);
}

void acquire(std::uint64_t& clock) {
  if (finds_races) __tsan_acquire(&clock);
}

void switch_to(Fiber& next) {
  constexpr unsigned kWithoutSynchronising = 1;
  Fiber& previous = *current;
  current = &next;
  if (finds_races) __tsan_switch_to_fiber(next.sanitizer, kWithoutSynchronising);
  swapcontext(&previous.context, &next.context);
}

void run_fiber() {
  for (;;) {
    acquire(started);
    emulated_entry(launch.kernel, buffers.data(), group, current - fibers);
    release(finished);
    current->waits_at = kFinished;
    switch_to(scheduler);
  }
}

// The two sanitizers' builds take threads and threadgroups in opposite orders, so a result cannot depend on the order.
unsigned in_order(unsigned step, std::uint64_t count) { return finds_races ? step : count - 1 - step; }

// Returns the barrier at which all threads then wait.
int run_to_barrier() {
  for (Fiber& fiber : fibers) fiber.waits_at = kRunning;
  for (bool any = true; any;) {
    any = false;
    for (int step = 0; step < kThreads; ++step) {
      Fiber& fiber = fibers[in_order(step, kThreads)];
      if (fiber.waits_at == kRunning) switch_to(fiber);
      any = any || fiber.waits_at == kRunning;
    }
  }
  for (int i = 0; i < kThreads; ++i) {
    require(fibers[i].waits_at == fibers[0].waits_at, "divergent barrier");
    require(fibers[i].history == fibers[i - i % kLanes].history, "divergent simdgroup");
  }
  turn ^= 1;
  return fibers[0].waits_at;
}

// Threadgroups that have memory are ordered, because they all use the same. Races between the others are found too.
void run_launch() {
  for (unsigned step = 0; step < launch.groups; ++step) {
    group = in_order(step, launch.groups);
    if (threadgroup_bytes > 0) {
      acquire(finished);
      std::memset(__start_threadgroup_memory, 0xff, threadgroup_bytes);  // NaN in every type.
    }
    release(started);
    while (run_to_barrier() != kFinished) {
    }
  }
  acquire(finished);
}

void receive(void* to, std::size_t bytes) { require(std::fread(to, 1, bytes, stdin) == bytes, "a launch was cut off"); }

// Each buffer has an allocation of exactly its size, around which AddressSanitizer watches.
void serve_launch() {
  struct Header {
    std::uint64_t bytes, is_written;
  };
  std::vector<Header> headers(launch.buffers);
  buffers.clear();
  for (Header& header : headers) {
    receive(&header, sizeof header);
    receive(buffers.emplace_back(std::malloc(header.bytes)), header.bytes);
  }
  run_launch();
  for (std::size_t i = 0; i < headers.size(); ++i) {
    if (headers[i].is_written) std::fwrite(buffers[i], 1, headers[i].bytes, stdout);
    std::free(buffers[i]);
  }
  std::fflush(stdout);
}

}  // namespace

extern "C" void emulated_barrier(int line) {
  std::uint64_t& clock = barriers[turn];
  release(clock);
  current->waits_at = line;
  switch_to(scheduler);
  acquire(clock);
}

// Notes an operation that all lanes of a simdgroup must make alike. Returns whether this lane carries it out.
extern "C" bool emulated_together(std::uint64_t operation) {
  current->history = current->history * 1000003 + operation;
  return (current - fibers) % kLanes == 0;
}

// Lets the other threads run before an atomic operation. Returns whether a weak one fails for no reason, as it may.
extern "C" bool emulated_contention() {
  static unsigned calls = 0;
  switch_to(scheduler);
  calls = calls * 1664525 + 1013904223;
  return calls >> 30 == 0;
}

// d = a * b + c, where d may be c.
extern "C" void emulated_multiply(float* d, const float* a, const float* b, const float* c) {
  for (int row = 0; row < 8; ++row) {
    float sums[8];
    for (int column = 0; column < 8; ++column) sums[column] = c[row * 8 + column];
    for (int k = 0; k < 8; ++k) {
      for (int column = 0; column < 8; ++column) sums[column] += a[row * 8 + k] * b[k * 8 + column];
    }
    for (int column = 0; column < 8; ++column) d[row * 8 + column] = sums[column];
  }
}

int main() {
  require(threadgroup_bytes <= kThreadgroupBytes, "too much threadgroup memory");
  static char stacks[kThreads][kStackBytes];
  if (finds_races) scheduler.sanitizer = __tsan_get_current_fiber();
  for (Fiber& fiber : fibers) {
    getcontext(&fiber.context);
    fiber.context.uc_stack = {.ss_sp = stacks[&fiber - fibers], .ss_flags = 0, .ss_size = kStackBytes};
    makecontext(&fiber.context, run_fiber, 0);
    if (finds_races) fiber.sanitizer = __tsan_create_fiber(0);
  }
  while (std::fread(&launch, sizeof launch, 1, stdin) == 1) serve_launch();
  std::_Exit(0);
}
