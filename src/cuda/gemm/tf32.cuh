// Float32 operands for the tensor cores, which read only a value's TF32 bits. Left to them, every value would be
// truncated and every result would shrink.
#pragma once

#include <cstdint>

namespace tapconv::cuda {

inline constexpr std::uint32_t kTf32Bits = 0xffffe000;

/// Adds half a unit of TF32's last place, so that truncating then rounds to nearest. The addition rounds towards zero,
/// and so the largest finite values stay finite.
__device__ inline std::uint32_t rounded_for_tf32(std::uint32_t value) {
  constexpr std::uint32_t kSignAndExponent = 0xff800000;
  return __float_as_uint(__fmaf_rz(__uint_as_float(value & kSignAndExponent), 0x1p-11F, __uint_as_float(value)));
}

template <int kCount>
__device__ inline void round_for_tf32(std::uint32_t (&values)[kCount]) {
#pragma unroll
  for (std::uint32_t& value : values) value = rounded_for_tf32(value);
}

/// Rounds float32 values to TF32, and leaves what that loses in `low`.
///
/// An infinity becomes a `high` of one, with its sign, and an infinite `low`. It then meets only the other factor's
/// high part, and not its low part, which may be zero or have the opposite sign and would make the product NaN.
__device__ inline void split_for_tf32(const std::uint32_t (&values)[4], std::uint32_t (&high)[4],
                                      std::uint32_t (&low)[4]) {
  constexpr std::uint32_t kHighestExponentBit = 0x40000000;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float value = __uint_as_float(values[i]);
    high[i] = rounded_for_tf32(values[i]) & (isinf(value) ? kTf32Bits ^ kHighestExponentBit : kTf32Bits);
    low[i] = __float_as_uint(value - __uint_as_float(high[i]));
  }
}

}  // namespace tapconv::cuda
