// Channels-last dense convolution that reads and writes the arrays where they lie.
#pragma once

#include "core/dense_call.h"
#include "cpu/dense/pass.h"
#include "cpu/simd/simd.h"
#include "tapconv/context.h"

namespace tapconv::cpu {

/// Whether `direct_conv` can run the call's forward `pass`, and is faster than staging it.
bool suits_direct_conv(const detail::DenseCall& call, const Pass& pass, int lanes);

/// `bias` has a value for each result channel.
template <class T>
void direct_conv(const Context& context, const InstructionSet& simd, const Microkernels<T>& kernels,
                 const detail::DenseCall& call, const Pass& pass, const T* bias);

}  // namespace tapconv::cpu
