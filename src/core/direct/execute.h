// Every job's implementation, for a device to instantiate with its machine.
#pragma once

#include <variant>

#include "core/direct/curves.h"
#include "core/direct/dense.h"
#include "core/direct/jobs.h"
#include "core/direct/lookup.h"
#include "core/direct/reduce.h"

namespace tapconv::detail {

template <class Machine>
void execute_any(Machine machine, const Job& job) {
  std::visit([&](const auto& chosen) { execute(machine, chosen); }, job);
}

}  // namespace tapconv::detail
