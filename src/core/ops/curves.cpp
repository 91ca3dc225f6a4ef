// Validates the encoding and decoding of sites.

#include "tapconv/curves.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "core/check_sites.h"
#include "core/generic/curves.h"

namespace tapconv {
namespace {

using detail::check_apart;
using detail::check_array;
using detail::checked_int32_sites;
using detail::require;

detail::Serialize checked_codes(Curve curve, const Sites& sites, std::int64_t batch_size, const View& codes,
                                bool decodes) {
  require(curve <= Curve::kHilbert, "unknown curve ", static_cast<int>(curve));
  const detail::SiteSet checked = checked_int32_sites(sites, batch_size);
  const auto bits_below = [](std::int64_t count) {
    return count == 0 ? 0 : static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count - 1)));
  };
  const int bits = bits_below(*std::ranges::max_element(sites.grid));
  const int total = bits_below(batch_size) + sites.grid.rank() * bits;
  require(total <= 63, "codes for the grid ", sites.grid, " with batch size ", batch_size, " need ", total,
          " bits, but the limit is 63");
  check_array({"codes", codes}, DType::kInt64, {sites.coords.shape[0]}, {"coords", sites.coords});
  check_apart({"codes", codes}, {"coords", sites.coords});
  return {checked, curve, bits, codes, decodes};
}

}  // namespace

void encode_sites(const Context& context, Curve curve, const Sites& sites, std::int64_t batch_size, const View& codes) {
  detail::run(context, codes.device, detail::EncodeSites{checked_codes(curve, sites, batch_size, codes, false)});
}

void decode_sites(const Context& context, Curve curve, const View& codes, const Sites& sites) {
  detail::run(context, codes.device, detail::DecodeSites{checked_codes(curve, sites, 1, codes, true)});
}

}  // namespace tapconv
