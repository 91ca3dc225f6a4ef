// Folding over a table of links, from either end.
#pragma once

#include <cstdint>
#include <type_traits>
#include <variant>

#include "core/backend.h"
#include "core/generic/fold.h"
#include "core/generic/ordering.h"

namespace tapconv::detail {

struct Reduce : FoldArguments {
  static constexpr std::string_view kName = "reduce";
};
struct ReduceGrad : FoldArguments {
  static constexpr std::string_view kName = "reduce_grad";
};

using ReduceJobs = JobList<Reduce, ReduceGrad>;

/// A `RowTable`. Its links are numbered row-major.
struct LinkTable {
  const std::int32_t* rows = nullptr;
  const void* weights = nullptr;
  int width = 0;

  template <class Value>
  [[nodiscard]] constexpr Value weight(std::int64_t link) const {
    return weights == nullptr ? 1 : static_cast<const Value*>(weights)[link];
  }
};

/// Each row reads the rows that the table lists for it.
template <class Fold>
struct Gather {
  Fold fold;
  LinkTable table;

  constexpr void operator()(std::int64_t step) const {
    const auto [row, column] = fold.share(step);
    const std::int64_t first = std::int64_t{row} * table.width;
    typename Fold::Partial total;
    for (std::int64_t link = first; link < first + table.width; ++link) {
      const int source = table.rows[link];
      if (source < 0 || source >= fold.from_rows) continue;
      fold.add(total, row, column, source, table.weight<typename Fold::Value>(link));
    }
    fold.finish(total, row, column);
  }
};

/// Each row reads the rows that list it. Sorted by the row that they name, its links lie side by side.
///
/// One row may have nearly all of them, as a sample does in global pooling. So the sorted links are cut into blocks of
/// 32, of 32 * 32 and so on, and every block that belongs to one row is folded in advance from the level below it.
/// No step then takes in more than 62 terms a level.
template <class Fold>
struct Scatter {
  using Partial = typename Fold::Partial;
  static constexpr int kLevelBits = 5;

  Fold fold;
  LinkTable table;
  Sorted links;
  const int* starts;  ///< Where each row's links begin, and then where the last row's end.
  Partial* blocks;    ///< [block, chunk], level after level from level 1.
  int level;          ///< The level whose blocks are folded. One above the highest level folds whole rows.

  static constexpr std::int64_t length(int level) { return std::int64_t{1} << (kLevelBits * level); }
  [[nodiscard]] constexpr int block_count(int level) const {
    return static_cast<int>(std::int64_t{links.count} >> (kLevelBits * level));
  }
  [[nodiscard]] constexpr std::int64_t blocks_below(int level) const {
    std::int64_t count = 0;
    for (int lower = 1; lower < level; ++lower) count += block_count(lower);
    return count;
  }
  [[nodiscard]] constexpr Partial& block_at(int level, std::int64_t place, int column) const {
    return blocks[fold.steps(blocks_below(level) + (place >> (kLevelBits * level))) + column / Fold::kWidth];
  }

  /// Folds the links in [begin, end), all of them the row's, in the largest blocks that are ready.
  [[nodiscard]] constexpr Partial fold_range(int row, int column, std::int64_t begin, std::int64_t end) const {
    Partial total;
    for (std::int64_t place = begin; place < end;) {
      int taken = 0;
      while (taken + 1 < level && (place & (length(taken + 1) - 1)) == 0 && place + length(taken + 1) <= end) ++taken;
      if (taken == 0) {
        const int link = links.indices[place];
        fold.add(total, row, column, link / table.width, table.weight<typename Fold::Value>(link));
      } else {
        fold.merge(total, block_at(taken, place, column));
      }
      place += length(taken);
    }
    return total;
  }

  constexpr void operator()(std::int64_t step) const {
    const auto [list, column] = fold.share(step);
    const bool last = block_count(level) == 0;
    const std::int64_t begin = last ? starts[list] : list * length(level);
    const std::int64_t end = last ? starts[list + 1] : begin + length(level);
    const int row = last ? list : static_cast<int>(links.keys[begin]);
    if (!last && (row == fold.to_rows || links.keys[end - 1] != row)) return;
    const Partial total = fold_range(row, column, begin, end);
    if (last) {
      fold.finish(total, row, column);
    } else {
      block_at(level, begin, column) = total;
    }
  }
};

/// Links that name no row sort last.
struct RowOfLink {
  const std::int32_t* rows;
  int limit;

  constexpr std::int64_t operator()(std::int64_t link) const {
    return rows[link] >= 0 && rows[link] < limit ? rows[link] : limit;
  }
};

struct FindStarts {
  Sorted links;
  int* starts;

  constexpr void operator()(std::int64_t row) const { starts[row] = links.lower_bound(row); }
};

/// The table has a list for each row of `from` if it `scatters`, and otherwise for each row of `to`.
template <class Machine, class Fold>
void fold_table(Machine& machine, const Fold& fold, const LinkTable& table, bool scatters) {
  if (!scatters) return machine.each(fold.steps(fold.to_rows), Gather<Fold>{fold, table});

  const Sorted links = machine.sort(fold.from_rows * table.width, fold.to_rows, RowOfLink{table.rows, fold.to_rows});
  int* starts = machine.template scratch<int>(fold.to_rows + 1);
  machine.each(fold.to_rows + 1, FindStarts{links, starts});

  Scatter<Fold> scatter{fold, table, links, starts, nullptr, 1};
  // Each level has a 32nd of the blocks of the one below, so together they have less than a 31st of the links.
  scatter.blocks = machine.template scratch<typename Fold::Partial>(fold.steps(links.count / (scatter.length(1) - 1)));
  for (; scatter.block_count(scatter.level) > 0; ++scatter.level) {
    machine.each(fold.steps(scatter.block_count(scatter.level)), scatter);
  }
  machine.each(fold.steps(fold.to_rows), scatter);
}

template <class Machine>
void execute(Machine& machine, const FoldArguments& job) {
  if (job.to.shape.volume() == 0) return;
  machine.with_features(job.from.dtype, [&]<class Features>(std::type_identity<Features>) {
    const Fold<Features> fold(job);
    if (fold.from_rows == 0) return fold_table(machine, fold, LinkTable{}, false);
    const auto* table = std::get_if<RowTable>(&job.links);
    if (table == nullptr) return machine.fold_map(std::get<Map>(job.links).data(), fold);
    const LinkTable links{table->rows.as<const std::int32_t>(), table->weights ? table->weights->data : nullptr,
                          static_cast<int>(table->rows.shape[1])};
    fold_table(machine, fold, links, table->scatters != job.gradient);
  });
}

}  // namespace tapconv::detail
