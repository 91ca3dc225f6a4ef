// Brings operands into the form that the matrix products read. Copies live in the queue's scratch memory.
#pragma once

#include <array>
#include <cstdint>

#include "core/dense_call.h"
#include "cuda/gemm/problem.h"
#include "cuda/runtime.h"

namespace tapconv::cuda {

/// An array of features or weights, which `DenseArray` describes.
struct Operand {
  detail::DenseArray array;
  int samples, channels, cells;
};

/// An array as rows of its last axis.
Operand rows_of(const View& array);

/// A copy of `from[outer, part, channel, cell]` to `to[outer, cell, part, channel]`, whose channels are padded to whole
/// chunks. Pitches are in elements on one side and in chunks on the other.
struct Turn {
  const std::byte* from = nullptr;
  std::int64_t from_outer = 0, from_part = 0, from_channel = 0, from_cell = 0;
  int outers = 1, parts = 1, channels = 1, cells = 1;

  uint4* to = nullptr;
  int span = 1;  ///< How many cells a thread reads at once.
  Divisor near_chunks, spans, far_chunks, part_chunks;
  int blocks = 0;
};

/// Gathers the copies that a call needs, and makes them in one launch. The matrices get their data then.
class Preparation {
 public:
  explicit Preparation(DType dtype) : size_(size_of(dtype)) {}

  /// A row of channels for each cell of each sample. It is copied unless each group's part of a row starts on a chunk.
  void add_rows(Matrix& matrix, const Operand& operand, int groups = 1);
  /// Each group's weights as [inputs, taps, outputs], and if `mirrored` with the taps reversed.
  void add_adjoint(Matrix& matrix, const Operand& weights, int groups, bool mirrored = false);

  void run(Queue& queue);

  static constexpr int kMostTurns = 4;

 private:
  void add(Matrix& matrix, const Turn& turn);

  int size_;
  int count_ = 0;
  std::array<Turn, kMostTurns> turns_;
  std::array<Matrix*, kMostTurns> matrices_{};
};

/// `add_rows` alone, for an array as rows of its last axis.
Matrix as_matrix(Queue& queue, const View& array, int groups = 1);
/// `add_adjoint` alone, for weights [outputs, *kernel, inputs].
Matrix adjoint_weights(Queue& queue, const View& weight, int groups, bool mirrored);

}  // namespace tapconv::cuda
