// The norms go through the features a row at a time, and keep sums over rows in double precision.

#include "cpu/sparse/norm.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cpu/simd/epilogue.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/matrix.h"

namespace tapconv::cpu {
namespace {

using detail::Activator;

/// A thread's way to read and write whole rows of any of the call's arrays, as `T`.
template <class T>
class RowBuffer {
 public:
  explicit RowBuffer(std::int64_t channels) : values_(channels) {}

  T* data() { return values_.data(); }
  const T* read(const View& view, std::int64_t row) { return matrix(view).read(row, all(), data()); }
  const T* read(const std::optional<View>& view, std::int64_t row) { return view ? read(*view, row) : nullptr; }
  void store(const std::optional<View>& view, std::int64_t row = 0) {
    if (view) matrix(*view).store(row, all(), data());
  }

  /// A value for each channel: those of `view`, or else `otherwise`.
  static std::vector<T> loaded(const std::optional<View>& view, std::int64_t channels, T otherwise = 0) {
    RowBuffer buffer(channels);
    std::ranges::fill(buffer.values_, otherwise);
    if (view) buffer.matrix(*view).load(0, buffer.all(), buffer.data());
    return buffer.values_;
  }

 private:
  [[nodiscard]] Matrix<T> matrix(const View& view) const { return {view, *simd_}; }
  [[nodiscard]] Range all() const { return {0, std::ssize(values_)}; }

  const InstructionSet* simd_ = &instruction_set();
  std::vector<T> values_;
};

/// The number of rows in a task. It does not depend on the number of threads, and so neither do sums.
std::int64_t task_rows(const Shape& shape) {
  constexpr std::int64_t kMinValues = 1 << 15;
  constexpr std::int64_t kMaxTasks = 64;
  return std::max(ceil_div(kMinValues, shape[1]), ceil_div(shape[0], kMaxTasks));
}

using Sums = std::array<std::vector<double>, 2>;

/// Two sums for each channel. `add(rows, sums)` adds the terms of some rows.
template <class Add>
Sums sum_rows(const Context& context, const Shape& shape, const Add& add) {
  const std::int64_t length = task_rows(shape);
  Sums totals{std::vector<double>(shape[1]), std::vector<double>(shape[1])};
  std::vector<Sums> parts(ceil_div(shape[0], length), totals);
  for_each_piece(context, shape[0], length, [&](Range rows) { add(rows, parts[rows.begin / length]); });
  for (const Sums& part : parts) {
    for (int i = 0; i < 2; ++i) std::ranges::transform(totals[i], part[i], totals[i].begin(), std::plus{});
  }
  return totals;
}

/// The mean and the variance of each channel. The second pass centres the values, or a large mean would cancel the
/// variance's digits.
template <class T>
Sums moments(const Context& context, const View& input) {
  const std::int64_t channels = input.shape[1];
  const auto count = static_cast<double>(std::max<std::int64_t>(input.shape[0], 1));
  Sums result{std::vector<double>(channels), std::vector<double>(channels)};
  std::vector<double>& mean = result[0];
  for (int pass = 0; pass < 2; ++pass) {
    const Sums sums = sum_rows(context, input.shape, [&](Range rows, Sums& part) {
      RowBuffer<T> buffer(channels);
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const T* x = buffer.read(input, row);
        for (std::int64_t c = 0; c < channels; ++c) {
          const double centred = x[c] - mean[c];
          part[0][c] += centred;
          part[1][c] += centred * centred;
        }
      }
    });
    for (std::int64_t c = 0; c < channels; ++c) {
      mean[c] += sums[0][c] / count;
      result[1][c] = sums[1][c] / count;
    }
  }
  return result;
}

template <class T>
void update_running(const RunningStatistics& running, const Sums& moments, double rows) {
  const std::int64_t batches = running.batches ? ++*running.batches->as<std::int64_t>() : 1;
  const double share = running.momentum.value_or(1.0 / static_cast<double>(batches));
  RowBuffer<T> buffer(std::ssize(moments[0]));
  const auto update = [&](const View& average, const std::vector<double>& values, double factor) {
    const T* old = buffer.read(average, 0);
    for (std::size_t c = 0; c < values.size(); ++c) {
      buffer.data()[c] = static_cast<T>((1 - share) * old[c] + share * factor * values[c]);
    }
    buffer.store(average);
  };
  update(running.mean, moments[0], 1);
  update(running.variance, moments[1], rows / (rows - 1));
}

/// The parameters and the statistics. These vary along the channels for a batch norm, and else along the rows.
template <class T, bool kBatch>
struct Normalizer {
  std::int64_t channels;
  std::vector<T> weight, bias;
  const T *mean, *scale;

