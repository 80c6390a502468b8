// What a manifest says about a problem, which is all but its sizes and its schedule. The user
// docs call an entry a variant.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "problem/gpu.hpp"
#include "problem/problem.hpp"
#include "problem/sparse_problem.hpp"

namespace foveate::aot {

enum class Kind : std::uint8_t {
  kDtype,
  kSize,
  kFlag,    // false unless a manifest lists it
  kEither,  // both false and true unless a manifest lists it
  kGraph,   // the text of an expression graph, held as its number; none unless a manifest lists it
};

// A set of modules. Bit n stands for the nth of modules().
using Modules = u32;

// A key of a manifest's [[variants]].
struct Key {
  const char* name;
  Kind kind;
  Modules modules;  // those to which it applies
  int (*value_in)(const Problem& problem);
  const char* needs = "";  // the flag without which it has no meaning
  // Null if value_in finds the value in a sparse problem's dense part.
  int (*value_in_sparse)(const SparseProblem& problem) = nullptr;
};

std::span<const Key> keys();
std::span<const char* const> modules();
// Those whose problems are of foveate/sparse.h.
Modules sparse_modules();
std::vector<const char*> names_of(Modules set);

struct ManifestEntry {
  std::string module;
  std::map<std::string, int, std::less<>> values{};  // a key that is absent is 0

  bool is_sparse() const;
  int operator[](std::string_view key) const;
  // One line, the same for equal entries: "forward dtype=bf16 head_dim=64 ...".
  std::string text() const;
  // As a table of a manifest.
  std::string toml() const;
};

ManifestEntry entry_of(const Problem& problem);
ManifestEntry entry_of(const SparseProblem& problem);
// Reads the form of text(), with the keys in any order.
ManifestEntry parse_entry(const std::string& text);

// The name that a manifest has for the GPU, such as "sm_90a".
std::string architecture_of(const gpu::DeviceInfo& device);

}  // namespace foveate::aot
