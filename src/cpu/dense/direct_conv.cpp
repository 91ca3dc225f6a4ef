// The weights are packed into panels, each a few vectors of result channels wide. A task sweeps one panel over one box
// of cells, a few source channels at a time. The order of a cell's sum does not depend on its box, so the thread count
// cannot change a bit.

#include "cpu/dense/direct_conv.h"

#include <algorithm>
#include <vector>

#include "cpu/dense/regions.h"
#include "cpu/dense/weights.h"
#include "cpu/simd/epilogue.h"

namespace tapconv::cpu {
namespace {

/// Products that are summed in registers before they join a total. Their weights stay in the second-level cache.
constexpr std::int64_t kMinSteps = 512, kMaxSteps = 2048;
/// Within those bounds, this many of a cell's channels are read together. Shorter runs crowd into a few cache sets.
constexpr std::int64_t kRunChannels = 64;
/// A box's source stays in the cache from one panel to the next. It shrinks only to keep all threads busy.
constexpr std::int64_t kMinBoxCells = 48, kMaxBoxCells = 512;
/// A larger kernel cuts its boxes into so many regions that listing their taps costs more than multiplying padding.
constexpr std::int64_t kMaxTaps = 128;
static_assert(kMaxSteps / kMaxTaps >= kCacheLine / sizeof(float));
/// Fewer cells do not repay packing weights that staging would read where they lie.
constexpr std::int64_t kCellsWorthPacking = 128;

bool is_depthwise(const Pass& pass) { return pass.depth() == 1 && pass.rows() == 1; }

/// How many successive result channels may share a panel.
std::int64_t span_of(const Pass& pass) { return is_depthwise(pass) ? pass.groups : pass.rows(); }

std::int64_t result_cells(const detail::DenseCall& call) {
  return std::int64_t{call.shape.samples} * call.shape.output_cells();
}

/// The weights, as [taps, a group's source channels, columns] for each panel.
template <class T>
class Panels {
 public:
  Panels(const Context& context, const InstructionSet& simd, const detail::DenseCall& call, const Pass& pass,
         std::int64_t width)
      : depth_(pass.depth()),
        filter_size_(depth_ * call.shape.taps()),
        width_(width),
        span_(span_of(pass)),
        count_(pass.result.channels / span_ * ceil_div(span_, width)),
        weights_(context, pass.result.channels * filter_size_) {
    const StridedMatrix<T> filters({call.weight.data, 1, filter_size_}, call.method.dtype, simd);
    // Filters are transposed a few steps at a time, which stay in the cache: a channel's taps, if those are together.
    constexpr std::int64_t kPieceSteps = 64;
    const bool in_order = call.weight.channels_last || depth_ == 1 || depth_ == filter_size_;
    const std::int64_t length = in_order ? kPieceSteps : call.shape.taps();
    for_each_filter(context, count_, width * filter_size_, [&](std::int64_t panel) {
      const Range outputs = columns(panel);
      const Run run = filters.run(outputs);
      for (std::int64_t i = 0; i * length < filter_size_; ++i) {
        T* piece = &weights_[outputs.begin * filter_size_ + (in_order ? i * length : i) * outputs.size()];
        filters.load(Range::piece(i, length, filter_size_), {&run, 1}, piece, (in_order ? 1 : depth_) * outputs.size());
      }
    });
  }

  [[nodiscard]] std::int64_t count() const { return count_; }
  /// A panel's result channels.
  [[nodiscard]] Range columns(std::int64_t panel) const {
    const std::int64_t per_span = ceil_div(span_, width_);
    return Range::piece(panel % per_span, width_, span_).shifted(panel / per_span * span_);
  }
  /// Each tap's weights for these `columns`, from a source channel on.
  [[nodiscard]] Rows<const T> weights(Range columns, std::int64_t channel) const {
    return {&weights_[columns.begin * filter_size_ + channel * columns.size()], depth_ * columns.size()};
  }

 private:
  std::int64_t depth_, filter_size_, width_, span_, count_;
  Storage<T> weights_;
};

}  // namespace

bool suits_direct_conv(const detail::DenseCall& call, const Pass& pass, int lanes) {
  const bool converts = call.method.dtype == DType::kFloat16 || call.method.dtype == DType::kBFloat16;
  if (converts || pass.source.channel_stride != 1 || pass.result.channel_stride != 1) return false;
  if (span_of(pass) % lanes != 0 || call.shape.taps() > kMaxTaps) return false;
  const bool copied_anyway = call.weight.channels_last && call.shape.taps() > 1;
  return is_depthwise(pass) || copied_anyway || result_cells(call) >= kCellsWorthPacking;
}

template <class T>
void direct_conv(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels,
                 const detail::DenseCall& call, const Pass& pass, const T* bias) {
  constexpr std::int64_t kLine = kCacheLine / sizeof(T), kTasksPerThread = 4;
  const Panels<T> panels(context, simd, call, pass, kernels.panel_width);
  const auto sweep = is_depthwise(pass) ? kernels.sweep_channels : kernels.sweep;
  const std::int64_t taps = call.shape.taps();
  const std::int64_t depth = std::clamp(kRunChannels, kMinSteps / taps, kMaxSteps / taps) / kLine * kLine;
  const std::int64_t cells = result_cells(call);
  const std::int64_t share = context.threads > 1 ? cells * panels.count() / (kTasksPerThread * context.threads) : cells;
  const Regions boxes(pass, std::clamp(share, kMinBoxCells, kMaxBoxCells));
  const std::int64_t tasks = boxes.box_count() * panels.count();
  std::vector<Regions> workers(worker_count(context, tasks), boxes);

  const detail::Activator activator(call.epilogue);
  const T* residual = call.epilogue.residual ? call.epilogue.residual->as<T>() : nullptr;
  for_each_task(context, tasks, [&](std::int64_t task, int worker) {
    Regions& regions = workers[worker];
    regions.move_to(task / panels.count());
    const Range columns = panels.columns(task % panels.count());
    const int width = static_cast<int>(columns.size());
    const T* source = static_cast<const T*>(pass.source.data) + columns.begin / pass.rows() * pass.depth();
    T* result = static_cast<T*>(pass.result.data) + columns.begin;
    for (std::int64_t first = 0; first < pass.depth(); first += depth) {
      const Sweep<T> operands{source + first,
                              static_cast<int>(std::min(depth, pass.depth() - first)),
                              panels.weights(columns, first),
                              width,
                              first == 0 ? bias + columns.begin : nullptr,
                              result};
      regions.for_each([&](const Region& region) { sweep(region, operands); });
    }
    if (residual == nullptr && activator.kind == Activation::kNone) return;
    for (const Region::Cell& cell : regions.cells()) {
      apply_epilogue<T>(kernels, result + cell.result, nullptr,
                        residual != nullptr ? residual + cell.result + columns.begin : nullptr, activator, width,
                        result + cell.result);
    }
  });
}

template void direct_conv(const Context&, const InstructionSet&, const Microkernels<float>&, const detail::DenseCall&,
                          const Pass&, const float*);
template void direct_conv(const Context&, const InstructionSet&, const Microkernels<double>&, const detail::DenseCall&,
                          const Pass&, const double*);

}  // namespace tapconv::cpu