  Normalizer(const Shape& shape, const Affine& affine, const T* statistics)
      : channels(shape[1]),
        weight(RowBuffer<T>::loaded(affine.weight, channels, 1)),
        bias(RowBuffer<T>::loaded(affine.bias, channels)),
        mean(statistics),
        scale(statistics + shape[kBatch ? 1 : 0]) {}

  /// `normalized` is the row before the weight and the bias, and `weighted` between them. They may be the same array.
  void apply(std::int64_t row, const T* x, T* normalized, T* weighted) const {
    for (std::int64_t c = 0; c < channels; ++c)
      normalized[c] = (x[c] - mean[kBatch ? c : row]) * scale[kBatch ? c : row];
    for (std::int64_t c = 0; c < channels; ++c) weighted[c] = normalized[c] * weight[c];
  }
};

/// `prepare(row, values)` comes before each row is normalised.
template <class T, bool kBatch, class Prepare>
void normalize(const Context& context, const Microkernels<T>& kernels, const Normalizer<T, kBatch>& normalizer,
               const View& input, const View& output, const Epilogue& epilogue, const Prepare& prepare) {
  const int channels = static_cast<int>(input.shape[1]);
  const Activator activator(epilogue);
  const std::optional<View> result = output;
  for_each_piece(context, input.shape[0], task_rows(input.shape), [&](Range rows) {
    RowBuffer<T> y(channels);
    RowBuffer<T> residual(channels);
    for (std::int64_t row = rows.begin; row < rows.end; ++row) {
      const T* x = y.read(input, row);
      prepare(row, x);
      normalizer.apply(row, x, y.data(), y.data());
      apply_epilogue(kernels, y.data(), normalizer.bias.data(), residual.read(epilogue.residual, row), activator,
                     channels, y.data());
      y.store(result, row);
    }
  });
}

/// Calls `body(row, normalized, grad)` for some rows, where `grad` is the gradient of the activation's argument.
template <class T, bool kBatch, class Body>
void for_each_grad(const detail::NormBackward& job, const Normalizer<T, kBatch>& normalizer, Range rows,
                   const Body& body) {
  const std::int64_t channels = normalizer.channels;
  const Activator activator(job.epilogue);
  RowBuffer<T> normalized(channels);
  RowBuffer<T> grad(channels);
  RowBuffer<T> other(channels);
  std::vector<T> z(channels);
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    normalizer.apply(row, normalized.read(job.input, row), normalized.data(), z.data());
    std::copy_n(other.read(job.output_grad, row), channels, grad.data());
    activator.visit_derivative([&](auto chain) {
      const T* arguments = other.read(job.output, row);
      if (arguments == nullptr) {
        std::ranges::transform(z, normalizer.bias, z.begin(), std::plus{});
        const T* residual = other.read(job.epilogue.residual, row);
        if (residual != nullptr) std::transform(z.begin(), z.end(), residual, z.begin(), std::plus{});
        arguments = z.data();
      }
      std::transform(grad.data(), grad.data() + channels, arguments, grad.data(), chain);
    });
    body(row, normalized.data(), grad);
  }
}

