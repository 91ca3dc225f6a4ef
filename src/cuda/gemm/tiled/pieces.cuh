// How kernels find their way in a tiled product's directory.
#pragma once

#include "cuda/gemm/tiled/problem.h"

namespace tapconv::cuda {

/// Field by field, or the compiler would copy it byte by byte.
__device__ inline Piece load(const Piece& piece) {
  return {piece.data, piece.line_pitch, piece.element_pitch, piece.boxes, piece.transposed, piece.in_chunks};
}

/// A tile's place on one axis.
struct Stretch {
  int cut;     ///< Which pieces it lies in.
  int first;   ///< Within those.
  int extent;  ///< From there to their end.

  Stretch() = default;
  __device__ Stretch(const Cut* cuts, int count, int tile, int size) : cut(0) {
    for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
      if (cut + step < count && cuts[cut + step].first <= tile) cut += step;
    }
    first = (tile - cuts[cut].first) * size;
    extent = cuts[cut].extent - first;
  }
};

}  // namespace tapconv::cuda
