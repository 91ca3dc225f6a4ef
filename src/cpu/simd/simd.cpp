// Microkernels in the vector extensions of GCC and Clang, compiled once per instruction set.
// Nothing here calls the standard library, not even std::array: simd.h says why.

#include "cpu/simd/simd.h"

#include "core/generic/activation.h"

// NOLINTBEGIN(modernize-avoid-c-arrays)
namespace tapconv::cpu::TAPCONV_INSTRUCTION_SET {
namespace {

// A patch of kPatchRows x kPatchVectors sums, one row of vectors and one broadcast fill the registers.
constexpr int kPatchRows = 6;
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
constexpr int kPatchVectors = 4;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
constexpr int kPatchVectors = 2;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16;
constexpr int kPatchVectors = 4;
#else
constexpr int kVectorBytes = 16;
constexpr int kPatchVectors = 2;
#endif
// `correlate_patch` multiplies two vectors, and arranges the same number of sums in this shape.
constexpr int kProductRows = 4;
constexpr int kProductSteps = kPatchRows * kPatchVectors / kProductRows;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

/// Calls `body(Constant<count>, first)` on pieces of `kLargest` that cover [0, total), and then on what is left.
template <int kLargest, class Body>
[[gnu::always_inline]] inline void in_pieces(int total, const Body& body, int first = 0) {
  for (; first + kLargest <= total; first += kLargest) body(Constant<kLargest>{}, first);
  if constexpr (kLargest > 1) {
    if (first < total) in_pieces<kLargest - 1>(total, body, first);
  }
}

/// A run of channels that is held in `kVectors` registers of `kBytes`.
template <class T, int kBytes, int kVectors>
struct VectorRun {
  using Vector [[gnu::vector_size(kBytes)]] = T;
  static constexpr int kStep = kBytes / sizeof(T);

  [[gnu::always_inline]] static VectorRun load(const T* values) {
    VectorRun run;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) __builtin_memcpy(&run.vectors[v], values + v * kStep, kBytes);
    return run;
  }
  [[gnu::always_inline]] void store(T* values) const {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) __builtin_memcpy(values + v * kStep, &vectors[v], kBytes);
  }
  [[gnu::always_inline]] void add(const VectorRun& other) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) vectors[v] += other.vectors[v];
  }
  [[gnu::always_inline]] void add_product(const VectorRun& left, const VectorRun& right) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) vectors[v] += left.vectors[v] * right.vectors[v];
  }
  [[gnu::always_inline]] void add_product(T left, const VectorRun& right) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) vectors[v] += left * right.vectors[v];
  }
  [[gnu::always_inline]] void transform(const auto& function) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) vectors[v] = function(vectors[v]);
  }

  Vector vectors[kVectors];
};

/// result(row)[v] += sum over steps of scalar(row, step) * vectors(step, v), summed in registers. With `initial`, each
/// row of the result starts from one of its values instead. The matrix products are this with different addressing.
template <class T, int kRows, int kVectors, class Scalar, class Vectors, class Result>
[[gnu::always_inline]] inline void add_patch(int steps, const Scalar& scalar, const Vectors& vectors,
                                             const Result& result, const T* initial = nullptr) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;
  Vector sums[kRows][kVectors] = {};
  for (int step = 0; step < steps; ++step) {
    Vector right[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) __builtin_memcpy(&right[v], vectors(step, v), kVectorBytes);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const T left = scalar(row, step);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[row][v] += left * right[v];
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
    // Storing through this type, unlike `memcpy`, cannot alias the callers' pointers, so those stay in registers.
    using Unaligned [[gnu::vector_size(kVectorBytes), gnu::aligned(sizeof(T))]] = T;
    Unaligned* values = reinterpret_cast<Unaligned*>(result(row));  // NOLINT(modernize-use-auto): it drops alignment.
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      values[v] = initial != nullptr ? initial[row] + sums[row][v] : values[v] + sums[row][v];
  }
}

template <class T, int kVectors>
void multiply_panel(const Batch<T> batch, const T* panel, T* tile, std::int64_t stride) {
  in_pieces<kPatchRows>(batch.count, [&]<int kRows>(Constant<kRows>, int first) {
    add_patch<T, kRows, kVectors>(
        batch.depth, [&](int pair, int channel) { return batch.sources[first + pair][channel]; },
        [&](std::int64_t channel, int v) { return panel + (channel * kVectors + v) * kLanes<T>; },
        [&](int pair) { return tile + batch.slots[first + pair] * stride; });
  });
}

