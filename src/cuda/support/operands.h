// Packs operands into the form that the matrix products read. Copies live in the queue's scratch memory.
#pragma once

#include <array>
#include <cstdint>

#include "core/dense_call.h"
#include "cuda/gemm/problem.h"
#include "cuda/support/runtime.h"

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
struct Transpose {
  const std::byte* from = nullptr;
  std::int64_t from_outer = 0, from_part = 0, from_channel = 0, from_cell = 0;
  int outers = 1, parts = 1, channels = 1, cells = 1;
  bool to_tf32 = false;  ///< Whether it rounds float32 values.

  uint4* to = nullptr;
  int span = 1;  ///< How many cells a thread reads at once.
  Divisor near_chunks, spans, far_chunks, part_chunks;
  int blocks = 0;
};

/// Collects the copies that a call needs, and makes them all in one launch. A matrix that is copied has its `data` only
/// after `run`.
class OperandPacker {
 public:
  /// With `tf32`, float32 features and weights are for the tensor cores to multiply in TF32.
  explicit OperandPacker(DType dtype, bool tf32 = false)
      : size_(size_of(dtype)), tf32_(tf32 && dtype == DType::kFloat32) {}

  /// Makes `matrix` a row of channels for each cell of each sample. The operand is used in place if each group's part
  /// of a row already starts on a chunk.
  void add_rows(Matrix& matrix, const Operand& operand, int groups = 1) { add_rows(matrix, operand, groups, false); }
  /// `add_rows` for features that will be multiplied. Returns whether they are rounded to TF32, which is free where
  /// they are copied.
  bool add_features(Matrix& matrix, const Operand& features, int groups);
  /// Packs weights as [outputs, taps, inputs]. TF32 weights are rounded here, unless TMA will round them.
  void add_weights(Matrix& matrix, const Operand& weights);
  /// Packs each group's weights as [inputs, taps, outputs], and if `mirrored` with the taps reversed.
  void add_adjoint(Matrix& matrix, const Operand& weights, int groups, bool mirrored = false);

  void run(Queue& queue);

  static constexpr int kMostTransposes = 4;

 private:
  void add_rows(Matrix& matrix, const Operand& operand, int groups, bool to_tf32);
  void add(Matrix& matrix, const Transpose& transpose);

  int size_;
  bool tf32_;
  int count_ = 0;
  std::array<Transpose, kMostTransposes> transposes_;
  std::array<Matrix*, kMostTransposes> matrices_{};
};

/// `add_rows` alone, for an array as rows of its last axis.
Matrix as_matrix(Queue& queue, const View& array, int groups = 1);
/// `add_adjoint` alone, for weights [outputs, *kernel, inputs].
Matrix adjoint_weights(Queue& queue, const View& weight, int groups, bool mirrored);

}  // namespace tapconv::cuda
