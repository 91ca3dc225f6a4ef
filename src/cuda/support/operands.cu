#include "cuda/support/operands.h"

#include "cuda/gemm/tf32.cuh"
#include "cuda/ptx/launch.cuh"
#include "cuda/support/elements.cuh"

namespace tapconv::cuda {
namespace {

using Transposes = std::array<Transpose, OperandPacker::kMostTransposes>;

/// A thread writes one chunk of each of a few cells, which it transposes in its registers. A warp covers a few chunks
/// by a few cells, so that it moves whole sectors on both sides.
template <class Bits>
__global__ void transpose_arrays(const __grid_constant__ Transposes transposes) {
  using Chunk = Vector<Bits>;
  int block = static_cast<int>(blockIdx.x);
  int which = 0;
  for (; block >= transposes[which].blocks; ++which) block -= transposes[which].blocks;
  const Transpose& transpose = transposes[which];
  std::int64_t outer = std::int64_t{block} * Queue::kThreads + threadIdx.x;
  const int near = transpose.near_chunks.take(outer);
  const int cell = transpose.spans.take(outer) * transpose.span;
  const int chunk = transpose.far_chunks.take(outer) * transpose.near_chunks.value + near;
  int part = chunk;
  const int channel = transpose.part_chunks.take(part) * Chunk::kSize;
  const int row_chunks = transpose.parts * transpose.part_chunks.value;
  const Bits* from = reinterpret_cast<const Bits*>(transpose.from) + outer * transpose.from_outer +
                     part * transpose.from_part + channel * transpose.from_channel + cell * transpose.from_cell;
  Chunk* to = reinterpret_cast<Chunk*>(transpose.to) + (outer * transpose.cells + cell) * row_chunks + chunk;
  const int channels = transpose.channels - channel;
  ptx::pdl_wait_and_trigger();
  if (outer >= transpose.outers || part >= transpose.parts) return;

  const auto move = [&]<int kSpan>(std::integral_constant<int, kSpan>) {
    using Cells = std::conditional_t<kSpan == 1, Bits, std::conditional_t<kSpan == Chunk::kSize, uint4, uint2>>;
    Cells read[Chunk::kSize];
#pragma unroll
    for (int i = 0; i < Chunk::kSize; ++i) {
      read[i] = i < channels ? *reinterpret_cast<const Cells*>(from + i * transpose.from_channel) : Cells{};
    }
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      Chunk transposed;
#pragma unroll
      for (int i = 0; i < Chunk::kSize; ++i) transposed.values[i] = reinterpret_cast<const Bits*>(read + i)[j];
      if constexpr (sizeof(Bits) == sizeof(float)) {
#pragma unroll
        for (Bits& value : transposed.values) value = transpose.to_tf32 ? rounded_for_tf32(value) & kTf32Bits : value;
      }
      to[std::int64_t{j} * row_chunks] = transposed;
    }
  };
  if (transpose.span == 1) return move(std::integral_constant<int, 1>{});
  if (transpose.span < Chunk::kSize) return move(std::integral_constant<int, Chunk::kSize / 2>{});
  move(std::integral_constant<int, Chunk::kSize>{});
}

}  // namespace

Operand rows_of(const View& array) {
  const auto channels = static_cast<int>(array.shape.back());
  const auto rows = static_cast<int>(array.shape.volume() / channels);
  const int samples = array.shape.rank() > 2 ? static_cast<int>(array.shape[0]) : 1;
  return {{array.data, true}, samples, channels, rows / samples};
}

bool OperandPacker::add_features(Matrix& matrix, const Operand& features, int groups) {
  const int earlier = count_;
  add_rows(matrix, features, groups);
  if (count_ == earlier) return false;
  transposes_[earlier].to_tf32 = tf32_;
  return tf32_;
}

void OperandPacker::add_weights(Matrix& matrix, const Operand& weights) {
  add_rows(matrix, weights, 1, tf32_ && round_up(weights.channels * size_, kChunkBytes) % kLineBytes != 0);
}

