// Creating sites. Cells number the sites of all samples in lexicographic order, so the host has only to sort them.
#include "common.h"
#include "geometry.h"

// `stencil` is the layer's, reversed. No row reaches more than `most` cells, and -1 fills up its list.
kernel void list_reached_cells(device long* cells,  // [inputs.rows, most]
                               const device int* coords, constant Sites& inputs, constant Sites& outputs,
                               constant Stencil& stencil, constant int& most, constant int& first_job,
                               uint job [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  const long row = item_of(first_job, job, index);
  if (row >= inputs.rows) return;
  const Site site = site_of(coords, row, inputs);
  const int taps = is_inside(site, inputs) ? stencil.taps : 0;

  int count = 0;
  for (int tap = 0; tap < taps; ++tap) {
    const Site reached = source_of(site, tap, stencil);
    if (!is_inside(reached, outputs)) continue;
    long cell = reached.sample;
    TAPCONV_UNROLL for (int axis = 0; axis < kAxes; ++axis) cell =
        cell * outputs.extents[axis] + reached.position[axis];
    cells[row * most + count++] = cell;
  }
  while (count < most) cells[row * most + count++] = -1;
}

kernel void decode_cells(device int* coords,        // [sites.rows, 1 + dimensions]
                         const device long* cells,  // [sites.rows]
                         constant Sites& sites, constant int& first_job, uint job [[threadgroup_position_in_grid]],
                         uint index [[thread_index_in_threadgroup]]) {
  const long row = item_of(first_job, job, index);
  if (row >= sites.rows) return;
  device int* values = coords + row * (1 + sites.dimensions);
  long cell = cells[row];
  for (int axis = sites.dimensions - 1; axis >= 0; --axis) {
    values[1 + axis] = int(cell % sites.extents[axis]);
    cell /= sites.extents[axis];
  }
  values[0] = int(cell);
}
