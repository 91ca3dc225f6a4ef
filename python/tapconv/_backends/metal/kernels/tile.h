// The multiply block that both GEMMs share: a threadgroup of four simdgroups holds 64 x 64 sums in float.
//
// The tile is two bands of 32 rows, and each simdgroup has eight whole rows of each band. A narrow layer thus keeps all
// simdgroups busy, and skips the columns that it lacks.

constant constexpr int kBlockM = 64, kBlockN = 64, kBlockK = 32;
constant constexpr int kBands = 2, kBandRows = kBlockM / kBands;
constant constexpr int kRun = kBlockM * kBlockK / kThreads;  // What one thread copies of each operand in a stage.

// Staged lines are padded by 16 bytes, so that the eight lines of a matrix lie in different banks.
constant constexpr int kPadding = 16 / sizeof(Element);
constant constexpr int kOperandSize = kBlockM * (kBlockK + kPadding);
// Threadgroup memory holds a stage of both operands while the tile is summed, and afterwards one band of the results.
constant constexpr int kMemoryFloats = 2 * kOperandSize * sizeof(Element) / sizeof(float);
static_assert(kBandRows * kBlockN <= kMemoryFloats, "a band must fit where the operands were");

struct Accumulator {
  simdgroup_float8x8 sums[kBands][kBlockN / 8];
};

// How much of the tile and of a stage is real. The rest is staged as zeros, and skipped in steps of eight.
struct Extent {
  int m, n, k;
};

inline void clear(thread Accumulator& tile) {
  TAPCONV_UNROLL for (int band = 0; band < kBands; ++band) {
    TAPCONV_UNROLL for (int j = 0; j < kBlockN / 8; ++j) {
      tile.sums[band][j] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
    }
  }
}

// Copies a run of `count` elements from `start` on, and fills it up with zeros. `start` may be anything if `count` is
// not positive.
inline void stage_run(threadgroup Element* to, const device Element* from, long start, int count) {
  if (count >= kRun) {
    TAPCONV_UNROLL for (int i = 0; i < kRun; ++i) to[i] = from[start + i];
  } else {
    for (int i = 0; i < kRun; ++i) to[i] = i < count ? from[start + i] : Element(0.0f);
  }
}

// Adds one stage's product. With `kLinesAlongK` the operands are staged as [m, k] and [n, k], and otherwise as [k, m]
// and [k, n].
template <bool kLinesAlongK>
inline void multiply(thread Accumulator& tile, const threadgroup Element* a, const threadgroup Element* b,
                     Extent extent, uint simd) {
  const int pitch = (kLinesAlongK ? kBlockK : kBlockM) + kPadding;
  const int across = kLinesAlongK ? pitch : 1, along = kLinesAlongK ? 1 : pitch;
  const int first_row = int(simd) * 8;
  if (first_row >= extent.m) return;

  for (int k = 0; k < extent.k; k += 8) {
    simdgroup_matrix<Element, 8, 8> rows[kBands], columns;
    TAPCONV_UNROLL for (int band = 0; band < kBands; ++band) {
      const int row = band * kBandRows + first_row;
      simdgroup_load(rows[band], a + row * across + k * along, pitch, ulong2(0, 0), !kLinesAlongK);
    }
    TAPCONV_UNROLL for (int j = 0; j < kBlockN / 8; ++j) {
      if (j * 8 >= extent.n) continue;
      simdgroup_load(columns, b + j * 8 * across + k * along, pitch, ulong2(0, 0), kLinesAlongK);
      TAPCONV_UNROLL for (int band = 0; band < kBands; ++band) {
        simdgroup_multiply_accumulate(tile.sums[band][j], rows[band], columns, tile.sums[band][j]);
      }
    }
  }
}

// Leaves a band's sums in `memory` as [kBandRows, kBlockN], because Metal does not say which lane holds which sum.
inline void unload(thread Accumulator& tile, int band, threadgroup float* memory, uint simd) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // All threads have finished with the last stage or band.
  TAPCONV_UNROLL for (int j = 0; j < kBlockN / 8; ++j) {
    simdgroup_store(tile.sums[band][j], memory + int(simd) * 8 * kBlockN + j * 8, kBlockN);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // The band is complete.
}
