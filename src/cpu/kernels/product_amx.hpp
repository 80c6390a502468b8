// Products in AMX's eight tile registers, each 16 rows of 16 words. Tiles 0 to 3 hold a 32 x 32
// block of the result, 4 and 5 the left operand, 6 and 7 the right.
#pragma once

#include <cstdint>

#include "cpu/kernels/bf16_pairs.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kTileSide = 16;
constexpr int kUnit = 2 * kTileSide;
constexpr bool kLeftByRows = true;
static_assert(kLanes == kTileSide);

struct alignas(64) TileConfig {
  std::uint8_t palette = 1;
  std::uint8_t reserved[15] = {};
  std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
static_assert(sizeof(TileConfig) == 64);

// Other libraries configure the tiles their own way between calls, and tiles left in use make
// every context switch save them.
class ProductScope {
 public:
  ProductScope() {
    static constexpr TileConfig kConfig;
    tiles_configure(&kConfig);
  }
  ProductScope(const ProductScope&) = delete;
  ProductScope& operator=(const ProductScope&) = delete;
  ~ProductScope() { tiles_release(); }
};

constexpr i64 kWordBytes = sizeof(float);

// Most factors are 1, once the rows have met their largest logits.
inline void scale_lanes(Matrix matrix, int rows, const float* factors) {
  u32 differences = 0;
  for (int lane = 0; lane < kPanel; ++lane) differences |= as<u32>(factors[lane]) ^ as<u32>(1.0F);
  if (differences == 0) return;
  const Line by = load_line(factors);
  for (int row = 0; row < rows; ++row) {
    const Line line = load_line(matrix.row(row));
    store_line(matrix.row(row), {line.low * by.low, line.high * by.high});
  }
}

template <int kTile>
FOVEATE_INLINE float* quarter(Matrix block) {
  return block.from(i64{kTile / 2} * kTileSide, i64{kTile % 2} * kTileSide).data;
}

template <Update kUpdate, int... kTile>
FOVEATE_INLINE void start_block(Matrix block) {
  if constexpr (kUpdate == Update::kAssign) {
    (tile_zero<kTile>(), ...);
  } else {
    (tile_load<kTile>(quarter<kTile>(block), block.stride * kWordBytes), ...);
  }
}

template <int... kTile>
FOVEATE_INLINE void store_block(Matrix block) {
  (tile_store<kTile>(quarter<kTile>(block), block.stride * kWordBytes), ...);
}

template <Update kUpdate>
[[gnu::noinline]] void multiply(const Product& given, const float* factors = nullptr) {
  const Product product = given;  // a copy that no store can alias
  if constexpr (kUpdate == Update::kAccumulate) scale_lanes(product.result, product.rows, factors);
  const i64 left_stride = product.left.row_stride;
  for (int row = 0; row < product.rows; row += kUnit) {
    const Matrix block = product.result.from(row, 0);
    start_block<kUpdate, 0, 1, 2, 3>(block);
    for (int word = 0; word < product.depth / kPerWord; word += kTileSide) {
      const float* left = product.left.data + row * left_stride + word;
      const float* right = product.right.row(word);
      tile_load<4>(left, left_stride * kWordBytes);
      tile_load<6>(right, product.right.stride * kWordBytes);
      tile_multiply<0, 4, 6>();
      tile_load<7>(right + kTileSide, product.right.stride * kWordBytes);
      tile_multiply<1, 4, 7>();
      tile_load<5>(left + kTileSide * left_stride, left_stride * kWordBytes);
      tile_multiply<2, 5, 6>();
      tile_multiply<3, 5, 7>();
      fetch(product.ahead);
    }
    store_block<0, 1, 2, 3>(block);
  }
}

inline i64 multiply_in_registers(int rounds) {
  for (int round = 0; round < rounds; ++round) {
    tile_multiply<0, 4, 6>();
    tile_multiply<1, 4, 7>();
    tile_multiply<2, 5, 6>();
    tile_multiply<3, 5, 7>();
  }
  return i64{rounds} * kUnit * kUnit * kUnit;
}

}  // namespace foveate::cpu::FOVEATE_TARGET
