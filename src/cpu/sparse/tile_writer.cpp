#include "cpu/sparse/tile_writer.h"

#include <algorithm>
#include <numeric>

namespace tapconv::cpu {
namespace {

/// Makes room for a tap of so many pairs, and returns where their slots and sources go.
std::pair<std::uint8_t*, std::int32_t*> extend(Tile& tile, std::size_t pairs) {
  const std::size_t start = tile.slots.size();
  tile.slots.resize(start + pairs);
  tile.sources.resize(start + pairs);
  tile.starts.push_back(std::ssize(tile.slots));
  return {tile.slots.data() + start, tile.sources.data() + start};
}

}  // namespace

void TileWriter::start(Range places) {
  places_ = places;
  for (Tile* tile : {&reads_, &readers_}) {
    tile->slots.clear();
    tile->sources.clear();
    tile->starts.resize(1);
  }
}

void TileWriter::add_tap(std::span<const Hit> hits) {
  const auto [slots, sources] = extend(reads_, hits.size());
  for (std::size_t i = 0; i < hits.size(); ++i) {
    slots[i] = static_cast<std::uint8_t>(hits[i].slot);
    sources[i] = other_.rows(hits[i].entry).front();
  }
  if (!with_readers_) return;
  for (const auto [slot, entry] : hits) {
    if (!own_.is_lowest(places_.begin + slot)) continue;
    for (const std::int32_t row : other_.rows(entry)) {
      readers_.slots.push_back(static_cast<std::uint8_t>(slot));
      readers_.sources.push_back(row);
    }
  }
  readers_.starts.push_back(std::ssize(readers_.slots));
}

void TileWriter::add_centre() {
  const auto add_to = [&](Tile& tile) {
    const auto [slots, sources] = extend(tile, places_.size());
    std::iota(slots, slots + places_.size(), std::uint8_t{0});
    std::copy_n(&own_.order()[places_.begin], places_.size(), sources);
  };
  add_to(reads_);
  if (with_readers_) add_to(readers_);
}

}  // namespace tapconv::cpu
