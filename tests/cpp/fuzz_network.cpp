// Fuzzes the loader of network files, and runs frames through those that it accepts.
// Usage: tapconv_fuzz_network SECONDS [SEED]
//
// Each input is a stored file with a few changes, under a header that is made to match, so the checksum stops none.
// Anything but a result or `std::invalid_argument` is a failure, and so is more memory than the bounds below.

#include <malloc.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <new>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

#include "network_file.h"
#include "tapconv/network.h"

namespace {

std::int64_t live_bytes = 0, peak_bytes = 0, most_bytes = std::numeric_limits<std::int64_t>::max();

void* counted(std::size_t bytes, std::size_t alignment) {
  void* memory = nullptr;
  if (std::cmp_greater(bytes, most_bytes - live_bytes) || posix_memalign(&memory, alignment, bytes) != 0) {
    throw std::bad_alloc();
  }
  live_bytes += static_cast<std::int64_t>(malloc_usable_size(memory));
  peak_bytes = std::max(peak_bytes, live_bytes);
  return memory;
}

void uncounted(void* memory) {
  live_bytes -= static_cast<std::int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

}  // namespace

void* operator new(std::size_t bytes) { return counted(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept try {
  return operator new(bytes);
} catch (const std::bad_alloc&) {
  return nullptr;
}
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return counted(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* memory) noexcept { uncounted(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { uncounted(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { uncounted(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  uncounted(memory);
}

namespace tapconv::test {
namespace {

constexpr std::int64_t kMaxBytes = 1 << 20;
/// A frame takes the workspace, the sites and maps, and the CPU's scratch space and lists.
constexpr std::int64_t kMostToRun = 16 * kMaxBytes;
/// Loading takes memory in proportion to the file.
std::int64_t most_to_load(const File& file) { return 64 * std::ssize(file) + (16 << 10); }

/// Runs `work` with no more than `bytes` of further memory, and returns how much it took.
template <class Work>
std::int64_t within(std::int64_t bytes, const Work& work) {
  const std::int64_t before = peak_bytes = live_bytes;
  most_bytes = before + bytes;
  try {
    work();
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
  }
  most_bytes = std::numeric_limits<std::int64_t>::max();
  return peak_bytes - before;
}

/// Every field is a whole number of words, so most changes are to words.
using Words = std::vector<std::int64_t>;

class Mutator {
 public:
  explicit Mutator(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t count) { return random_() % count; }

  void change(Words& words, const Words& other) {
    if (words.empty()) return;
    const std::size_t place = field_in(words);
    const auto at = words.begin() + static_cast<std::ptrdiff_t>(place);
    const auto length = static_cast<std::ptrdiff_t>(1 + below(std::min<std::size_t>(words.size() - place, 24)));
    const auto offset = [&](std::uint64_t value) { return static_cast<std::int64_t>(value + below(5) - 2); };
    const std::size_t way = below(32);
    if (way < 8) {
      *at = offset(*at);
    } else if (way < 15) {
      *at = static_cast<std::int64_t>(below(32));
    } else if (way < 23) {
      *at = offset(std::uint64_t{1} << below(below(2) == 0 ? 32 : 64));
    } else if (way < 25) {
      constexpr std::array kReals{0.0, -1.0,  1e-300,   1e-6,
                                  1e6, 1e300, HUGE_VAL, std::numeric_limits<double>::quiet_NaN()};
      *at = std::bit_cast<std::int64_t>(kReals[below(kReals.size())]);
    } else if (way < 27) {
      words[below(words.size())] ^= static_cast<std::int64_t>(std::uint64_t{1} << below(64));
    } else if (way < 29) {
      *at = other[field_in(other)];
    } else if (way == 29) {
      words.erase(at, at + length);
    } else if (way == 30) {
      const auto from = other.begin() + static_cast<std::ptrdiff_t>(field_in(other));
      words.insert(at, from, from + std::min(length, other.end() - from));
    } else {
      words.resize(place);
    }
  }

 private:
  /// Nearly always a small integer, and so neither a weight nor letters.
  std::size_t field_in(const Words& words) {
    std::size_t place = below(words.size());
    for (int tries = 0; tries < 4 && (words[place] < 0 || words[place] > kMaxBytes); ++tries)
      place = below(words.size());
    return place;
  }

  std::mt19937_64 random_;
};

/// Sites anywhere in the grid, or points near the origin. Zero bits are a value of every dtype.
void run_frame(const Network& network, Mutator& mutator) {
  const NodeInfo& first = network.inputs().front();
  const NodeInfo& last = network.inputs().back();
  const auto rows =
      static_cast<std::int64_t>(mutator.below(std::min<std::int64_t>(24, kMaxBytes / 8 / first.shape[1]) + 1));
  std::vector<double> values(rows * first.shape[1]);
  std::vector<View> inputs{{values.data(), first.dtype, Device::cpu(), {rows, first.shape[1]}}};
  if (first.dtype == DType::kFloat32) {
    std::generate_n(inputs[0].as<float>(), values.size(),
                    [&] { return static_cast<float>(mutator.below(600)) / 100 - 3; });
  }
  std::vector<std::int32_t> coords;
  if (&last != &first) {
    for (std::int64_t row = 0; row < rows; ++row) {
      coords.push_back(static_cast<std::int32_t>(mutator.below(last.batch_size)));
      for (const std::int64_t extent : last.grid)
        coords.push_back(static_cast<std::int32_t>(mutator.below(extent + (extent == 0))));
    }
    inputs.push_back({coords.data(), DType::kInt32, Device::cpu(), {rows, last.shape[1]}});
  }
  std::ignore = network.run({}, network.make_workspace({}).view, inputs);
}

Words words_of(const File& file) {
  Words words((file.size() - kHeaderBytes) / sizeof(std::int64_t));
  std::memcpy(words.data(), file.data() + kHeaderBytes, file.size() - kHeaderBytes);
  return words;
}

int fuzz(double seconds, std::uint64_t seed) {
  // Files that load join the pool, so that changes add up.
  constexpr std::size_t kPool = 256;
  std::vector<Words> pool{words_of(stored_file("segmenter-v1.tap")), words_of(stored_file("detector-v1.tap"))};
  const std::size_t stored = pool.size();
  Mutator mutator(seed);
  long long files = 0, loaded = 0, ran = 0, load_peak = 0, run_peak = 0;
  const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  for (; ran == 0 || std::chrono::steady_clock::now() < end; ++files) {
    Words words = pool[mutator.below(mutator.below(4) == 0 ? stored : pool.size())];
    for (std::size_t left = 1 + mutator.below(mutator.below(4) + 1); left > 0; --left) {
      mutator.change(words, pool[mutator.below(pool.size())]);
    }
    const auto body = std::as_bytes(std::span(words));
    const File file =
        sealed(body.first(body.size() - (mutator.below(64) == 0 && !body.empty() ? mutator.below(8) : 0)));
    try {
      std::optional<Network> network;
      const auto load = [&] { network = Network::from_bytes({}, file, Device::cpu(), {kMaxBytes}); };
      load_peak = std::max<long long>(load_peak, within(most_to_load(file), load));
      if (!network) continue;
      ++loaded;
      const auto run = [&] {
        run_frame(*network, mutator);
        ++ran;
      };
      run_peak = std::max<long long>(run_peak, within(kMostToRun, run));
    } catch (const std::exception& error) {
      most_bytes = std::numeric_limits<std::int64_t>::max();
      std::ofstream("failure.tap", std::ios::binary)
          .write(reinterpret_cast<const char*>(file.data()), std::ssize(file));
      std::printf("File %lld, now in failure.tap, ended with %s\n", files, error.what());
      return 1;
    }
    (pool.size() < kPool ? pool.emplace_back() : pool[stored + mutator.below(kPool - stored)]) = words;
  }
  std::printf("%lld files: %lld loaded, and %lld ran. The most memory was %lld bytes to load and %lld to run.\n", files,
              loaded, ran, load_peak, run_peak);
  return 0;
}

}  // namespace
}  // namespace tapconv::test

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) throw std::invalid_argument("usage: tapconv_fuzz_network SECONDS [SEED]");
  return tapconv::test::fuzz(std::stod(argv[1]), argc == 3 ? std::stoull(argv[2]) : 0);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
