#include "cuda/gemm/tiled/tiled_matmul.h"

#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "cuda/gemm/tiled/pieces.cuh"
#include "cuda/plan/describe.h"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"
#include "cuda/support/epilogue.cuh"
#include "cuda/support/sums.h"

namespace tapconv::cuda {
namespace {

using detail::Strided;
using detail::TiledCall;

/// A matrix of `lines` by `depth`, whose lines run along whichever axis is nearer to contiguous.
Piece make_piece(void* data, std::int64_t line_pitch, std::int64_t depth_pitch, int lines, int depth, int size,
                 bool may_transpose) {
  // The stride of an axis with one element means nothing.
  if (depth == 1) depth_pitch = line_pitch == 1 && may_transpose ? round_up(lines, kChunkBytes) : 1;
  if (lines == 1) line_pitch = round_up<std::int64_t>(depth * std::max<std::int64_t>(depth_pitch, 1), kChunkBytes);
  const bool transposed = may_transpose && line_pitch < depth_pitch;
  Piece piece{static_cast<std::byte*>(data), transposed ? depth_pitch : line_pitch,
              transposed ? line_pitch : depth_pitch, -1, transposed};
  piece.in_chunks = piece.element_pitch == 1 && piece.line_pitch * size % kChunkBytes == 0 && lies_on_chunk(data);
  return piece;
}

using Page = std::array<uint4, Queue::kThreads - 1>;

__global__ void write_page(const __grid_constant__ Page page, int chunks, uint4* to) {
  ptx::pdl_wait_and_trigger();
  if (threadIdx.x < chunks) to[threadIdx.x] = page[threadIdx.x];
}

/// Copies the directory to the device as kernel arguments. A CUDA graph keeps those, but it would not keep the host
/// memory that a plain copy reads.
const Piece* upload(Queue& queue, std::span<const uint4> directory) {
  auto* copy = queue.scratch<uint4>(std::ssize(directory));
  Page page{};
  for (std::size_t first = 0; first < directory.size(); first += page.size()) {
    const std::size_t chunks = std::min(page.size(), directory.size() - first);
    std::ranges::copy(directory.subspan(first, chunks), page.begin());
    queue.launch(write_page, Queue::kThreads, page, static_cast<int>(chunks), copy + first);
  }
  return reinterpret_cast<const Piece*>(copy);
}

/// The tiled product's split-K reduction: adds up the parts in order, a thread to a result.
template <class Element>
__global__ void add_tiled_parts(const __grid_constant__ TiledProblem problem, int block_m, int block_n,
                                detail::Activator activator) {
  const std::int64_t columns = std::int64_t{problem.tiles_across} * block_n;
  const std::int64_t rows = std::int64_t{problem.tiles_down} * block_m;
  const std::int64_t place = thread_index() % (rows * columns);
  const std::int64_t sample = thread_index() / (rows * columns);
  ptx::pdl_wait_and_trigger();
  const Stretch down(problem.row_cuts(), problem.heights, static_cast<int>(place / columns / block_m), block_m);
  const Stretch across(problem.column_cuts(), problem.widths, static_cast<int>(place % columns / block_n), block_n);
  const std::int64_t row = place / columns % block_m;
  const std::int64_t column = place % block_n;
  if (row >= down.extent || column >= across.extent) return;

  const auto* part = static_cast<const SumOf<Element>*>(problem.parts) + sample * problem.splits.value * rows * columns;
  SumOf<Element> sum[1] = {};
#pragma unroll 16
  for (int split = 0; split < problem.splits.value; ++split) sum[0] += part[split * rows * columns + place];
  apply_epilogue(activator, sum);
  const Piece piece = load(problem.c()[std::int64_t{down.cut} * problem.widths + across.cut]);
  reinterpret_cast<Element*>(piece.data)[sample * problem.c_sample_pitch + (down.first + row) * piece.line_pitch +
                                         (across.first + column) * piece.element_pitch] = sum[0];
}

/// Writes a problem's directory and tensor maps.
class Builder {
 public:
  Builder(TiledProblem& problem, const TiledCall& call, const detail::Variant& variant)
      : problem_(problem), size_(size_of(call.method.dtype)), uses_tma_(variant.pipeline == detail::Pipeline::kSm90) {
    const std::size_t bytes = (call.a.size() + call.b.size() + call.c.size()) * sizeof(Piece) +
                              (call.heights.size() + call.widths.size() + call.depths.size()) * sizeof(Cut);
    if (bytes > problem.space.size()) spilled_.resize(ceil_div(bytes, sizeof(uint4)));
    next_ = spilled_.empty() ? problem.space.data() : reinterpret_cast<std::byte*>(spilled_.data());
    used_ = spilled_.empty() ? round_up(bytes, sizeof(CUtensorMap)) : 0;
  }

