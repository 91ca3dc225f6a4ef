// How a network's levels get their rows. Only core/network uses these jobs, and it checks their arguments.
//
// The counts of rows stay on the device, in the workspace. On a GPU the host never learns them: it gives every array
// the shape of its capacity, and the rows beyond the count are padding, whose sites lie outside the grid.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/backend.h"
#include "core/geometry.h"

namespace tapconv::detail {

/// What a frame's inputs turned out to be.
struct InputReport {
  std::int32_t given_rows;  ///< The count that the caller gave.
  std::int32_t rows;        ///< The same, or zero if the inputs do not have that many rows.
  std::int32_t has_outside;
};

/// The room for a level's sites.
struct LevelRoom {
  std::int32_t* coords;
  int capacity, columns;
  std::int32_t *used_rows, *found_rows;

  /// A level that overflows has no rows, so that nothing is computed from a part of it.
  [[nodiscard]] constexpr int usable(int found) const { return found <= capacity ? found : 0; }
  [[nodiscard]] constexpr std::int32_t* at(std::int64_t row) const { return coords + row * columns; }

  /// To be called for every row of the capacity. Returns whether the row is in use, and otherwise pads it.
  [[nodiscard]] constexpr bool settle(std::int64_t row, int found) const {
    if (row == 0) *found_rows = found, *used_rows = usable(found);
    if (row < usable(found)) return true;
    for (int column = 0; column < columns; ++column) at(row)[column] = -1;
    return false;
  }
};

struct StartFrame {
  static constexpr std::string_view kName = "start_frame";
  const std::int32_t* given_rows;  ///< If null, all rows are given.
  int input_rows;
  InputReport* report;

  constexpr void operator()(std::int64_t /*step*/) const {
    const int given = given_rows != nullptr ? *given_rows : input_rows;
    *report = {given, given >= 0 && given <= input_rows ? given : 0, 0};
  }
};

/// Copies sites to a level, and notes if any is outside its grid.
struct AdmitSites {
  static constexpr std::string_view kName = "admit_sites";
  SiteSet sites;
  LevelRoom level;
  std::int32_t* has_outside;
  bool pads;
};

using LevelJobs = JobList<StartFrame, AdmitSites>;

template <class Machine>
void execute(Machine& machine, const StartFrame& job) {
  machine.each(1, job);
}

struct AdmitSite {
  const std::int32_t *coords, *used_rows;
  int rows;
  Grid grid;
  LevelRoom level;
  std::int32_t* has_outside;

  constexpr void operator()(std::int64_t row) const {
    if (!level.settle(row, used_rows != nullptr ? *used_rows : rows)) return;
    const std::int32_t* site = coords + row * level.columns;
    for (int column = 0; column < level.columns; ++column) level.at(row)[column] = site[column];
    if (grid.locate(site).cell < 0) *has_outside = 1;
  }
};

template <class Machine>
void execute(Machine& machine, const AdmitSites& job) {
  const auto& [coords, grid, used_rows, index] = job.sites;
  const auto rows = static_cast<int>(coords.shape[0]);
  machine.each(job.pads ? job.level.capacity : std::clamp(rows, 1, job.level.capacity),
               AdmitSite{coords.as<const std::int32_t>(), used_rows, rows, grid, job.level, job.has_outside});
}

}  // namespace tapconv::detail
