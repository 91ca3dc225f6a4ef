// Batch norm. Each direction first sums over the rows, unless it needs no sums, and then makes one pass that writes.

#include "cuda/norm/columns.cuh"
#include "cuda/norm/norm.h"

namespace tapconv::cuda {
namespace norm {
namespace {

/// The arrays of a `Normalizer`, in its order.
struct ChannelArrays {
  static constexpr int kCount = 4, kWeight = 2;
  std::array<AnyArray, kCount> arrays;

  /// Each is a wait for memory, so different warps load them.
  template <class Chunk, class Sum = typename Chunk::Sum>
  __device__ Normalizer<Chunk> load(const Column<Chunk>& column) const {
    __shared__ Sum table[kCount][Columns::kTileChannels];
    const int array = threadIdx.x / Columns::kTileChannels;
    const int place = threadIdx.x % Columns::kTileChannels;
    const int channel = min(column.first_chunk * Chunk::kSize + place, column.all.channels - 1);
    if (array < kCount) table[array][place] = arrays[array].load<Sum, 1>(channel, array == kWeight ? 1 : 0)[0];
    __syncthreads();
    const auto own = [&](int which) {
      typename Chunk::Values values;
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) values[i] = table[which][column.x * Chunk::kSize + i];
      return values;
    };
    return {own(0), own(1), own(2), own(3)};
  }
};

/// Row 0 or 1 of [2, channels], if there is such an array.
AnyArray row_of(std::optional<View> pair, int row) {
  if (pair) pair->data = pair->as<std::byte>() + row * pair->bytes() / 2;
  return AnyArray(pair);
}

/// A part's mean, and its sum of squared deviations from that. Deviations are always taken from a value nearby, since a
/// large mean would otherwise cancel their digits: a thread's from its first row, and a block's from its mean.
template <class Chunk>
__device__ typename Column<Chunk>::Pair sum_moments(const Column<Chunk>& column, const void* input) {
  using Sum = typename Chunk::Sum;
  using Values = typename Chunk::Values;
  Values first{}, sums{}, squares{};
  column.template for_each<8>([&](const Place& place) { return Chunk::load(input, place.index); },
                              [&](const Place& place, const Chunk& chunk) {
                                column.keep(place, 0, chunk);
                                const Values values = chunk.widened();
                                if (place.turn == 0) first = values;
#pragma unroll
                                for (int i = 0; i < Chunk::kSize; ++i) {
                                  sums[i] += values[i] - first[i];
                                  squares[i] += (values[i] - first[i]) * (values[i] - first[i]);
                                }
                              });

  const Sum share = Sum{1} / max(column.rows_in(column.part), 1);
  Values mean;
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) mean[i] = first[i] * (column.turns * share) + sums[i] * share;
  mean = column.sum_down(mean);
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    const Sum offset = first[i] - mean[i];
    squares[i] += offset * (2 * sums[i] + column.turns * offset);
  }
  return {mean, column.sum_down(squares)};
}

template <class Chunk, class Sum = typename Chunk::Sum>
struct Forward {
  using Column = norm::Column<Chunk>;
  using Pair = typename Column::Pair;

  const void *input, *residual;
  void* output;
  ChannelArrays operands;  ///< With the running mean and variance in place of the statistics.
  std::int64_t* batches;
  std::optional<double> momentum;
  detail::Activator activator;
  Sum eps;
  std::array<AnyArray, 2> statistics;
  Sum* part_sums;      ///< Only in training.
  const Sum* moments;  ///< Any that the convolution has left, as in `Moments`.
  int moment_parts;

  __device__ Normalizer<Chunk> open(const Column& column) const { return operands.load(column); }

  __device__ void sum(const Column& column, const Normalizer<Chunk>& /*given*/) const {
    if (batches != nullptr && blockIdx.x == 0 && threadIdx.x == 0) ++*batches;
    const Columns& all = column.all;
    column.store_part(part_sums, moments == nullptr ? sum_moments(column, input)
                                                    : column.sum_pairs(moments, column.part * all.down, all.round(),
                                                                       moment_parts, kAsTheyAre));
  }

