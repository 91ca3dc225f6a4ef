// Batch norm. Each direction first sums over the rows, unless it needs no sums, and then makes one pass that writes.

#include "cuda/norm/columns.cuh"
#include "cuda/norm/norm.h"

namespace tapconv::cuda {
namespace norm {
namespace {

/// Each part's mean, and its sum of squared deviations from that. Deviations are always taken from a value nearby,
/// since a large mean would otherwise cancel their digits: a thread's from its first row, and a block's from its mean.
template <class Chunk>
__global__ __launch_bounds__(Queue::kThreads,
                             Columns::kBlocksPerMultiprocessor) void sum_moments(Columns columns, const void* input,
                                                                                 typename Chunk::Sum* part_sums,
                                                                                 std::int64_t* batches) {
  using Sum = typename Chunk::Sum;
  using Values = typename Chunk::Values;
  ptx::pdl_wait_and_trigger();
  if (batches != nullptr && thread_index() == 0) ++*batches;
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
__global__ void finish_moments(Columns columns, const Sum* part_sums, Sum eps, Running running, Sum* statistics) {
  ptx::pdl_wait_and_trigger();
  const int channel = static_cast<int>(thread_index() / 32);
  if (channel >= columns.channels) return;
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

template <class Chunk>
struct Forward {
  const void *input, *residual;
  void* output;
  AnyArray mean, scale, weight, bias;
  detail::Activator activator;
  /// In inference `scale` is a variance, to which this is added. The statistics are then stored here, if anywhere.
  std::optional<typename Chunk::Sum> eps{};
  typename Chunk::Sum* statistics = nullptr;
};

template <class Chunk>
__global__ __launch_bounds__(Queue::kThreads,
                             Columns::kBlocksPerMultiprocessor) void normalize(Columns columns,
                                                                               Forward<Chunk> forward) {
  ptx::pdl_wait_and_trigger();
  const Column<Chunk> column{columns};
  auto normalizer = normalizer_of<Chunk>(column.chunk, forward.mean, forward.scale, forward.weight, forward.bias);
  if (forward.eps) {
#pragma unroll
    for (auto& scale : normalizer.scale) scale = rsqrt(scale + *forward.eps);
  }
  if (forward.statistics != nullptr && column.active && column.part == 0 && column.y == 0) {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      forward.statistics[column.chunk * Chunk::kSize + i] = normalizer.mean[i];
      forward.statistics[columns.channels + column.chunk * Chunk::kSize + i] = normalizer.scale[i];
    }
  }
  struct Loaded {
    Chunk input, residual;
  };
  column.template for_each<4>(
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

/// The two means are those of `affine_grads`. They are absent unless the statistics were the rows' own.
template <class Chunk>
__global__ __launch_bounds__(Queue::kThreads, Columns::kBlocksPerMultiprocessor) void differentiate(
    Columns columns, Backward<Chunk> backward, AnyArray mean_grad, AnyArray mean_product, void* input_grad,
    void* residual_grad) {
  using Sum = typename Chunk::Sum;
  ptx::pdl_wait_and_trigger();
  const Column<Chunk> column{columns};
  const typename Backward<Chunk>::Reader reader(backward, column.chunk);
  const auto shift = mean_grad.load_singly<Sum, Chunk::kSize>(column.chunk);
  const auto slope = mean_product.load_singly<Sum, Chunk::kSize>(column.chunk);
  column.template for_each<3>([&](std::int64_t row, std::int64_t index) { return reader.load(row, index); },
                              [&](std::int64_t index, const auto& loaded) {
                                auto [normalized, grad] = reader.terms(loaded);
                                if (residual_grad != nullptr) Chunk::store(residual_grad, index, grad);
#pragma unroll
                                for (int i = 0; i < Chunk::kSize; ++i) {
                                  if (mean_grad.data != nullptr) grad[i] -= shift[i] + normalized[i] * slope[i];
                                  grad[i] *= reader.normalizer.scale[i] * reader.normalizer.weight[i];
                                }
                                if (input_grad != nullptr) Chunk::store(input_grad, index, grad);
                              });
}

template <class Chunk, class Sum = typename Chunk::Sum>
void batch_norm(Queue& queue, const detail::BatchNormForward& job) {
  const Columns columns(queue, job.input.shape, Chunk::kSize);
  const auto& [affine, averages, training] = job.norm;
  Running running;
  if (averages && (columns.rows > 0 || !training)) {
    running = {AnyArray(averages->mean), AnyArray(averages->variance),
               static_cast<std::int64_t*>(data_of(averages->batches)), averages->momentum};
  }
  auto* statistics = static_cast<Sum*>(data_of(job.statistics));
  Forward<Chunk> forward{
      job.input.data,   data_of(job.epilogue.residual), job.output.data,       running.mean,
      running.variance, AnyArray(affine.weight),        AnyArray(affine.bias), detail::Activator(job.epilogue)};
  if (training) {
    Sum* part_sums = queue.scratch<Sum>(columns.part_sums() + std::int64_t{2} * columns.channels);
    if (statistics == nullptr) statistics = part_sums + columns.part_sums();
    queue.launch_as(columns.launch(), sum_moments<Chunk>, columns, job.input.data, part_sums, running.batches);
    queue.launch_as(columns.warp_per_channel(), finish_moments<Sum>, columns, part_sums, static_cast<Sum>(affine.eps),
                    running, statistics);
    forward.mean = row_of(statistics, 0, columns.channels);
    forward.scale = row_of(statistics, 1, columns.channels);
  } else {
    forward.eps = static_cast<Sum>(affine.eps);
    forward.statistics = statistics;
  }
  queue.launch_as(columns.launch(), normalize<Chunk>, columns, forward);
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
  const Sum* means = nullptr;
  if (job.training || job.grads.weight || job.grads.bias)
    means = affine_grads<Chunk>(queue, columns, backward, job.grads);
  if (!job.grads.input && !job.grads.residual) return;
  const auto mean = [&](int row) { return job.training ? row_of(means, row, columns.channels) : AnyArray(); };
  queue.launch_as(columns.launch(), differentiate<Chunk>, columns, backward, mean(0), mean(1), data_of(job.grads.input),
                  data_of(job.grads.residual));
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
    foldings[count++] = {AnyArray(norm.running->mean),
                         AnyArray(norm.running->variance),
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
