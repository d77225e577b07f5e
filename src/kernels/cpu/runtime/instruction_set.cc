#include "kernels/cpu/runtime/instruction_set.h"

#include <sys/auxv.h>

#include <cstdlib>
#include <string>

#include "kernels/common/core/error.h"
#include "kernels/cpu/attention/tolerance/microkernels.h"

namespace blocksparse::cpu {
namespace {

// Each test matches the flags that CMakeLists.txt gives to that file. Every processor with AVX2
// and FMA has F16C, for which older compilers have no test.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> found{{"generic", &kGeneric, &kGeneric}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &kAvx2, &kAvx2});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back({"avx512", &kAvx512, &kAvx2});
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  found.push_back({"avx512_vnni", &kAvx512, &kAvx2, &kVnniScreen});
  if (__builtin_cpu_supports("avx512bf16"))
    found.push_back({"avx512_bf16", &kAvx512Bf16, &kAvx2, &kVnniScreen});
#elif defined(__aarch64__)
  found.push_back({"neon", &kNeon, &kNeon});
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
    found.push_back({"neon_dot", &kNeon, &kNeon, &kSdotScreen});
#endif
  return found;
}

}  // namespace

const std::vector<InstructionSet>& available_instruction_sets() {
  static const auto* available = new std::vector<InstructionSet>(detect());
  return *available;
}

const InstructionSet& instruction_set_named(std::string_view name) {
  std::string names;
  for (const InstructionSet& set : available_instruction_sets()) {
    if (name == set.name) return set;
    names += (names.empty() ? "" : ", ") + std::string(set.name);
  }
  fail(ErrorCode::kBadValue, "BLOCKSPARSE_ISA must name an instruction set of this processor (",
       names, "), got '", name, "'");
}

const InstructionSet& default_instruction_set() {
  static const InstructionSet* chosen = [] {
    const char* name = std::getenv("BLOCKSPARSE_ISA");
    return name && *name ? &instruction_set_named(name) : &available_instruction_sets().back();
  }();
  return *chosen;
}

}  // namespace blocksparse::cpu
