// The implicit GEMM of an output or of an input's gradient:
//
//     output[row] = epilogue(sum over taps of weight[:, tap, :] * input[neighbors[row, tap]])
//
// M is a slab of slots, N the output channels of a group, and K its taps and input channels.
#include "common.h"
#include "epilogue.h"
#include "tile.h"

struct Product {
  int rows, taps, groups;
  int inputs, outputs;  // Of one group.
  int masked;           // Whether to skip the taps that a slab lacks.
  int splits;           // With more than one, the sums go to `parts`, and `sum_parts` applies the epilogue.
};

kernel void features(device Element* output,          // [rows, groups * outputs]
                     device float* parts,             // [splits, rows, groups * outputs]
                     const device Element* input,     // [any, groups * inputs]
                     const device Element* weight,    // [groups * outputs, taps, inputs]
                     const device int* neighbors,     // [rows, taps]
                     const device int* order,         // [rows]
                     const device uchar* slab_masks,  // [slabs, taps]
                     constant Product& product, const device Element* bias, const device Element* residual,
                     constant Epilogue& epilogue, constant float& slope, constant int& first_job,
                     uint job [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]],
                     uint simd [[simdgroup_index_in_threadgroup]]) {
  threadgroup float memory[kMemoryFloats];
  threadgroup Element* a = reinterpret_cast<threadgroup Element*>(memory);
  threadgroup Element* b = a + kOperandSize;

  // Jobs that gather the same rows are neighbours, so that they share the cache.
  const int tiles = ceil_div(product.outputs, kBlockN);
  int rest = first_job + int(job);
  const int first_output = rest % tiles * kBlockN;
  rest /= tiles;
  const int group = rest % product.groups;
  rest /= product.groups;
  const int split = rest % product.splits, slab = rest / product.splits;
  const int first_slot = slab * kSlab, first_channel = group * product.outputs + first_output;
  Extent extent = {min(kBlockM, product.rows - first_slot), min(kBlockN, product.outputs - first_output), 0};

  // Each thread stages half of one gathered row, and half of one output channel's weights.
  const int line = int(index) / 2, offset = int(index) % 2 * kRun, place = line * (kBlockK + kPadding) + offset;
  const long row = line < extent.m ? order[first_slot + line] : -1;

  Accumulator tile;
  clear(tile);
  // The splits take the stages in turn, so that each gets a like share of the taps that the slab has.
  const int stages_per_tap = ceil_div(product.inputs, kBlockK);
  for (int stage = split; stage < product.taps * stages_per_tap; stage += product.splits) {
    const int tap = stage / stages_per_tap, first_input = stage % stages_per_tap * kBlockK;
    if (product.masked && !slab_masks[long(slab) * product.taps + tap]) continue;  // All threads skip it together.
    extent.k = min(kBlockK, product.inputs - first_input);
    const long source = row >= 0 ? neighbors[row * product.taps + tap] : -1;
    const int start = first_input + offset, count = extent.k - offset;

    threadgroup_barrier(mem_flags::mem_threadgroup);  // The previous stage has been multiplied.
    stage_run(a + place, input, (source * product.groups + group) * product.inputs + start, source >= 0 ? count : 0);
    stage_run(b + place, weight, (long(first_channel + line) * product.taps + tap) * product.inputs + start,
              line < extent.n ? count : 0);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // This stage is complete.
    multiply<true>(tile, a, b, extent, simd);
  }

  const long width = product.groups * product.outputs;
  TAPCONV_UNROLL for (int band = 0; band < kBands; ++band) {
    unload(tile, band, memory, simd);
    for (int i = int(index); i < kBandRows * kBlockN; i += kThreads) {
      const int m = band * kBandRows + i / kBlockN, n = i % kBlockN;
      if (m >= extent.m || n >= extent.n) continue;
      const long at = order[first_slot + m] * width + first_channel + n;
      if (product.splits > 1) {
        parts[split * width * product.rows + at] = memory[i];
      } else {
        output[at] = apply_epilogue(memory[i], at, first_channel + n, bias, residual, epilogue, slope);
      }
    }
  }
}
