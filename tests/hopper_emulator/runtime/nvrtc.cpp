// The stand-in NVRTC: compiles a kernel for the host, with the twins of the PTX headers.
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "runtime/machine.hpp"

namespace foveate::emulator {
namespace {

namespace fs = std::filesystem;

constexpr int kSuccess = 0;
constexpr int kCompilationFailed = 6;

struct Program {
  std::map<fs::path, std::string> files;
  int architecture = 0;
  std::string log;
  std::string image;
};

class TemporaryFolder {
 public:
  TemporaryFolder() : path_(fs::temp_directory_path() / "foveate-emulator-XXXXXX") {
    require(mkdtemp(path_.data()) != nullptr, "couldn't create ", path_);
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  std::string operator/(const fs::path& name) const { return path_ / name; }

 private:
  std::string path_;
};

// Turns `__grid_constant__ Params p` into `Params& p`. All threads then share the one copy, as on
// a GPU, and every kernel can be called through the same kind of pointer.
std::string with_params_by_reference(std::string text) {
  constexpr std::string_view kMark = "__grid_constant__ ";
  for (auto at = text.find(kMark); at != std::string::npos; at = text.find(kMark, at)) {
    text.erase(at, kMark.size());
    text.insert(text.find(' ', at), 1, '&');
  }
  return text;
}

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

bool succeeds(std::vector<std::string> command, const std::string& log) {
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT, 0600);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "couldn't start ", command[0]);
  int status = 0;
  return TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && status == 0;
}

std::string compile(const Program& program) {
  const TemporaryFolder folder;
  for (const auto& [name, text] : program.files) {
    fs::create_directories(folder / name.parent_path());
    std::ofstream(folder / name) << with_params_by_reference(text);
  }
  const bool compiled = succeeds({HOST_COMPILER,
                                  "-std=c++20",
                                  "-O1",
                                  "-march=native",
                                  "-ffp-contract=off",
                                  "-fno-strict-aliasing",
                                  "-fno-math-errno",
                                  "-fno-exceptions",
                                  "-funwind-tables",
                                  "-ftrivial-auto-var-init=pattern",
                                  "-fvisibility=hidden",
                                  "-fPIC",
                                  "-shared",
                                  "-nostdlib",
                                  "-pipe",
                                  concat("-DEMULATED_ARCH=", program.architecture),
                                  "-I",
                                  DEVICE_FOLDER,
                                  "-I",
                                  folder / "include",
                                  "-include",
                                  "prelude.hpp",
                                  folder / "kernel.cpp",
                                  EMULATOR_FILE,
                                  "-o",
                                  folder / "kernel.so"},
                                 folder / "log");
  require(compiled, read_file(folder / "log"));
  const std::string library = read_file(folder / "kernel.so");
  const u64 bytes = library.size();
  return std::string(reinterpret_cast<const char*>(&bytes), sizeof bytes) + library;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* nvrtcGetErrorString(int /*result*/) { return "the host's compiler failed"; }

int nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return kSuccess;
}

int nvrtcCreateProgram(void** handle, const char* source, const char* /*name*/, int headers,
                       const char* const* texts, const char* const* names) {
  auto* program = new Program;
  program->files["kernel.cpp"] = source;
  for (int i = 0; i < headers; ++i) program->files[fs::path("include") / names[i]] = texts[i];
  *handle = program;
  return kSuccess;
}

int nvrtcDestroyProgram(void** handle) {
  delete static_cast<Program*>(*handle);
  return kSuccess;
}

int nvrtcCompileProgram(void* handle, int count, const char* const* options) {
  auto* program = static_cast<Program*>(handle);
  try {
    for (const std::string option : std::span(options, count)) {
      if (!option.starts_with("--gpu-architecture=")) continue;
      program->architecture = std::stoi(option.substr(option.find('_') + 1));
    }
    program->image = compile(*program);
    return kSuccess;
  } catch (const std::exception& error) {
    program->log = error.what();
    return kCompilationFailed;
  }
}

int nvrtcGetProgramLogSize(void* handle, std::size_t* size) {
  *size = static_cast<Program*>(handle)->log.size() + 1;
  return kSuccess;
}

int nvrtcGetProgramLog(void* handle, char* log) {
  *std::ranges::copy(static_cast<Program*>(handle)->log, log).out = '\0';
  return kSuccess;
}

int nvrtcGetCUBINSize(void* handle, std::size_t* size) {
  *size = static_cast<Program*>(handle)->image.size();
  return kSuccess;
}

int nvrtcGetCUBIN(void* handle, char* image) {
  std::ranges::copy(static_cast<Program*>(handle)->image, image);
  return kSuccess;
}

// What stands for PTX is the same host code.
int nvrtcGetPTXSize(void* handle, std::size_t* size) { return nvrtcGetCUBINSize(handle, size); }
int nvrtcGetPTX(void* handle, char* image) { return nvrtcGetCUBIN(handle, image); }

int nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return kSuccess;
}

int nvrtcGetSupportedArchs(int* numbers) {
  *numbers = 90;
  return kSuccess;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace foveate::emulator
