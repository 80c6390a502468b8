// The kernels and dtypes that the tests run on.
#pragma once

#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "cpu/work.hpp"

namespace foveate::cpu::test {

extern const Kernels kEmulatedAvx512;
extern const Kernels kEmulatedAvx512Bf16;
extern const Kernels kEmulatedAmx;

struct Variant {
  const Kernels* kernels;
  foveate_dtype dtype;
};

std::ostream& operator<<(std::ostream& out, const Variant& variant);

// Each instruction set that the machine has, and on x86-64 an emulation of the wide ones it lacks.
std::vector<Variant> variants();

// Sets FOVEATE_CPU_ISA while it lives.
class Cap {
 public:
  explicit Cap(const char* name);
  Cap(const Cap&) = delete;
  Cap& operator=(const Cap&) = delete;
  ~Cap();

 private:
  std::optional<std::string> before_;
};

}  // namespace foveate::cpu::test