  __device__ void finish(const Column& column, Normalizer<Chunk> normalizer) const {
    if (part_sums != nullptr) {
      const auto [mean, variance] = mean_and_variance(column);
      if (column.leads()) update(column, normalizer, mean, variance);
      normalizer.mean = mean;
      normalizer.scale = variance;
    }
#pragma unroll
    for (Sum& scale : normalizer.scale) scale = rsqrt(scale + eps);
    if (column.leads()) {
      statistics[0].store_singly(column.chunk, normalizer.mean);
      statistics[1].store_singly(column.chunk, normalizer.scale);
    }
    column.template for_each<4, true>(
        [&](const Place& place) {
          return std::array{column.load_again(place, 0, input),
                            residual != nullptr ? Chunk::load(residual, place.index) : Chunk{}};
        },
        [&](const Place& place, const std::array<Chunk, 2>& loaded) {
          auto values = normalizer.affine(normalizer.normalized(loaded[0].widened()));
          if (residual != nullptr) add(values, loaded[1].widened());
          Chunk::store(output, place.index, activated(activator, values));
        });
  }

 private:
  /// The parts' moments are moved to the first one's mean. A convolution's are all about zero.
  __device__ Pair mean_and_variance(const Column& column) const {
    const auto centre = moments == nullptr ? column.load_pair(part_sums, 0)[0] : typename Chunk::Values{};
    auto [mean, variance] = column.sum_parts(part_sums, [&](int part, Pair pair) {
      if (moments != nullptr) return pair;
      const Sum rows = column.rows_in(part);
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        const Sum offset = pair[0][i] - centre[i];
        pair[0][i] = offset * rows;
        pair[1][i] += offset * offset * rows;
      }
      return pair;
    });
    const Sum share = Sum{1} / max(column.all.rows, 1);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      const Sum offset = mean[i] * share;
      const Sum spread = variance[i] * share - offset * offset;
      mean[i] = centre[i] + offset;
      variance[i] = spread < 0 ? 0 : spread;
    }
    return {mean, variance};
  }

  template <class Values>
  __device__ void update(const Column& column, Normalizer<Chunk> running, const Values& mean,
                         const Values& variance) const {
    if (operands.arrays[0].data == nullptr) return;
    const Sum share = momentum ? static_cast<Sum>(*momentum) : Sum{1} / *batches;
    const Sum unbiased = static_cast<Sum>(column.all.rows) / (column.all.rows - 1);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      running.mean[i] = (1 - share) * running.mean[i] + share * mean[i];
      running.scale[i] = (1 - share) * running.scale[i] + share * unbiased * variance[i];
    }
    operands.arrays[0].store_singly(column.chunk, running.mean);
    operands.arrays[1].store_singly(column.chunk, running.scale);
  }
};

template <class Chunk, class Sum = typename Chunk::Sum>
struct Backward {
  using Column = norm::Column<Chunk>;

  const void *input, *output_grad;
  const void* other;  ///< The output if `has_output`, and else any residual.
  void *input_grad, *residual_grad;
  ChannelArrays operands;
  detail::Activator activator;
  AffineGrads<Chunk> affine;
  bool has_output;
  bool training;  ///< Whether the statistics were the rows' own, and so have a part in the input's gradient.
  bool sums;
  /// Whether the first phase writes the residual's gradient, which the second then reads in place of two arrays.
  /// Only a ReLU's loses nothing by being rounded.
  bool residual_first;

  struct Loaded {
    Chunk input, output_grad, other;
  };

  struct Reader {
    const Backward& from;
    Normalizer<Chunk> normalizer;

