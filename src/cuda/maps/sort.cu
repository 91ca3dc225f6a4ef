#include "cuda/maps/sort.h"

#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

namespace tapconv::cuda {
namespace {

/// A CUB algorithm runs twice: once to say how much scratch memory it wants, and once to do the work.
template <class Algorithm>
void run(Queue& queue, Algorithm algorithm) {
  std::size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  check(algorithm(queue.scratch(static_cast<std::int64_t>(bytes)), bytes));
}

}  // namespace

template <class Key>
void sort_pairs(Queue& queue, const Key* keys, const int* values, Key* sorted_keys, int* sorted_values, int count,
                int bits) {
  run(queue, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, sorted_values, count, 0, bits,
                                           queue.stream());
  });
}
template void sort_pairs(Queue&, const std::uint32_t*, const int*, std::uint32_t*, int*, int, int);
template void sort_pairs(Queue&, const std::uint64_t*, const int*, std::uint64_t*, int*, int, int);

void inclusive_sum(Queue& queue, int* values, int count) {
  run(queue, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, count, queue.stream());
  });
}

}  // namespace tapconv::cuda
