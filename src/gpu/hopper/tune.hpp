#pragma once
#include <cstdlib>
#include <string>
#include "kernels/hopper/config.hpp"
namespace foveate::hopper {
template <class T>
void tune(const std::string& name, T& value) {
  const char* text = std::getenv("FOVEATE_TUNE");
  if (text == nullptr) return;
  const auto at = std::string(text).find(name + "=");
  if (at != std::string::npos) value = static_cast<T>(std::atoi(text + at + name.size() + 1));
}
inline void tune_shape(const std::string& k, Shape& shape) {
  tune(k + ".groups", shape.groups);
  tune(k + ".columns", shape.columns);
  tune(k + ".tile", shape.tile_stages);
  tune(k + ".head", shape.head_stages);
  tune(k + ".value", shape.value_stages);
}
}  // namespace foveate::hopper
