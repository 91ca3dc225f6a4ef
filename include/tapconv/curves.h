// Numbering sites along a curve that fills their grid, so that near numbers are near sites.
//
// With b the number of bits that the grid's longest axis needs, a code is the sample's index followed by D * b bits for
// the position. All of that must fit in 63 bits. Bad arguments throw `std::invalid_argument` before any work starts.
#pragma once

#include <cstdint>

#include "tapconv/context.h"
#include "tapconv/sites.h"
#include "tapconv/view.h"

namespace tapconv {

enum class Curve : std::uint8_t {
  kZOrder,   ///< The position's bits in turn, the first axis highest.
  kHilbert,  ///< Consecutive codes are adjacent cells.
};

/// Writes int64 `codes` [rows]. A site outside the grid or the batch gets -1.
void encode_sites(const Context& context, Curve curve, const Sites& sites, std::int64_t batch_size, const View& codes);

/// The inverse of `encode_sites`, which writes `sites.coords`. A negative code gives a row of -1.
void decode_sites(const Context& context, Curve curve, const View& codes, const Sites& sites);

}  // namespace tapconv
