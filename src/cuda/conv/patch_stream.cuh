// Brings a block's patches into shared memory, each while the one before it is in use.
//
// Two patches share the room for rows, one at each end, so that it need not be twice that of the largest. Where they
// would overlap, the later one gets those rows when the earlier is done.
#pragma once

#include "cuda/conv/readers.cuh"

namespace tapconv::cuda {

/// How a kernel's blocks divide the work: each takes one band of one patch in each round of `shares` patches.
struct StreamPlan {
  Bands bands;
  int shares;
  int shared_bytes;
  int room;  ///< The rows that shared memory holds.
  int rounds;
  /// Whether patches are dealt by their cost. With few rounds, the longest share would otherwise be a third above the
  /// mean.
  bool ranked;
};

class PatchStream {
  static constexpr int kMostRankedRounds = 8;
  /// A team fetches this many rows together, and everything is counted in such batches.
  static constexpr int kBatch = 4;
  static_assert(Patch::kSlots % kBatch == 0 && Patch::kMostRows % kBatch == 0);

  struct Shared {
    Patch::List lists[2];
    Patch::Index indexes[2];
    int ranked[kMostRankedRounds];
  };

 public:
  static constexpr int kResidentBlocks = 2;

  /// `blocks` take each share of each band, and each has `static_bytes` of shared memory besides the stream's.
  static StreamPlan plan(const detail::Chip& chip, const Gathered& gathered, int blocks, int static_bytes) {
    const Bands bands(gathered.source.chunks());
    const int wanted = static_cast<int>(sizeof(Shared)) + 2 * (Patch::kSlots + Patch::kMostRows) * bands.bytes();
    // A block must have room for the largest patch.
    const int needed = static_bytes + (wanted + static_cast<int>(sizeof(Shared))) / 2;
    const int resident = chip.shared_bytes_for(kResidentBlocks) >= needed ? kResidentBlocks : 1;
    const int allowed = chip.shared_bytes_for(resident) - static_bytes;
    const Table& table = gathered.table;
    const int patches = table.slots / Patch::kSlots;
    const int shares = std::clamp(resident * chip.multiprocessors / (bands.count * blocks), 1, patches);
    const int rounds = ceil_div(patches, shares);
    const int bytes = std::min(wanted, allowed);
    const int room = (bytes - static_cast<int>(sizeof(Shared))) / bands.bytes() / kBatch * kBatch;
    const bool ranked = table.patch_ranking != nullptr && rounds > 1 && rounds <= kMostRankedRounds;
    return {bands, shares, table.patches != nullptr ? bytes : 0, room, rounds, ranked};
  }

  /// If `grad` is given, each patch is fetched together with its slots' rows of that gradient.
  __device__ PatchStream(const Gathered& gathered, const StreamPlan& plan, int share, const Column& inputs,
                         const Column* grad = nullptr)
      : gathered_(gathered),
        plan_(plan),
        bands_(plan.bands),
        share_(share),
        base_(ptx::keep(offset_of(&shared()))),
        inputs_(inputs),
        grad_(grad) {}

  /// Starts fetching the first patch's list. Call it before `run`, and before any other work that can hide the wait.
  __device__ void start() const {
    if (gathered_.table.patches == nullptr) return;
    const int patch = plan_.ranked && threadIdx.x < rounds() ? patch_in(static_cast<int>(threadIdx.x)) : 0;
    if (threadIdx.x / 32 == 1) fetch_list(patch_in(0), 0);
    if (threadIdx.x < kMostRankedRounds) own().ranked[threadIdx.x] = patch;
  }

  /// The rounds of this block's share, which may lack the plan's last round.
  [[nodiscard]] __device__ int rounds() const {
    return plan_.rounds - ((plan_.rounds - 1) * plan_.shares + share_ < gathered_.table.slots / Patch::kSlots ? 0 : 1);
  }

  [[nodiscard]] __device__ int patch_in(int round) const {
    if (!plan_.ranked) return round * plan_.shares + share_;
    // The first shares have one round more, so in the earlier rounds they get the cheapest patches.
    const bool forwards = round + 1 == plan_.rounds;
    return __ldg(gathered_.table.patch_ranking + round * plan_.shares +
                 (forwards ? share_ : plan_.shares - 1 - share_));
  }

