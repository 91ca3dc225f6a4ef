// Z-order and Hilbert codes.
//
// A Hilbert code is the Z-order code of a position whose lower bits have been rotated, level by level, into the frame
// of the sub-cube that holds them, read as a Gray code. This is John Skilling's form of the curve.
#pragma once

#include <array>
#include <cstdint>

#include "core/backend.h"
#include "core/geometry.h"
#include "tapconv/curves.h"

namespace tapconv::detail {

struct Serialize {
  SiteSet sites;
  Curve curve;
  int bits;  ///< The bits of a code that each axis takes.
  View codes;
  bool decodes;
};

struct EncodeSites : Serialize {
  static constexpr std::string_view kName = "encode_sites";
};
struct DecodeSites : Serialize {
  static constexpr std::string_view kName = "decode_sites";
};

using CurveJobs = JobList<EncodeSites, DecodeSites>;

struct Coder {
  using Position = std::array<std::uint32_t, kMaxDimensions>;

  Grid grid;
  int bits;
  bool hilbert;

  /// One step of the Hilbert rotation, on the bits below `bit`. If `axis` has that bit set, it inverts those of the
  /// first axis; otherwise it exchanges them between `axis` and the first axis. The step is its own inverse.
  static constexpr void rotate(Position& position, int axis, int bit) {
    const std::uint32_t below = (1U << bit) - 1;
    if ((position[axis] >> bit & 1) != 0) {
      position[0] ^= below;
    } else {
      const std::uint32_t differing = (position[0] ^ position[axis]) & below;
      position[0] ^= differing;
      position[axis] ^= differing;
    }
  }

  [[nodiscard]] constexpr std::int64_t encode(const std::int32_t* site) const {
    if (grid.locate(site).cell < 0) return -1;
    Position position{};
    for (int axis = 0; axis < grid.dimensions; ++axis) position[axis] = site[1 + axis];
    std::int64_t code = site[0];
    std::uint32_t digit = 0;
    for (int bit = bits - 1; bit >= 0; --bit) {
      for (int axis = 0; axis < grid.dimensions; ++axis) {
        digit = (hilbert ? digit : 0) ^ (position[axis] >> bit & 1);
        code = code << 1 | digit;
        if (hilbert) rotate(position, axis, bit);
      }
    }
    return code;
  }

  constexpr void decode(std::int64_t code, std::int32_t* site) const {
    const std::int64_t sample = code >> (grid.dimensions * bits);
    std::int64_t digits = code - (sample << (grid.dimensions * bits));
    if (hilbert) digits ^= digits >> 1;
    Position position{};
    for (int bit = 0; bit < bits; ++bit) {
      for (int axis = grid.dimensions - 1; axis >= 0; --axis, digits >>= 1) {
        position[axis] |= static_cast<std::uint32_t>(digits & 1) << bit;
        if (hilbert) rotate(position, axis, bit);
      }
    }
    const bool valid = sample >= 0 && sample <= INT32_MAX;
    site[0] = valid ? static_cast<std::int32_t>(sample) : -1;
    for (int axis = 0; axis < grid.dimensions; ++axis) {
      site[1 + axis] = valid ? static_cast<std::int32_t>(position[axis]) : -1;
    }
  }
};

struct ConvertRow {
  Coder coder;
  std::int32_t* coords;
  std::int64_t* codes;
  bool decodes;

  constexpr void operator()(std::int64_t row) const {
    std::int32_t* site = coords + row * (1 + coder.grid.dimensions);
    if (decodes) return coder.decode(codes[row], site);
    codes[row] = coder.encode(site);
  }
};

template <class Machine>
void execute(Machine& machine, const Serialize& job) {
  const Coder coder{job.sites.grid, job.bits, job.curve == Curve::kHilbert};
  machine.each(job.codes.shape[0],
               ConvertRow{coder, job.sites.coords.as<std::int32_t>(), job.codes.as<std::int64_t>(), job.decodes});
}

}  // namespace tapconv::detail