template <class T>
void multiply(const Batch<T>& batch, const T* weights, const Block<T>& tile) {
  in_pieces<kPatchVectors>(tile.columns / kLanes<T>, [&]<int kVectors>(Constant<kVectors>, int first) {
    const std::int64_t column = first * kLanes<T>;
    multiply_panel<T, kVectors>(batch, weights + column * batch.depth, tile.data + column, tile.stride);
  });
}

template <class T, int kVectors>
void correlate_panel(const Batch<T> batch, const T* tile, std::int64_t tile_stride, T* sums, std::int64_t sum_stride) {
  in_pieces<kPatchRows>(batch.depth, [&]<int kRows>(Constant<kRows>, std::int64_t first) {
    add_patch<T, kRows, kVectors>(
        batch.count, [&](int channel, int pair) { return (batch.sources[pair] + first)[channel]; },
        [&](int pair, int v) { return tile + batch.slots[pair] * tile_stride + v * kLanes<T>; },
        [&](int channel) { return sums + (first + channel) * sum_stride; });
  });
}

template <class T>
void correlate(const Batch<T>& batch, const Block<T>& tile, const Block<T>& sums) {
  in_pieces<kPatchVectors>(tile.columns / kLanes<T>, [&]<int kVectors>(Constant<kVectors>, int first) {
    const std::int64_t column = first * kLanes<T>;
    correlate_panel<T, kVectors>(batch, tile.data + column, tile.stride, sums.data + column, sums.stride);
  });
}

/// A patch of one or two rows is made longer than `usual`, so that it has enough sums to hide an addition's latency.
constexpr int patch_length(int rows, int usual) { return rows <= 2 && rows * usual < 8 ? 8 / rows : usual; }

template <class T, int kRows>
[[gnu::noinline]] void slide_rows(const Window<T> window, const Rows<const T> weights, const T* initial,
                                  const Rows<T> sums) {
  in_pieces<patch_length(kRows, kPatchVectors)>(window.vectors, [&]<int kVectors>(Constant<kVectors>, int first) {
    const T* cells[kVectors];
    for (int v = 0; v < kVectors; ++v) cells[v] = window.values + window.starts[first + v];
    add_patch<T, kRows, kVectors>(
        window.steps, [&](int row, int step) { return (weights.data + row * weights.stride)[step]; },
        [&](int step, int v) { return cells[v] + window.offsets[step]; },
        [&](int row) { return sums.data + row * sums.stride + first * kLanes<T>; }, initial);
  });
}

template <class T>
void slide(const Window<T>& window, int rows, Rows<const T> weights, const T* initial, Rows<T> sums) {
  in_pieces<kPatchRows>(rows, [&]<int kRows>(Constant<kRows>, int first) {
    slide_rows<T, kRows>(window, {weights.data + first * weights.stride, weights.stride},
                         initial != nullptr ? initial + first : nullptr,
                         {sums.data + first * sums.stride, sums.stride});
  });
}

template <class T, bool kDepthwise, int kCells, int kVectors>
[[gnu::noinline]] void sweep_patch(const Region& region, const Region::Cell* cells, const Sweep<T>& operands) {
  using Run = VectorRun<T, kVectorBytes, kVectors>;
  const T* sources[kCells];
  for (int cell = 0; cell < kCells; ++cell) sources[cell] = operands.source + cells[cell].source;
  Run sums[kCells] = {};
  for (const Region::Tap* tap = region.taps; tap != region.taps + region.tap_count; ++tap) {
    const T* weights = operands.weights.data + tap->index * operands.weights.stride;
    std::int64_t at = tap->source;
    const std::int64_t end = at + (kDepthwise ? 1 : operands.depth);
    do {
      const Run factors = Run::load(weights);
#pragma GCC unroll 8
      for (int cell = 0; cell < kCells; ++cell) {
        if constexpr (kDepthwise) {
          sums[cell].add_product(Run::load(sources[cell] + at), factors);
        } else {
          sums[cell].add_product(sources[cell][at], factors);
        }
      }
      weights += kVectors * kLanes<T>;
    } while (++at != end);
  }
#pragma GCC unroll 8
  for (int cell = 0; cell < kCells; ++cell) {
    T* result = operands.result + cells[cell].result;
    sums[cell].add(Run::load(operands.initial != nullptr ? operands.initial : result));
    sums[cell].store(result);
  }
}

template <class T, bool kDepthwise>
void sweep(const Region& region, const Sweep<T>& operands) {
  in_pieces<kPatchVectors>(operands.columns / kLanes<T>, [&]<int kVectors>(Constant<kVectors>, int /*first*/) {
    in_pieces<kPatchRows>(region.cell_count, [&]<int kCells>(Constant<kCells>, int first) {
      sweep_patch<T, kDepthwise, kCells, kVectors>(region, region.cells + first, operands);
    });
  });
}

