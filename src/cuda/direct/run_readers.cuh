// The two ways in which a block of a depthwise layer reads one run of a map: from its patch, or through the table.
//
// Channels are cut into bands of up to one cache line, and a block has one band. A team has a thread for each chunk of
// the band, and takes four slots at a time. An absent row reads as zeros.
#pragma once

#include <bit>

#include "cuda/gemm/tile.cuh"
#include "cuda/maps/patches.h"
#include "cuda/ptx/copy.cuh"

namespace tapconv::cuda {

inline constexpr int kTeamSlots = 4;
using SlotRows = Pack<int, kTeamSlots>;
/// One thread's chunk of a row for each of its slots.
using Quad = std::array<uint4, kTeamSlots>;

struct Bands {
  int team_size, count;

  explicit Bands(int chunks)
      : team_size(std::min<int>(std::bit_ceil<unsigned>(chunks), kLineChunks)), count(ceil_div(chunks, team_size)) {}

  [[nodiscard]] constexpr int bytes() const { return team_size * kChunkBytes; }
  /// How many teams this many threads make.
  [[nodiscard]] __device__ int teams(unsigned threads) const {
    return static_cast<int>(threads >> (__ffs(team_size) - 1));
  }
  [[nodiscard]] __device__ int lane() const { return static_cast<int>(threadIdx.x) & (team_size - 1); }
};

/// One thread's chunk of each row of a matrix. Threads past the last chunk have that one again.
struct Column {
  const std::byte* data;
  int row_bytes;

  __device__ Column(const Matrix& matrix, int chunk)
      : data(ptx::keep(matrix.data + min(chunk, matrix.chunks() - 1) * kChunkBytes)), row_bytes(matrix.row_bytes) {}

  [[nodiscard]] __device__ const uint4* at(int row) const {
    return reinterpret_cast<const uint4*>(displaced(data, row, row_bytes));
  }
  __device__ Quad operator[](const SlotRows& rows) const {
    Quad quad;
#pragma unroll
    for (int i = 0; i < kTeamSlots; ++i) quad[i] = rows.at[i] >= 0 ? __ldg(at(rows.at[i])) : uint4{};
    return quad;
  }
};

class TableReader {
 public:
  __device__ TableReader(const Gathered& gathered, int run, const Column& inputs)
      : table_(gathered.table), repeats_(gathered.repeats), first_(run * kRunSlots), inputs_(inputs) {}

  [[nodiscard]] __device__ SlotRows outputs(int slot) const { return SlotRows::load(table_.outputs + first_ + slot); }
  [[nodiscard]] __device__ Quad grads(const Column& grad, int slot) const { return grad[outputs(slot)]; }
  [[nodiscard]] __device__ Quad inputs(int tap, int slot) const { return inputs_[rows(tap, slot)]; }

  /// A bit for each of the 32 taps from `first_tap` on that the slots may have.
  [[nodiscard]] __device__ unsigned taps(int first_tap, int slot) const {
    return table_.mask_from(first_tap, (first_ + slot) / kSlabRows);
  }

  /// Calls `visit(tap, inputs)` for all that the slots read, repeats included.
  template <class Visit>
  __device__ void for_each_tap(int slot, Visit visit) const {
    const int slab = (first_ + slot) / kSlabRows;
    const int depth = repeats_.depths != nullptr ? repeats_.depths[slab] : 0;
    for (int repeat = 0; repeat <= max(depth, 0); ++repeat) {
      for (int word = 0; word < table_.words(); ++word) {
        for (unsigned taps = table_.mask(word, slab) & repeats_.taps(word, depth, repeat); taps != 0;
             taps &= taps - 1) {
          const int tap = 32 * word + __ffs(taps) - 1;
          SlotRows found = rows(tap, slot);
          if (repeat > 0) {
#pragma unroll
            for (int& row : found.at) row = repeats_.of(row, repeat - 1);
          }
          visit(tap, inputs_[found]);
        }
      }
    }
  }

 private:
  [[nodiscard]] __device__ SlotRows rows(int tap, int slot) const {
    return SlotRows::load(table_.at(tap, first_ + slot));
  }

  const Table& table_;
  const Repeats& repeats_;
  int first_;
  Column inputs_;
};

/// Shared memory holds the patch's index, a row of zeros, its rows, and in a weight gradient the slots' gradients.
class PatchReader {
 public:
  /// The shared memory that this many rows need.
  static constexpr int bytes_for(int rows, const Bands& bands) {
    return static_cast<int>(sizeof(Patch::Index)) + (1 + rows) * bands.bytes();
  }

  __device__ PatchReader(std::byte* shared, const Bands& bands, int capacity)
      : index_(*reinterpret_cast<Patch::Index*>(shared)),
        rows_(shared + sizeof(Patch::Index) + bands.lane() * kChunkBytes),
        bands_(bands),
        capacity_(capacity) {}

