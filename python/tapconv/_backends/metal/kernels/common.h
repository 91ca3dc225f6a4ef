// What every kernel assumes. The sources are Metal 3.1, which is C++14 without lambdas, and must be ASCII.
//
// A launch is a row of jobs, and a threadgroup does one of them. Every kernel's last buffer is the number of its
// launch's first job, so that the host can cut a long row into several launches.
#include <metal_stdlib>
using namespace metal;

#ifdef TAPCONV_ELEMENT
using Element = TAPCONV_ELEMENT;  // The features' type: half, bfloat or float.
#endif

// An array of matrices stays in registers only if every index into it is a constant.
#define TAPCONV_UNROLL _Pragma("clang loop unroll(full)")

constant constexpr int kThreads = 128;
constant constexpr int kSlab = 64;

inline int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// In a kernel whose threads work alone, the number of this thread's item.
inline long item_of(int first_job, uint job, uint index) { return (long(first_job) + job) * kThreads + index; }
