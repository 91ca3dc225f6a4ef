// Sums in a fixed order, which take the place of floating-point atomics. Each thread makes one element.
#include "common.h"
#include "epilogue.h"

struct Parts {
  int count, rows, channels;
};

// The split-K reduction.
kernel void sum_parts(device Element* output,     // [rows, channels]
                      const device float* parts,  // [count, rows, channels]
                      constant Parts& shape, const device Element* bias, const device Element* residual,
                      constant Epilogue& epilogue, constant float& slope, constant int& first_job,
                      uint job [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]]) {
  const long at = item_of(first_job, job, index), size = long(shape.rows) * shape.channels;
  if (at >= size) return;
  float sum = 0.0f;
  for (int part = 0; part < shape.count; ++part) sum += parts[part * size + at];
  output[at] = apply_epilogue(sum, at, int(at % shape.channels), bias, residual, epilogue, slope);
}

// The parts of a bias's gradient, which take the rows in turn.
kernel void sum_rows(device float* parts,         // [count, channels]
                     const device Element* grad,  // [rows, channels]
                     constant Parts& shape, constant int& first_job, uint job [[threadgroup_position_in_grid]],
                     uint index [[thread_index_in_threadgroup]]) {
  const long at = item_of(first_job, job, index), size = long(shape.count) * shape.channels;
  if (at >= size) return;
  float sum = 0.0f;
  for (long term = at; term < long(shape.rows) * shape.channels; term += size) sum += float(grad[term]);
  parts[at] = sum;
}

struct Matrix {
  int rows, channels;
};

constant constexpr int kBlock = 256;

// Gives the lowest row at each site the sum of all that site's rows, and leaves the other rows unwritten.
kernel void sum_repeats(device float* sums,          // [rows, channels]
                        const device Element* grad,  // [rows, channels]
                        const device int* lowest,    // [rows], rising: the lowest row at the site of `rows[i]`, or -1
                        const device int* rows,      // [rows]
                        constant Matrix& shape, constant int& first_job, uint job [[threadgroup_position_in_grid]],
                        uint index [[thread_index_in_threadgroup]]) {
  const long item = item_of(first_job, job, index), first = item / shape.channels, channel = item % shape.channels;
  if (first >= shape.rows) return;
  const long site = lowest[first];
  if (site < 0 || (first > 0 && lowest[first - 1] == site)) return;

  // One site may have nearly all the rows, as with zero padding. Added one by one they would lose digits.
  float sum = 0.0f, block = 0.0f;
  for (long i = first; i < shape.rows && lowest[i] == site; ++i) {
    block += float(grad[long(rows[i]) * shape.channels + channel]);
    if (i % kBlock == 0) {
      sum += block;
      block = 0.0f;
    }
  }
  sums[site * shape.channels + channel] = sum + block;
}