  /// Brings in the run's patch. Returns false, to the whole block, if it has none that fits or must visit repeats.
  __device__ bool try_load(const Gathered& gathered, int run, const Column& inputs,
                           const Column* grad = nullptr) const {
    if (gathered.table.patches == nullptr) return false;
    const Patch& patch = gathered.table.patches[run];
    const int team = bands_.teams(threadIdx.x);
    const int teams = bands_.teams(Queue::kThreads);
    // Everything that the copies depend on is asked for at once.
    const auto rows = read<Patch::kMostRows>(patch.rows.data());
    const auto outputs = read<kRunSlots>(grad != nullptr ? patch.index.outputs.data() : nullptr);
    const int* depths = gathered.repeats.depths;
    const int depth =
        depths != nullptr ? depths[run * (kRunSlots / kSlabRows) + threadIdx.x % (kRunSlots / kSlabRows)] : 0;
    if (__syncthreads_or(patch.count > capacity_ || depth != 0)) return false;

#pragma unroll
    for (int i = 0; i < std::ssize(rows); ++i) {
      if (rows[i] >= 0) copy(row(1 + team + i * teams), inputs.at(rows[i]), true);
    }
#pragma unroll
    for (int i = 0; i < std::ssize(outputs); ++i) {
      const int slot = team + i * teams;
      if (grad != nullptr && slot < kRunSlots) copy(row(1 + capacity_ + slot), grad->at(outputs[i]), outputs[i] >= 0);
    }
    if (team == 0) copy(row(0), inputs.data, false);
    const int chunks =
        (sizeof(index_) - (Patch::kMostTaps - gathered.table.taps) * sizeof(index_.places[0])) / kChunkBytes;
    for (int i = static_cast<int>(threadIdx.x); i < chunks; i += Queue::kThreads) {
      copy(reinterpret_cast<const uint4*>(&index_) + i, reinterpret_cast<const uint4*>(&patch.index) + i, true);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    __syncthreads();
    return true;
  }

  [[nodiscard]] __device__ SlotRows outputs(int slot) const {
    return reinterpret_cast<const SlotRows&>(index_.outputs[slot]);
  }
  [[nodiscard]] __device__ Quad grads(const Column& /*grad*/, int slot) const {
    const int first = 1 + capacity_ + slot;
    return {*row(first), *row(first + 1), *row(first + 2), *row(first + 3)};
  }
  [[nodiscard]] __device__ Quad inputs(int tap, int slot) const { return inputs_at(places(tap, slot)); }

  /// The same for the whole warp.
  [[nodiscard]] __device__ unsigned taps(int first_tap, int slot) const {
    return __reduce_or_sync(kWholeWarp, index_.masks[slot / Patch::kMaskSlots]) >> first_tap;
  }

  template <class Visit>
  __device__ void for_each_tap(int slot, Visit visit) const {
    unsigned left = taps(0, slot);
    const auto next = [&] { return ptx::highest_bit(left | 1); };
    int tap = next();
    for (uint2 found = places(tap, slot); left != 0;) {
      const Quad quad = inputs_at(found);
      const int current = tap;
      left ^= 1U << tap;
      tap = next();
      found = places(tap, slot);
      visit(current, quad);
    }
  }

 private:
  static constexpr int kFewestTeams = Queue::kThreads / kLineChunks;

  /// This team's share of a list of rows.
  template <int kCount>
  __device__ std::array<int, kCount / kFewestTeams> read(const int* list) const {
    std::array<int, kCount / kFewestTeams> rows;
#pragma unroll
    for (int i = 0; i < std::ssize(rows); ++i) {
      const int place = bands_.teams(threadIdx.x) + i * bands_.teams(Queue::kThreads);
      rows[i] = list != nullptr && place < kCount ? __ldg(list + place) : -1;
    }
    return rows;
  }

  __device__ static void copy(const void* to, const void* from, bool present) {
    ptx::copy16(static_cast<std::uint32_t>(__cvta_generic_to_shared(to)), from, present);
  }

  [[nodiscard]] __device__ const uint4* row(unsigned place) const {
    return reinterpret_cast<const uint4*>(rows_ + place * bands_.bytes());
  }
  [[nodiscard]] __device__ uint2 places(int tap, int slot) const {
    return reinterpret_cast<const uint2&>(index_.places[tap][slot]);
  }
  /// A dot product of bytes picks a half of the word, scales it and adds the address, in one instruction.
  [[nodiscard]] __device__ Quad inputs_at(uint2 places) const {
    const auto base = static_cast<unsigned>(__cvta_generic_to_shared(rows_));
    const auto at = [&](unsigned pair, int half) {
      const unsigned address = __dp2a_lo(pair, static_cast<unsigned>(bands_.bytes()) << 8 * half, base);
      return *static_cast<const uint4*>(__cvta_shared_to_generic(address));
    };
    return {at(places.x, 0), at(places.x, 1), at(places.y, 0), at(places.y, 1)};
  }

  const Patch::Index& index_;
  const std::byte* rows_;
  Bands bands_;
  int capacity_;
};

}  // namespace tapconv::cuda
