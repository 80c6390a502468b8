// Turns every exception into a status and this thread's message.
#pragma once

#include <exception>
#include <new>
#include <string>

#include "problem/error.hpp"

namespace foveate {

inline thread_local const char* last_error = "";

inline foveate_status report_error(foveate_status status, const char* message) noexcept {
  thread_local std::string storage;
  try {
    storage = message;
    last_error = storage.c_str();
  } catch (...) {
    last_error = "out of memory while reporting an error";
  }
  return status;
}

template <class Action>
foveate_status guarded(const Action& action) noexcept {
  try {
    action();
    return FOVEATE_OK;
  } catch (const Failure& failure) {
    return report_error(failure.status(), failure.what());
  } catch (const std::bad_alloc&) {
    return report_error(FOVEATE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report_error(FOVEATE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report_error(FOVEATE_INTERNAL_ERROR, "an exception of unknown type");
  }
}

}  // namespace foveate
