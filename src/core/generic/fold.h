// The arithmetic of reductions and their gradients, on one chunk of channels.
//
// A gradient is a sum over the same links from their other end, so both fold rows of `from` into a row of `to`.
#pragma once

#include <array>
#include <cstdint>

#include "core/backend.h"
#include "core/generic/chunks.h"
#include "core/geometry.h"
#include "tapconv/reduce.h"

namespace tapconv::detail {

/// The arguments of a reduction or of its gradient.
struct FoldArguments {
  const Links& links;
  Reduction reduction;
  bool gradient;  ///< Whether `from` is the output's gradient and `to` the input's.
  View from, to;
  View counts_or_argmax;  ///< Its data is null if the caller gave none.
};

template <class Features>
class Fold {
 public:
  using Value = typename Features::Value;
  static constexpr int kWidth = Features::kWidth;

  /// The partial result of some of a row's links.
  struct alignas(16) Partial {
    std::array<Value, kWidth> values{};
    std::array<int, kWidth> winners{};
    int links = 0;
  };

  /// One step's share: a chunk of a list of links.
  struct Share {
    int list, column;
  };

  explicit Fold(const FoldArguments& job)
      : from_rows(static_cast<int>(job.from.shape[0])),
        to_rows(static_cast<int>(job.to.shape[0])),
        chunks(ceil_div(channels_of(job), kWidth)),
        gradient(job.gradient),
        reduction_(job.reduction),
        from_(job.from, channels_of(job)),
        to_(job.to, channels_of(job)),
        winners_(job.counts_or_argmax, channels_of(job)),
        counts_(job.counts_or_argmax.as<int>()) {}

  /// Consecutive steps take consecutive chunks, which makes a GPU's accesses contiguous.
  [[nodiscard]] constexpr std::int64_t steps(std::int64_t lists) const { return lists * chunks; }
  [[nodiscard]] constexpr Share share(std::int64_t step) const {
    return {static_cast<int>(step / chunks), static_cast<int>(step % chunks) * kWidth};
  }

  /// Adds to the partial result the link by which `row` reads `source`.
  constexpr void add(Partial& total, int row, int column, int source, Value weight = 1) const {
    Partial term{from_.load(source, column), {}, 1};
    if (gradient && reduction_ == Reduction::kMean) weight /= static_cast<Value>(counts_[source]);
    if (gradient && reduction_ == Reduction::kMax) {
      const std::array<int, kWidth> winners = winners_.load(source, column);
      for (int i = 0; i < kWidth; ++i) {
        const Value value = term.values[i];
        term.values[i] = winners[i] == row ? value : 0;
      }
    }
    for (int i = 0; i < kWidth; ++i) {
      term.values[i] *= weight;
      term.winners[i] = source;
    }
    merge(total, term);
  }

  /// Merges `later` into `total`. `later` must have links, and they follow those of `total`.
  constexpr void merge(Partial& total, const Partial& later) const {
    if (gradient || reduction_ != Reduction::kMax) {
      for (int i = 0; i < kWidth; ++i) total.values[i] += later.values[i];
    } else {
      // Which value is greater is unpredictable, so this is written without branches. NaN beats every number, and
      // nothing beats NaN.
      const bool first = total.links == 0;
      for (int i = 0; i < kWidth; ++i) {
        const Value best = total.values[i], value = later.values[i];
        const int holder = total.winners[i], rival = later.winners[i];
        const bool wins = first | ((best == best) & !(value <= best));  // NOLINT(misc-redundant-expression)
        total.values[i] = wins ? value : best;
        total.winners[i] = wins ? rival : holder;
      }
    }
    total.links += later.links;
  }

  constexpr void finish(Partial total, int row, int column) const {
    if (!gradient && reduction_ == Reduction::kMean) {
      if (column == 0 && counts_ != nullptr) counts_[row] = total.links;
      const auto divisor = static_cast<Value>(total.links == 0 ? 1 : total.links);
      for (int i = 0; i < kWidth; ++i) total.values[i] /= divisor;
    }
    if (!gradient && reduction_ == Reduction::kMax && counts_ != nullptr) {
      for (int i = 0; i < kWidth; ++i) total.winners[i] = total.links == 0 ? -1 : total.winners[i];
      winners_.store(row, column, total.winners);
    }
    to_.store(row, column, total.values);
  }

  int from_rows, to_rows, chunks;
  bool gradient;

 private:
  static int channels_of(const FoldArguments& job) { return static_cast<int>(job.to.shape[1]); }

  Reduction reduction_;
  Features from_, to_;
  Chunks<int, int, kWidth> winners_;  ///< A maximum's argmax.
  int* counts_;                       ///< A mean's counts. It points to the same memory as `winners_`, and may be null.
};

}  // namespace tapconv::detail
