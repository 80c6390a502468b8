// Reads the kernels that `foveate build` packs, for a file or for a library of their own.
//
// Format 1 is these lines, then the images in the order of their lines:
//
//   foveate-bundle 1
//   sources HASH           embedded_headers_hash() of the release that compiled them
//   kernels COUNT
//   KEY BYTES CHECKSUM     for each kernel: bundle_key(), and its image's size and SHA-256
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/compiler.hpp"

namespace foveate::aot {

// Unlike the kernel cache's key, it doesn't need the compiler.
std::string bundle_key(const gpu::KernelSpec& spec);

// Whatever is wrong with it is a FOVEATE_UNAVAILABLE that starts with its name.
class Bundle {
 public:
  // The bytes must outlive it.
  Bundle(std::string name, std::string_view bytes);

  const std::string& sources() const { return sources_; }
  std::optional<std::vector<char>> find(const gpu::KernelSpec& spec) const;

 private:
  struct Entry {
    std::string_view image;
    std::string checksum;
  };

  [[noreturn]] void fail_as_damaged() const;

  std::string name_;
  std::string sources_;
  std::map<std::string, Entry> entries_;
};

}  // namespace foveate::aot
