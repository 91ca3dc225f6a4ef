// The chunks of channels that the norms' threads load, normalise and store.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>

#include "core/generic/activation.h"
#include "core/jobs.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"
#include "cuda/support/runtime.h"

namespace tapconv::cuda::norm {

/// `kCount` neighbouring channels as they lie in memory: 16 bytes of the input, or a single channel.
template <class Element, int kCount>
struct Chunk {
  using Stored = Element;
  using Sum = SumOf<Element>;
  using Values = std::array<Sum, kCount>;
  static constexpr int kSize = kCount;

  Vector<Element, kCount> elements;

  /// `index` counts chunks.
  __device__ static Chunk load(const void* data, std::int64_t index) {
    Chunk chunk;
    if constexpr (sizeof(Chunk) == sizeof(uint4)) {
      reinterpret_cast<uint4&>(chunk) = static_cast<const uint4*>(data)[index];
    } else {
      chunk = static_cast<const Chunk*>(data)[index];
    }
    return chunk;
  }

  __device__ static Chunk rounded(const Values& values) {
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < kCount; ++i) chunk.elements.values[i] = values[i];
    return chunk;
  }

  __device__ static void store(void* data, std::int64_t index, const Values& values) {
    const Chunk chunk = rounded(values);
    if constexpr (sizeof(Chunk) == sizeof(uint4)) {
      ptx::store_global(static_cast<uint4*>(data) + index, reinterpret_cast<const uint4&>(chunk));
    } else {
      static_cast<Chunk*>(data)[index] = chunk;
    }
  }

  __device__ void copy_to(Chunk* to) const {
    using Bits = std::conditional_t<sizeof(Chunk) == sizeof(uint4), uint4, Chunk>;
    *reinterpret_cast<Bits*>(to) = reinterpret_cast<const Bits&>(*this);
  }

  __device__ Values widened() const {
    Values values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = elements.values[i];
    return values;
  }
};

/// An array whose dtype a kernel learns only when it runs. It may be absent.
struct AnyArray {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  AnyArray() = default;
  explicit AnyArray(const std::optional<View>& view) {
    if (view) data = view->data, dtype = view->dtype;
  }

  template <class Sum, int kCount>
  __device__ std::array<Sum, kCount> load(std::int64_t index, Sum otherwise = 0) const {
    std::array<Sum, kCount> values;
    values.fill(otherwise);
    visit<Sum>([&]<class Element>(Element) { values = Chunk<Element, kCount>::load(data, index).widened(); });
    return values;
  }

  template <class Sum, std::size_t kCount>
  __device__ void store(std::int64_t index, const std::array<Sum, kCount>& values) const {
    visit<Sum>([&]<class Element>(Element) { Chunk<Element, kCount>::store(data, index, values); });
  }

  /// As `store`, for an array of any alignment.
  template <class Sum, std::size_t kCount>
  __device__ void store_singly(int index, const std::array<Sum, kCount>& values) const {
    visit<Sum>([&]<class Element>(Element) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) static_cast<Element*>(data)[index * kCount + i] = values[i];
    });
  }

 private:
  template <class Sum, class Body>
  __device__ void visit(Body body) const {
    if (data == nullptr) return;
    if constexpr (std::is_same_v<Sum, float>) {
      if (dtype == DType::kFloat16) return body(half{});
      if (dtype == DType::kBFloat16) return body(nv_bfloat16{});
    }
    body(Sum{});
  }
};

inline void* data_of(const std::optional<View>& view) { return view ? view->data : nullptr; }

/// Calls `body` with a `Chunk` of the input: a wide one if the rows divide into those, and all `arrays` are aligned.
template <class Body>
void with_chunk(const View& input, std::initializer_list<AnyArray> arrays, Body body) {
  with_element(input.dtype, [&]<class Element>(Element) {
    constexpr int kWide = Vector<Element>::kSize;
    const auto is_aligned = [](const AnyArray& array) {
      return reinterpret_cast<std::uintptr_t>(array.data) % (std::uintptr_t{kWide} * size_of(array.dtype)) == 0;
    };
    if (input.shape[1] % kWide == 0 && is_aligned(AnyArray(input)) && std::ranges::all_of(arrays, is_aligned)) {
      body(Chunk<Element, kWide>{});
    } else {
      body(Chunk<Element, 1>{});
    }
  });
}

/// A chunk's statistics and parameters. The backward pass repeats the forward pass's arithmetic through them, to the
/// bit, so that both see an activation's argument on the same side of zero.
template <class Chunk>
struct Normalizer {
  using Values = typename Chunk::Values;
  Values mean, scale, weight, bias;

  __device__ Values normalized(Values values) const {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) values[i] = (values[i] - mean[i]) * scale[i];
    return values;
  }

  __device__ Values affine(Values values) const {
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) values[i] = fma(values[i], weight[i], bias[i]);
    return values;
  }
};

template <class Sum, std::size_t kCount>
__device__ void add(std::array<Sum, kCount>& sums, const std::array<Sum, kCount>& terms) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_arithmetic_v<Sum>) {
      sums[i] += terms[i];
    } else {
      add(sums[i], terms[i]);
    }
  }
}

template <class Values>
__device__ Values activated(const detail::Activator& activator, Values values) {
  const auto apply = [&](auto activate) {
#pragma unroll
    for (auto& value : values) value = activate(value);
  };
  activator.visit<true>(apply);
  activator.visit<false>(apply);
  return values;
}

/// The gradient of an activation's `arguments`, from that of its results.
template <class Sum, std::size_t kCount>
__device__ std::array<Sum, kCount> chained(const detail::Activator& activator, std::array<Sum, kCount> grad,
                                           const std::array<Sum, kCount>& arguments) {
  activator.visit_derivative([&](auto chain) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) grad[i] = chain(grad[i], arguments[i]);
  });
  return grad;
}

/// The sum over each group of `lanes` neighbours, a power of two, in all of them.
template <class Sum>
__device__ Sum sum_lanes(Sum value, int lanes = 32) {
  for (int distance = lanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

}  // namespace tapconv::cuda::norm
