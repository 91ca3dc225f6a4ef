// A table in parts, so that wide layers on few rows multiply few zeros.
//
// One order of a few thousand rows cannot make them alike in 27 taps. If a sum is split by taps, though, each split can
// take the rows in an order of its own, which need suit only a few.
#pragma once

#include "cuda/gemm/problem.h"

namespace tapconv::cuda {

/// Returns `gathered` with a new table, in the queue's scratch memory, that is `regrouped` in this many parts. plan.h
/// has the limits.
Gathered regroup(Queue& queue, const Gathered& gathered, int parts);

}  // namespace tapconv::cuda
