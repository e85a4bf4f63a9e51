// Runtime selection among the copies of a kernel, which the simd directories compile for each
// instruction set.
#pragma once

#include <string>
#include <vector>

namespace tempreg {

/// Instruction sets, narrowest first. The baseline is SSE2 on x86-64 and NEON on ARM.
enum class Isa { baseline, avx2, avx512 };

/// Returns the names of the instruction sets that this processor supports, narrowest first.
std::vector<std::string> list_instruction_sets();

/// Selects the instruction set `name` for all later calls. The default is the widest.
void use_instruction_set(const std::string& name);

Isa get_active_isa();

/// Calls `callback.operator()<isa>()` for the active instruction set.
template <class Callback>
auto dispatch(Callback callback) {
#ifdef __x86_64__
  const Isa isa = get_active_isa();
  if (isa == Isa::avx512) return callback.template operator()<Isa::avx512>();
  if (isa == Isa::avx2) return callback.template operator()<Isa::avx2>();
#endif
  return callback.template operator()<Isa::baseline>();
}

}  // namespace tempreg