/// Stores the gradients of the bias and the weight, and returns them.
template <class T, bool kBatch>
Sums affine_grads(const Context& context, const detail::NormBackward& job, const Normalizer<T, kBatch>& normalizer) {
  Sums sums = sum_rows(context, job.input.shape, [&](Range rows, Sums& part) {
    for_each_grad(job, normalizer, rows, [&](std::int64_t /*row*/, const T* normalized, RowBuffer<T>& grad) {
      for (std::int64_t c = 0; c < normalizer.channels; ++c) {
        part[0][c] += grad.data()[c];
        part[1][c] += grad.data()[c] * normalized[c];
      }
    });
  });
  RowBuffer<T> buffer(normalizer.channels);
  for (int i = 0; i < 2; ++i) {
    std::ranges::transform(sums[i], buffer.data(), [](double sum) { return static_cast<T>(sum); });
    buffer.store(i == 0 ? job.grads.bias : job.grads.weight);
  }
  return sums;
}

/// The mean of `term(c)` over a row. Eight separate sums let the additions overlap.
template <class Term>
double row_mean(std::int64_t channels, const Term& term) {
  std::array<double, 8> sums{};
  std::int64_t c = 0;
  for (; c + 8 <= channels; c += 8) {
    for (int i = 0; i < 8; ++i) sums[i] += term(c + i);
  }
  for (; c < channels; ++c) sums[0] += term(c);
  for (int i = 1; i < 8; ++i) sums[0] += sums[i];
  return sums[0] / static_cast<double>(channels);
}

template <class T>
void fold(const NormToFold& job) {
  const auto& [affine, running, training] = job.norm;
  if (!running) return;
  const std::int64_t channels = job.result.shape[0];
  const auto load = [&](const std::optional<View>& view, T absent = 0) {
    return RowBuffer<T>::loaded(view, channels, absent);
  };
  const std::vector<T> weight = load(affine.weight, 1), bias = load(affine.bias), input_bias = load(job.input_bias);
  const std::vector<T> mean = load(running->mean), variance = load(running->variance);
  T* result = job.result.as<T>();
  for (std::int64_t c = 0; c < channels; ++c) {
    result[2 * c] = weight[c] / std::sqrt(variance[c] + static_cast<T>(affine.eps));
    result[2 * c + 1] = (input_bias[c] - mean[c]) * result[2 * c] + bias[c];
  }
}

}  // namespace

void run_fold_batch_norms(const Context& /*context*/, Device /*device*/, const detail::FoldBatchNorms& job) {
  for (const NormToFold& norm : job.norms)
    norm.result.dtype == DType::kFloat64 ? fold<double>(norm) : fold<float>(norm);
}

void run_batch_norm(const Context& context, Device /*device*/, const detail::BatchNormForward& job) {
  with_microkernels(instruction_set(), job.input.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    const std::int64_t rows = job.input.shape[0];
    const std::int64_t channels = job.input.shape[1];
    Sums found;
    if (job.norm.training) found = moments<T>(context, job.input);
    if (const auto& running = job.norm.running; running && !job.norm.training) {
      for (int i = 0; i < 2; ++i) {
        const std::vector<T> values = RowBuffer<T>::loaded(i == 0 ? running->mean : running->variance, channels);
        found[i].assign(values.begin(), values.end());
      }
    } else if (running && rows > 0) {
      update_running<T>(*running, found, static_cast<double>(rows));
    }
    std::vector<T> scratch(2 * channels);
    T* statistics = job.statistics ? job.statistics->as<T>() : scratch.data();
    for (std::int64_t c = 0; c < channels; ++c) {
      statistics[c] = static_cast<T>(found[0][c]);
      statistics[channels + c] = static_cast<T>(1 / std::sqrt(found[1][c] + job.norm.affine.eps));
    }
    normalize(context, kernels, Normalizer<T, true>(job.input.shape, job.norm.affine, statistics), job.input,
              job.output, job.epilogue, [](std::int64_t /*row*/, const T* /*x*/) {});
  });
}

