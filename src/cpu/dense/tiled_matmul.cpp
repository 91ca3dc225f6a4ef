// Tiled matrix products, on the microkernel of sparse convolution: rows of `a` are the pairs, and `b` the weights.
//
// A task owns one block of a tile of `c`, and goes through the depth in steps that the tiles alone decide. So the
// blocks may follow the thread count without changing a bit.

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "cpu/dense/operations.h"
#include "cpu/dense/strided.h"
#include "cpu/runtime/workspace.h"

namespace tapconv::cpu {
namespace {

/// The longest side of a block. Each block copies its share of both operands, so large ones copy least.
constexpr std::int64_t kMaxSide = 1024;
/// Blocks are cut at multiples of this, which every panel width divides.
constexpr std::int64_t kSideUnit = 64;

/// Some rows, columns or depth of one tile along an axis of the grid.
struct Slice {
  std::size_t tile;
  Range range;
};

/// Cuts each tile into about equal slices, of at most `most`, at multiples of `unit`.
std::vector<Slice> slices_of(std::span<const int> extents, std::int64_t most, std::int64_t unit) {
  std::vector<Slice> slices;
  for (std::size_t tile = 0; tile < extents.size(); ++tile) {
    const std::int64_t length = round_up(even_piece(extents[tile], most), unit);
    for (std::int64_t index = 0; index * length < extents[tile]; ++index) {
      slices.push_back({tile, Range::piece(index, length, extents[tile])});
    }
  }
  return slices;
}

std::int64_t longest(const std::vector<Slice>& slices) {
  std::int64_t length = 0;
  for (const Slice& slice : slices) length = std::max(length, slice.range.size());
  return length;
}

/// The blocks of `c`: as large as still leaves a few for each thread.
struct Blocks {
  std::vector<Slice> rows, columns;

  Blocks(const detail::TiledCall& call, int threads) {
    constexpr std::int64_t kTasksPerThread = 4, kMinSide = 128;
    for (std::int64_t side = kMaxSide; side >= kMinSide; side /= 2) {
      rows = slices_of(call.heights, side, kSideUnit);
      columns = slices_of(call.widths, side / 2, kSideUnit);
      if (threads == 1 || count() >= kTasksPerThread * threads) break;
    }
  }
  [[nodiscard]] std::int64_t count() const { return std::ssize(rows) * std::ssize(columns); }
};

template <class T>
class TiledProduct {
 public:
  TiledProduct(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels,
               const detail::TiledCall& call)
      : context_(context),
        simd_(simd),
        kernels_(kernels),
        call_(call),
        blocks_(call, context.threads),
        steps_(slices_of(call.depths, kBlockDepth, 1)),
        sum_stride_(spread_stride(longest(blocks_.columns), sizeof(T))),
        stage_stride_(spread_stride(longest(steps_), sizeof(T))) {
    std::iota(slots_.begin(), slots_.end(), 0);
  }

  void run() const {
    const std::int64_t sums_size = longest(blocks_.rows) * sum_stride_;
    const std::int64_t panels_size = longest(steps_) * sum_stride_;
    const std::int64_t worker_size = sums_size + panels_size + kBatchPairs * stage_stride_;
    const Storage<T> memory(context_, worker_count(context_, blocks_.count()) * worker_size);
    for_each_task(context_, blocks_.count(), [&](std::int64_t task, int worker) {
      T* sums = &memory[worker * worker_size];
      multiply(blocks_.rows[task / blocks_.columns.size()], blocks_.columns[task % blocks_.columns.size()], sums,
               sums + sums_size, sums + sums_size + panels_size);
    });
  }

 private:
  [[nodiscard]] StridedMatrix<T> matrix(const detail::Strided& tile) const { return {tile, call_.method.dtype, simd_}; }
  [[nodiscard]] int padded(std::int64_t width) const { return round_up(static_cast<int>(width), kernels_.lanes); }

  void multiply(const Slice& rows, const Slice& columns, T* sums, T* panels, T* stage) const {
    std::array<const T*, kBatchPairs> sources;
    for (int row = 0; row < kBatchPairs; ++row) sources[row] = stage + row * stage_stride_;
    std::fill_n(sums, rows.range.size() * sum_stride_, T{0});

    for (const Slice& step : steps_) {
      pack(matrix(call_.b[step.tile * call_.widths.size() + columns.tile]), step.range, columns.range, panels);
      const StridedMatrix<T> a = matrix(call_.a[rows.tile * call_.depths.size() + step.tile]);
      const Run depth = a.run(step.range);
      for (std::int64_t index = 0; index * kBatchPairs < rows.range.size(); ++index) {
        const Range batch = Range::piece(index, kBatchPairs, rows.range.size());
        a.load(batch.shifted(rows.range.begin), {&depth, 1}, stage, stage_stride_);
        kernels_.multiply({sources.data(), slots_.data(), static_cast<int>(batch.size()), depth.count}, panels,
                          {sums + batch.begin * sum_stride_, padded(columns.range.size()), sum_stride_});
      }
    }
    const StridedMatrix<T> c = matrix(call_.c[rows.tile * call_.widths.size() + columns.tile]);
    const Run all = c.run(columns.range);
    c.store(rows.range, {&all, 1}, sums, sum_stride_);
  }

  /// Copies a part of `b` as the panels that `multiply` reads.
  void pack(const StridedMatrix<T>& b, Range depth, Range columns, T* panels) const {
    const std::int64_t width = kernels_.panel_width;
    const std::int64_t whole = columns.size() / width;
    std::vector<Run> runs(whole);
    for (std::int64_t panel = 0; panel < whole; ++panel) {
      runs[panel] = b.run(Range::piece(panel, width, columns.size()).shifted(columns.begin),
                          static_cast<int>(panel * width * depth.size()));
    }
    b.load(depth, runs, panels, width);

    const Run rest = b.run({columns.begin + whole * width, columns.end});
    if (rest.count == 0) return;
    T* last = panels + whole * width * depth.size();
    std::fill_n(last, depth.size() * padded(rest.count), T{0});
    b.load(depth, {&rest, 1}, last, padded(rest.count));
  }

  const Context& context_;
  const InstructionSet& simd_;
  const Microkernels<T>& kernels_;
  const detail::TiledCall& call_;
  Blocks blocks_;
  std::vector<Slice> steps_;
  std::int64_t sum_stride_, stage_stride_;
  std::array<std::uint8_t, kBatchPairs> slots_{};
};

}  // namespace

void tiled_matmul(const Context& context, const InstructionSet& simd, const detail::TiledCall& call) {
  with_microkernels(simd, call.method.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    TiledProduct<T>(context, simd, kernels, call).run();
  });
}

}  // namespace tapconv::cpu
