// Batch norm. Each direction first sums over the rows, unless it needs no sums, and then makes one pass that writes.

#include "cuda/norm/columns.cuh"
#include "cuda/norm/norm.h"

namespace tapconv::cuda {
namespace norm {
namespace {

/// Each part's mean, and its sum of squared deviations from that. Deviations are always taken from a value nearby,
/// since a large mean would otherwise cancel their digits: a thread's from its first row, and a block's from its mean.
template <class Chunk>
__device__ void sum_moments(const Columns& columns, const void* input, typename Chunk::Sum* part_sums) {
  using Sum = typename Chunk::Sum;
  using Values = typename Chunk::Values;
  const Column<Chunk> column{columns};
  Values first{}, sums{}, squares{};
  int count = 0;
  column.template for_each<8>([&](std::int64_t /*row*/, std::int64_t index) { return Chunk::load(input, index); },
                              [&](std::int64_t /*index*/, const Chunk& chunk) {
                                const Values values = chunk.widened();
                                if (count++ == 0) first = values;
#pragma unroll
                                for (int i = 0; i < Chunk::kSize; ++i) {
                                  sums[i] += values[i] - first[i];
                                  squares[i] += (values[i] - first[i]) * (values[i] - first[i]);
                                }
                              });

  const Sum share = Sum{1} / max(columns.rows_in(column.part), 1);
  Values mean;
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) mean[i] = first[i] * (count * share) + sums[i] * share;
  mean = column.sum_down(mean);
#pragma unroll
  for (int i = 0; i < Chunk::kSize; ++i) {
    const Sum offset = first[i] - mean[i];
    squares[i] += offset * (2 * sums[i] + count * offset);
  }
  column.store_part(part_sums, 0, mean);
  column.store_part(part_sums, 1, column.sum_down(squares));
}

struct Running {
  AnyArray mean, variance;
  std::int64_t* batches = nullptr;
  std::optional<double> momentum;
};

template <class Sum>
__device__ void finish_moments(const Columns& columns, int channel, const Sum* part_sums, Sum eps,
                               const Running& running, Sum* statistics) {
  const Sum* means = part_sums + std::int64_t{channel} * columns.parts;
  const Sum* squares = means + std::int64_t{columns.channels} * columns.parts;
  const Sum rows = max(columns.rows, std::int64_t{1});
  const Sum mean =
      means[0] + sum_parts(columns, [&](int part) { return (means[part] - means[0]) * columns.rows_in(part); }) / rows;
  const Sum spread = sum_parts(columns, [&](int part) {
    return squares[part] + (means[part] - mean) * (means[part] - mean) * columns.rows_in(part);
  });
  if (threadIdx.x % 32 != 0) return;
  statistics[channel] = mean;
  statistics[columns.channels + channel] = rsqrt(spread / rows + eps);
  if (running.mean.data == nullptr) return;
  const Sum share = running.momentum ? static_cast<Sum>(*running.momentum) : Sum{1} / *running.batches;
  const auto update = [&](const AnyArray& average, Sum value) {
    average.store(channel, std::array{(1 - share) * average.load<Sum, 1>(channel)[0] + share * value});
  };
  update(running.mean, mean);
  update(running.variance, spread / (rows - 1));
}

template <class Chunk, class Sum = typename Chunk::Sum>
__device__ Normalizer<Chunk> normalizer_of(int chunk, const AnyArray& mean, const AnyArray& scale,
                                           const AnyArray& weight, const AnyArray& bias) {
  return {mean.load_singly<Sum, Chunk::kSize>(chunk), scale.load_singly<Sum, Chunk::kSize>(chunk),
          weight.load_singly<Sum, Chunk::kSize>(chunk, 1), bias.load_singly<Sum, Chunk::kSize>(chunk)};
}

/// Row 0 or 1 of [2, channels].
template <class Sum>
AnyArray row_of(const Sum* pair, int row, int channels) {
  const DType dtype = std::is_same_v<Sum, double> ? DType::kFloat64 : DType::kFloat32;
  return AnyArray(View{const_cast<Sum*>(pair) + std::int64_t{row} * channels, dtype, {}, {}});
}

template <class Chunk, class Sum = typename Chunk::Sum>
struct Forward {
  const void *input, *residual;
  void* output;
  Running running;
  AnyArray mean, scale, weight, bias;  ///< In inference `scale` is a variance.
  detail::Activator activator;
  Sum eps;
  Sum* statistics;           ///< In inference they may not be wanted.
  Sum* part_sums = nullptr;  ///< Only in training.

  __device__ void sum(const Columns& columns) const {
    if (running.batches != nullptr && thread_index() == 0) ++*running.batches;
    sum_moments<Chunk>(columns, input, part_sums);
  }
  __device__ void finish(const Columns& columns, int channel) const {
    finish_moments(columns, channel, part_sums, eps, running, statistics);
  }
  __device__ void write(const Columns& columns) const { normalize(columns, *this); }
};

template <class Chunk>
__device__ void normalize(const Columns& columns, const Forward<Chunk>& forward) {
  const Column<Chunk> column{columns};
  auto normalizer = normalizer_of<Chunk>(column.chunk, forward.mean, forward.scale, forward.weight, forward.bias);
  const bool infers = forward.part_sums == nullptr;
  if (infers) {
#pragma unroll
    for (auto& scale : normalizer.scale) scale = rsqrt(scale + forward.eps);
  }
  if (infers && forward.statistics != nullptr && column.active && column.part == 0 && column.y == 0) {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      forward.statistics[column.chunk * Chunk::kSize + i] = normalizer.mean[i];
      forward.statistics[columns.channels + column.chunk * Chunk::kSize + i] = normalizer.scale[i];
    }
  }
  struct Loaded {
    Chunk input, residual;
  };
  column.template for_each<4, true>(
      [&](std::int64_t /*row*/, std::int64_t index) {
        return Loaded{Chunk::load(forward.input, index),
                      forward.residual != nullptr ? Chunk::load(forward.residual, index) : Chunk{}};
      },
      [&](std::int64_t index, const Loaded& loaded) {
        auto values = normalizer.affine(normalizer.normalized(loaded.input.widened()));
        if (forward.residual != nullptr) add(values, loaded.residual.widened());
        Chunk::store(forward.output, index, activated(forward.activator, values));
      });
}

template <class Chunk>
struct Backward {
  const void *input, *output_grad;
  const void* other;  ///< The output if `has_output`, and else any residual.
  bool has_output;
  AnyArray mean, scale, weight, bias;
  detail::Activator activator;

