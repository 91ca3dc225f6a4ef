// The CPU as the machine of core/generic/machine.h: threads take runs of steps.

#include "cpu/runtime/machine.h"

#include <array>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/generic/machine.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/simd/instruction_sets.h"
#include "cpu/simd/matrix.h"
#include "cpu/sparse/map.h"
#include "cpu/sparse/sort.h"

namespace tapconv::cpu {
namespace {

constexpr std::int64_t kStepsPerTask = 2048;
constexpr std::int64_t kBytesPerTask = std::int64_t{1} << 20;

/// A `Matrix` with the interface of `detail::Chunks`. GCC would unroll loops over narrower chunks instead of
/// vectorising them.
template <class T>
class MatrixChunks {
 public:
  static constexpr int kWidth = 32;
  using Value = T;
  using Values = std::array<Value, kWidth>;

  MatrixChunks(const View& view, int /*columns*/) : matrix_(view, instruction_set()) {}

  [[nodiscard]] Values load(std::int64_t row, int column) const {
    Values values{};
    matrix_.load(row, chunk_at(column), values.data());
    return values;
  }
  void store(std::int64_t row, int column, const Values& values) const {
    matrix_.store(row, chunk_at(column), values.data());
  }

 private:
  [[nodiscard]] Range chunk_at(int column) const { return Range::piece(column / kWidth, kWidth, matrix_.columns()); }

  Matrix<T> matrix_;
};

class Machine {
 public:
  explicit Machine(const Context& context) : context_(context) {}

  template <class T>
  T* scratch(std::int64_t count) {
    return static_cast<T*>(scratch_.emplace_back(allocate(context_, count * sizeof(T))).get());
  }

  [[nodiscard]] Array array(DType dtype, const Shape& shape) const { return make_array(context_, dtype, shape); }

  void clear(const View& view) const {
    for_each_piece(context_, static_cast<std::int64_t>(view.bytes()), kBytesPerTask,
                   [&](Range bytes) { std::memset(view.as<char>() + bytes.begin, 0, bytes.size()); });
  }

  static void transfer(const void* from, void* to, std::size_t bytes) { std::memcpy(to, from, bytes); }

  template <class Step>
  void each(std::int64_t count, const Step& step) const {
    for_each_piece(context_, count, kStepsPerTask, [&](Range steps) {
      for (std::int64_t index = steps.begin; index < steps.end; ++index) step(index);
    });
  }

  template <class KeyOf>
  detail::Sorted sort(int count, std::int64_t /*largest*/, const KeyOf& key_of) {
    Storage<std::int64_t> keys(context_, count);
    each(count, [&](std::int64_t index) { keys[index] = key_of(index); });
    const SortedRows& sorted = sorted_.emplace_back(sort_rows(context_, std::move(keys), count));
    return {sorted.keys.data(), sorted.rows.data(), count};
  }

  static int accumulate(int* values, int count) { return *(std::partial_sum(values, values + count, values) - 1); }

  template <class Body>
  static void with_features(DType dtype, const Body& body) {
    if (dtype == DType::kFloat64) return body(std::type_identity<MatrixChunks<double>>{});
    body(std::type_identity<MatrixChunks<float>>{});
  }

  /// A tile lists its pairs tap by tap, so each of its rows keeps a partial result while a chunk is folded.
  template <class Fold>
  void fold_map(const detail::MapData& data, const Fold& fold) const {
    const TiledMap& map = tiled(data);
    const Tiling& tiling = fold.gradient ? map.adjoint.value() : map.forward;
    for_each_task(context_, tiling.tile_count(), [&](std::int64_t tile, int /*worker*/) {
      const auto rows = tiling.rows_of(tile);
      std::vector<typename Fold::Partial> totals;
      for (int column = 0; column < fold.chunks * Fold::kWidth; column += Fold::kWidth) {
        totals.assign(rows.size(), {});
        for (int tap = 0; tap < map.taps(); ++tap) {
          const auto [slots, sources, count] = tiling.pairs(tile, tap);
          for (std::int64_t i = 0; i < count; ++i) fold.add(totals[slots[i]], rows[slots[i]], column, sources[i]);
        }
        for (std::size_t slot = 0; slot < rows.size(); ++slot) fold.finish(totals[slot], rows[slot], column);
      }
    });
  }

 private:
  const Context& context_;
  std::vector<Buffer> scratch_;
  std::vector<SortedRows> sorted_;
};

struct Runner {
  template <class Job>
  static detail::ResultOf<Job> run(const Context& context, Device /*device*/, const Job& job) {
    Machine machine(context);
    return detail::execute(machine, job);
  }
};

}  // namespace

void add_generic_jobs(detail::Backend& backend) { detail::add_generic_jobs<Runner>(backend); }

}  // namespace tapconv::cpu
