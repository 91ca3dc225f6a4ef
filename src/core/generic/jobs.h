// The operations that are no matrix product, after validation.
//
// Each has one implementation, `execute(machine, job)`, for all devices. Its steps are constexpr function objects,
// which both the CPU and a GPU can call, and a device provides only this `Machine`:
//
//     T* scratch<T>(count)                  uninitialised memory that lasts as long as the machine
//     Array array(dtype, shape)             uninitialised memory for a result
//     void clear(view)                      writes zeros
//     void each(count, step)                calls step(index) for each index below count, in any order
//     Sorted sort(count, largest, key_of)   orders the indices below count by key_of(index), from 0 to largest
//     int accumulate(values, count)         makes each value the sum up to it, and returns the last; count is positive
//     void with_features(dtype, body)       calls body with the std::type_identity of a type like Chunks
//     void fold_map(map, fold)              runs a Fold over a map's links
#pragma once

#include <optional>
#include <variant>

#include "core/backend.h"
#include "tapconv/curves.h"
#include "tapconv/lookup.h"
#include "tapconv/reduce.h"

namespace tapconv::detail {

struct Reduce {
  const Links& links;
  Reduction reduction;
  bool gradient;  ///< Whether `from` is the output's gradient and `to` the input's.
  View from, to;
  View trace;  ///< Null if there is none.
};

struct FindRows {
  SiteSet sites;
  View points;
  Axes scale;
  View rows;
};

struct FindCorners {
  SiteSet sites;
  View points, rows, weights;
};

struct Prune {
  View coords, keep;
  PrunedSites& result;
};

struct CopyDense {
  SiteSet sites;
  View features, dense;
  bool to_dense;
};

struct FindNonzero {
  View dense;
  Grid grid;
  Array& coords;
};

struct Serialize {
  SiteSet sites;
  Curve curve;
  int bits;  ///< For each axis.
  View codes;
  bool decodes;
};

using Job = std::variant<Reduce, FindRows, FindCorners, Prune, CopyDense, FindNonzero, Serialize>;

void run_on_cpu(const Context& context, const Job& job);
/// Throws `std::runtime_error` in a CPU-only build.
void run_on_cuda(const Context& context, Device device, const Job& job);

}  // namespace tapconv::detail
