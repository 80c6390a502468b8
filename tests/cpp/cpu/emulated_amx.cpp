#define FOVEATE_TARGET emulated_amx

#include <cstdlib>

#include "cpu/emulated.hpp"

namespace foveate::cpu::emulated_amx {
namespace {

constexpr int kTiles = 8;
constexpr int kRows = 16;

thread_local bool configured = false;
thread_local Floats tiles[kTiles][kRows];

// The real instructions fault as well.
Floats* tile(int number) {
  if (!configured) std::abort();
  return tiles[number];
}

// Accepts only palette 1 with eight full tiles, read from where the hardware reads them.
void tiles_configure(const void* config) {
  unsigned char expected[64] = {1};
  for (int i = 0; i < kTiles; ++i) {
    expected[16 + 2 * i] = sizeof(Floats);
    expected[48 + i] = kRows;
  }
  configured = __builtin_memcmp(config, expected, sizeof expected) == 0;
}

void tiles_release() { configured = false; }

template <int kTile>
void tile_zero() {
  __builtin_memset(tile(kTile), 0, sizeof tiles[0]);
}

template <int kTile>
[[gnu::noinline]] void tile_load(const void* from, i64 stride_bytes) {
  for (int row = 0; row < kRows; ++row) {
    tile(kTile)[row] = load(static_cast<const char*>(from) + row * stride_bytes);
  }
}

template <int kTile>
[[gnu::noinline]] void tile_store(void* to, i64 stride_bytes) {
  for (int row = 0; row < kRows; ++row) {
    store(static_cast<char*>(to) + row * stride_bytes, tile(kTile)[row]);
  }
}

template <int kC, int kA, int kB>
[[gnu::noinline]] void tile_multiply() {
  Floats* c = tile(kC);
  for (int row = 0; row < kRows; ++row) {
    for (int word = 0; word < kLanes; ++word) {
      const Bits pair = Bits{} + as<u32>(tiles[kA][row][word]);
      c[row] = dot_pairs(as<Floats>(pair), tiles[kB][word], c[row]);
    }
  }
}

}  // namespace
}  // namespace foveate::cpu::emulated_amx

#include "cpu/kernels/product_amx.hpp"

#include "cpu/kernels/table.hpp"
#include "cpu/variants.hpp"

const foveate::cpu::Kernels foveate::cpu::test::kEmulatedAmx = emulated_amx::table("emulated_amx");
