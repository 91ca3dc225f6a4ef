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

/// A lane's place within every bundle.
struct Lane {
  int taps;  ///< The taps of a bundle: 1, 2 or 4.
  int tap;
  int byte;  ///< The lane's offset in its tap's row, which may be past the end.

  __device__ explicit Lane(const Matrix& source)
      : taps(detail::bundle_taps(source.group_bytes)),
        tap(static_cast<int>(threadIdx.x % 4) * taps / 4),
        byte((static_cast<int>(threadIdx.x % 4) * taps % 4 >> taps / 2) * kChunkBytes) {}

  /// A bit for the first tap of each bundle that has any of the taps in `mask`.
  [[nodiscard]] __device__ unsigned bundles(unsigned mask) const {
    if (taps >= 2) mask = (mask | mask >> 1) & 0x55555555;
    if (taps == 4) mask = (mask | mask >> 2) & 0x11111111;
    return mask;
  }
};

template <class Tile>
__device__ void load_weights(const SparseProblem& problem, const Lane& lane, int* to) {
  constexpr int kPlaneWords = Tile::kBlockN * 4;
  const int row_bytes = problem.source.group_bytes;
  const unsigned count = ceil_div(problem.taps, lane.taps) * kPlaneWords;
  constexpr int kThreads = Tile::kMathWarpgroups * kWarpgroupThreads;
  constexpr int kBatch = 4;
  for (unsigned first = threadIdx.x; first < count; first += kBatch * kThreads) {
    int words[kBatch][4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned index = first + i * kThreads;
      const int tap = static_cast<int>(index / kPlaneWords) * lane.taps + lane.tap;
      const int channel = static_cast<int>(index % kPlaneWords / 4);
      ptx::load_global(words[i], problem.dense.data + (channel * problem.taps + tap) * row_bytes + lane.byte,
                       channel < problem.width && tap < problem.taps && lane.byte < row_bytes);
    }
#pragma unroll
    for (int i = 0; i < kBatch * 4; ++i) {
      const unsigned index = first + i / 4 * kThreads;
      if (index < count)
        to[(index / kPlaneWords * 4 + i % 4) * kPlaneWords + index % kPlaneWords] = words[i / 4][i % 4];
    }
  }
}

/// Adds the products of up to 32 taps to a lane's two slots. The table is read two steps ahead, and the rows one step
/// ahead.
template <class Tile, bool kRepeats>
class Sum {
  static constexpr int kPlaneBytes = Tile::kBlockN * kChunkBytes;

 public:
  /// `mask` has the taps from `first_tap` on. With `kRepeats`, a later `pass` reads repeats of the rows that they name.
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

  __device__ void add_to(float (&sums)[Tile::kBlockN / 2], std::uint32_t weights) {
    read_table();
    read_rows();
    while (left_ != 0) {
      std::uint32_t slices[kSlices][4];
#pragma unroll
      for (int i = 0; i < kSlices * 4; ++i) slices[i / 4][i % 4] = words_[i / 8][i % 2][i / 2 % 4];
      // If a step has only one bundle left, its second has zeros for rows, and any valid weights.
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
  /// Clears the highest set bit and returns its position, or -1 if there is none.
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
#pragma unroll
    for (int i = 0; i < 2 * kStepBundles; ++i) {
      const int row = rows_[i / 2][i % 2];
      if constexpr (kRepeats) {
        const std::byte* from = problem_.repeats.find(row, pass_, source_, problem_.source.row_bytes);
        ptx::load_global(words_[i / 2][i % 2], from, from != nullptr);
      } else {
        ptx::load_global(words_[i / 2][i % 2], displaced(source_, row, problem_.source.row_bytes), row >= 0);
      }
    }
    read_table();
  }

  const SparseProblem& problem_;
  const std::byte* const source_;
  const int* const slots_;
  const int first_tap_, tap_bytes_, pass_;
  const unsigned own_mask_;
  unsigned unread_, left_;  // The bundles still to be looked up, and to be multiplied.
  int rows_[kStepBundles][2];
  int words_[kStepBundles][2][4];
};

/// A warpgroup's slabs. Each lane holds the mask and depth of one of the next 32, so that no slab starts by waiting for
/// them.
template <class Tile>
class Slabs {
 public:
  __device__ explicit Slabs(const SparseProblem& problem)
      : problem_(problem), taker_(ptx::keep(threadIdx.x / kWarpgroupThreads) * gridDim.x + blockIdx.x) {
    look_ahead();
  }

  [[nodiscard]] __device__ int index(int ahead = 0) const {
    return dealt(round_ + ahead, taker_, Tile::kMathWarpgroups * gridDim.x);
  }
  [[nodiscard]] __device__ unsigned first_mask() const { return __shfl_sync(kWholeWarp, masks_, round_); }
  [[nodiscard]] __device__ int depth() const { return __shfl_sync(kWholeWarp, depths_, round_); }

