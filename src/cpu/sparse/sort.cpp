// A radix sort, least significant digit first.

#include "cpu/sparse/sort.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/runtime/parallel.h"

namespace tapconv::cpu {
namespace {

/// With wider digits, the cache lines being written no longer stay in cache.
constexpr int kMaxDigitBits = 11;
constexpr std::int64_t kMinShareRows = 16384;

void sort_by_digit(const Context& context, const SortedRows& from, const SortedRows& to, std::int64_t count, int shift,
                   int bits) {
  const std::int64_t digits = std::int64_t{1} << bits;
  const auto digit_of = [=](std::int64_t key) { return (key >> shift) & (digits - 1); };
  const int shares = worker_count(context, count / kMinShareRows);

  // [share, digit]: first how many keys there are, then where the next of them goes.
  std::vector<std::int32_t> places(shares * digits);
  for_each_task(context, shares, [&](std::int64_t share, int /*worker*/) {
    const auto [begin, end] = Range::share(share, shares, count);
    std::int32_t* counts = &places[share * digits];
    for (std::int64_t i = begin; i < end; ++i) ++counts[digit_of(from.keys[i])];
  });
  std::int32_t total = 0;
  for (std::int64_t digit = 0; digit < digits; ++digit) {
    for (int share = 0; share < shares; ++share) total += std::exchange(places[share * digits + digit], total);
  }
  for_each_task(context, shares, [&](std::int64_t share, int /*worker*/) {
    const auto [begin, end] = Range::share(share, shares, count);
    std::int32_t* next = &places[share * digits];
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int32_t place = next[digit_of(from.keys[i])]++;
      to.keys[place] = from.keys[i];
      to.rows[place] = from.rows[i];
    }
  });
}

}  // namespace

SortedRows sort_rows(const Context& context, Storage<std::int64_t> keys, std::int64_t count) {
  SortedRows sorted{std::move(keys), {context, count}};
  std::iota(sorted.rows.data(), sorted.rows.data() + count, 0);
  const std::int64_t* first = sorted.keys.data();
  if (std::is_sorted(first, first + count)) return sorted;

  const auto bits =
      static_cast<int>(std::bit_width(static_cast<std::uint64_t>(*std::max_element(first, first + count))));
  const int digit_bits = ceil_div(bits, ceil_div(bits, kMaxDigitBits));
  SortedRows spare{{context, count}, {context, count}};
  for (int shift = 0; shift < bits; shift += digit_bits) {
    sort_by_digit(context, sorted, spare, count, shift, digit_bits);
    std::swap(sorted, spare);
  }
  return sorted;
}

}  // namespace tapconv::cpu
