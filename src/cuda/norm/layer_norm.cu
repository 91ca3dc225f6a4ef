// Layer norm. A group of neighbouring lanes takes each row, so that narrow rows still fill their warps.

#include "cuda/norm/columns.cuh"
#include "cuda/norm/norm.h"

namespace tapconv::cuda {
namespace norm {
namespace {

constexpr int kHeld = 4;  // The chunks of a row that a lane keeps in registers. It reads any others again.

struct Rows {
  std::int64_t rows;
  int channels, chunks, lanes, lane_bits;

  Rows(const Shape& shape, int chunk_size)
      : rows(shape[0]),
        channels(static_cast<int>(shape[1])),
        chunks(channels / chunk_size),
        lanes(static_cast<int>(std::min(std::bit_ceil<unsigned>(ceil_div(chunks, kHeld)), 32U))),
        lane_bits(std::countr_zero<unsigned>(lanes)) {}
};

/// A thread's place among `Rows`. Beyond the last row it has no chunks, but still takes part in the shuffles.
struct Row {
  const Rows& all;
  int lane = threadIdx.x & (all.lanes - 1);
  std::int64_t row = min(thread_index() >> all.lane_bits, all.rows - 1);
  int chunks = thread_index() >> all.lane_bits < all.rows ? all.chunks : 0;
  std::int64_t first = row * all.chunks;
};

template <class Chunk, class Sum = typename Chunk::Sum>
__device__ Normalizer<Chunk> normalizer_of(int chunk, const AnyArray& weight, const AnyArray& bias) {
  return {{}, {}, weight.load<Sum, Chunk::kSize>(chunk, 1), bias.load<Sum, Chunk::kSize>(chunk)};
}

template <class Chunk, class Sum = typename Chunk::Sum>
__global__ __launch_bounds__(Queue::kThreads) void normalize(Rows rows, const void* input, AnyArray output,
                                                             AnyArray weight, AnyArray bias, Sum eps,
                                                             detail::Activator activator, Sum* statistics) {
  using Values = typename Chunk::Values;
  ptx::pdl_wait_and_trigger();
  const Row row{rows};
  Chunk held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (const int chunk = row.lane + i * rows.lanes; chunk < row.chunks)
      held[i] = Chunk::load(input, row.first + chunk);
  }
  const auto for_each = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (const int chunk = row.lane + i * rows.lanes; chunk < row.chunks) use(chunk, held[i].widened());
    }
#pragma unroll 1
    for (int chunk = row.lane + kHeld * rows.lanes; chunk < row.chunks; chunk += rows.lanes) {
      use(chunk, Chunk::load(input, row.first + chunk).widened());
    }
  };
  const auto mean_of = [&](auto term) {
    Sum sum = 0;
    for_each([&](int /*chunk*/, const Values& values) {
#pragma unroll
      for (const Sum value : values) sum += term(value);
    });
    return sum_lanes(sum, rows.lanes) / rows.channels;
  };

  const Sum mean = mean_of([](Sum value) { return value; });
  const Sum scale = rsqrt(mean_of([=](Sum value) { return (value - mean) * (value - mean); }) + eps);
  if (statistics != nullptr && row.lane == 0 && row.chunks > 0) {
    statistics[row.row] = mean;
    statistics[rows.rows + row.row] = scale;
  }
  for_each([&](int chunk, const Values& values) {
    Normalizer<Chunk> normalizer = normalizer_of<Chunk>(chunk, weight, bias);
    normalizer.mean.fill(mean);
    normalizer.scale.fill(scale);
    output.store(row.first + chunk, activated(activator, normalizer.affine(normalizer.normalized(values))));
  });
}

template <class Chunk, class Sum = typename Chunk::Sum>
struct Backward {
  const void* input;
  const Sum *means, *scales;
  AnyArray output_grad, weight, bias;
  detail::Activator activator;

  struct Loaded {
    Chunk input;
    typename Chunk::Values output_grad;
    Sum mean, scale;
  };

  struct Reader {
    const Backward& from;
    Normalizer<Chunk> affine;

    __device__ Reader(const Backward& from, int chunk)
        : from(from), affine(normalizer_of<Chunk>(chunk, from.weight, from.bias)) {}

    __device__ Loaded load(std::int64_t row, std::int64_t index) const {
      return {Chunk::load(from.input, index), from.output_grad.template load<Sum, Chunk::kSize>(index), from.means[row],
              from.scales[row]};
    }

