#include "gpu/nvrtc_search.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <mutex>

#include "core/environment.hpp"
#include "core/error.hpp"

namespace foveate::gpu {
namespace {

struct AddedFolders {
  std::mutex mutex;
  std::vector<std::string> folders;
};

AddedFolders& added_folders() {
  static auto* const added = new AddedFolders;
  return *added;
}

std::vector<std::string> search_folders() {
  std::vector<std::string> folders;
  {
    const std::scoped_lock lock(added_folders().mutex);
    folders = added_folders().folders;
  }
  for (const std::string_view toolkit :
       {setting("CUDA_HOME"), std::string_view("/usr/local/cuda")}) {
    if (toolkit.empty()) continue;
    folders.push_back(concat(toolkit, "/lib64"));
    folders.push_back(concat(toolkit, "/lib"));
  }
  return folders;
}

}  // namespace

void add_library_folder(const std::string& folder) {
  if (folder.empty()) fail(FOVEATE_INVALID_ARGUMENT, "folder is empty, but it must be a path");
  // Absolute, so that it means the same after the program changes its working folder.
  const std::string path = std::filesystem::absolute(folder).string();
  AddedFolders& added = added_folders();
  const std::scoped_lock lock(added.mutex);
  if (std::ranges::find(added.folders, path) == added.folders.end()) added.folders.push_back(path);
}

std::vector<std::string> nvrtc_candidates(int driver_major) {
  // A driver runs code from its own major version and earlier ones.
  const std::array majors = driver_major == 12 ? std::array{12, 13} : std::array{13, 12};
  const std::vector<std::string> folders = search_folders();
  std::vector<std::string> candidates;
  for (const int major : majors) {
    const std::string name = concat("libnvrtc.so.", major);
    candidates.push_back(name);  // already loaded, or on the system's path
    for (const std::string& folder : folders) candidates.push_back(concat(folder, "/", name));
  }
  return candidates;
}

}  // namespace foveate::gpu
