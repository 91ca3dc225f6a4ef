// Validates the operations that are no matrix product, and hands each to its device as a job.

#include "core/generic/jobs.h"

#include <algorithm>
#include <bit>
#include <span>

#include "core/check.h"
#include "core/check_sites.h"
#include "tapconv/dense.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::check_apart;
using detail::require;

void run(const Context& context, Device device, const detail::Job& job) {
  if (device.kind == Device::Kind::kCuda) return detail::run_on_cuda(context, device, job);
  detail::run_on_cpu(context, job);
}

constexpr bool is_floating(DType dtype) { return dtype != DType::kInt32 && dtype != DType::kInt64; }

/// Requires an array of exactly this kind, on the device of `other`.
void check_array(const Argument& argument, DType dtype, const Shape& shape, const Argument& other) {
  const auto& [name, view] = argument;
  require(view.device == other.view.device, name, " is on ", view.device, ", but ", other.name, " is on ",
          other.view.device);
  require(view.dtype == dtype, name, " must be ", dtype, ", not ", view.dtype);
  require(view.shape == shape, name, " must have shape ", shape, ", not ", view.shape);
  detail::check_memory(argument);
}

void check_channels(const char* name, std::int64_t channels) {
  require(channels <= kMaxChannels, name, " has ", channels, " channels, but the limit is ", kMaxChannels);
}

detail::SiteSet checked_int32_sites(const Sites& sites, std::optional<std::int64_t> batch_size) {
  require(sites.coords.dtype == DType::kInt32, "coords must be int32, not ", sites.coords.dtype);
  return detail::checked_sites(sites, batch_size);
}

// Reductions

void check_links(const Map& map, Reduction /*reduction*/, const Argument& input, const Argument& output) {
  require(input.view.device == map.device(), input.name, " is on ", input.view.device, ", but the sites are on ",
          map.device());
  for (const auto& [side, rows] : {std::pair{input, map.input_rows()}, std::pair{output, map.output_rows()}}) {
    require(side.view.shape[0] == rows, side.name, " has ", side.view.shape[0], " rows, but the map has ", rows);
  }
}

void check_links(const RowTable& table, Reduction reduction, const Argument& input, const Argument& output) {
  const Argument rows{"rows", table.rows};
  detail::check_table(rows, "links");
  const Shape& shape = table.rows.shape;
  require(std::max(shape.volume(), shape[1]) <= kMaxRows, "rows has shape ", shape, ", but the limit is ", kMaxRows,
          " links");
  check_array(rows, DType::kInt32, {(table.scatters ? input : output).view.shape[0], shape[1]}, input);
  if (!table.weights) return;
  require(reduction == Reduction::kSum, "only a sum takes weights");
  const DType dtype = input.view.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  check_array({"weights", *table.weights}, dtype, shape, input);
}

void check_written(const Argument& result, const Links& links, const Argument& operand) {
  check_apart(result, operand);
  const auto* table = std::get_if<RowTable>(&links);
  if (table != nullptr) check_apart(result, {"rows", table->rows});
  if (table != nullptr && table->weights) check_apart(result, {"weights", *table->weights});
}

/// `input` and `output` are those of the reduction, or their gradients.
void run_reduction(const Context& context, const Links& links, Reduction reduction, bool gradient,
                   const Argument& input, const Argument& output, const std::optional<View>& trace) {
  const Argument& from = gradient ? output : input;
  const Argument& to = gradient ? input : output;
  require(reduction <= Reduction::kMax, "unknown reduction ", static_cast<int>(reduction));
  require(is_floating(from.view.dtype), from.name, " must be float16, bfloat16, float32 or float64, not ",
          from.view.dtype);
  detail::check_table(from, "channels");
  detail::check_table(to, "channels");
  check_channels(from.name, from.view.shape[1]);
  check_array(to, from.view.dtype, {to.view.shape[0], from.view.shape[1]}, from);
  std::visit([&](const auto& chosen) { check_links(chosen, reduction, input, output); }, links);
  check_written(to, links, from);

  if (!trace) {
    require(!gradient || reduction == Reduction::kSum, "the gradient of a mean or maximum needs a trace");
  } else {
    require(reduction != Reduction::kSum, "a sum has no trace");
    const Shape& shape = output.view.shape;
    check_array({"trace", *trace}, DType::kInt32, reduction == Reduction::kMax ? shape : Shape{shape[0]}, from);
    check_apart(to, {"trace", *trace});
    if (!gradient) check_written({"trace", *trace}, links, from);
  }
  run(context, from.view.device,
      detail::Reduce{links, reduction, gradient, from.view, to.view, trace.value_or(View{})});
}

// Lookups

/// Checks a search that finds `width` rows for each point.
void check_search(const detail::SiteSet& sites, const View& points, const Argument& rows, std::int64_t width) {
  const Argument coords{"coords", sites.coords};
  require(points.dtype == DType::kInt32 || points.dtype == DType::kFloat32 || points.dtype == DType::kFloat64,
          "points must be int32, float32 or float64, not ", points.dtype);
  detail::check_table({"points", points}, "1 + dimensions");
  check_array({"points", points}, points.dtype, {points.shape[0], sites.coords.shape[1]}, coords);
  check_array(rows, DType::kInt32, {points.shape[0], width}, coords);
  check_apart(rows, {"points", points});
  check_apart(rows, coords);
}

// Dense arrays

/// The grid of [batch, channels, *grid].
Shape checked_dense_grid(const View& dense) {
  require(dense.shape.rank() >= 3, "dense must have shape [batch, channels, *grid], not ", dense.shape);
  detail::check_memory({"dense", dense});
  check_channels("dense", dense.shape[1]);
  return Shape(std::span(dense.shape.begin() + 2, dense.shape.end()));
}