  /// The first two warps prefetch the next slab's part of the table, a tap to a lane.
  __device__ void announce_next() const {
    const unsigned mask = __shfl_sync(kWholeWarp, masks_, round_ + 1);
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
    if (thread < kSlabRows && round_ % 32 != 31 && (mask >> thread % 32 & 1) != 0)
      ptx::prefetch_l2(problem_.table.at(static_cast<int>(thread % 32), index(1) * kSlabRows + (thread & 32)));
  }

  __device__ void advance() {
    if (++round_ % 32 == 0) look_ahead();
  }

 private:
  __device__ void look_ahead() {
    const int slab = index(static_cast<int>(threadIdx.x % 32));
    masks_ = slab < problem_.jobs ? problem_.table.mask(0, slab) : 0;
    depths_ = slab < problem_.jobs && problem_.repeats.depths != nullptr ? __ldg(problem_.repeats.depths + slab) : 0;
  }

  const SparseProblem& problem_;
  const unsigned taker_;
  int round_ = 0;
  unsigned masks_ = 0;
  int depths_ = 0;
};

template <class Tile>
__global__ void __launch_bounds__(Tile::kMathWarpgroups* kWarpgroupThreads, 1)
    product(const __grid_constant__ SparseProblem problem) {
  static_assert(AccumulatingTile<Tile, Tile::kBlockN>);
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ __align__(8) float bias[Tile::kBlockN];
  __shared__ volatile int jobs;  // There is no register to spare for it.
  const std::uint32_t weights = ptx::keep(__cvta_generic_to_shared(shared));
  const Table& table = problem.table;
  const Lane lane(problem.source);

  ptx::pdl_wait_and_trigger();
  Slabs<Tile> slabs(problem);
  const auto* given = reinterpret_cast<const typename Tile::ElementOutput*>(problem.epilogue.bias.data);
  const auto own_bias =
      given != nullptr && threadIdx.x < problem.width ? given[threadIdx.x] : typename Tile::ElementOutput{};
  load_weights<Tile>(problem, lane, reinterpret_cast<int*>(shared));
  if (threadIdx.x < Tile::kBlockN) bias[threadIdx.x] = own_bias;
  if (threadIdx.x == 0) jobs = job_count<Tile>(problem);
  ptx::fence_async_proxy();
  __syncthreads();

  // One job serves every slab, since slabs differ only in their rows.
  const typename Tile::Job job(problem, 0);
  for (; slabs.index() < jobs; slabs.advance()) {
    const int slot = slabs.index() * kSlabRows + static_cast<int>(threadIdx.x % kWarpgroupThreads / 4 * 2);
    slabs.announce_next();
    typename Tile::template Accumulator<Tile::kBlockN> accumulator;
    ptx::load_global(accumulator.rows, table.outputs + slot, true);
#pragma unroll
    for (int i = 0; i < Tile::kBlockN / 2; ++i) accumulator.sums[i] = bias[i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2];
    const int depth = slabs.depth();
    const auto add_pass = [&]<bool kRepeats>(std::bool_constant<kRepeats>, int pass) {
      int word = 0;
      do {
        const unsigned taps = word == 0 ? slabs.first_mask() : table.mask(word, slabs.index());
        // Sharing the mask tells the compiler that the branches are uniform.
        const unsigned mask = ptx::keep(taps & problem.repeats.taps(word, depth, pass));
        Sum<Tile, kRepeats>(problem, lane, slot, 32 * word, mask, pass).add_to(accumulator.sums, weights);
      } while (++word < table.words());
    };
    add_pass(std::false_type{}, 0);
    for (int pass = 1; __any_sync(kWholeWarp, pass <= depth); ++pass) {
      add_pass(std::true_type{}, pass);
      // Reading the output rows again frees their registers during this rare pass, which needs the most.
      ptx::load_global(accumulator.rows, table.outputs + slot, true);
    }
    // The first column is zero, as the grid is flat. Given a constant, the compiler spills registers in `resident32`.
    accumulator.store(problem, job, 0, static_cast<int>(blockIdx.z));
  }
}

template <class Tile>
struct Pipeline {
  static constexpr detail::Pipeline kPipeline = detail::Pipeline::kResident;

  static Kernel kernel() {
    return {reinterpret_cast<const void*>(product<Tile>), Tile::kMathWarpgroups * kWarpgroupThreads};
  }
};

}  // namespace resident

Kernel resident_kernel(int variant, Math math) { return find_kernel<resident::Pipeline, SparseTile>(variant, math); }

}  // namespace tapconv::cuda