  struct Loaded {
    Chunk input, output_grad, other;
  };

  struct Reader {
    const Backward& from;
    Normalizer<Chunk> normalizer;

    __device__ Reader(const Backward& from, int chunk)
        : from(from), normalizer(normalizer_of<Chunk>(chunk, from.mean, from.scale, from.weight, from.bias)) {}

    __device__ Loaded load(std::int64_t /*row*/, std::int64_t index) const {
      return {Chunk::load(from.input, index), Chunk::load(from.output_grad, index),
              from.other != nullptr ? Chunk::load(from.other, index) : Chunk{}};
    }

    __device__ Terms<Chunk> terms(const Loaded& loaded) const {
      const auto normalized = normalizer.normalized(loaded.input.widened());
      auto arguments = loaded.other.widened();
      if (!from.has_output) add(arguments, normalizer.affine(normalized));
      return {normalized, chained(from.activator, loaded.output_grad.widened(), arguments)};
    }
  };
};

template <class Chunk, class Sum = typename Chunk::Sum>
struct Gradients : AffineGrads<Chunk, Backward<Chunk>> {
  bool training;  ///< Whether the statistics were the rows' own, and so have a part in the input's gradient.
  void *input_grad, *residual_grad;

  __device__ void write(const Columns& columns) const {
    const Column<Chunk> column{columns};
    const typename Backward<Chunk>::Reader reader(this->backward, column.chunk);
    typename Chunk::Values shift{}, slope{};
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      if (training) shift[i] = this->means[column.chunk * Chunk::kSize + i];
      if (training) slope[i] = this->means[columns.channels + column.chunk * Chunk::kSize + i];
    }
    const auto load = [&](std::int64_t row, std::int64_t index) { return reader.load(row, index); };
    column.template for_each<2, true>(load, [&](std::int64_t index, const auto& loaded) {
      auto [normalized, grad] = reader.terms(loaded);
      if (residual_grad != nullptr) Chunk::store(residual_grad, index, grad);
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) {
        if (training) grad[i] -= shift[i] + normalized[i] * slope[i];
        grad[i] *= reader.normalizer.scale[i] * reader.normalizer.weight[i];
      }
      if (input_grad != nullptr) Chunk::store(input_grad, index, grad);
    });
  }
};

template <class Chunk, class Sum = typename Chunk::Sum>
void batch_norm(Queue& queue, const detail::BatchNormForward& job) {
  const Columns columns(queue, job.input.shape, Chunk::kSize);
  const auto& [affine, averages, training] = job.norm;
  Running running;
  if (averages && (columns.rows > 0 || !training)) {
    running = {AnyArray(averages->mean), AnyArray(averages->variance),
               static_cast<std::int64_t*>(data_of(averages->batches)), averages->momentum};
  }
  Forward<Chunk> forward{.input = job.input.data,
                         .residual = data_of(job.epilogue.residual),
                         .output = job.output.data,
                         .running = running,
                         .mean = running.mean,
                         .scale = running.variance,
                         .weight = AnyArray(affine.weight),
                         .bias = AnyArray(affine.bias),
                         .activator = detail::Activator(job.epilogue),
                         .eps = static_cast<Sum>(affine.eps),
                         .statistics = static_cast<Sum*>(data_of(job.statistics))};
  if (training) {
    forward.part_sums = queue.scratch<Sum>(columns.part_sums() + std::int64_t{2} * columns.channels);
    if (forward.statistics == nullptr) forward.statistics = forward.part_sums + columns.part_sums();
    forward.mean = row_of(forward.statistics, 0, columns.channels);
    forward.scale = row_of(forward.statistics, 1, columns.channels);
  }
  launch_phases(queue, columns, forward, training ? kSum : kWrite, kWrite);
}

template <class Chunk, class Sum = typename Chunk::Sum>
void batch_norm_grads(Queue& queue, const detail::BatchNormBackward& job) {
  const Columns columns(queue, job.input.shape, Chunk::kSize);
  const bool activates = job.epilogue.activation != Activation::kNone;
  const Backward<Chunk> backward{job.input.data,
                                 job.output_grad.data,
                                 activates ? data_of(job.output ? job.output : job.epilogue.residual) : nullptr,
                                 job.output.has_value(),
                                 row_of(job.statistics.as<Sum>(), 0, columns.channels),
                                 row_of(job.statistics.as<Sum>(), 1, columns.channels),
                                 AnyArray(job.affine.weight),
                                 AnyArray(job.affine.bias),
                                 detail::Activator(job.epilogue)};
  const NormGrads& grads = job.grads;
  const Gradients<Chunk> work{
      {queue, columns, backward, grads}, job.training, data_of(grads.input), data_of(grads.residual)};
  launch_phases(queue, columns, work, job.training || grads.weight || grads.bias ? kSum : kWrite,
                grads.input || grads.residual ? kWrite : kFinish);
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