void OperandPacker::add_rows(Matrix& matrix, const Operand& operand, int groups, bool to_tf32) {
  const auto& [array, samples, channels, cells] = operand;
  const int bytes = round_up(channels / groups * size_, kChunkBytes);
  matrix = {static_cast<const std::byte*>(array.data), bytes, groups * bytes};
  const bool in_place = array.channels_last && matrix.row_bytes == channels * size_ && lies_on_chunk(array.data);
  if (cells == 0 || (in_place && !to_tf32)) return;
  const std::int64_t channel_pitch = array.channels_last ? 1 : cells;
  add(matrix, {.from = matrix.data,
               .from_outer = std::int64_t{channels} * cells,
               .from_part = channels / groups * channel_pitch,
               .from_channel = channel_pitch,
               .from_cell = array.channels_last ? channels : 1,
               .outers = samples,
               .parts = groups,
               .channels = channels / groups,
               .cells = cells,
               .to_tf32 = to_tf32});
}

void OperandPacker::add_adjoint(Matrix& matrix, const Operand& weights, int groups, bool mirrored) {
  const auto& [array, outputs, inputs, taps] = weights;
  const int bytes = round_up(outputs / groups * size_, kChunkBytes);
  matrix = {nullptr, bytes, bytes};
  const std::int64_t fan_in = std::int64_t{inputs} * taps;
  // Where inputs and then taps are already in order, they go as one axis.
  const int parts = array.channels_last ? taps : 1;
  add(matrix, {.from = static_cast<const std::byte*>(array.data) + (mirrored ? (fan_in - inputs) * size_ : 0),
               .from_outer = outputs / groups * fan_in,
               .from_part = parts == 1 ? 0
                            : mirrored ? -inputs
                                       : inputs,
               .from_channel = fan_in,
               .from_cell = 1,
               .outers = groups,
               .parts = parts,
               .channels = outputs / groups,
               .cells = static_cast<int>(fan_in / parts),
               .to_tf32 = tf32_});
}

void OperandPacker::add(Matrix& matrix, const Transpose& transpose) {
  const int side = kChunkBytes / size_;
  matrices_.at(count_) = &matrix;
  Transpose& added = transposes_[count_++] = transpose;
  for (const int span : {side / 2, side}) {
    const auto start = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(transpose.from) / size_);
    if (transpose.from_cell == 1 &&
        (start | transpose.cells | transpose.from_outer | transpose.from_part | transpose.from_channel) % span == 0)
      added.span = span;
  }
  added.part_chunks = Divisor(ceil_div(transpose.channels, side));
  const int row_chunks = transpose.parts * added.part_chunks.value;
  added.far_chunks = Divisor(ceil_div(row_chunks, transpose.from_channel == 1 ? 32 : 4));
  added.near_chunks = Divisor(ceil_div(row_chunks, added.far_chunks.value));
  added.spans = Divisor(transpose.cells / added.span);
  const std::int64_t threads =
      std::int64_t{transpose.outers} * added.far_chunks.value * added.spans.value * added.near_chunks.value;
  added.blocks = static_cast<int>(ceil_div<std::int64_t>(threads, Queue::kThreads));
}

void OperandPacker::run(Queue& queue) {
  if (count_ == 0) return;
  queue.scratch_arrays([&](Arena& arena) {
    for (Transpose& transpose : std::span(transposes_).first(count_)) {
      transpose.to = arena.take<uint4>(std::int64_t{transpose.outers} * transpose.cells * transpose.parts *
                                       transpose.part_chunks.value);
    }
  });
  std::int64_t blocks = 0;
  for (int i = 0; i < count_; ++i) {
    matrices_[i]->data = reinterpret_cast<const std::byte*>(transposes_[i].to);
    blocks += transposes_[i].blocks;
  }
  const auto kernel = size_ == 2   ? transpose_arrays<std::uint16_t>
                      : size_ == 4 ? transpose_arrays<std::uint32_t>
                                   : transpose_arrays<std::uint64_t>;
  queue.launch(kernel, blocks * Queue::kThreads, transposes_);
}

Matrix as_matrix(Queue& queue, const View& array, int groups) {
  Matrix matrix;
  OperandPacker packer(array.dtype);
  packer.add_rows(matrix, rows_of(array), groups);
  packer.run(queue);
  return matrix;
}

Matrix adjoint_weights(Queue& queue, const View& weight, int groups, bool mirrored) {
  Matrix matrix;
  OperandPacker packer(weight.dtype);
  packer.add_adjoint(matrix, rows_of(weight), groups, mirrored);
  packer.run(queue);
  return matrix;
}

}  // namespace tapconv::cuda
