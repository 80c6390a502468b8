#include "cpu/graph_lanes.hpp"

#include <type_traits>

#include "cpu/scalars.hpp"
#include "problem/score_rules.hpp"
#include "rules/graph_operations.hpp"

namespace foveate::cpu {
namespace {

using graph::Node, graph::Op, graph::Type;

struct GraphMath : HostMath {
  static float rounded_product(float a, float b) { return a * b; }
  static float floor(float x) { return std::floor(x); }
  static float exp(float x) { return std::exp(x); }
  static float exp2(float x) { return std::exp2(x); }
  static float log(float x) { return std::log(x); }
  static float log2(float x) { return std::log2(x); }
  static float sqrt(float x) { return std::sqrt(x); }
  static float reciprocal(float x) { return 1 / x; }
  static float divide(float a, float b) { return a / b; }
};

using Operations = rules::GraphOperations<GraphMath>;

// Calls apply(function) for an operation on inputs of type T. The graph's check has seen to it that
// there is one.
template <class T, class Apply>
void with_function(Op op, const Apply& apply) {
  using enum Op;
  using O = Operations;
  // clang-format off
  switch (op) {
    case kLt:      return apply([](T a, T b) { return O::lt(a, b); });
    case kLe:      return apply([](T a, T b) { return O::le(a, b); });
    case kEq:      return apply([](T a, T b) { return O::eq(a, b); });
    case kNe:      return apply([](T a, T b) { return O::ne(a, b); });
    case kToBool:  return apply([](T a) { return O::to_bool(a); });
    case kToInt:   return apply([](T a) { return O::to_int(a); });
    case kToLong:  return apply([](T a) { return O::to_long(a); });
    case kToFloat: return apply([](T a) { return O::to_float(a); });
    default:       break;
  }
  if constexpr (!std::is_same_v<T, bool>) {
    switch (op) {
      case kAdd: return apply([](T a, T b) { return O::add(a, b); });
      case kSub: return apply([](T a, T b) { return O::sub(a, b); });
      case kMul: return apply([](T a, T b) { return O::mul(a, b); });
      case kMin: return apply([](T a, T b) { return O::min(a, b); });
      case kMax: return apply([](T a, T b) { return O::max(a, b); });
      case kNeg: return apply([](T a) { return O::neg(a); });
      case kAbs: return apply([](T a) { return O::abs(a); });
      default:   break;
    }
  }
  if constexpr (std::is_integral_v<T>) {
    switch (op) {
      case kBitAnd: return apply([](T a, T b) { return O::bit_and(a, b); });
      case kBitOr:  return apply([](T a, T b) { return O::bit_or(a, b); });
      case kBitXor: return apply([](T a, T b) { return O::bit_xor(a, b); });
      case kBitNot: return apply([](T a) { return O::bit_not(a); });
      default:      break;
    }
  }
  if constexpr (std::is_same_v<T, float>) {
    switch (op) {
      case kDiv:     return apply([](T a, T b) { return O::div(a, b); });
      case kPow:     return apply([](T a, T b) { return O::pow(a, b); });
      case kChain:   return apply([](T a, T b) { return O::chain(a, b); });
      case kFloor:   return apply([](T a) { return O::floor(a); });
      case kExp:     return apply([](T a) { return O::exp(a); });
      case kExp2:    return apply([](T a) { return O::exp2(a); });
      case kLog:     return apply([](T a) { return O::log(a); });
      case kLog2:    return apply([](T a) { return O::log2(a); });
      case kSqrt:    return apply([](T a) { return O::sqrt(a); });
      case kTanh:    return apply([](T a) { return O::tanh(a); });
      case kSigmoid: return apply([](T a) { return O::sigmoid(a); });
      default:       return apply([](T a) { return O::erf(a); });
    }
  } else if constexpr (std::is_signed_v<T>) {
    switch (op) {
      case kFloorDiv:  return apply([](T a, T b) { return O::floor_div(a, b); });
      case kMod:       return apply([](T a, T b) { return O::mod(a, b); });
      case kShiftLeft: return apply([](T a, T b) { return O::shift_left(a, b); });
      default:         return apply([](T a, T b) { return O::shift_right(a, b); });
    }
  }
  // clang-format on
}

// The results are made apart, so that the compiler knows that they overlap no input.
template <class Function>
auto each_lane(const Function& function) {
  GraphLanes::Lanes<decltype(function(0))> made;
  for (int lane = 0; lane < GraphLanes::kLanes; ++lane) made[lane] = function(lane);
  return made;
}

}  // namespace

template <class T>
void GraphLanes::compute(int index, const Node& node) {
  const Lanes<T>& first = values<T>(node.inputs[node.op == Op::kWhere ? 1 : 0]);
  const Lanes<T>& last = values<T>(node.used().back());
  if (node.op == Op::kWhere) {
    const Lanes<bool>& conditions = values<bool>(node.inputs[0]);
    results<T>(index) = each_lane([&](int i) { return conditions[i] ? first[i] : last[i]; });
    return;
  }
  with_function<T>(node.op, [&]<class Function>(const Function& function) {
    const auto made = each_lane([&](int i) {
      if constexpr (std::is_invocable_v<Function, T>) {
        return function(first[i]);
      } else {
        return function(first[i], last[i]);
      }
    });
    results<typename decltype(made)::value_type>(index) = made;
  });
}

void GraphLanes::run(const std::vector<int>& nodes) {
  for (const int index : nodes) {
    const Node& node = graph_.nodes[index];
    if (node.op == Op::kLoad) {
      load(index, node);
      continue;
    }
    if (node.arity == 0) {
      set_leaf(index, node);
      continue;
    }
    const Node& last = graph_.nodes[node.used().back()];
    switch (last.type) {
      case Type::kBool:
        compute<bool>(index, node);
        break;
      case Type::kInt:
        compute<int>(index, node);
        break;
      case Type::kLong:
        compute<i64>(index, node);
        break;
      case Type::kFloat:
        compute<float>(index, node);
        break;
      case Type::kDivisor: {
        const rules::Divisor by = given_.divisor_at(last.slot);
        const Lanes<int>& x = values<int>(node.inputs[0]);
        results<int>(index) = node.op == Op::kMod
                                  ? each_lane([&](int i) { return by.remainder(x[i]); })
                                  : each_lane([&](int i) { return by.quotient(x[i]); });
      }
    }
  }
}

void GraphLanes::set_leaf(int index, const Node& node) {
  const auto copy = [&]<class T>(const Lanes<T>& lanes) { results<T>(index) = lanes; };
  const auto fill = [&]<class T>(T value) { results<T>(index).fill(value); };
  // clang-format off
  switch (node.op) {
    case Op::kScore:    return copy(scores);
    case Op::kHead:     return copy(heads);
    case Op::kQuery:    return copy(queries);
    case Op::kKey:      return copy(keys);
    case Op::kBatch:    return fill(batch);
    case Op::kTrue:     return fill(true);
    case Op::kFalse:    return fill(false);
    case Op::kInt:      return fill(given_.int_at(node.slot));
    case Op::kLong:     return fill(given_.long_at(node.slot));
    case Op::kReal:     return fill(std::bit_cast<float>(given_.words[node.slot]));
    case Op::kConstant: return fill(node.constant);
    default:            return;  // a divisor is read where it is used
  }
  // clang-format on
}

// `axis` is one of a CapturedTensor's.
GraphLanes::Lanes<u32> GraphLanes::positions(const Node& load, int axis) const {
  const u32 size = given_.tensors[load.slot].sizes[axis];
  const int input = load.inputs[axis - (rules::CapturedTensor::kAxes - load.arity)];
  const auto within = [size](const auto& indices) {
    return each_lane([&](int i) { return rules::CapturedTensor::within(indices[i], size); });
  };
  return graph_.nodes[input].type == Type::kInt ? within(values<int>(input))
                                                : within(values<i64>(input));
}

GraphLanes::Lanes<u32> GraphLanes::elements(const Node& load) const {
  constexpr int kAxes = rules::CapturedTensor::kAxes;
  Lanes<u32> numbers{};
  for (int axis = kAxes - load.arity; axis < kAxes; ++axis) {
    const Lanes<u32> along = positions(load, axis);
    const u32 size = given_.tensors[load.slot].sizes[axis];
    numbers = each_lane([&](int i) { return numbers[i] * size + along[i]; });
  }
  return numbers;
}

void GraphLanes::load(int index, const Node& node) {
  constexpr int kAxes = rules::CapturedTensor::kAxes;
  const rules::CapturedTensor& tensor = given_.tensors[node.slot];
  Lanes<i64> offsets{};
  for (int axis = kAxes - node.arity; axis < kAxes; ++axis) {
    const Lanes<u32> along = positions(node, axis);
    offsets = each_lane([&](int i) { return offsets[i] + tensor.offset(axis, along[i]); });
  }
  const auto read = [&]<class Stored>(Stored, auto widen) {
    results<decltype(widen(Stored{}))>(index) = each_lane(
        [&](int i) { return widen(*reinterpret_cast<const Stored*>(tensor.data + offsets[i])); });
  };
  const auto as_it_is = [](auto x) { return x; };
  // clang-format off
  switch (graph_.tensors[node.slot].dtype) {
    case FOVEATE_FLOAT32:  return read(float{}, as_it_is);
    case FOVEATE_FLOAT16:  return read(u16{}, from_float16);
    case FOVEATE_BFLOAT16: return read(u16{}, from_bfloat16);
    case FOVEATE_BOOL:     return read(std::uint8_t{}, [](std::uint8_t x) { return x != 0; });
    case FOVEATE_INT8:     return read(std::int8_t{}, [](std::int8_t x) { return +x; });
    case FOVEATE_INT32:    return read(int{}, as_it_is);
    default:               return read(i64{}, as_it_is);
  }
  // clang-format on
}

}  // namespace foveate::cpu
