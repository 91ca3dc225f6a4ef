// Convolutions whose groups have one input channel each, and so need no matrix product.
#pragma once

#include <optional>

#include "cpu/simd/simd.h"
#include "cpu/sparse/map.h"
#include "tapconv/conv.h"

namespace tapconv::cpu {

/// Whether the passes below take a layer with this weight, or weight gradient.
bool is_depthwise(const View& weight, int groups);

void depthwise(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& input,
               const View& weight, const std::optional<View>& bias, const View& output, const Epilogue& epilogue);

void depthwise_input_grad(const Context& context, const InstructionSet& simd, const TiledMap& map,
                          const View& output_grad, const View& weight, const View& input_grad);

void depthwise_weight_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, const View& input,
                           const View& output_grad, const View& weight_grad);

}  // namespace tapconv::cpu
