#include "cpu/simd/instruction_sets.h"

#include <algorithm>
#include <array>

namespace tapconv::cpu {
namespace {

struct Candidate {
  std::string_view name;
  const InstructionSet* functions;
  bool supported;
};

/// The features tested here are those that CMakeLists.txt enables. The test covers the operating system's support.
auto candidates() {
  constexpr Candidate kBaseline{"baseline", &baseline::kInstructionSet, true};
#ifdef __x86_64__
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return std::array{Candidate{"avx512", &avx512::kInstructionSet, has_avx512},
                    Candidate{"avx2", &avx2::kInstructionSet, has_avx2}, kBaseline};
#else
  return std::array{kBaseline};
#endif
}

Candidate fastest(std::string_view prefix) {
  const auto all = candidates();
  return *std::find_if(all.begin(), all.end(), [&](const Candidate& candidate) {
    return candidate.supported && candidate.name.starts_with(prefix);
  });
}

}  // namespace

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const Candidate& candidate : candidates()) {
    if (candidate.supported) names.emplace_back(candidate.name);
  }
  return names;
}

const InstructionSet& instruction_set(std::string_view prefix) { return *fastest(prefix).functions; }

std::string_view instruction_set_name(std::string_view prefix) { return fastest(prefix).name; }

}  // namespace tapconv::cpu
