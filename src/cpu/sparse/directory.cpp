#include "cpu/sparse/directory.h"

#include <limits>
#include <utility>

namespace tapconv::cpu {

Directory::Directory(const Context& context, const detail::SiteSet& sites)
    : sites_(sites),
      sorted_(sort(context)),
      keys_(context, row_count() + kSentinels),
      starts_(context, row_count() + 1) {
  const auto rows = static_cast<std::int32_t>(row_count());
  std::int64_t previous = kOutside;
  for (std::int32_t place = 0; place < rows; ++place) {
    keys_[size_] = sorted_.keys[place];
    starts_[size_] = place;
    size_ += sorted_.keys[place] != previous ? 1 : 0;
    previous = sorted_.keys[place];
  }
  std::fill_n(&keys_[size_], kSentinels, std::numeric_limits<std::int64_t>::max());
  starts_[size_] = rows;
}

SortedRows Directory::sort(const Context& context) const {
  constexpr std::int64_t kPieceRows = 16384;
  Storage<std::int64_t> keys(context, row_count());
  for_each_piece(context, row_count(), kPieceRows, [&](Range range) {
    for (std::int64_t row = range.begin; row < range.end; ++row) keys[row] = key_of(grid().locate(coords(row)).cell);
  });
  return sort_rows(context, std::move(keys), row_count());
}

}  // namespace tapconv::cpu