  /// A block loads `share` of the operand's `lines` for each stage.
  void add_operand(const Strided& matrix, int lines, int depth, int share, int samples, std::int64_t sample_pitch) {
    Piece piece = make_piece(matrix.data, matrix.row_stride, matrix.column_stride, lines, depth, size_, true);
    const cuuint64_t length = piece.transposed ? lines : depth;
    const cuuint64_t count = piece.transposed ? depth : lines;
    const cuuint64_t pitch = piece.line_pitch * size_;
    if (uses_tma_ && piece.in_chunks && pitch >= length * size_ && used_ < problem_.space.size()) {
      const CUtensorMap tensor_map = make_tensor_map(
          piece.data, size_, {length, count, static_cast<cuuint64_t>(samples)},
          {pitch, samples > 1 ? sample_pitch * size_ : pitch}, piece.transposed ? kLineBytes / size_ : share);
      std::memcpy(problem_.space.data() + used_, &tensor_map, sizeof(tensor_map));
      piece.tensor_map = static_cast<int>(used_);
      used_ += sizeof(tensor_map);
    }
    // Threads copy whole chunks, which must not reach past a line's end.
    piece.in_chunks = piece.in_chunks && length * size_ % kChunkBytes == 0;
    append(piece);
  }

  void add_result(const Strided& matrix, int rows, int columns) {
    append(make_piece(matrix.data, matrix.row_stride, matrix.column_stride, rows, columns, size_, false));
  }

  /// Returns how many tiles of this size the extents take.
  int add_cuts(std::span<const int> extents, int tile) {
    int tiles = 0;
    for (const int extent : extents) {
      append(Cut{tiles, extent});
      tiles += (extent - 1) / tile + 1;
    }
    return tiles;
  }

  void finish(Queue& queue) {
    if (!spilled_.empty()) problem_.directory = upload(queue, spilled_);
  }

 private:
  template <class Entry>
  void append(const Entry& entry) {
    std::memcpy(next_, &entry, sizeof(entry));
    next_ += sizeof(entry);
  }

  TiledProblem& problem_;
  int size_;
  bool uses_tma_;
  std::vector<uint4> spilled_;
  std::byte* next_;
  std::size_t used_;  // Bytes of the problem's `space`.
};

}  // namespace

detail::ProductShape tiled_shape(const TiledCall& call, int samples) {
  const detail::Method& method = call.method;
  return {.addressing = Addressing::kTiled,
          .math = math_for(method.dtype, method.allow_tf32),
          .taps = 1,
          .channels = std::reduce(call.depths.begin(), call.depths.end(), std::int64_t{0}),
          .groups = samples,
          .heights = call.heights,
          .widths = call.widths};
}

void tiled_matmul(Queue& queue, const TiledCall& call, const Samples& samples) {
  const auto& [method, heights, widths, depths, a, b, c] = call;
  const detail::ProductShape shape = tiled_shape(call, samples.count);
  const detail::Plan plan = plan_product(queue.chip(), shape, {.kernel = method.kernel, .splits = method.splits});
  queue.log([&] { return describe(queue.chip(), shape, plan); });
  const detail::Variant& variant = detail::kVariants[plan.variant];
  TiledProblem problem{.heights = static_cast<int>(heights.size()),
                       .widths = static_cast<int>(widths.size()),
                       .depths = static_cast<int>(depths.size()),
                       .b_sample_pitch = samples.b_pitch,
                       .c_sample_pitch = samples.c_pitch,
                       .epilogue = samples.epilogue};

  Builder builder(problem, call, variant);
  for (std::size_t i = 0; i < a.size(); ++i) {
    builder.add_operand(a[i], heights[i / depths.size()], depths[i % depths.size()],
                        variant.block_m / variant.cluster_across(), 1, 0);
  }
  for (std::size_t i = 0; i < b.size(); ++i) {
    builder.add_operand({b[i].data, b[i].column_stride, b[i].row_stride}, widths[i % widths.size()],
                        depths[i / widths.size()], variant.block_n / variant.cluster_down(), samples.count,
                        samples.b_pitch);
  }
  for (std::size_t i = 0; i < c.size(); ++i)
    builder.add_result(c[i], heights[i / widths.size()], widths[i % widths.size()]);
  problem.tiles_down = builder.add_cuts(heights, variant.cluster_m());
  problem.tiles_across = round_up(builder.add_cuts(widths, variant.block_n), variant.cluster_across());
  problem.stages = builder.add_cuts(depths, kLineBytes / size_of(method.dtype));
  builder.finish(queue);

  const int tiles = problem.tiles_down * problem.tiles_across * samples.count;
  const std::int64_t results = std::int64_t{tiles} * variant.cluster_m() * variant.block_n;
  problem.splits = Divisor(plan.splits);
  problem.jobs = tiles / variant.cluster_across() * plan.splits;
  if (plan.splits > 1) problem.parts = queue.scratch(plan.splits * results * size_of(sum_dtype(method.dtype)));
  // With several splits the activation moves from the GEMM to the split-K reduction.
  const detail::Activator activator =
      plan.splits > 1 ? std::exchange(problem.epilogue.activator, {}) : detail::Activator{};
  launch(queue, plan, math_for(method.dtype, method.allow_tf32), problem.jobs, &problem);
  if (plan.splits == 1) return;
  with_element(method.dtype, [&]<class Element>(Element) {
    queue.launch(add_tiled_parts<Element>, results, problem, variant.cluster_m(), variant.block_n, activator);
  });
}

}  // namespace tapconv::cuda
