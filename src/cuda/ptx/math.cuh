// The special function unit's approximations.
#pragma once

namespace tapconv::cuda::ptx {

/// In four instructions, with a relative error below 1e-5. Results below 2^-126 are zero.
__device__ inline float quick_sigmoid(float x) {
  float power = 0, result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * -1.4426950408889634F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

}  // namespace tapconv::cuda::ptx
