// Fills the structs of foveate/sparse.h, and plans and runs them.
#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <utility>

#include "foveate/sparse.h"
#include "tensors.hpp"

namespace foveate::python {

template <class Problem>
using NamedField = std::pair<std::string_view, const foveate_tensor * Problem::*>;

#define FOVEATE_FIELD(name) \
  NamedField<Problem> { #name, &Problem::name }

struct SparseAttentionCall {
  using Problem = foveate_sparse_problem;

  static constexpr auto kInit = foveate_sparse_problem_init;
  static constexpr auto kCreate = foveate_sparse_plan_create;
  static constexpr std::array kFields{FOVEATE_FIELD(q),
                                      FOVEATE_FIELD(k),
                                      FOVEATE_FIELD(v),
                                      FOVEATE_FIELD(indices),
                                      FOVEATE_FIELD(sinks),
                                      FOVEATE_FIELD(out),
                                      FOVEATE_FIELD(lse),
                                      FOVEATE_FIELD(mass),
                                      FOVEATE_FIELD(dout),
                                      FOVEATE_FIELD(dlse),
                                      FOVEATE_FIELD(dq),
                                      FOVEATE_FIELD(dk),
                                      FOVEATE_FIELD(dv),
                                      FOVEATE_FIELD(dsinks),
                                      FOVEATE_FIELD(cu_seqlens_q),
                                      FOVEATE_FIELD(cu_seqlens_k),
                                      FOVEATE_FIELD(seqlens_q),
                                      FOVEATE_FIELD(seqlens_k),
                                      FOVEATE_FIELD(cache_seqlens),
                                      FOVEATE_FIELD(cache_rows),
                                      FOVEATE_FIELD(leftpad),
                                      FOVEATE_FIELD(page_table),
                                      FOVEATE_FIELD(k_scale),
                                      FOVEATE_FIELD(v_scale)};

  // `options` is a foveate._call._sparse.AttentionOptions.
  static void set_options(const nb::tuple& options, Problem& problem) {
    problem.block = nb::cast<std::int64_t>(options[0]);
    problem.causal = nb::cast<bool>(options[1]) ? 1 : 0;
    problem.scale = nb::cast<std::optional<double>>(options[2]).value_or(problem.scale);
    problem.softcap = nb::cast<double>(options[3]);
    problem.deterministic = nb::cast<bool>(options[4]) ? 1 : 0;
    problem.splits = nb::cast<std::int32_t>(options[5]);
    problem.scaled_rows = nb::cast<bool>(options[6]) ? 1 : 0;
  }
};

struct TopKeysCall {
  using Problem = foveate_top_keys_problem;

  static constexpr auto kInit = foveate_top_keys_problem_init;
  static constexpr auto kCreate = foveate_top_keys_plan_create;
  static constexpr std::array kFields{FOVEATE_FIELD(q),
                                      FOVEATE_FIELD(k),
                                      FOVEATE_FIELD(weights),
                                      FOVEATE_FIELD(key_factors),
                                      FOVEATE_FIELD(indices),
                                      FOVEATE_FIELD(scores),
                                      FOVEATE_FIELD(peaks),
                                      FOVEATE_FIELD(dscores),
                                      FOVEATE_FIELD(dq),
                                      FOVEATE_FIELD(dk),
                                      FOVEATE_FIELD(dweights),
                                      FOVEATE_FIELD(cu_seqlens_q),
                                      FOVEATE_FIELD(cu_seqlens_k),
                                      FOVEATE_FIELD(seqlens_q),
                                      FOVEATE_FIELD(seqlens_k),
                                      FOVEATE_FIELD(cache_seqlens),
                                      FOVEATE_FIELD(cache_rows),
                                      FOVEATE_FIELD(page_table),
                                      FOVEATE_FIELD(total_seqlens)};

  // `options` is a foveate._call._sparse.IndexerOptions.
  static void set_options(const nb::tuple& options, Problem& problem) {
    problem.block = nb::cast<std::int64_t>(options[0]);
    problem.causal = nb::cast<bool>(options[1]) ? 1 : 0;
    problem.ratio = nb::cast<std::int64_t>(options[2]);
    problem.always_first = nb::cast<std::int64_t>(options[3]);
    problem.always_last = nb::cast<std::int64_t>(options[4]);
    problem.deterministic = nb::cast<bool>(options[5]) ? 1 : 0;
    problem.score_bytes = nb::cast<std::size_t>(options[6]);
  }
};

#undef FOVEATE_FIELD

// With None for `allocate`, it only plans.
template <class Call>
nb::str run_sparse(const nb::dict& tensors, const nb::tuple& options, int gpu,
                   const nb::int_& stream, int threads, foveate_backend backend,
                   nb::handle allocate) {
  typename Call::Problem problem;
  check(Call::kInit(&problem, sizeof problem));
  std::array<foveate_tensor, Call::kFields.size()> descriptions{};
  Describer describe;
  for (const auto [key, tensor] : tensors) {
    const nb::str name(key);
    const auto* field = std::ranges::find(Call::kFields, std::string_view(name.c_str()),
                                          &NamedField<typename Call::Problem>::first);
    if (field == Call::kFields.end())
      throw value_error(name.c_str(), " has no meaning in this call");
    foveate_tensor& description = descriptions[field - Call::kFields.begin()];
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it views a whole literal
    description = describe(field->first.data(), tensor);
    problem.*field->second = &description;
  }
  Call::set_options(options, problem);
  problem.direction = problem.dq != nullptr ? FOVEATE_BACKWARD : FOVEATE_FORWARD;
  problem.device_type = gpu >= 0 ? FOVEATE_DEVICE_CUDA : FOVEATE_DEVICE_CPU;
  problem.device_index = std::max(gpu, 0);
  problem.threads = threads;
  problem.backend = backend;
  void* const queue = PyLong_AsVoidPtr(stream.ptr());

  foveate_sparse_plan* created = nullptr;
  check_without_gil([&] { return Call::kCreate(&problem, &created); });
  const std::unique_ptr<foveate_sparse_plan, decltype(&foveate_sparse_plan_destroy)> plan(
      created, &foveate_sparse_plan_destroy);
  if (!allocate.is_none()) {
    const std::size_t bytes = foveate_sparse_plan_workspace_size(created);
    std::size_t space = bytes + FOVEATE_WORKSPACE_ALIGNMENT;
    const nb::object owner = bytes == 0 ? nb::object() : allocate(tensors["q"], space);
    void* workspace = bytes == 0 ? nullptr : address_of(owner);
    std::align(FOVEATE_WORKSPACE_ALIGNMENT, bytes, workspace, space);
    check_without_gil([&] { return foveate_sparse_plan_run(created, workspace, bytes, queue); });
  }
  return nb::str(foveate_sparse_plan_summary(created));
}

inline void define_sparse(nb::module_& module) {
  const auto define = [&](const char* name, auto function) {
    module.def(name, function, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
               nb::arg().none());
  };
  define("sparse_attention", &run_sparse<SparseAttentionCall>);
  define("top_keys", &run_sparse<TopKeysCall>);
}

}  // namespace foveate::python