  /// Calls `body(reader)` for each of the share's patches, in the whole block. The reader is of either kind.
  template <class Body>
  __device__ void run(Body body) const {
    const int count = rounds();
    const bool patched = gathered_.table.patches != nullptr;
    const auto patch = [&](int round) { return plan_.ranked ? own().ranked[round] : round * plan_.shares + share_; };
    // All blocks' first patches together take microseconds to arrive. Delaying half of the blocks lets one block on
    // each multiprocessor start sooner.
    if (patched && plan_.rounds > 1 && 2 * blockIdx.x >= gridDim.x) __nanosleep(1000);
    int held = 0;  // Rows of the current patch, or zero if it has none.
    for (int round = -1; round < count; ++round) {
      const int side = round & 1, other = side ^ 1;
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      __syncthreads();
      int wanted = 0, late = 0;
      if (patched && round + 1 < count) {
        if (round + 2 < count && threadIdx.x / 32 == 1) fetch_list(patch(round + 2), side);
        const Patch::Heading heading = own().lists[other].heading;
        // The reduction only serves to put the count in a uniform register.
        wanted = __reduce_max_sync(kWholeWarp, rows_for(heading));
        late = max(held + wanted - plan_.room, 0);
        if (wanted > 0 && threadIdx.x < 32) fetch_index(static_cast<int>(heading.number), other);
        // `late` rows overlap the current patch and are fetched after it. They are the last rows of a patch at the low
        // end of the room, and the first rows of one at the high end.
        fetch_rows(other, wanted, other * late, wanted - side * late);
      }
      if (held > 0) {
        body(PatchReader(own().indexes[side], first_row(side, held) + grad_rows() * bands_.bytes(), bands_));
      } else if (round >= 0) {
        body(TableReader(gathered_, patch(round), inputs_));
      }
      if (late > 0) {
        __syncthreads();
        fetch_rows(other, wanted, side * (wanted - late), side * (wanted - late) + late);
      }
      held = wanted;
    }
  }

 private:
  __device__ static Shared& shared() {
    extern __shared__ __align__(16) std::byte memory[];
    return *reinterpret_cast<Shared*>(memory);
  }
  __device__ static std::uint32_t offset_of(const void* address) {
    return static_cast<std::uint32_t>(__cvta_generic_to_shared(address));
  }

  [[nodiscard]] __device__ int grad_rows() const { return grad_ != nullptr ? Patch::kSlots : 0; }

  [[nodiscard]] __device__ Shared& own() const { return *static_cast<Shared*>(__cvta_shared_to_generic(base_)); }

  /// The rows that a patch takes in shared memory, those of any gradient included, or zero if its slots must be read
  /// through the table.
  [[nodiscard]] __device__ int rows_for(const Patch::Heading& heading) const {
    const bool usable =
        (heading.count <= Patch::kMostRows) & ((heading.has_repeats == 0) | (gathered_.repeats.depths == nullptr));
    return usable ? grad_rows() + ((heading.count + kBatch - 1) & -kBatch) : 0;
  }

  /// Where this thread has its chunk of the first of a patch's `rows`.
  [[nodiscard]] __device__ std::uint32_t first_row(int side, int rows) const {
    return base_ + sizeof(Shared) + side * (plan_.room - rows) * bands_.bytes() + bands_.lane() * kChunkBytes;
  }

  /// Copies a part of a patch to shared memory. One of the block's first warps does this alone, since those warps have
  /// the fewest taps to sum.
  template <class Part>
  __device__ static void fetch(Part& to, const Part& from) {
    constexpr int kWarpBytes = 32 * kChunkBytes;
    const unsigned byte = threadIdx.x % 32 * kChunkBytes;
    const std::byte* source = reinterpret_cast<const std::byte*>(&from) + byte;
#pragma unroll
    for (int first = 0; first < sizeof(Part); first += kWarpBytes) {
      if (first + kWarpBytes <= sizeof(Part) || first + byte < sizeof(Part))
        ptx::copy16(offset_of(&to) + byte + first, source + first, true);
    }
  }

  __device__ void fetch_list(int patch, int side) const {
    fetch(own().lists[side], gathered_.table.patches[patch].list);
  }
  __device__ void fetch_index(int patch, int side) const {
    fetch(own().indexes[side], gathered_.table.patches[patch].index);
  }

  /// Fetches rows `first` to `end - 1` of a patch that has `rows`.
  __device__ void fetch_rows(int side, int rows, int first, int end) const {
    const Patch::List& list = own().lists[side];
    const int pitch = bands_.bytes();
    const auto copy = [&](const Column& column, const int* numbers, std::uint32_t to, int place, int limit) {
      place += kBatch * bands_.teams(threadIdx.x);
      to += place * pitch;
#pragma unroll 1
      for (; place < limit; place += kBatch * bands_.teams(Queue::kThreads)) {
        const auto batch = reinterpret_cast<const Pack<int, kBatch>&>(numbers[place]);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) ptx::copy16(to + i * pitch, column.at(batch.at[i]), batch.at[i] != -1);
        to += kBatch * Queue::kThreads * kChunkBytes;
      }
    };
    const std::uint32_t to = first_row(side, rows);
    if (grad_ != nullptr) copy(*grad_, list.outputs.data(), to, first, min(end, Patch::kSlots));
    copy(inputs_, list.rows.data(), to + grad_rows() * pitch, max(first - grad_rows(), 0), end - grad_rows());
  }

  const Gathered& gathered_;
  const StreamPlan& plan_;
  const Bands& bands_;
  int share_;
  std::uint32_t base_;
  Column inputs_;
  const Column* grad_;
};

}  // namespace tapconv::cuda
