// The program through which `foveate build` reaches the planner and the compiler. It is private to
// the Python package, whose _aot/tool.py is its only caller.
//
//   describe                        prints JSON: what a manifest may hold, and how to link
//   list ARCHITECTURE ENTRY...      prints JSON: the kernels of each entry, or why it has none
//   compile KERNEL TARGET SOURCE [NVRTC_FOLDER...]
//                                   prints "cached" or "compiled" on a line, then the image
//   compiler [NVRTC_FOLDER...]      prints NVRTC's version
#include <array>
#include <cstdio>
#include <span>

#include "aot/bundle.hpp"
#include "aot/list_kernels.hpp"
#include "aot/list_sparse_kernels.hpp"
#include "api/json.hpp"
#include "api/planner.hpp"
#include "gpu/jit/compiler.hpp"
#include "gpu/jit/disk_cache.hpp"
#include "gpu/jit/embedded_headers.hpp"
#include "gpu/jit/nvrtc.hpp"
#include "problem/error.hpp"

namespace foveate::aot {
namespace {

using Arguments = std::span<char* const>;

std::string describe() {
  const auto spell_key = [](const Key& key) {
    constexpr std::array kKinds{"dtype", "size", "flag", "either", "graph"};
    return json::object({{"name", json::string(key.name)},
                         {"kind", json::string(kKinds.at(static_cast<std::size_t>(key.kind)))},
                         {"modules", json::array(names_of(key.modules), json::string)},
                         {"needs", json::string(key.needs)}});
  };
  const auto spell_gpu = [](const gpu::DeviceInfo& gpu) { return json::string(gpu.name); };
  return json::object({{"sources", json::string(gpu::embedded_headers_hash())},
                       {"gpus", json::array(gpu_architectures(), spell_gpu)},
                       {"modules", json::array(modules(), json::string)},
                       {"sparse_modules", json::array(names_of(sparse_modules()), json::string)},
                       {"keys", json::array(keys(), spell_key)},
                       {"openmp", json::string(FOVEATE_OPENMP_LIBRARY)}});
}

std::string list(const char* architecture, Arguments entries) {
  const auto spell_kernel = [](const gpu::KernelSpec& spec) {
    return json::object({{"key", json::string(bundle_key(spec))},
                         {"entry", json::string(spec.entry)},
                         {"target", json::string(spec.target)},
                         {"source", json::string(spec.source)}});
  };
  return json::array(entries, [&](const char* text) {
    try {
      const ManifestEntry entry = parse_entry(text);
      const auto kernels = entry.is_sparse() ? list_sparse_kernels(entry, architecture)
                                             : list_kernels(entry, architecture, built_backends());
      return json::object(
          {{"text", json::string(entry.text())}, {"kernels", json::array(kernels, spell_kernel)}});
    } catch (const Failure& failure) {
      return json::object({{"error", json::string(failure.what())}});
    }
  });
}

std::string compile(const gpu::KernelSpec& spec) {
  const auto cached = gpu::DiskCache(gpu::cache_folder()).load(gpu::compilation_key(spec));
  const std::vector<char> image = cached ? *cached : gpu::load_or_compile(spec);
  return std::string(cached ? "cached\n" : "compiled\n").append(image.data(), image.size());
}

std::string answer(Arguments arguments) {
  const auto is = [&](std::string_view command, std::size_t fewest) {
    return arguments.size() >= fewest && arguments[0] == command;
  };
  if (is("describe", 1)) return describe();
  if (is("list", 2)) return list(arguments[1], arguments.subspan(2));
  const bool compiles = is("compile", 4);
  if (!compiles && !is("compiler", 1)) fail(FOVEATE_INVALID_ARGUMENT, "use `foveate build`");
  for (const char* folder : arguments.subspan(compiles ? 4 : 1)) gpu::add_library_folder(folder);
  if (!compiles) return gpu::nvrtc().version.text();
  return compile({.entry = arguments[1], .source = arguments[3], .target = arguments[2]});
}

}  // namespace
}  // namespace foveate::aot

int main(int count, char** arguments) {
  try {
    const std::string text = foveate::aot::answer({arguments + 1, arguments + count});
    const bool written = std::fwrite(text.data(), 1, text.size(), stdout) == text.size();
    return written && std::fflush(stdout) == 0 ? 0 : 1;
  } catch (const std::exception& error) {
    static_cast<void>(std::fputs(error.what(), stderr));
    return 1;
  }
}
