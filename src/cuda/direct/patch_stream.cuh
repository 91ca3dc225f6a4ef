// Brings a block's patches into shared memory, each while the one before it is in use.
//
// Two patches share the room for rows, one at each end, so that it need not be twice that of the largest. A pair that
// does not fit takes turns instead.
#pragma once

#include "cuda/direct/readers.cuh"

namespace tapconv::cuda {

/// How a kernel's blocks divide the work: each takes one band of one patch in each round of `shares` patches.
struct StreamPlan {
  Bands bands;
  int shares;
  int shared_bytes;
  int rounds;
  /// With few rounds, the longest share would be a third above the mean unless the patches went by their cost.
  bool ranked;
};

class PatchStream {
  static constexpr int kMostRankedRounds = 8;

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
    const int wanted = static_cast<int>(sizeof(Shared)) + 2 * (Patch::kSlots + 1 + Patch::kMostRows) * bands.bytes();
    // A block must have room for the largest patch.
    const int needed = static_bytes + (wanted + static_cast<int>(sizeof(Shared))) / 2;
    const int resident = chip.shared_bytes_for(kResidentBlocks) >= needed ? kResidentBlocks : 1;
    const int allowed = chip.shared_bytes_for(resident) - static_bytes;
    const Table& table = gathered.table;
    const int patches = table.slots / Patch::kSlots;
    const int shares = std::clamp(resident * chip.multiprocessors / (bands.count * blocks), 1, patches);
    const int rounds = ceil_div(patches, shares);
    return {bands, shares, table.patches != nullptr ? std::min(wanted, allowed) : 0, rounds,
            table.patch_ranking != nullptr && rounds > 1 && rounds <= kMostRankedRounds};
  }

  /// With `grad`, a patch comes with its slots' rows of that.
  __device__ PatchStream(const Gathered& gathered, const StreamPlan& plan, int share, const Column& inputs,
                         const Column* grad = nullptr)
      : gathered_(gathered),
        plan_(plan),
        bands_(plan.bands),
        share_(share),
        room_(plan.shared_bytes - static_cast<int>(sizeof(Shared))),
        inputs_(inputs),
        grad_(grad) {}

  /// Comes before `run`, and before any other work that the first wait can hide.
  __device__ void start() const {
    if (gathered_.table.patches == nullptr) return;
    const int own = plan_.ranked && threadIdx.x < rounds() ? patch_in(static_cast<int>(threadIdx.x)) : 0;
    fetch_list(patch_in(0), 0);
    if (threadIdx.x < kMostRankedRounds) shared().ranked[threadIdx.x] = own;
  }

  /// The share's, which may lack the last.
  [[nodiscard]] __device__ int rounds() const {
    return plan_.rounds - ((plan_.rounds - 1) * plan_.shares + share_ < gathered_.table.slots / Patch::kSlots ? 0 : 1);
  }

  [[nodiscard]] __device__ int patch_in(int round) const {
    if (!plan_.ranked) return round * plan_.shares + share_;
    // The first shares have a round more, so in the others they get the cheaper end.
    const bool forwards = round + 1 == plan_.rounds;
    return __ldg(gathered_.table.patch_ranking + round * plan_.shares +
                 (forwards ? share_ : plan_.shares - 1 - share_));
  }

