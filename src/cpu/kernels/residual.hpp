// Makes and uses the output's residuals: see rules/residual.hpp.
#pragma once

#include "cpu/kernels/rows.hpp"
#include "rules/residual.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// Its Floats only carry the bits of whole numbers.
struct Residual {
  using Packed = Bytes;
  static constexpr i64 kBytes = 1;
  FOVEATE_INLINE static Floats widen(Bytes x) {
    return as<Floats>(__builtin_convertvector(x, Ints));
  }
  FOVEATE_INLINE static Bytes narrow(Floats x) {
    return __builtin_convertvector(as<Ints>(x), Bytes);
  }
};

template <class Type>
constexpr unsigned kResidualShift = rules::residual_shift(std::is_same_v<Type, Float16>);

// Those of the row of the output that write_row makes of the same `values` and `divisor`.
[[gnu::noinline]] inline void write_residuals(const Call& call, std::byte* row, const float* values,
                                              float divisor) {
  const RowFormat<Residual> format(call.out_residual);
  with_dtype(call.out.dtype, [&]<class Type>(Type) {
    const auto residual = [](Floats exact) FOVEATE_INLINE_LAMBDA {
      const Bits lost = as<Bits>(exact) - as<Bits>(Type::widen(Type::narrow(exact)));
      const Ints steps =
          as<Ints>(lost + (1U << (kResidualShift<Type> - 1))) >> kResidualShift<Type>;
      // Only fp16's subnormal numbers can be further off.
      return as<Floats>(steps > 64 ? Ints{} + 64 : steps < -64 ? Ints{} - 64 : steps);
    };
    for (int column = 0; column < format.width(); column += kPanel) {
      const Line line = load_line(values + column);
      format.write(row, column, {residual(line.low / divisor), residual(line.high / divisor)});
    }
  });
}

// A query's output as it was before rounding, if there are residuals. `to` has whole lines.
[[gnu::noinline]] inline void read_restored(const Call& call, const QueryRows& rows, Query query,
                                            float* to) {
  read_row(call.out, row_of(call.out, rows, query), to);
  if (call.out_residual.data == nullptr) return;
  const RowFormat<Residual> residuals(call.out_residual);
  const unsigned shift = rules::residual_shift(call.out.dtype == FOVEATE_FLOAT16);
  for (int column = 0; column < residuals.width(); column += kPanel) {
    const Line out = load_line(to + column);
    const Line steps = residuals.read(row_of(call.out_residual, rows, query), column);
    store_line(to + column, {as<Floats>(as<Bits>(out.low) + (as<Bits>(steps.low) << shift)),
                             as<Floats>(as<Bits>(out.high) + (as<Bits>(steps.high) << shift))});
  }
}

// A query's row of dO times what rounding took from its output.
[[gnu::noinline]] inline float dot_with_lost(const Call& call, const QueryRows& rows, Query query) {
  const RowFormat<Residual> residuals(call.out_residual);
  Floats sums{};
  with_dtype(call.out.dtype, [&]<class Type>(Type) {
    const auto lost = [](Floats rounded, Floats steps) FOVEATE_INLINE_LAMBDA {
      return as<Floats>(as<Bits>(rounded) + (as<Bits>(steps) << kResidualShift<Type>)) - rounded;
    };
    for (int column = 0; column < residuals.width(); column += kPanel) {
      const Line out = RowFormat<Type>(call.out).read(row_of(call.out, rows, query), column);
      const Line dout = RowFormat<Type>(call.dout).read(row_of(call.dout, rows, query), column);
      const Line steps = residuals.read(row_of(call.out_residual, rows, query), column);
      sums += dout.low * lost(out.low, steps.low) + dout.high * lost(out.high, steps.high);
    }
  });
  float total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
  return total;
}

}  // namespace foveate::cpu::FOVEATE_TARGET
