#include "cuda/maps/patches.h"

#include "core/row_order.h"

namespace tapconv::cuda {
namespace {

/// The rows that a block has met, hashed in shared memory.
struct RowSet {
  static constexpr int kBits = 10;
  static constexpr int kEntries = 1 << kBits;
  static_assert(Patch::kMostRows + Patch::kSlots < kEntries, "each thread may add one row to a set that is full");

  int rows[kEntries];
  std::uint16_t places[kEntries];
  int count;

  /// Returns the row's entry. Its place varies from call to call, but no sum depends on that.
  __device__ int add(int row, Patch& patch, bool& full) {
    for (unsigned entry = row * 0x9e3779b1U >> (32 - kBits);; entry = (entry + 1) % kEntries) {
      const int found = atomicCAS(rows + entry, -1, row);
      if (found == -1) {
        const int place = atomicAdd(&count, 1);
        places[entry] = place + 1;
        full = place >= Patch::kMostRows;
        if (!full) patch.list.rows[place] = row;
      }
      if (found == -1 || found == row) return static_cast<int>(entry);
    }
  }
};

__global__ void __launch_bounds__(Patch::kSlots) write_patches(Table table, const int* depths, Patch* patches) {
  __shared__ RowSet set;
  __shared__ std::uint32_t keys[Patch::kSlots];
  Patch& patch = patches[blockIdx.x];
  const int own = static_cast<int>(threadIdx.x);
  const int slot = static_cast<int>(blockIdx.x) * Patch::kSlots + own;
  for (int entry = own; entry < RowSet::kEntries; entry += Patch::kSlots) set.rows[entry] = -1;
  if (own == 0) set.count = 0;

  int entries[Patch::kMostTaps];
  std::uint32_t mask = 0;
  bool full = false;
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) entries[tap] = tap < table.taps ? *table.at(tap, slot) : -1;
  __syncthreads();
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) {
    if (entries[tap] < 0 || full) continue;
    entries[tap] = set.add(entries[tap], patch, full);
    mask |= 1U << tap;
  }
  keys[own] = detail::RowOrder::gray_rank(mask);
  __syncthreads();
  if (own == 0) {
    patch.list.count = set.count;
    patch.list.has_repeats = depths[slot / kSlabRows] | depths[slot / kSlabRows + 1];
    static_assert(Patch::kSlots == 2 * kSlabRows);
    if (set.count < Patch::kMostRows) patch.list.rows[set.count] = -1;
  }
  if (set.count > Patch::kMostRows) return;

  int rank = 0;
#pragma unroll 16
  for (int other = 0; other < Patch::kSlots; ++other) rank += keys[other] < keys[own] + (other < own ? 1 : 0) ? 1 : 0;
  patch.index.places[0][own] = 0;
  patch.list.outputs[rank] = patch.index.outputs[rank] = table.outputs[slot];
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) {
    patch.index.places[1 + tap][rank] = entries[tap] < 0 ? 0 : set.places[entries[tap]];
  }
  __syncthreads();
  keys[rank] = mask;
  __syncthreads();
  if (own % Patch::kMaskSlots != 0) return;
  mask = 0;
  for (int i = 0; i < Patch::kMaskSlots; ++i) mask |= keys[own + i];
  patch.index.masks[own / Patch::kMaskSlots] = mask;
}

}  // namespace

void make_patches(const Queue& queue, const Table& table, const int* depths, Patch* patches) {
  if (table.slots == 0) return;
  write_patches<<<table.slots / Patch::kSlots, Patch::kSlots, 0, queue.stream()>>>(table, depths, patches);
  check(cudaGetLastError());
}

}  // namespace tapconv::cuda
