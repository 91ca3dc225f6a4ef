// The CPU's operations, on arguments that have been validated.
#pragma once

#include <optional>

#include "cpu/simd/simd.h"
#include "cpu/sparse/map.h"
#include "tapconv/context.h"
#include "tapconv/conv.h"
#include "tapconv/view.h"
#include "tapconv/voxelize.h"

namespace tapconv::cpu {

Array reached_sites(const Context& context, const detail::SiteSet& input, const detail::Grid& output_grid,
                    const detail::Stencil& stencil);

void conv(const Context& context, const InstructionSet& simd, const TiledMap& map, int groups, const View& input,
          const View& weight, const std::optional<View>& bias, const View& output, const Epilogue& epilogue);

void conv_input_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, int groups,
                     const View& output_grad, const View& weight, const View& input_grad,
                     const std::optional<View>& addend);

void conv_weight_grad(const Context& context, const InstructionSet& simd, const TiledMap& map, int groups,
                      const View& input, const View& output_grad, const View& weight_grad);

void conv_bias_grad(const Context& context, const InstructionSet& simd, const View& output_grad, const View& bias_grad);

Voxels voxelize(const Context& context, const View& points, const Xyz& voxel_size, const std::optional<Bounds>& bounds);

}  // namespace tapconv::cpu
