// The two ways in which a block of a depthwise layer reads its slots: from their patch, or through the table.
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
  int team_size, count, team_bits;

  explicit Bands(int chunks)
      : team_size(std::min<int>(std::bit_ceil<unsigned>(chunks), kLineChunks)),
        count(ceil_div(chunks, team_size)),
        team_bits(std::countr_zero<unsigned>(team_size)) {}

  [[nodiscard]] constexpr int bytes() const { return team_size * kChunkBytes; }
  /// How many teams this many threads make.
  [[nodiscard]] __device__ int teams(unsigned threads) const { return static_cast<int>(threads >> team_bits); }
  [[nodiscard]] __device__ int lane() const { return static_cast<int>(threadIdx.x) & (team_size - 1); }
};

/// One thread's chunk of each row of a matrix. Threads past the last chunk read the last chunk again.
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
  __device__ TableReader(const Gathered& gathered, int patch, const Column& inputs)
      : table_(gathered.table), repeats_(gathered.repeats), first_(patch * Patch::kSlots), inputs_(inputs) {}

  [[nodiscard]] __device__ SlotRows outputs(int slot) const { return SlotRows::load(table_.outputs + first_ + slot); }
  [[nodiscard]] __device__ Quad grads(const Column& grad, int slot) const { return grad[outputs(slot)]; }
  [[nodiscard]] __device__ static int first_slot(int team) { return team * kTeamSlots; }

  /// Looks a tap up for `inputs` to read. It is safe to call for a tap that turns out not to be wanted.
  [[nodiscard]] __device__ static int2 find(int tap, int slot) { return {tap, slot}; }
  [[nodiscard]] __device__ Quad inputs(int2 found) const { return inputs_[rows(found.x, found.y)]; }

  /// A bit for each of the 32 taps from `first_tap` on that the slots may have.
  [[nodiscard]] __device__ unsigned taps(int first_tap, int slot) const {
    return table_.mask_from(first_tap, (first_ + slot) / kSlabRows);
  }

  /// Calls `visit(weigh(tap), inputs)` for all that the slots read, repeats included.
  template <class Weigh, class Visit>
  __device__ void for_each_tap(int slot, Weigh weigh, Visit visit) const {
    const int slab = (first_ + slot) / kSlabRows;
    const int depth = repeats_.depths != nullptr ? repeats_.depths[slab] : 0;
    for (int repeat = 0; repeat <= max(depth, 0); ++repeat) {
      for (int word = 0; word < table_.words(); ++word) {
        for (unsigned taps = table_.mask(word, slab) & repeats_.taps(word, depth, repeat); taps != 0;
             taps &= taps - 1) {
          const int tap = 32 * word + __ffs(taps) - 1;
          const SlotRows found = rows(tap, slot);
          visit(weigh(tap), repeat == 0 ? inputs_[found] : repeats_of(found, repeat));
        }
      }
    }
  }

 private:
  [[nodiscard]] __device__ SlotRows rows(int tap, int slot) const {
    return SlotRows::load(table_.at(tap, first_ + slot));
  }

  [[nodiscard]] __device__ Quad repeats_of(const SlotRows& rows, int pass) const {
    Quad quad;
#pragma unroll
    for (int i = 0; i < kTeamSlots; ++i) {
      const std::byte* from = repeats_.find(rows.at[i], pass, inputs_.data, inputs_.row_bytes);
      quad[i] = from != nullptr ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
    }
    return quad;
  }

  const Table& table_;
  const Repeats& repeats_;
  int first_;
  Column inputs_;
};

/// Reads a patch that is in shared memory: a row of zeros, its rows, and before them any gradients of its slots.
class PatchReader {
 public:
  /// `zeros` is where this thread's chunk of the row of zeros lies.
  __device__ PatchReader(const Patch::Index& index, std::uint32_t zeros, const Bands& bands)
      : index_(*static_cast<const Patch::Index*>(
            __cvta_shared_to_generic(ptx::keep(static_cast<std::uint32_t>(__cvta_generic_to_shared(&index)))))),
        zeros_(ptx::keep_own(zeros)),
        pitch_(bands.bytes()) {}

  [[nodiscard]] __device__ SlotRows outputs(int slot) const {
    return reinterpret_cast<const SlotRows&>(index_.outputs[slot]);
  }
  [[nodiscard]] __device__ Quad grads(const Column& /*grad*/, int slot) const {
    const std::uint32_t first = zeros_ + (slot - Patch::kSlots) * pitch_;
    return {chunk_at(first), chunk_at(first + pitch_), chunk_at(first + 2 * pitch_), chunk_at(first + 3 * pitch_)};
  }
  [[nodiscard]] __device__ int first_slot(int team) const { return index_.turns[team] * kTeamSlots; }

  [[nodiscard]] __device__ uint2 find(int tap, int slot) const {
    return reinterpret_cast<const uint2&>(index_.places[1 + tap][slot]);
  }
  /// Finds each row's address with `dp2a`, which picks a 16-bit place, multiplies it by the pitch and adds the base in
  /// one instruction.
  [[nodiscard]] __device__ Quad inputs(uint2 found) const {
    const auto at = [&](unsigned pair, int half) { return chunk_at(__dp2a_lo(pair, pitch_ << 8 * half, zeros_)); };
    return {at(found.x, 0), at(found.x, 1), at(found.y, 0), at(found.y, 1)};
  }

  [[nodiscard]] __device__ unsigned taps(int first_tap, int slot) const { return mask(slot) >> first_tap; }

  /// Each team walks its own taps, and then reads zeros as tap -1 until its warp is done.
  template <class Weigh, class Visit>
  __device__ void for_each_tap(int slot, Weigh weigh, Visit visit) const {
    unsigned left = mask(slot);
    int turns = static_cast<int>(__reduce_max_sync(kWholeWarp, __popc(left)));
    // To hide latency, a tap's places are read two iterations ahead, and its rows one iteration ahead.
    int tap = 0;
    uint2 found{};
    const auto advance = [&] {
      tap = ptx::highest_bit(left);
      left &= __funnelshift_l(~1U, ~1U, tap);
      found = find(tap, slot);
    };
    struct Operands {
      uint4 weights;
      Quad rows;
    };
    const auto fetch = [&] {
      const Operands operands{weigh(tap), inputs(found)};
      advance();
      return operands;
    };
    advance();
    Operands first = fetch();
#pragma unroll 1
    // The loop takes two taps at a time, because with an exit between them the compiler would read no rows ahead.
    for (; turns >= 2; turns -= 2) {
      const Operands second = fetch();
      visit(first.weights, first.rows);
      first = fetch();
      visit(second.weights, second.rows);
    }
    if (turns > 0) visit(first.weights, first.rows);
  }

 private:
  static_assert(kTeamSlots == Patch::kMaskSlots);

  [[nodiscard]] __device__ unsigned mask(unsigned slot) const { return index_.masks[slot / kTeamSlots]; }
  __device__ static uint4 chunk_at(std::uint32_t address) {
    return *static_cast<const uint4*>(__cvta_shared_to_generic(address));
  }

  const Patch::Index& index_;
  std::uint32_t zeros_, pitch_;
};

}  // namespace tapconv::cuda
