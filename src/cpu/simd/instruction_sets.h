// Choosing among the builds of simd.cpp at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/simd/simd.h"

namespace tapconv::cpu {

/// The instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_set_names();

/// The fastest instruction set whose name starts with `prefix`. Validation has made sure that there is one.
const InstructionSet& instruction_set(std::string_view prefix = {});
std::string_view instruction_set_name(std::string_view prefix);

}  // namespace tapconv::cpu
