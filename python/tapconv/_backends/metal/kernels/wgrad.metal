// The GEMM of a weight's gradient:
//
//     weight_grad[:, tap, :] = sum over rows of output_grad[row] * input[neighbors[row, tap]]
//
// M is the output channels of a group, N its input channels, and K the slots. Each split has its own part of the sum.
#include "common.h"
#include "tile.h"

struct Product {
  int rows, taps, groups;
  int inputs, outputs;  // Of one group.
  int masked;           // Whether to skip the slabs that lack the tap.
  int splits;
};

// The stages that this launch sums. Those of a long sum come in several launches, and the later ones add to `parts`.
struct Stages {
  int begin, end;
};

kernel void wgrad(device float* parts,                // [splits, groups * outputs, taps, inputs]
                  const device Element* output_grad,  // [rows, groups * outputs]
                  const device Element* input,        // [any, groups * inputs]
                  const device int* neighbors,        // [rows, taps]
                  const device int* order,            // [rows]
                  const device uchar* slab_masks,     // [slabs, taps]
                  constant Product& product, constant Stages& stages, constant int& first_job,
                  uint job [[threadgroup_position_in_grid]], uint index [[thread_index_in_threadgroup]],
                  uint simd [[simdgroup_index_in_threadgroup]]) {
  threadgroup float memory[kMemoryFloats];
  threadgroup Element* a = reinterpret_cast<threadgroup Element*>(memory);
  threadgroup Element* b = a + kOperandSize;

  const int input_tiles = ceil_div(product.inputs, kBlockN), output_tiles = ceil_div(product.outputs, kBlockM);
  int rest = first_job + int(job);
  const int first_input = rest % input_tiles * kBlockN;
  rest /= input_tiles;
  const int first_output = rest % output_tiles * kBlockM;
  rest /= output_tiles;
  const int group = rest % product.groups;
  rest /= product.groups;
  const int tap = rest % product.taps, split = rest / product.taps;
  Extent extent = {min(kBlockM, product.outputs - first_output), min(kBlockN, product.inputs - first_input), 0};

  // Each thread stages a quarter of one slot's gradient, and a quarter of the row that the slot reads.
  const int line = int(index) / 4, offset = int(index) % 4 * kRun, place = line * (kBlockM + kPadding) + offset;

  Accumulator tile;
  clear(tile);
  for (int stage = stages.begin + split; stage < stages.end; stage += product.splits) {
    const int first_slot = stage * kBlockK;
    const long slab = first_slot / kSlab;
    if (product.masked && !slab_masks[slab * product.taps + tap]) continue;  // All threads skip it together.
    extent.k = min(kBlockK, product.rows - first_slot);
    const long row = line < extent.k ? order[first_slot + line] : -1;
    const long source = row >= 0 ? neighbors[row * product.taps + tap] : -1;

    threadgroup_barrier(mem_flags::mem_threadgroup);  // The previous stage has been multiplied.
    // A row without this tap stages zeros on both sides, or a NaN in its gradient would reach the tap's weights.
    stage_run(a + place, output_grad, (row * product.groups + group) * product.outputs + first_output + offset,
              source >= 0 ? extent.m - offset : 0);
    stage_run(b + place, input, (source * product.groups + group) * product.inputs + first_input + offset,
              source >= 0 ? extent.n - offset : 0);
    threadgroup_barrier(mem_flags::mem_threadgroup);  // This stage is complete.
    multiply<false>(tile, a, b, extent, simd);
  }

  const long first_channel = (long(split) * product.groups + group) * product.outputs + first_output;
  TAPCONV_UNROLL for (int band = 0; band < kBands; ++band) {
    unload(tile, band, memory, simd);
    for (int i = int(index); i < kBandRows * kBlockN; i += kThreads) {
      const int m = band * kBandRows + i / kBlockN, n = i % kBlockN;
      if (m >= extent.m || n >= extent.n) continue;
      const long at = ((first_channel + m) * product.taps + tap) * product.inputs + first_input + n;
      parts[at] = stages.begin == 0 ? memory[i] : parts[at] + memory[i];
    }
  }
}
