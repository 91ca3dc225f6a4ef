// The pipeline for narrow sparse layers on Hopper, whose weights all stay in shared memory.
//
// Rows go from the cache straight into registers, so there are no stages and no barriers, and an absent row costs no
// copy. A block fills a multiprocessor, and each of its warpgroups takes slabs on its own.
//
// Four lanes share a slot, and read a chunk each: a bundle, which is one row or those of a few neighbouring taps. That
// is not the order in which the tensor cores sum, so the weights are laid out to match: as words,
// [bundles, 4 words of a chunk, width, 4 lanes].

#include "cuda/gemm/registry.cuh"
#include "cuda/gemm/sparse/parts.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace tapconv::cuda {
namespace resident {

/// A step multiplies a line of each slot.
constexpr int kStepBundles = kLineBytes / detail::kBundleBytes;

/// A lane's place in every bundle.
struct Lane {
  int taps;  ///< Of a bundle: 1, 2 or 4.
  int tap;
  int byte;  ///< In that tap's row, or past its end.

  __device__ explicit Lane(const Matrix& source)
      : taps(detail::bundle_taps(source.group_bytes)),
        tap(static_cast<int>(threadIdx.x % 4) * taps / 4),
        byte((static_cast<int>(threadIdx.x % 4) * taps % 4 >> taps / 2) * kChunkBytes) {}

  /// A bit for the first tap of each bundle that has any of these.
  [[nodiscard]] __device__ unsigned bundles(unsigned mask) const {
    if (taps >= 2) mask = (mask | mask >> 1) & 0x55555555;
    if (taps == 4) mask = (mask | mask >> 2) & 0x11111111;
    return mask;
  }
};

template <class Tile>
__device__ void load_weights(const SparseProblem& problem, const Lane& lane, int* to) {
  constexpr int kPlaneWords = Tile::kWidth * 4;
  const int row_bytes = problem.source.group_bytes;
  const unsigned count = ceil_div(problem.taps, lane.taps) * kPlaneWords;
#pragma unroll 5
  for (unsigned index = threadIdx.x; index < count; index += Tile::kGroups * kGroupThreads) {
    const unsigned bundle = index / kPlaneWords;
    const unsigned place = index % kPlaneWords;
    const int tap = static_cast<int>(bundle) * lane.taps + lane.tap;
    const int channel = static_cast<int>(place / 4);
    int words[4];
    ptx::load_global(words, problem.dense.data + (channel * problem.taps + tap) * row_bytes + lane.byte,
                     channel < problem.width && tap < problem.taps && lane.byte < row_bytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) to[(bundle * 4 + i) * kPlaneWords + place] = words[i];
  }
}

/// Adds the products of up to 32 taps to a lane's two slots. The table is read two steps ahead, and the rows one.
template <class Tile>
class Sum {
  static constexpr int kPlaneBytes = Tile::kWidth * kChunkBytes;

 public:
  /// `mask` has the taps from `first_tap` on. Any later `pass` reads repeats of the rows that they name.
  __device__ Sum(const SparseProblem& problem, const Lane& lane, int slot, int first_tap, unsigned mask, int pass)
      : problem_(problem),
        source_(problem.source.data + lane.byte),
        slots_(problem.table.at(first_tap + lane.tap, slot)),
        first_tap_(first_tap),
        tap_bytes_(4 * kPlaneBytes >> lane.taps / 2),
        pass_(pass),
        own_mask_(lane.byte < problem.source.group_bytes ? mask >> lane.tap : 0),
        unread_(lane.bundles(mask)),
        left_(unread_) {}

  __device__ void add_to(float (&sums)[Tile::kWidth / 2], std::uint32_t weights) {
    read_table();
    read_rows();
    while (left_ != 0) {
      std::uint32_t slices[kSlices][4];
#pragma unroll
      for (int i = 0; i < kSlices * 4; ++i) slices[i / 4][i % 4] = words_[i / 8][i % 2][i / 2 % 4];
      // A step that is short of a bundle has zeros for it, and takes the first one's weights.
      std::uint64_t bundles[kStepBundles];
#pragma unroll
      for (std::uint64_t& bundle : bundles)
        bundle = ptx::plane_descriptor(weights + (first_tap_ + max(take_bit(left_), 0)) * tap_bytes_, kPlaneBytes);
      if (left_ != 0) read_rows();

      ptx::pin(sums), ptx::pin(slices);
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < kSlices; ++i)
        ptx::wgmma<Tile::kMath>(sums, slices[i], bundles[i / 2] + (i % 2 * 2 * kPlaneBytes >> 4));
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(sums), ptx::pin(slices);
    }
  }