void run_layer_norm(const Context& context, Device /*device*/, const detail::LayerNormForward& job) {
  with_microkernels(instruction_set(), job.input.dtype, [&]<class T>(const Microkernels<T>& kernels) {
    const std::int64_t rows = job.input.shape[0];
    const std::int64_t channels = job.input.shape[1];
    const Storage<T> scratch(context, job.statistics ? 0 : 2 * rows);
    T* statistics = job.statistics ? job.statistics->as<T>() : scratch.data();
    normalize(context, kernels, Normalizer<T, false>(job.input.shape, job.affine, statistics), job.input, job.output,
              job.epilogue, [&](std::int64_t row, const T* x) {
                const double mean = row_mean(channels, [&](std::int64_t c) { return x[c]; });
                const double variance =
                    row_mean(channels, [&](std::int64_t c) { return (x[c] - mean) * (x[c] - mean); });
                statistics[row] = static_cast<T>(mean);
                statistics[rows + row] = static_cast<T>(1 / std::sqrt(variance + job.affine.eps));
              });
  });
}

void run_batch_norm_grads(const Context& context, Device /*device*/, const detail::BatchNormBackward& job) {
  with_microkernels(instruction_set(), job.input.dtype, [&]<class T>(const Microkernels<T>& /*kernels*/) {
    const Shape& shape = job.input.shape;
    const Normalizer<T, true> normalizer(shape, job.affine, job.statistics.as<T>());
    const Sums sums = affine_grads(context, job, normalizer);
    if (shape[0] == 0 || (!job.grads.input && !job.grads.residual)) return;
    std::array<std::vector<T>, 2> means{std::vector<T>(shape[1]), std::vector<T>(shape[1])};
    for (int i = 0; job.training && i < 2; ++i) {
      std::ranges::transform(sums[i], means[i].begin(),
                             [&](double sum) { return static_cast<T>(sum / static_cast<double>(shape[0])); });
    }
    for_each_piece(context, shape[0], task_rows(shape), [&](Range rows) {
      for_each_grad(job, normalizer, rows, [&](std::int64_t row, const T* normalized, RowBuffer<T>& grad) {
        grad.store(job.grads.residual, row);
        T* values = grad.data();
        if (job.training) {
          for (std::int64_t c = 0; c < shape[1]; ++c) values[c] -= means[0][c] + normalized[c] * means[1][c];
        }
        for (std::int64_t c = 0; c < shape[1]; ++c) values[c] *= normalizer.scale[c] * normalizer.weight[c];
        grad.store(job.grads.input, row);
      });
    });
  });
}

void run_layer_norm_grads(const Context& context, Device /*device*/, const detail::LayerNormBackward& job) {
  with_microkernels(instruction_set(), job.input.dtype, [&]<class T>(const Microkernels<T>& /*kernels*/) {
    const Shape& shape = job.input.shape;
    const Normalizer<T, false> normalizer(shape, job.affine, job.statistics.as<T>());
    if (job.grads.weight || job.grads.bias) affine_grads(context, job, normalizer);
    if (!job.grads.input) return;
    for_each_piece(context, shape[0], task_rows(shape), [&](Range rows) {
      for_each_grad(job, normalizer, rows, [&](std::int64_t row, const T* normalized, RowBuffer<T>& grad) {
        T* values = grad.data();
        std::transform(values, values + shape[1], normalizer.weight.begin(), values, std::multiplies{});
        const auto mean = static_cast<T>(row_mean(shape[1], [&](std::int64_t c) { return values[c]; }));
        const auto along =
            static_cast<T>(row_mean(shape[1], [&](std::int64_t c) { return values[c] * normalized[c]; }));
        for (std::int64_t c = 0; c < shape[1]; ++c) {
          values[c] = (values[c] - mean - normalized[c] * along) * normalizer.scale[row];
        }
        grad.store(job.grads.input, row);
      });
    });
  });
}

}  // namespace tapconv::cpu
