// All that the Python layer's checks can see of a call's tensors, as a key.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "tensors.hpp"

namespace foveate::python {

inline bool is_inert(nb::handle tensor, bool grad_enabled) {
  return !tensor.attr(constants.is_neg)().is(Py_True) &&
         !(grad_enabled && tensor.attr(constants.requires_grad).is(Py_True));
}

inline nb::object outline(const nb::dict& tensors, nb::handle out, bool grad_enabled) {
  constexpr std::uintptr_t kLine = 16;
  std::vector<std::int64_t> words;
  std::vector<std::uintptr_t> starts;
  words.reserve(16 * (tensors.size() + 1));
  starts.reserve(tensors.size() + 1);
  const auto add = [&](nb::handle tensor) {
    std::optional<dlpack::View> view = constants.view(tensor);
    if (!view || !is_inert(tensor, grad_enabled)) return std::optional<dlpack::View>();
    const std::uintptr_t start = view->extent().first;
    starts.push_back(start);
    const auto first_with_this_start = std::ranges::find(starts, start) - starts.begin();
    words.insert(words.end(), {static_cast<std::int64_t>(view->device.type), view->device.index,
                               view->dtype.code, view->dtype.bits, view->rank,
                               static_cast<std::int64_t>(start % kLine), first_with_this_start});
    words.insert(words.end(), view->shape, view->shape + view->rank);
    words.insert(words.end(), view->strides, view->strides + view->rank);
    return view;
  };

  const std::optional<dlpack::View> written = add(out);
  if (!written && !out.is_none()) return nb::none();
  for (const auto [name, tensor] : tensors) {
    const std::optional<dlpack::View> view = add(tensor);
    if (!view || (written && view->meets(*written))) return nb::none();
  }
  return nb::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

}  // namespace foveate::python
