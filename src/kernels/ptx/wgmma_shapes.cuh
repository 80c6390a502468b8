// The wgmma instruction for each width N that is a multiple of 16. An asm statement must spell out
// its operands, so each width's list extends the one before.
#pragma once

#include "kernels/ptx/numbers.cuh"

namespace foveate::ptx {

// d (64 x N, fp32) = a (64 x 16) * b (16 x N), plus d when `add` is set. With e4m3 the depth is 32,
// and neither operand can be transposed.
template <Element kElement, int kN>
struct Wgmma;

// clang-format off
#define FOVEATE_D8(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                      "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])

#define FOVEATE_D_16 FOVEATE_D8(0)
#define FOVEATE_D_32 FOVEATE_D_16, FOVEATE_D8(8)
#define FOVEATE_D_48 FOVEATE_D_32, FOVEATE_D8(16)
#define FOVEATE_D_64 FOVEATE_D_48, FOVEATE_D8(24)
#define FOVEATE_D_80 FOVEATE_D_64, FOVEATE_D8(32)
#define FOVEATE_D_96 FOVEATE_D_80, FOVEATE_D8(40)
#define FOVEATE_D_112 FOVEATE_D_96, FOVEATE_D8(48)
#define FOVEATE_D_128 FOVEATE_D_112, FOVEATE_D8(56)
#define FOVEATE_D_144 FOVEATE_D_128, FOVEATE_D8(64)
#define FOVEATE_D_160 FOVEATE_D_144, FOVEATE_D8(72)
#define FOVEATE_D_176 FOVEATE_D_160, FOVEATE_D8(80)
#define FOVEATE_D_192 FOVEATE_D_176, FOVEATE_D8(88)
#define FOVEATE_D_208 FOVEATE_D_192, FOVEATE_D8(96)
#define FOVEATE_D_224 FOVEATE_D_208, FOVEATE_D8(104)
#define FOVEATE_D_240 FOVEATE_D_224, FOVEATE_D8(112)
#define FOVEATE_D_256 FOVEATE_D_240, FOVEATE_D8(120)

#define FOVEATE_TEXT_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FOVEATE_TEXT_32 FOVEATE_TEXT_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FOVEATE_TEXT_48 FOVEATE_TEXT_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FOVEATE_TEXT_64 FOVEATE_TEXT_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FOVEATE_TEXT_80 FOVEATE_TEXT_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FOVEATE_TEXT_96 FOVEATE_TEXT_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define FOVEATE_TEXT_112 FOVEATE_TEXT_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define FOVEATE_TEXT_128 FOVEATE_TEXT_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define FOVEATE_TEXT_144 FOVEATE_TEXT_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define FOVEATE_TEXT_160 FOVEATE_TEXT_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define FOVEATE_TEXT_176 FOVEATE_TEXT_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FOVEATE_TEXT_192 FOVEATE_TEXT_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FOVEATE_TEXT_208 FOVEATE_TEXT_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define FOVEATE_TEXT_224 FOVEATE_TEXT_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define FOVEATE_TEXT_240 FOVEATE_TEXT_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define FOVEATE_TEXT_256 FOVEATE_TEXT_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define FOVEATE_ISSUE(N, DEPTH, TYPE, ADD, OPERANDS, ...)                                      \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #ADD ", 0;"                                   \
               "wgmma.mma_async.sync.aligned.m64n" #N "k" #DEPTH ".f32." TYPE "." TYPE         \
               " {" FOVEATE_TEXT_##N "}, " OPERANDS ";}" : FOVEATE_D_##N : __VA_ARGS__)

#define FOVEATE_ISSUE_ANY(N, ADD, OPERANDS, TRANSPOSES, ...)                                   \
  if constexpr (kElement == Element::kFloat16) {                                               \
    FOVEATE_ISSUE(N, 16, "f16", ADD, OPERANDS TRANSPOSES, __VA_ARGS__);                        \
  } else if constexpr (kElement == Element::kBFloat16) {                                       \
    FOVEATE_ISSUE(N, 16, "bf16", ADD, OPERANDS TRANSPOSES, __VA_ARGS__);                       \
  } else {                                                                                     \
    FOVEATE_ISSUE(N, 32, "e4m3", ADD, OPERANDS, __VA_ARGS__);                                  \
  }

// I0 to I6 number the operands that follow the N / 2 accumulators.
#define FOVEATE_WGMMA(N, I0, I1, I2, I3, I4, I5, I6)                                           \
  template <Element kElement>                                                                  \
  struct Wgmma<kElement, N> {                                                                  \
    template <int kTransposeA, int kTransposeB>                                                \
    FOVEATE_DEVICE static void from_shared(float* d, u64 a, u64 b, int add) {                  \
      FOVEATE_ISSUE_ANY(N, I0, "%" #I1 ", %" #I2 ", p, 1, 1", ", %" #I3 ", %" #I4,             \
                        "r"(add), "l"(a), "l"(b), "n"(kTransposeA), "n"(kTransposeB))          \
    }                                                                                          \
    template <int kTransposeB>                                                                 \
    FOVEATE_DEVICE static void from_registers(float* d, const u32* a, u64 b, int add) {        \
      FOVEATE_ISSUE_ANY(N, I0,                                                                 \
                        "{%" #I1 ",%" #I2 ",%" #I3 ",%" #I4 "}, %" #I5 ", p, 1, 1", ", %" #I6, \
                        "r"(add), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),          \
                        "n"(kTransposeB))                                                      \
    }                                                                                          \
  };

FOVEATE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
FOVEATE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FOVEATE_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FOVEATE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FOVEATE_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FOVEATE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FOVEATE_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
FOVEATE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FOVEATE_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
FOVEATE_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FOVEATE_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FOVEATE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FOVEATE_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
FOVEATE_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
FOVEATE_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
FOVEATE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace foveate::ptx
