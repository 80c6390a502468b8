#include "core/system_report.hpp"

#include "core/backend.hpp"
#include "core/error.hpp"

namespace foveate {

std::string system_report() {
  return concat(R"({"version": ")", foveate_version(), R"(", "cpu": {"instruction_set": ")",
                cpu::instruction_set(), R"("}})");
}

}  // namespace foveate
