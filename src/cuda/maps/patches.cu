#include "cuda/maps/patches.h"

#include "core/row_order.h"

namespace tapconv::cuda {
namespace {

/// The rows that a block has met, hashed in shared memory.
struct RowSet {
  static constexpr int kBits = 10;
  static constexpr int kEntries = 1 << kBits;
  static_assert(Patch::kMostRows + kRunSlots < kEntries, "each thread may add one row to a set that is full");

  int rows[kEntries];
  std::uint16_t places[kEntries];
  int count;

  /// Returns the row's entry. Its place varies from run to run, but no sum depends on that.
  __device__ int add(int row, Patch& patch, bool& full) {
    for (unsigned entry = row * 0x9e3779b1U >> (32 - kBits);; entry = (entry + 1) % kEntries) {
      const int found = atomicCAS(rows + entry, -1, row);
      if (found == -1) {
        const int place = atomicAdd(&count, 1);
        places[entry] = place + 1;
        full = place >= Patch::kMostRows;
        if (!full) patch.rows[place] = row;
      }
      if (found == -1 || found == row) return static_cast<int>(entry);
    }
  }
};

__global__ void __launch_bounds__(kRunSlots) write_patches(Table table, Patch* patches) {
  __shared__ RowSet set;
  __shared__ std::uint32_t keys[kRunSlots];
  Patch& patch = patches[blockIdx.x];
  const int own = static_cast<int>(threadIdx.x);
  const int slot = static_cast<int>(thread_index());
  for (int entry = own; entry < RowSet::kEntries; entry += kRunSlots) set.rows[entry] = -1;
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
  if (own == 0) patch.count = set.count;
  if (set.count > Patch::kMostRows) return;
  for (int place = set.count + own; place < Patch::kMostRows; place += kRunSlots) patch.rows[place] = -1;

  int rank = 0;
#pragma unroll 16
  for (int other = 0; other < kRunSlots; ++other) rank += keys[other] < keys[own] + (other < own ? 1 : 0) ? 1 : 0;
  patch.index.outputs[rank] = table.outputs[slot];
#pragma unroll
  for (int tap = 0; tap < Patch::kMostTaps; ++tap) {
    patch.index.places[tap][rank] = entries[tap] < 0 ? 0 : set.places[entries[tap]];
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

void make_patches(const Queue& queue, const Table& table, Patch* patches) {
  queue.launch(write_patches, table.slots, table, patches);
}

}  // namespace tapconv::cuda
