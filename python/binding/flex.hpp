// The class _native.Flex, which holds a foveate_flex, and classify_blocks.
#pragma once

#include <nanobind/stl/vector.h>

#include <array>
#include <vector>

#include "base/math.hpp"
#include "status.hpp"
#include "tensors.hpp"

namespace foveate::python {

// The struct points into this object, and the caller keeps the tensors alive.
class Flex {
 public:
  // Every tensor must be on the device of `like`. `gradients` is empty, or has an entry for each
  // tensor. `lists` has none, the first two or all four.
  Flex(nb::handle like, nb::str graph, const nb::list& tensors, const nb::list& gradients,
       std::vector<std::int64_t> integers, std::vector<double> reals, const nb::list& lists,
       std::int64_t block_size_q, std::int64_t block_size_k)
      : graph_(std::move(graph)), integers_(std::move(integers)), reals_(std::move(reals)) {
    if (tensors.size() > tensors_.size() || gradients.size() > tensors.size() ||
        lists.size() > kLists.size()) {
      throw value_error("a graph has at most ", tensors_.size(), " tensors and two lists");
    }
    check(foveate_flex_init(&flex_, sizeof flex_));
    Describer describe;
    describe("query", like);
    auto* next = descriptions_.data();
    const auto add = [&](const char* name, nb::handle tensor) -> const foveate_tensor* {
      return tensor.is_none() ? nullptr : &(*next++ = describe(name, tensor));
    };
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      tensors_[i] = add("a captured tensor", tensors[i]);
      if (i < gradients.size()) gradients_[i] = add("a gradient", gradients[i]);
    }
    for (std::size_t i = 0; i < lists.size(); ++i) flex_.*kLists[i] = add("block_mask", lists[i]);
    flex_.graph = graph_.c_str();
    flex_.tensors = tensors_.data();
    flex_.gradients = gradients_.data();
    flex_.tensor_count = static_cast<std::int64_t>(tensors.size());
    flex_.integers = integers_.data();
    flex_.integer_count = std::ssize(integers_);
    flex_.reals = reals_.data();
    flex_.real_count = std::ssize(reals_);
    flex_.block_size_q = block_size_q;
    flex_.block_size_k = block_size_k;
  }
  Flex(const Flex&) = delete;
  Flex& operator=(const Flex&) = delete;

  const foveate_flex* get() const { return &flex_; }

 private:
  static constexpr std::array kLists{&foveate_flex::block_counts, &foveate_flex::block_indices,
                                     &foveate_flex::full_block_counts,
                                     &foveate_flex::full_block_indices};

  foveate_flex flex_{};
  nb::str graph_;
  std::vector<std::int64_t> integers_;
  std::vector<double> reals_;
  std::array<foveate_tensor, 2 * std::size_t{FOVEATE_MAX_GRAPH_TENSORS} + kLists.size()>
      descriptions_{};
  std::array<const foveate_tensor*, FOVEATE_MAX_GRAPH_TENSORS> tensors_{};
  std::array<const foveate_tensor*, FOVEATE_MAX_GRAPH_TENSORS> gradients_{};
};

// `gpu` is a device's index, or -1 for the CPU.
inline void classify_blocks(const Flex& flex, std::int64_t len_q, std::int64_t len_k,
                            nb::handle states, int gpu, const nb::int_& stream, int threads) {
  const foveate_tensor description = Describer()("states", states);
  void* const queue = PyLong_AsVoidPtr(stream.ptr());
  check_without_gil([&] {
    return foveate_classify_blocks(flex.get(), len_q, len_k, &description,
                                   gpu >= 0 ? FOVEATE_DEVICE_CUDA : FOVEATE_DEVICE_CPU,
                                   greater(gpu, 0), threads, queue);
  });
}

inline void define_flex(nb::module_& module) {
  nb::class_<Flex>(module, "Flex")
      .def(
          nb::init<nb::handle, nb::str, const nb::list&, const nb::list&, std::vector<std::int64_t>,
                   std::vector<double>, const nb::list&, std::int64_t, std::int64_t>());
  module.def("classify_blocks", &classify_blocks);
}

}  // namespace foveate::python
