// Every job's implementation, for a device to instantiate with its machine.
#pragma once

#include <variant>

#include "core/generic/curves.h"
#include "core/generic/dense.h"
#include "core/generic/jobs.h"
#include "core/generic/lookup.h"
#include "core/generic/reduce.h"

namespace tapconv::detail {

template <class Machine>
void execute_any(Machine machine, const Job& job) {
  std::visit([&](const auto& chosen) { execute(machine, chosen); }, job);
}

}  // namespace tapconv::detail
