// Builds maps between two sets of sites, by merging each tap's targets with the other side's sorted cells.

#include <array>
#include <utility>

#include "cpu/sparse/directory.h"
#include "cpu/sparse/map.h"
#include "cpu/sparse/reach.h"
#include "cpu/sparse/tile_writer.h"

namespace tapconv::cpu {
namespace {

/// The rows of `own` are the outputs of `stencil`.
Side search_side(const Context& context, const Directory& own, const Directory& other, const detail::Stencil& stencil,
                 bool with_readers) {
  return tile_side(context, own, other, with_readers, [&](Range places, TileWriter& writer) {
    std::array<Hit, kTileRows> hits;
    // Where each row's last probe left off. An undilated kernel's next tap mostly wants that very key, and unlike the
    // steps of a merge these look-ups do not wait for each other.
    std::array<std::int64_t, kTileRows> next_keys{};
    std::array<std::int32_t, kTileRows> next_entries{};
    Reach(own, places, stencil, other.grid()).for_each_tap([&](std::span<const Reach::Target> targets) {
      std::size_t count = 0;
      std::int64_t entry = targets.empty() ? 0 : other.find(key_of(targets.front().cell));
      for (const auto [cell, slot] : targets) {
        const std::int64_t key = key_of(cell);
        entry = next_keys[slot] == key ? next_entries[slot] : other.find_from(entry, key);
        const int found = other.keys()[entry] == key ? 1 : 0;
        next_keys[slot] = key + 1;
        next_entries[slot] = static_cast<std::int32_t>(entry) + found;
        hits[count] = {slot, static_cast<std::int32_t>(entry)};
        count += found;
      }
      writer.add_tap({hits.data(), count});
    });
  });
}

}  // namespace

std::shared_ptr<const TiledMap> conv_map(const Context& context, const detail::SiteSet& input,
                                         const detail::SiteSet& output, const detail::Stencil& stencil,
                                         bool reversible) {
  const Directory inputs(context, input);
  const Directory outputs(context, output);
  const detail::MapData data{
      input.coords.device, inputs.row_count(), outputs.row_count(), stencil.shape(input.grid.dimensions), false,
      reversible};
  const Side ahead = search_side(context, outputs, inputs, stencil, reversible);
  if (!reversible) return std::make_shared<TiledMap>(TiledMap{data, ahead.reads});
  const Side back = search_side(context, inputs, outputs, stencil.reversed(), true);
  return std::make_shared<TiledMap>(TiledMap{data, ahead.reads, back.readers, back.reads, ahead.readers});
}

std::shared_ptr<const TiledMap> transpose(const TiledMap& map) {
  detail::MapData data = map;
  std::swap(data.input_rows, data.output_rows);
  return std::make_shared<TiledMap>(
      TiledMap{data, map.transposed_forward.value(), map.transposed_adjoint, map.forward, map.adjoint});
}

}  // namespace tapconv::cpu