void copy_dense(const Context& context, const View& coords, const View& features, const View& dense, bool to_dense) {
  const Shape grid = checked_dense_grid(dense);
  const detail::SiteSet sites = checked_int32_sites({coords, grid}, dense.shape[0]);
  check_array({"dense", dense}, dense.dtype, dense.shape, {"coords", coords});
  check_array({"features", features}, dense.dtype, {coords.shape[0], dense.shape[1]}, {"coords", coords});
  check_apart({"dense", dense}, {"features", features});
  check_apart(to_dense ? Argument{"dense", dense} : Argument{"features", features}, {"coords", coords});
  run(context, coords.device, detail::CopyDense{sites, features, dense, to_dense});
}

// Curves

void serialize(const Context& context, Curve curve, const Sites& sites, std::int64_t batch_size, const View& codes,
               bool decodes) {
  require(curve <= Curve::kHilbert, "unknown curve ", static_cast<int>(curve));
  const detail::SiteSet checked = checked_int32_sites(sites, batch_size);
  const auto bits_below = [](std::int64_t count) {
    return count == 0 ? 0 : static_cast<int>(std::bit_width(static_cast<std::uint64_t>(count - 1)));
  };
  const int bits = bits_below(*std::ranges::max_element(sites.grid));
  const int total = bits_below(batch_size) + sites.grid.rank() * bits;
  require(total <= 63, "codes for the grid ", sites.grid, " with batch size ", batch_size, " need ", total,
          " bits, but the limit is 63");
  check_array({"codes", codes}, DType::kInt64, {sites.coords.shape[0]}, {"coords", sites.coords});
  check_apart({"codes", codes}, {"coords", sites.coords});
  run(context, codes.device, detail::Serialize{checked, curve, bits, codes, decodes});
}

}  // namespace

void reduce(const Context& context, const Links& links, Reduction reduction, const View& input, const View& output,
            const std::optional<View>& trace) {
  run_reduction(context, links, reduction, false, {"input", input}, {"output", output}, trace);
}

void reduce_grad(const Context& context, const Links& links, Reduction reduction, const View& output_grad,
                 const View& input_grad, const std::optional<View>& trace) {
  const auto* map = std::get_if<Map>(&links);
  require(map == nullptr || map->data().reversible, "the gradient of a reduction needs a reversible map");
  run_reduction(context, links, reduction, true, {"input_grad", input_grad}, {"output_grad", output_grad}, trace);
}

void find_rows(const Context& context, const Sites& sites, const View& points, const Shape& scale, const View& rows,
               std::optional<std::int64_t> batch_size) {
  const detail::SiteSet checked = checked_int32_sites(sites, batch_size);
  require(scale.rank() == sites.grid.rank(), "the scale ", scale, " must have as many axes as the grid ", sites.grid);
  for (const std::int64_t factor : scale) {
    require(factor >= 1 && factor <= kMaxExtent, "the scale must be between 1 and ", kMaxExtent, ", not ", scale);
  }
  check_search(checked, points, {"rows", rows}, 1);
  run(context, points.device, detail::FindRows{checked, points, detail::right_aligned(scale), rows});
}

void find_corners(const Context& context, const Sites& sites, const View& points, const View& rows, const View& weights,
                  std::optional<std::int64_t> batch_size) {
  const detail::SiteSet checked = checked_int32_sites(sites, batch_size);
  check_search(checked, points, {"rows", rows}, 1 << sites.grid.rank());
  require(weights.dtype == DType::kFloat32 || weights.dtype == DType::kFloat64,
          "weights must be float32 or float64, not ", weights.dtype);
  check_array({"weights", weights}, weights.dtype, rows.shape, {"rows", rows});
  for (const Argument& other : {Argument{"rows", rows}, {"points", points}, {"coords", sites.coords}}) {
    check_apart({"weights", weights}, other);
  }
  run(context, points.device, detail::FindCorners{checked, points, rows, weights});
}

PrunedSites prune_sites(const Context& context, const Sites& sites, const View& keep) {
  const View coords = checked_int32_sites(sites, std::nullopt).coords;
  check_array({"keep", keep}, DType::kInt32, {coords.shape[0]}, {"coords", coords});
  PrunedSites result;
  run(context, coords.device, detail::Prune{coords, keep, result});
  return result;
}

void to_dense(const Context& context, const View& coords, const View& features, const View& dense) {
  copy_dense(context, coords, features, dense, true);
}

void from_dense(const Context& context, const View& coords, const View& dense, const View& features) {
  copy_dense(context, coords, features, dense, false);
}

Array nonzero_sites(const Context& context, const View& dense) {
  const Shape shape = checked_dense_grid(dense);
  const detail::Grid grid = detail::checked_grid(shape, dense.shape[0]);
  require(grid.samples * shape.volume() <= kMaxRows, "dense has ", grid.samples * shape.volume(),
          " cells, but the limit for finding its sites is ", kMaxRows);
  Array coords;
  run(context, dense.device, detail::FindNonzero{dense, grid, coords});
  return coords;
}

void encode_sites(const Context& context, Curve curve, const Sites& sites, std::int64_t batch_size, const View& codes) {
  serialize(context, curve, sites, batch_size, codes, false);
}

void decode_sites(const Context& context, Curve curve, const View& codes, const Sites& sites) {
  serialize(context, curve, sites, 1, codes, true);
}

}  // namespace tapconv