template <class T, class Vector>
[[gnu::always_inline]] inline T sum_of_lanes(Vector vector) {
  if constexpr (sizeof(Vector) == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else {
    using Half [[gnu::vector_size(sizeof(Vector) / 2)]] = T;
    Half halves[2];
    __builtin_memcpy(halves, &vector, sizeof(Vector));
    return sum_of_lanes<T>(halves[0] + halves[1]);
  }
}

/// The products of `kRows` rows with `kSteps` of the window's `offsets`, whose lanes are added up only at the end.
template <class T, int kRows, int kSteps>
[[gnu::noinline]] void correlate_patch(const Window<T>& window, const std::int32_t* offsets, const std::uint8_t* mask,
                                       const Rows<T> grads, const Rows<T> sums) {
  using Vector [[gnu::vector_size(kVectorBytes)]] = T;
  using Bits [[gnu::vector_size(kVectorBytes)]] = std::int64_t;
  const T* cells[kSteps];
  for (int step = 0; step < kSteps; ++step) cells[step] = window.values + offsets[step];
  Vector products[kRows][kSteps] = {};
  for (std::int64_t v = 0; v < window.vectors; ++v) {
    Bits used, right[kSteps];
    __builtin_memcpy(&used, mask + v * kVectorBytes, kVectorBytes);
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step) {
      __builtin_memcpy(&right[step], cells[step] + window.starts[v], kVectorBytes);
      right[step] &= used;
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      Vector left;
      __builtin_memcpy(&left, grads.data + row * grads.stride + v * kLanes<T>, kVectorBytes);
#pragma GCC unroll 8
      for (int step = 0; step < kSteps; ++step) products[row][step] += left * __builtin_bit_cast(Vector, right[step]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
    for (int step = 0; step < kSteps; ++step)
      sums.data[row * sums.stride + step] += sum_of_lanes<T>(products[row][step]);
  }
}

template <class T>
void correlate_window(const Window<T>& window, const std::uint8_t* mask, int rows, Rows<T> grads, Rows<T> sums) {
  in_pieces<kProductRows>(rows, [&]<int kRows>(Constant<kRows>, int row) {
    in_pieces<patch_length(kRows, kProductSteps)>(window.steps, [&]<int kSteps>(Constant<kSteps>, int step) {
      correlate_patch<T, kRows, kSteps>(window, window.offsets + step, mask,
                                        {grads.data + row * grads.stride, grads.stride},
                                        {sums.data + row * sums.stride + step, sums.stride});
    });
  });
}

/// Calls `body(VectorRun, first)` with runs of zeros that cover [0, channels) exactly, ever narrower towards the end.
template <class T, int kBytes = kVectorBytes, int kVectors = 4, class Body>
[[gnu::always_inline]] inline void in_vector_runs(int channels, const Body& body, int first = 0) {
  constexpr int kWidth = kVectors * kBytes / sizeof(T);
  for (; first + kWidth <= channels; first += kWidth) body(VectorRun<T, kBytes, kVectors>{}, first);
  if constexpr (kVectors > 1) {
    in_vector_runs<T, kBytes, kVectors / 2>(channels, body, first);
  } else if constexpr (kWidth > 1) {
    in_vector_runs<T, kBytes / 2, 1>(channels, body, first);
  }
}

template <class T>
void multiply_channels(const Batch<T>& batch, const T* weights, T* tile, std::int64_t stride) {
  in_vector_runs<T>(batch.depth, [=]<class VectorRun>(VectorRun /*zeros*/, int first) {
    const VectorRun factors = VectorRun::load(weights + first);
    for (int pair = 0; pair < batch.count; ++pair) {
      T* values = tile + batch.slots[pair] * stride + first;
      VectorRun sums = VectorRun::load(values);
      sums.add_product(VectorRun::load(batch.sources[pair] + first), factors);
      sums.store(values);
    }
  });
}

template <class T>
void correlate_channels(const Batch<T>& batch, T* sums, const T* tile, std::int64_t stride) {
  in_vector_runs<T>(batch.depth, [=]<class VectorRun>(VectorRun subtotal, int first) {
    // Starting each batch from zero keeps the rounding error of a long sum small.
    for (int pair = 0; pair < batch.count; ++pair) {
      subtotal.add_product(VectorRun::load(batch.sources[pair] + first),
                           VectorRun::load(tile + batch.slots[pair] * stride + first));
    }
    VectorRun total = VectorRun::load(sums + first);
    total.add(subtotal);
    total.store(sums + first);
  });
}

template <class T>
void epilogue(const T* sums, const T* bias, const T* residual, const detail::Activator& activator, int count,
              T* results) {
  const auto apply = [=](auto function) {
    in_vector_runs<T>(count, [=]<class VectorRun>(VectorRun values, int first) {
      values = VectorRun::load(sums + first);
      if (bias != nullptr) values.add(VectorRun::load(bias + first));
      if (residual != nullptr) values.add(VectorRun::load(residual + first));
      values.transform(function);
      values.store(results + first);
    });
  };
  // The lambda's type is local to this file, so the linker cannot share this copy of `visit` with other callers.
  bool applied = false;
  activator.visit</*kCheap=*/true>([&](auto function) {
    apply(function);
    applied = true;
  });
  if (!applied) apply([](auto vector) { return vector; });
}

// The conversions have no branches, so that the compiler vectorises loops over them, and never compute with float32
// subnormals, which are slow and may be flushed.

std::uint32_t bits_of(float value) { return __builtin_bit_cast(std::uint32_t, value); }
float from_bits(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }
std::uint32_t select(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = -static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

/// Drops the low `kBits`, rounding to nearest, ties to even. A carry passes into the exponent, as it should.
template <int kBits>
std::uint32_t round_off(std::uint32_t bits) {
  return (bits + (1U << (kBits - 1)) - 1 + ((bits >> kBits) & 1)) >> kBits;
}

constexpr std::uint32_t kMagnitude = 0x7fffffff;
constexpr std::uint32_t kInfinity = 0x7f800000;

struct BFloat16 {
  static float widen(std::uint32_t bits) { return from_bits(bits << 16); }
  static std::uint32_t narrow(float value) {
    return select((bits_of(value) & kMagnitude) > kInfinity, 0x7fc0, round_off<16>(bits_of(value)));
  }
};

struct Float16 {
  /// The difference between the two formats' exponent biases, in float32's exponent field.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  /// The last bit of 0.5 is worth 2^-24, as is that of a float16 subnormal, so adding it converts and rounds one.
  static constexpr float kAligner = 0.5F;

  static float widen(std::uint32_t bits) {
    const std::uint32_t magnitude = bits & 0x7fff;
    const std::uint32_t normal = (magnitude << 13) + select(magnitude >= 0x7c00, 2 * kRebias, kRebias);
    const std::uint32_t subnormal = bits_of(from_bits(bits_of(kAligner) | magnitude) - kAligner);
    return from_bits((bits & 0x8000) << 16 | select(magnitude < 0x0400, subnormal, normal));
  }

  static std::uint32_t narrow(float value) {
    const std::uint32_t magnitude = bits_of(value) & kMagnitude;
    const std::uint32_t normal = round_off<13>(magnitude - kRebias);
    const std::uint32_t subnormal = bits_of(from_bits(magnitude) + kAligner) - bits_of(kAligner);
    const std::uint32_t in_range = select(magnitude < bits_of(0x1p-14F), subnormal, normal);
    const std::uint32_t beyond = select(magnitude > kInfinity, 0x7e00, 0x7c00);
    return (bits_of(value) >> 16 & 0x8000) | select(magnitude < bits_of(0x1p16F), in_range, beyond);
  }
};

template <class Format>
void widen(const std::uint16_t* from, std::int64_t count, float* to) {
  for (std::int64_t i = 0; i < count; ++i) to[i] = Format::widen(from[i]);
}

template <class Format>
void narrow(const float* from, std::int64_t count, std::uint16_t* to) {
  for (std::int64_t i = 0; i < count; ++i) to[i] = static_cast<std::uint16_t>(Format::narrow(from[i]));
}

template <class T>
constexpr Microkernels<T> kMicrokernels{kLanes<T>,
                                        kLanes<T>* kPatchVectors,
                                        multiply<T>,
                                        correlate<T>,
                                        multiply_channels<T>,
                                        correlate_channels<T>,
                                        epilogue<T>,
                                        slide<T>,
                                        correlate_window<T>,
                                        sweep<T, false>,
                                        sweep<T, true>};

}  // namespace

constinit const InstructionSet kInstructionSet{kMicrokernels<float>,
                                               kMicrokernels<double>,
                                               {widen<Float16>, narrow<Float16>},
                                               {widen<BFloat16>, narrow<BFloat16>}};

}  // namespace tapconv::cpu::TAPCONV_INSTRUCTION_SET
// NOLINTEND(modernize-avoid-c-arrays)
