#include "shared/dispatch.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace tempreg {
namespace {

Isa detect_widest_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? Isa::avx512 : Isa::avx2;
  }
#endif
  return Isa::baseline;
}

std::atomic<Isa> selected_isa{detect_widest_isa()};

}  // namespace

std::vector<std::string> list_instruction_sets() {
  std::vector<std::string> names{"baseline", "avx2", "avx512"};
  names.resize(static_cast<std::size_t>(detect_widest_isa()) + 1);
  return names;
}

void use_instruction_set(const std::string& name) {
  const std::vector<std::string> names = list_instruction_sets();
  const auto match = std::ranges::find(names, name);
  if (match == names.end())
    throw std::invalid_argument("This processor does not support the instruction set " + name);
  selected_isa = static_cast<Isa>(match - names.begin());
}

Isa get_active_isa() { return selected_isa; }

}  // namespace tempreg
