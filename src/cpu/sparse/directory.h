// A set of sites sorted by cell, which is where maps look rows up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "core/backend.h"
#include "cpu/runtime/memory.h"
#include "cpu/runtime/parallel.h"
#include "cpu/sparse/sort.h"

namespace tapconv::cpu {

/// A site's key is its cell plus one, which leaves zero for rows outside the grid.
constexpr std::int64_t key_of(std::int64_t cell) { return cell + 1; }
inline constexpr std::int64_t kOutside = key_of(-1);

/// Every row has a place in the sorted order, and every distinct site inside the grid an entry.
class Directory {
 public:
  Directory(const Context& context, const detail::SiteSet& sites);

  [[nodiscard]] const detail::Grid& grid() const { return sites_.grid; }
  [[nodiscard]] std::int64_t row_count() const { return sites_.coords.shape[0]; }
  [[nodiscard]] bool has_repeats() const { return starts_[size_] - starts_[0] > size_; }

  /// The row at each place.
  [[nodiscard]] const Storage<std::int32_t>& order() const { return sorted_.rows; }
  /// Whether the row at `place` is the lowest at its site.
  [[nodiscard]] bool is_lowest(std::int64_t place) const {
    return place == 0 || sorted_.keys[place] != sorted_.keys[place - 1];
  }
  /// Calls `body(slot, site)` for the rows at these places, with slots counted from the first.
  template <class Body>
  void for_each_site(Range places, const Body& body) const {
    for (int slot = 0; slot < places.size(); ++slot) __builtin_prefetch(coords(sorted_.rows[places.begin + slot]));
    for (int slot = 0; slot < places.size(); ++slot) body(slot, site_at(places.begin + slot));
  }

  /// An entry's key. The entry after the last has one that is larger than any site's.
  [[nodiscard]] const std::int64_t* keys() const { return keys_.data(); }
  /// The first entry whose key is not less than `key`.
  [[nodiscard]] std::int64_t find(std::int64_t key) const {
    return std::lower_bound(keys(), keys() + size_, key) - keys();
  }
  /// As `find`, for a key that lies at `entry` or rarely more than a few entries on. Counting the smaller keys among
  /// those entries is faster than a loop, whose exit would be mispredicted.
  [[nodiscard]] std::int64_t find_from(std::int64_t entry, std::int64_t key) const {
    int behind = 0;
    do {
      behind = 0;
      for (int ahead = 0; ahead < kSentinels; ++ahead) behind += keys_[entry + ahead] < key ? 1 : 0;
      entry += behind;
    } while (behind == kSentinels);
    return entry;
  }
  /// The rows at an entry's site, lowest first.
  [[nodiscard]] std::span<const std::int32_t> rows(std::int32_t entry) const {
    return {sorted_.rows.data() + starts_[entry], sorted_.rows.data() + starts_[entry + 1]};
  }

 private:
  /// This many sentinel keys, larger than any target, follow the last entry, so that a search needs no test for the
  /// end.
  static constexpr int kSentinels = 4;

  [[nodiscard]] const std::int32_t* coords(std::int64_t row) const {
    return sites_.coords.as<const std::int32_t>() + row * sites_.coords.shape[1];
  }
  /// `Grid::locate`, without repeating the checks and products that went into the key.
  [[nodiscard]] detail::Site site_at(std::int64_t place) const {
    if (sorted_.keys[place] == kOutside) return {};
    const std::int32_t* row = coords(sorted_.rows[place]);
    const int dimensions = grid().dimensions;
    const auto from_end = [&](int back) { return back < dimensions ? row[dimensions - back] : 0; };
    return {sorted_.keys[place] - key_of(0), {from_end(3), from_end(2), from_end(1), from_end(0)}, row[0]};
  }
  [[nodiscard]] SortedRows sort(const Context& context) const;

  detail::SiteSet sites_;
  SortedRows sorted_;
  Storage<std::int64_t> keys_;
  Storage<std::int32_t> starts_;  ///< The place of each entry's first row.
  std::int64_t size_ = 0;
};

}  // namespace tapconv::cpu
