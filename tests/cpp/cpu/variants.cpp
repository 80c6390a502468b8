#include "cpu/variants.hpp"

#include <cstdlib>
#include <string_view>

#include "cpu/instruction_sets.hpp"

namespace foveate::cpu::test {
namespace {

constexpr const char* kVariable = "FOVEATE_CPU_ISA";

// Kernels that have an emulation are instrumented only there.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kAlwaysEmulate = true;
#else
constexpr bool kAlwaysEmulate = false;
#endif

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread is at work
void set_variable(const char* value) {
  if (value == nullptr) {
    unsetenv(kVariable);
  } else {
    setenv(kVariable, value, 1);
  }
}
const char* get_variable() { return std::getenv(kVariable); }
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace

Cap::Cap(const char* name) {
  if (const char* value = get_variable()) before_ = value;
  set_variable(name);
}

Cap::~Cap() { set_variable(before_ ? before_->c_str() : nullptr); }

std::ostream& operator<<(std::ostream& out, const Variant& variant) {
  out << variant.kernels->name;
  if (variant.dtype == FOVEATE_FLOAT32) return out << "_with_fp32";
  return out << (variant.dtype == FOVEATE_FLOAT16 ? "_with_fp16" : "_with_bf16");
}

std::vector<Variant> variants() {
  std::vector<Variant> found;
  const auto add = [&](const char* name, foveate_dtype dtype, const Kernels* emulation) {
    const Cap cap(name);
    const Kernels& kernels = kernels_for(dtype);
    const bool native = std::string_view(kernels.name) == name;
    if (emulation != nullptr && (kAlwaysEmulate || !native)) {
      found.push_back({emulation, dtype});
    } else if (native) {
      found.push_back({&kernels, dtype});
    }
  };
  for (const foveate_dtype dtype : {FOVEATE_FLOAT32, FOVEATE_FLOAT16, FOVEATE_BFLOAT16}) {
    add("generic", dtype, nullptr);
#ifdef __x86_64__
    add("avx2", dtype, nullptr);
    add("avx512", dtype, &kEmulatedAvx512);
#endif
  }
#ifdef __x86_64__
  add("avx512_bf16", FOVEATE_BFLOAT16, &kEmulatedAvx512Bf16);
  add("amx", FOVEATE_BFLOAT16, &kEmulatedAmx);
#endif
  return found;
}

}  // namespace foveate::cpu::test
