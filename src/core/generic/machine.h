// The jobs whose algorithms all devices share.
//
// Each has one implementation, `execute(machine, job)`, for all devices. Its steps are constexpr function objects,
// which both the CPU and a GPU can call, and a device provides only this `Machine`:
//
//     T* scratch<T>(count)                  uninitialised memory that lasts as long as the machine
//     Array array(dtype, shape)             uninitialised memory for a result
//     void clear(view)                      writes zeros
//     void transfer(from, to, bytes)        copies to or from the host's memory, and waits for that
//     void each(count, step)                calls step(index) for each index below count, in any order
//     Sorted sort(count, largest, key_of)   orders the indices below count by key_of(index), from 0 to largest
//     int accumulate(values, count)         makes each value the sum up to it, and returns the last; count is positive
//     void with_features(dtype, body)       calls body with the std::type_identity of a type like Chunks
//     void fold_map(map, fold)              runs a Fold over a map's links
#pragma once

#include "core/backend.h"
#include "core/generic/arrays.h"
#include "core/generic/curves.h"
#include "core/generic/dense.h"
#include "core/generic/group_norm.h"
#include "core/generic/level.h"
#include "core/generic/lookup.h"
#include "core/generic/reduce.h"

namespace tapconv::detail {

template <class Runner, class... Jobs>
void add_jobs(Backend& backend, JobList<Jobs...> /*jobs*/) {
  backend.add<Jobs...>(&Runner::template run<Jobs>...);
}

/// `Runner::run(context, device, job)` makes the device's machine and calls `execute` with it.
template <class Runner>
void add_generic_jobs(Backend& backend) {
  add_jobs<Runner>(backend, ReduceJobs{});
  add_jobs<Runner>(backend, LookupJobs{});
  add_jobs<Runner>(backend, DenseJobs{});
  add_jobs<Runner>(backend, CurveJobs{});
  add_jobs<Runner>(backend, ArrayJobs{});
  add_jobs<Runner>(backend, GroupNormJobs{});
  add_jobs<Runner>(backend, LevelJobs{});
}

}  // namespace tapconv::detail