    __device__ Loaded load(int /*row*/, std::int64_t index) const {
      return {Chunk::load(from.input, index), Chunk::load(from.output_grad, index),
              from.other != nullptr ? Chunk::load(from.other, index) : Chunk{}};
    }

    __device__ Terms<Chunk> terms(const Loaded& loaded, bool is_chained = false) const {
      const auto normalized = normalizer.normalized(loaded.input.widened());
      if (is_chained) return {normalized, loaded.output_grad.widened()};
      auto arguments = loaded.other.widened();
      if (!from.has_output) add(arguments, normalizer.affine(normalized));
      return {normalized, chained(from.activator, loaded.output_grad.widened(), arguments)};
    }
  };

  __device__ Reader open(const Column& column) const { return {*this, operands.load(column)}; }

  __device__ void sum(const Column& column, const Reader& reader) const {
    affine.sum(column, reader, [&](const Place& place, const Loaded& loaded, const Terms<Chunk>& terms) {
      column.keep(place, 0, loaded.input);
      if (!residual_first) return column.keep(place, 1, loaded.output_grad);
      column.keep(place, 1, Chunk::rounded(terms.grad));
      Chunk::store(residual_grad, place.index, terms.grad);
    });
  }

  __device__ void finish(const Column& column, const Reader& reader) const {
    auto [shift, slope] = sums ? affine.finish(column) : typename Column::Pair{};
    void* const second_result = residual_first ? nullptr : residual_grad;
    if (input_grad == nullptr && second_result == nullptr) return;
    const Sum share = Sum{1} / max(column.all.rows, 1);
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) shift[i] *= share, slope[i] *= share;
    const auto load = [&](const Place& place) {
      return Loaded{column.load_again(place, 0, input),
                    column.load_again(place, 1, residual_first ? residual_grad : output_grad),
                    other != nullptr && !residual_first ? Chunk::load(other, place.index) : Chunk{}};
    };
    column.template for_each<2, true>(load, [&](const Place& place, const Loaded& loaded) {
      auto [normalized, grad] = reader.terms(loaded, residual_first);
      if (second_result != nullptr) Chunk::store(second_result, place.index, grad);
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        if (training) grad[i] -= shift[i] + normalized[i] * slope[i];
        grad[i] *= reader.normalizer.scale[i] * reader.normalizer.weight[i];
      }
      if (input_grad != nullptr) Chunk::store(input_grad, place.index, grad);
    });
  }
};

template <class Chunk, class Sum = typename Chunk::Sum>
void batch_norm(Queue& queue, const detail::BatchNormForward& job) {
  const Columns columns(queue, job.input.shape, Chunk::kSize);
  const auto& [affine, averages, training] = job.norm;
  const RunningStatistics running =
      columns.rows > 0 || !training ? averages.value_or(RunningStatistics{}) : RunningStatistics{};
  const detail::Moments& moments = job.moments;
  const Forward<Chunk> forward{
      .input = job.input.data,
      .residual = data_of(job.epilogue.residual),
      .output = job.output.data,
      .operands = {AnyArray(running.mean), AnyArray(running.variance), AnyArray(affine.weight), AnyArray(affine.bias)},
      .batches = static_cast<std::int64_t*>(data_of(running.batches)),
      .momentum = running.momentum,
      .activator = detail::Activator(job.epilogue),
      .eps = static_cast<Sum>(affine.eps),
      .statistics = {row_of(job.statistics, 0), row_of(job.statistics, 1)},
      .part_sums = training ? queue.scratch<Sum>(columns.part_sums()) : nullptr,
      .moments = static_cast<const Sum*>(moments.sums.get()),
      .moment_parts = moments.parts};
  launch_phases(queue, columns, forward, training, moments.sums ? 0 : sizeof(Chunk));
}

