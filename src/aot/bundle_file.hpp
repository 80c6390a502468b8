// A file that FOVEATE_BUNDLE names, which this release or another may have built.
#pragma once

#include <atomic>

#include "aot/bundle.hpp"

namespace foveate::aot {

class BundleFile {
 public:
  // Reads each path once in a process. A file that is missing or damaged is a Failure.
  static const BundleFile& at(const std::string& path);

  explicit BundleFile(const std::string& path);

  // Whether its kernels come from this release's sources. If not, find() gives none of them.
  bool usable() const;
  // A usable bundle of another release may still lack the tiles that this one chooses.
  bool outdated() const;
  std::optional<std::vector<char>> find(const gpu::KernelSpec& spec) const;

  std::string upgrade_advice() const;
  // Says on stderr that its kernels come from elsewhere until it is upgraded.
  void warn_once() const;

 private:
  std::string path_;
  std::string bytes_;
  Bundle bundle_;
  mutable std::atomic<bool> warned_ = false;
};

}  // namespace foveate::aot
