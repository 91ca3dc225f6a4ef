// The steps of a group norm besides its sums over rows. Only core/network uses them, and it checks their arguments.
// All arrays but the samples' indices are float32, or all are float64.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>

#include "core/backend.h"

namespace tapconv::detail {

/// Replaces each value of a matrix by the mean of its group of columns.
struct AverageGroups {
  static constexpr std::string_view kName = "average_groups";
  View values;
  int groups;
};

/// Each feature less its sample's mean: squared, or with `variances`, over the standard deviation.
struct Deviations {
  static constexpr std::string_view kName = "deviations";
  View input;
  View samples;  ///< int32 [rows, 1], each a row of `means`, or negative for padding.
  View means;    ///< [samples, channels], as are the variances.
  std::optional<View> variances;
  double eps;
  View output;
};

using GroupNormJobs = JobList<AverageGroups, Deviations>;

template <class Value>
struct AverageGroup {
  Value* values;
  std::int64_t width;

  constexpr void operator()(std::int64_t group) const {
    Value* first = values + group * width;
    Value sum = 0;
    for (std::int64_t i = 0; i < width; ++i) sum += first[i];
    for (std::int64_t i = 0; i < width; ++i) first[i] = sum / static_cast<Value>(width);
  }
};

template <class Machine>
void execute(Machine& machine, const AverageGroups& job) {
  const std::int64_t count = job.values.shape[0] * job.groups;
  const std::int64_t width = job.values.shape[1] / job.groups;
  if (job.values.dtype == DType::kFloat64)
    return machine.each(count, AverageGroup<double>{job.values.as<double>(), width});
  machine.each(count, AverageGroup<float>{job.values.as<float>(), width});
}

template <class Value>
struct Deviation {
  const Value *input, *means, *variances;
  const std::int32_t* samples;
  Value* output;
  std::int64_t channels;
  Value eps;

  explicit Deviation(const Deviations& job)
      : input(job.input.as<Value>()),
        means(job.means.as<Value>()),
        variances(job.variances ? job.variances->as<Value>() : nullptr),
        samples(job.samples.as<std::int32_t>()),
        output(job.output.as<Value>()),
        channels(job.input.shape[1]),
        eps(static_cast<Value>(job.eps)) {}

  constexpr void operator()(std::int64_t element) const {
    const int sample = samples[element / channels];
    if (sample < 0) return;
    const std::int64_t statistic = sample * channels + element % channels;
    const Value centred = input[element] - means[statistic];
    output[element] = variances == nullptr ? centred * centred : centred / std::sqrt(variances[statistic] + eps);
  }
};

template <class Machine>
void execute(Machine& machine, const Deviations& job) {
  if (job.input.dtype == DType::kFloat64) return machine.each(job.input.shape.volume(), Deviation<double>(job));
  machine.each(job.input.shape.volume(), Deviation<float>(job));
}

}  // namespace tapconv::detail