template <class Chunk>
void batch_norm_grads(Queue& queue, const detail::BatchNormBackward& job) {
  const Columns columns(queue, job.input.shape, Chunk::kSize);
  const bool activates = job.epilogue.activation != Activation::kNone;
  const NormGrads& grads = job.grads;
  const bool sums = job.training || grads.weight || grads.bias;
  const Backward<Chunk> backward{
      .input = job.input.data,
      .output_grad = job.output_grad.data,
      .other = activates ? data_of(job.output ? job.output : job.epilogue.residual) : nullptr,
      .input_grad = data_of(grads.input),
      .residual_grad = data_of(grads.residual),
      .operands = {row_of(job.statistics, 0), row_of(job.statistics, 1), AnyArray(job.affine.weight),
                   AnyArray(job.affine.bias)},
      .activator = detail::Activator(job.epilogue),
      .affine = {queue, columns, grads},
      .has_output = job.output.has_value(),
      .training = job.training,
      .sums = sums,
      .residual_first = sums && grads.residual && job.epilogue.activation == Activation::kRelu};
  launch_phases(queue, columns, backward, sums, 2 * sizeof(Chunk));
}

struct Folding {
  AnyArray mean, variance, weight, bias, input_bias;
  void* result;
  double eps;
  int channels;
};

/// As many as a kernel's arguments can hold.
using Foldings = std::array<Folding, 4096 / sizeof(Folding)>;

template <class Sum>
__global__ void fold_norms(const __grid_constant__ Foldings foldings) {
  const Folding& folding = foldings[blockIdx.x];
  for (int channel = static_cast<int>(threadIdx.x); channel < folding.channels; channel += Queue::kThreads) {
    const auto at = [&](const AnyArray& array, Sum absent = 0) { return array.load<Sum, 1>(channel, absent)[0]; };
    Sum* pair = static_cast<Sum*>(folding.result) + 2 * channel;
    const Sum factor = at(folding.weight, 1) / sqrt(at(folding.variance) + static_cast<Sum>(folding.eps));
    pair[1] = (at(folding.input_bias) - at(folding.mean)) * factor + at(folding.bias);
    pair[0] = factor;
  }
}

}  // namespace
}  // namespace norm

using norm::AnyArray;

void run_batch_norm(const Context& context, Device device, const detail::BatchNormForward& job) {
  Queue queue(context, device, true);
  norm::with_chunk(job.input, {AnyArray(job.output), AnyArray(job.epilogue.residual)},
                   [&]<class Chunk>(Chunk) { norm::batch_norm<Chunk>(queue, job); });
}

void run_fold_batch_norms(const Context& context, Device device, const detail::FoldBatchNorms& job) {
  const Queue queue(context, device);
  const auto kernel = job.norms[0].result.dtype == DType::kFloat64 ? norm::fold_norms<double> : norm::fold_norms<float>;
  norm::Foldings foldings{};
  int count = 0;
  for (const auto& [norm, input_bias, result] : job.norms) {
    const RunningStatistics running = norm.running.value_or(RunningStatistics{});  // Validation has required them.
    foldings[count++] = {AnyArray(running.mean),
                         AnyArray(running.variance),
                         AnyArray(norm.affine.weight),
                         AnyArray(norm.affine.bias),
                         AnyArray(input_bias),
                         result.data,
                         norm.affine.eps,
                         static_cast<int>(result.shape[0])};
    if (count == std::ssize(foldings)) queue.launch_as({std::exchange(count, 0), Queue::kThreads}, kernel, foldings);
  }
  queue.launch_as({count, Queue::kThreads}, kernel, foldings);
}

void run_batch_norm_grads(const Context& context, Device device, const detail::BatchNormBackward& job) {
  Queue queue(context, device, true);
  norm::with_chunk(job.input,
                   {AnyArray(job.output_grad), AnyArray(job.epilogue.residual), AnyArray(job.output),
                    AnyArray(job.grads.input), AnyArray(job.grads.residual)},
                   [&]<class Chunk>(Chunk) { norm::batch_norm_grads<Chunk>(queue, job); });
}

}  // namespace tapconv::cuda
