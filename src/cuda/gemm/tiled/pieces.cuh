// How kernels find their way in a tiled product's directory.
#pragma once

#include "cuda/gemm/tiled/problem.h"

namespace tapconv::cuda {

/// Copies a piece field by field, because the compiler would copy the whole struct byte by byte.
__device__ inline Piece load(const Piece& piece) {
  return {piece.data, piece.line_pitch, piece.element_pitch, piece.tensor_map, piece.transposed, piece.in_chunks};
}

/// A tile's place on one axis.
struct Stretch {
  int cut;     ///< The cut of the axis that the tile lies in.
  int first;   ///< The tile's first element within that cut.
  int extent;  ///< The elements from `first` to the cut's end.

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
