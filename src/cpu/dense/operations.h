// The CPU's dense operations, on arguments that have been validated.
#pragma once

#include "core/dense_call.h"
#include "cpu/simd/simd.h"
#include "tapconv/context.h"

namespace tapconv::cpu {

void dense_conv(const Context& context, const InstructionSet& simd, const detail::DenseCall& call);

void dense_input_grad(const Context& context, const InstructionSet& simd, const detail::DenseCall& call,
                      const detail::DenseArray& input_grad);

void dense_weight_grad(const Context& context, const InstructionSet& simd, const detail::DenseCall& call,
                       const detail::DenseArray& weight_grad);

void dense_bias_grad(const Context& context, const InstructionSet& simd, const detail::DenseCall& call,
                     void* bias_grad);

void tiled_matmul(const Context& context, const InstructionSet& simd, const detail::TiledCall& call);

}  // namespace tapconv::cpu
