// The full library: kernels come from bundles, the disk cache or the compiler.
#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <memory>
#include <system_error>
#include <utility>

#include "aot/bundle.hpp"
#include "aot/edition.hpp"
#include "core/environment.hpp"
#include "gpu/embedded_headers.hpp"
#include "gpu/kernel_cache.hpp"
#include "gpu/once_map.hpp"

namespace foveate::aot {
namespace {

std::string last_system_error() { return std::generic_category().message(errno); }

std::string read_bundle_file(const std::string& path) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  std::string bytes(error ? 0 : size, '\0');
  if (error || !std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    fail(FOVEATE_UNAVAILABLE, "FOVEATE_BUNDLE names ", path,
         ", which can't be read: ", error ? error.message() : last_system_error());
  }
  return bytes;
}

struct BundleFile {
  explicit BundleFile(const std::string& path)
      : bytes(read_bundle_file(path)), bundle(path, bytes) {
    if (bundle.sources() == gpu::embedded_headers_hash()) return;
    fail(FOVEATE_UNAVAILABLE, path, " holds the kernels of another release of Foveate. Build it ",
         "again with this one, ", foveate_version(), ", or take it out of FOVEATE_BUNDLE");
  }

  std::string bytes;
  Bundle bundle;
};

std::optional<std::vector<char>> find_in_bundles(const gpu::KernelSpec& spec) {
  static auto* const files = new gpu::OnceMap<std::string, std::unique_ptr<const BundleFile>>;
  std::istringstream paths{std::string(setting("FOVEATE_BUNDLE"))};
  for (std::string path; std::getline(paths, path, ':');) {
    if (path.empty()) continue;
    const auto& file = files->get(path, [&] { return std::make_unique<const BundleFile>(path); });
    if (std::optional<std::vector<char>> image = file->bundle.find(spec)) {
      log_line("loaded ", spec.entry, " from ", path);
      return image;
    }
  }
  return std::nullopt;
}

// The cache's keys name the compiler, so without one there is nothing to find.
std::optional<std::vector<char>> find_in_cache(const gpu::KernelSpec& spec) {
  try {
    return gpu::DiskCache(gpu::cache_folder()).load(gpu::compilation_key(spec));
  } catch (const Failure&) {
    return std::nullopt;
  }
}

// For `foveate record`. One write in append mode keeps the lines of many processes apart.
void record(const std::string& path, const std::string& line) {
  static auto* const written = new gpu::OnceMap<std::pair<std::string, std::string>, bool>;
  written->get({path, line}, [&] {
    const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
    // A process that outlives the recording finds no file, and has no reason to stop.
    if (file < 0) return false;
    const bool whole = write(file, line.data(), line.size()) == std::ssize(line);
    close(file);
    if (!whole) fail(FOVEATE_UNAVAILABLE, "can't add to the recording in ", path);
    return true;
  });
}

}  // namespace

void serve(Device device, const std::function<Variant()>& variant,
           const std::function<void()>& work) {
  try {
    work();
  } catch (const MissingKernel& missing) {
    fail(missing.status(), missing.what(), ". Build a bundle for ", architecture_of(device),
         " from a manifest with:\n\n", variant().toml());
  }
  if (const std::string_view path = setting("_FOVEATE_RECORDING"); !path.empty()) {
    record(std::string(path), concat(architecture_of(device), ' ', variant().text(), '\n'));
  }
}

std::vector<char> fetch_kernel(const gpu::KernelSpec& spec) {
  if (std::optional<std::vector<char>> image = find_in_bundles(spec)) return std::move(*image);
  if (!switched_on("FOVEATE_NO_COMPILE")) {
    return gpu::load_or_compile(spec, gpu::DiskCache(gpu::cache_folder()));
  }
  if (std::optional<std::vector<char>> image = find_in_cache(spec)) return std::move(*image);
  throw MissingKernel(FOVEATE_UNAVAILABLE,
                      concat("FOVEATE_NO_COMPILE is set, and the kernel ", spec.entry, " for ",
                             spec.target, " is in neither FOVEATE_BUNDLE nor the kernel cache"));
}

}  // namespace foveate::aot
