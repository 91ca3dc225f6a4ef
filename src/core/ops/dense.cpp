// Validates copies between rows and dense arrays.

#include "tapconv/dense.h"

#include <span>

#include "core/check.h"
#include "core/check_sites.h"
#include "core/generic/dense.h"

namespace tapconv {
namespace {

using detail::Argument;
using detail::check_apart;
using detail::check_array;
using detail::checked_int32_sites;
using detail::require;

/// The grid of [batch, channels, *grid].
Shape checked_dense_grid(const View& dense) {
  require(dense.shape.rank() >= 3, "dense must have shape [batch, channels, *grid], not ", dense.shape);
  detail::check_memory({"dense", dense});
  detail::check_channel_limit("dense", dense.shape[1]);
  return Shape(std::span(dense.shape.begin() + 2, dense.shape.end()));
}

detail::CopyDense checked_copy(const View& coords, const View& features, const View& dense, bool to_dense) {
  const Shape grid = checked_dense_grid(dense);
  const detail::SiteSet sites = checked_int32_sites({coords, grid}, dense.shape[0]);
  check_array({"dense", dense}, dense.dtype, dense.shape, {"coords", coords});
  check_array({"features", features}, dense.dtype, {coords.shape[0], dense.shape[1]}, {"coords", coords});
  check_apart({"dense", dense}, {"features", features});
  check_apart(to_dense ? Argument{"dense", dense} : Argument{"features", features}, {"coords", coords});
  return {sites, features, dense, to_dense};
}

}  // namespace

void to_dense(const Context& context, const View& coords, const View& features, const View& dense) {
  detail::run(context, coords.device, detail::ToDense{checked_copy(coords, features, dense, true)});
}

void from_dense(const Context& context, const View& coords, const View& dense, const View& features) {
  detail::run(context, coords.device, detail::FromDense{checked_copy(coords, features, dense, false)});
}

Array nonzero_sites(const Context& context, const View& dense) {
  const Shape shape = checked_dense_grid(dense);
  const detail::Grid grid = detail::checked_grid(shape, dense.shape[0]);
  require(grid.samples * shape.volume() <= kMaxRows, "dense has ", grid.samples * shape.volume(),
          " cells, but the limit for finding its sites is ", kMaxRows);
  return detail::run(context, dense.device, detail::FindNonzero{dense, grid});
}

}  // namespace tapconv