 private:
  /// Gives -1 when there is none left.
  __device__ static int take_bit(unsigned& bits) {
    const int place = ptx::highest_bit(bits);
    bits &= __funnelshift_l(~1U, ~1U, place);
    return place;
  }

  __device__ void read_table() {
#pragma unroll
    for (auto& rows : rows_) {
      const int tap = take_bit(unread_);
      const bool present = (own_mask_ & __funnelshift_lc(0, 1, tap)) != 0;
      ptx::load_global(rows, displaced(slots_, 4 * tap, problem_.table.slots), present, -1);
    }
  }

  __device__ void read_rows() {
    if (pass_ > 0) [[unlikely]] {
#pragma unroll
      for (auto& rows : rows_) rows[0] = problem_.repeats.of(rows[0], pass_ - 1), rows[1] = problem_.repeats.of(rows[1], pass_ - 1);
    }
#pragma unroll
    for (int i = 0; i < 2 * kStepBundles; ++i) {
      const int row = rows_[i / 2][i % 2];
      ptx::load_global(words_[i / 2][i % 2], displaced(source_, row, problem_.source.row_bytes), row >= 0);
    }
    read_table();
  }

  const SparseProblem& problem_;
  const std::byte* const source_;
  const int* const slots_;
  const int first_tap_, tap_bytes_, pass_;
  const unsigned own_mask_;
  unsigned unread_, left_;  // Bundles.
  int rows_[kStepBundles][2];
  int words_[kStepBundles][2][4];
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kGroups* kGroupThreads, 1)
    product(const __grid_constant__ SparseProblem problem) {
  extern __shared__ __align__(1024) std::byte shared[];
  const std::uint32_t weights = ptx::keep(__cvta_generic_to_shared(shared));
  const Table& table = problem.table;
  const Repeats& repeats = problem.repeats;
  const Lane lane(problem.source);
  const unsigned taker = ptx::keep(threadIdx.x / kGroupThreads) * gridDim.x + blockIdx.x;
  const auto slab_in = [&](int round) { return dealt(round, taker, Tile::kGroups * gridDim.x); };
  const auto mask_in = [&](int round) { return slab_in(round) < problem.jobs ? table.mask(0, slab_in(round)) : 0; };
  // The first two warps bring a slab's part of the table nearer, a tap to a lane.
  const auto announce = [&](int round, unsigned mask) {
    const unsigned thread = threadIdx.x % kGroupThreads;
    if (thread < kSlabRows && (mask >> thread % 32 & 1) != 0)
      ptx::prefetch_l2(table.at(static_cast<int>(thread % 32), slab_in(round) * kSlabRows + (thread & 32)));
  };

  ptx::follow_earlier_kernels();
  unsigned mask = mask_in(0);
  unsigned next_mask = mask_in(1);
  load_weights<Tile>(problem, lane, reinterpret_cast<int*>(shared));
  announce(0, mask);
  ptx::fence_async_proxy();
  __syncthreads();

  const typename Tile::Job job(problem, 0);  // Slabs differ only in their rows.
  for (int round = 0; slab_in(round) < problem.jobs; ++round) {
    const int slab = slab_in(round);
    const int slot = slab * kSlabRows + static_cast<int>(threadIdx.x % kGroupThreads / 4 * 2);
    announce(round + 1, next_mask);
    const unsigned first_mask = std::exchange(mask, std::exchange(next_mask, mask_in(round + 2)));
    const int depth = repeats.depths != nullptr ? __ldg(repeats.depths + slab) : 0;
    typename Tile::template Strip<Tile::kWidth> strip;
    ptx::load_global(strip.rows, table.outputs + slot, true);
    strip.start_from_bias(problem, job, 0);
    int word = 0;
    int pass = 0;
    do {
      // Sharing the mask tells the compiler that the branches are uniform.
      const unsigned taps = (word == 0 ? first_mask : table.mask(word, slab)) & repeats.taps(word, depth, pass);
      Sum<Tile>(problem, lane, slot, 32 * word, ptx::keep(taps), pass).add_to(strip.sums, weights);
      if (++word == table.words()) word = 0, ++pass;
    } while (word != 0 || __any_sync(kWholeWarp, pass <= depth));
    strip.store(problem, job, 0, 0);
  }
}

template <class Tile>
struct Pipeline {
  static constexpr detail::Pipeline kPipeline = detail::Pipeline::kResident;

  static Kernel kernel() { return {reinterpret_cast<const void*>(product<Tile>), Tile::kGroups * kGroupThreads}; }
};

}  // namespace resident

Kernel resident_kernel(int variant, Math math) { return find_kernel<resident::Pipeline, SparseTile>(variant, math); }

}  // namespace tapconv::cuda