  /// Calls `body(reader)` for each of the share's patches, in the whole block. The reader is of either kind.
  template <class Body>
  __device__ void run(Body body) const {
    const int count = rounds();
    const bool patched = gathered_.table.patches != nullptr;
    const auto patch = [&](int round) { return plan_.ranked ? shared().ranked[round] : round * plan_.shares + share_; };
    // All blocks' first patches together take microseconds to arrive. This lets one of each multiprocessor's start
    // sooner.
    if (patched && plan_.rounds > 1 && 2 * blockIdx.x >= gridDim.x) __nanosleep(2000);
    int held = 0;  // Bytes of the current patch's rows, or zero if it has none.
    for (int round = -1; round < count; ++round) {
      const int side = round & 1;
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
      __syncthreads();
      const int wanted = patched && round + 1 < count ? bytes_for(shared().lists[side ^ 1]) : 0;
      const bool early = wanted == 0 || held + wanted <= room_;
      if (patched && round + 2 < count) fetch_list(patch(round + 2), side);
      if (early && wanted > 0) fetch_rows(patch(round + 1), side ^ 1, wanted);
      if (held > 0) {
        body(PatchReader(shared().indexes[side], zeros(side, held), bands_));
      } else if (round >= 0) {
        body(TableReader(gathered_, patch(round), inputs_));
      }
      if (!early) {
        __syncthreads();
        fetch_rows(patch(round + 1), side ^ 1, wanted);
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

  [[nodiscard]] __device__ int bytes_for(const Patch::List& list) const {
    const bool usable =
        list.count <= Patch::kMostRows && (list.has_repeats == 0 || gathered_.repeats.depths == nullptr);
    return usable ? (grad_rows() + 1 + static_cast<int>(list.count)) * bands_.bytes() : 0;
  }

  /// Where this thread has its chunk of a patch's row of zeros.
  [[nodiscard]] __device__ std::uint32_t zeros(int side, int bytes) const {
    return offset_of(&shared() + 1) + (side == 0 ? 0 : room_ - bytes) + grad_rows() * bands_.bytes() +
           bands_.lane() * kChunkBytes;
  }

  template <class Part>
  __device__ static void fetch(Part& to, const Part& from, int bytes = sizeof(Part)) {
#pragma unroll
    for (int first = 0; first < sizeof(Part); first += Queue::kThreads * kChunkBytes) {
      const int byte = first + static_cast<int>(threadIdx.x) * kChunkBytes;
      if (byte < bytes) ptx::copy16(offset_of(&to) + byte, reinterpret_cast<const std::byte*>(&from) + byte, true);
    }
  }

  __device__ void fetch_list(int patch, int side) const {
    fetch(shared().lists[side], gathered_.table.patches[patch].list);
  }

  __device__ void fetch_rows(int patch, int side, int bytes) const {
    constexpr int kBatch = 4;
    const Patch::List& list = shared().lists[side];
    const int pitch = bands_.bytes();
    const std::uint32_t to = zeros(side, bytes);
    const int first = 2 * bands_.teams(threadIdx.x);
    const int step = 2 * bands_.teams(Queue::kThreads);
    const auto count = static_cast<int>(list.count);
#pragma unroll 1
    for (int place = first; place < count; place += kBatch * step) {
      int2 rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        rows[i] = place + i * step < count ? reinterpret_cast<const int2&>(list.rows[place + i * step]) : int2{-1, -1};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rows[i].x >= 0) ptx::copy16(to + (place + i * step + 1) * pitch, inputs_.at(rows[i].x), true);
        if (rows[i].y >= 0) ptx::copy16(to + (place + i * step + 2) * pitch, inputs_.at(rows[i].y), true);
      }
    }
#pragma unroll 2
    for (int slot = first; slot < grad_rows(); slot += step) {
      const int2 rows = reinterpret_cast<const int2&>(list.outputs[slot]);
      ptx::copy16(to + (slot - Patch::kSlots) * pitch, grad_->at(rows.x), rows.x >= 0);
      ptx::copy16(to + (slot - Patch::kSlots + 1) * pitch, grad_->at(rows.y), rows.y >= 0);
    }
    if (first == 0) ptx::copy16(to, inputs_.data, false);
    Patch::Index& index = shared().indexes[side];
    fetch(index, gathered_.table.patches[patch].index,
          sizeof(index) - (Patch::kMostTaps - gathered_.table.taps) * sizeof(index.places[0]));
  }

  const Gathered& gathered_;
  const StreamPlan& plan_;
  const Bands& bands_;
  int share_, room_;
  Column inputs_;
  const Column* grad_;
};

}  // namespace tapconv::cuda
