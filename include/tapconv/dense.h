// Between features [rows, channels] at sites and dense arrays [batch, channels, *grid], of any one dtype.
//
// Results are overwritten and must not overlap the operands.
// Bad arguments throw `std::invalid_argument` before any work starts.
#pragma once

#include "tapconv/context.h"
#include "tapconv/view.h"

namespace tapconv {

/// Each cell gets the lowest row at its site, or zeros. `coords` is int32 [rows, 1 + D].
void to_dense(const Context& context, const View& coords, const View& features, const View& dense);

/// The adjoint of `to_dense`: the lowest row at each site gets its cell, and every other row zeros.
void from_dense(const Context& context, const View& coords, const View& dense, const View& features);

/// The cells where any channel is not zero, in lexicographic order: int32 [M, 1 + D]. All samples together may have
/// `kMaxRows` cells. On a GPU this waits for the stream, once.
Array nonzero_sites(const Context& context, const View& dense);

}  // namespace tapconv