    __device__ Terms<Chunk> terms(const Loaded& loaded) const {
      Normalizer<Chunk> normalizer = affine;
      normalizer.mean.fill(loaded.mean);
      normalizer.scale.fill(loaded.scale);
      const auto normalized = normalizer.normalized(loaded.input.widened());
      return {normalized, chained(from.activator, loaded.output_grad, normalizer.affine(normalized))};
    }
  };
};

template <class Chunk>
struct ParameterGrads {
  using Column = norm::Column<Chunk>;
  using Reader = typename Backward<Chunk>::Reader;

  Backward<Chunk> backward;
  AffineGrads<Chunk> grads;

  __device__ Reader open(const Column& column) const { return {backward, column.chunk}; }
  __device__ void sum(const Column& column, const Reader& reader) const {
    grads.sum(column, reader, [](const auto&...) {});
  }
  __device__ void finish(const Column& column, const Reader& /*reader*/) const { grads.finish(column); }
};

template <class Chunk>
__global__ __launch_bounds__(Queue::kThreads) void differentiate(Rows rows, Backward<Chunk> backward,
                                                                 void* input_grad) {
  using Sum = typename Chunk::Sum;
  ptx::pdl_wait_and_trigger();
  const Row row{rows};
  const auto for_each = [&](auto use) {
    for (int chunk = row.lane; chunk < row.chunks; chunk += rows.lanes) {
      const typename Backward<Chunk>::Reader reader(backward, chunk);
      Terms<Chunk> terms = reader.terms(reader.load(row.row, row.first + chunk));
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) terms.grad[i] *= reader.affine.weight[i];
      use(chunk, terms);
    }
  };

  Sum shift = 0, slope = 0;
  for_each([&](int /*chunk*/, const Terms<Chunk>& terms) {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      shift += terms.grad[i];
      slope += terms.grad[i] * terms.normalized[i];
    }
  });
  shift = sum_lanes(shift, rows.lanes) / rows.channels;
  slope = sum_lanes(slope, rows.lanes) / rows.channels;
  const Sum scale = backward.scales[row.row];
  for_each([&](int chunk, Terms<Chunk>& terms) {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i)
      terms.grad[i] = (terms.grad[i] - shift - terms.normalized[i] * slope) * scale;
    Chunk::store(input_grad, row.first + chunk, terms.grad);
  });
}

}  // namespace
}  // namespace norm

using norm::AnyArray;

void run_layer_norm(const Context& context, Device device, const detail::LayerNormForward& job) {
  const Queue queue(context, device, true);
  const AnyArray output(job.output), weight(job.affine.weight), bias(job.affine.bias);
  norm::with_chunk(job.input, {output, weight, bias}, [&]<class Chunk>(Chunk) {
    using Sum = typename Chunk::Sum;
    const norm::Rows rows(job.input.shape, Chunk::kSize);
    queue.launch(norm::normalize<Chunk>, rows.rows * rows.lanes, rows, job.input.data, output, weight, bias,
                 static_cast<Sum>(job.affine.eps), detail::Activator(job.epilogue),
                 static_cast<Sum*>(norm::data_of(job.statistics)));
  });
}

void run_layer_norm_grads(const Context& context, Device device, const detail::LayerNormBackward& job) {
  Queue queue(context, device, true);
  const AnyArray grad(job.output_grad), weight(job.affine.weight), bias(job.affine.bias);
  norm::with_chunk(job.input, {grad, weight, bias, AnyArray(job.grads.input)}, [&]<class Chunk>(Chunk) {
    const norm::Rows rows(job.input.shape, Chunk::kSize);
    const auto* means = job.statistics.as<const typename Chunk::Sum>();
    const norm::Backward<Chunk> backward{
        job.input.data, means, means + rows.rows, grad, weight, bias, detail::Activator(job.epilogue)};
    if (job.grads.input) {
      queue.launch(norm::differentiate<Chunk>, rows.rows * rows.lanes, rows, backward, job.grads.input->data);
    }
    if (job.grads.weight || job.grads.bias) {
      const norm::Columns columns(queue, job.input.shape, Chunk::kSize);
      norm::launch_phases(queue, columns, norm::ParameterGrads<Chunk>{backward, {queue, columns, job.grads}}, true);
    }
  });
}

}  // namespace tapconv::cuda
