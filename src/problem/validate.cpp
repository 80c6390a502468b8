#include "problem/validate.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "problem/error.hpp"
#include "problem/flex.hpp"
#include "problem/shapes.hpp"
#include "rules/dropout.hpp"

namespace foveate {
namespace {

// OpenMP ends the process if it can't start a thread, so a wild count must not reach it.
constexpr int kMaxThreads = 4096;
constexpr std::int64_t kNoLimit = std::numeric_limits<std::int64_t>::max();

void check_range(const char* name, std::int64_t value, std::int64_t low, std::int64_t high,
                 const char* expected) {
  if (value < low || value > high) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " is ", value, ", but it must be ", expected);
  }
}

void check_options(const Description& given) {
  using Float = std::numeric_limits<float>;
  check_range("direction", given.direction, FOVEATE_FORWARD, FOVEATE_TANGENT,
              "FOVEATE_FORWARD, FOVEATE_BACKWARD or FOVEATE_TANGENT");
  check_device(given.device_type, given.device_index, given.threads);
  check_range("schedule", given.schedule, FOVEATE_SCHEDULE_AUTO,
              FOVEATE_SCHEDULE_DYNAMIC_PERSISTENT, "a FOVEATE_SCHEDULE_* value");
  if (given.device_type == FOVEATE_DEVICE_CPU) {
    check_range("schedule", given.schedule, FOVEATE_SCHEDULE_AUTO, FOVEATE_SCHEDULE_AUTO,
                "automatic on the CPU");
  }
  check_range("window_left", given.window_left, -1, kNoLimit, "at least 0, or -1 for unbounded");
  check_range("window_right", given.window_right, -1, kNoLimit, "at least 0, or -1 for unbounded");
  check_range("chunk", given.chunk, 0, kNoLimit, "positive, or 0 for no chunks");
  if (std::abs(given.scale()) > Float::max()) {
    fail(FOVEATE_INVALID_ARGUMENT, "scale is ", given.scale(),
         ", but it must be finite in float32");
  }
  const double softcap = given.softcap();
  const bool normal = softcap >= Float::min() && softcap <= Float::max();
  if (softcap != 0 && !normal) {
    fail(FOVEATE_INVALID_ARGUMENT, "softcap is ", softcap,
         ", but it must be positive and within float32's range, or 0 for none");
  }
  if (std::isnan(given.dropout()) || given.dropout() < 0 || given.dropout() >= 1) {
    fail(FOVEATE_INVALID_ARGUMENT, "dropout is ", given.dropout(),
         ", but it must be at least 0 and below 1");
  }
  if (given.dropout() != 0 && given.has(Operand::kCacheSeqlens)) {
    fail(FOVEATE_INVALID_ARGUMENT, "dropout is ", given.dropout(),
         ", but it must be 0 with cache_seqlens");
  }
  if (!given.has(Operand::kCacheSeqlens)) {
    check_range("scheduled", given.scheduled, 0, 0, "0 without cache_seqlens");
  }
  check_range("splits", given.splits, 0, kNoLimit, "positive, or 0 for automatic");
  if (given.direction != FOVEATE_FORWARD) {
    const std::string none = concat("0 in the ", pass_name(given.direction), " pass");
    check_range("splits", given.splits, 0, 0, none.c_str());
    check_range("batch_invariant", given.batch_invariant, 0, 0, none.c_str());
  }
}

void check_presence(const Description& given) {
  for (const OperandSpec& spec : kOperandSpecs) {
    check_use(spec.name, given.has(spec.operand), spec.use(given.direction), given.direction);
  }
  if (given.has(Operand::kCacheSeqlens)) return;
  if (!given.has(Operand::kV)) {
    fail(FOVEATE_INVALID_ARGUMENT, "v is missing, but only a cache can do without it");
  }
  if (given.has(Operand::kCuSeqlensQ) != given.has(Operand::kCuSeqlensK)) {
    const Operand missing =
        given.has(Operand::kCuSeqlensQ) ? Operand::kCuSeqlensK : Operand::kCuSeqlensQ;
    fail(FOVEATE_INVALID_ARGUMENT, name_of(missing),
         " is missing, but a packed batch needs both cu_seqlens_q and cu_seqlens_k");
  }
}

bool in_fp8(const Description& given, Operand operand) {
  return given.has(operand) && is_fp8(given.tensor(operand).dtype);
}

void check_fp8_inputs(const Description& given) {
  using enum Operand;
  if (!in_fp8(given, kQ)) return;
  const auto refuse = [&](const char* name, bool used) {
    if (!used) return;
    fail(FOVEATE_UNSUPPORTED, "q has dtype ", dtype_text(given.tensor(kQ).dtype),
         ", but FP8 inputs can't be used with ", name);
  };
  refuse("the backward pass", given.direction == FOVEATE_BACKWARD);
  refuse("the tangent pass", given.direction == FOVEATE_TANGENT);
  // A rotated q would have to be rounded to FP8 a second time.
  for (const Operand operand :
       {kRotaryCos, kKeyScores, kMask, kBias, kWeights, kOutResidual, kSoftmaxState}) {
    refuse(name_of(operand), given.has(operand));
  }
  refuse("dropout", given.dropout() != 0);
  refuse("splits above 1, except on a KV cache", given.splits > 1 && !given.has(kCacheSeqlens));
}

void check_combinations(const Description& given) {
  using enum Operand;
  // The first of each pair has no meaning without the second.
  static constexpr auto kNeeds = std::to_array<std::pair<Operand, Operand>>({
      {kCacheRows, kCacheSeqlens},
      {kLeftpad, kCacheSeqlens},
      {kPageTable, kCacheSeqlens},
      {kKNew, kCacheSeqlens},
      {kTailMask, kCacheSeqlens},
      {kQRope, kCacheSeqlens},
      {kTotalSeqlens, kCacheSeqlens},
      {kVNew, kKNew},
      {kVNew, kV},
      {kCuSeqlensNew, kKNew},
      {kRotaryCos, kRotarySin},
      {kRotarySin, kRotaryCos},
      {kRotaryCos, kKNew},
      {kRotaryPositions, kRotaryCos},
      {kDbias, kBias},
      {kDsinks, kSinks},
      {kWeights, kLse},
      {kSoftmaxState, kLse},
      {kKeyMask, kKeyScores},
      {kDkeyScores, kKeyScores},
  });
  for (const auto& [operand, needed] : kNeeds) {
    if (given.has(operand) && !given.has(needed)) {
      fail(FOVEATE_INVALID_ARGUMENT, name_of(needed), " is missing, but ", name_of(operand),
           " needs it");
    }
  }
  for (const Operand operand :
       {kCuSeqlensK, kSeqlensK, kWeights, kOutResidual, kSoftmaxState, kMaxScores}) {
    if (given.has(operand) && given.has(kCacheSeqlens)) {
      fail(FOVEATE_INVALID_ARGUMENT, name_of(operand),
           " is given, but it can't be used with cache_seqlens");
    }
  }
  for (const Operand operand : {kQScale, kKScale, kVScale}) {
    const Operand scaled = operand == kQScale ? kQ : kK;
    if (!given.has(operand) || in_fp8(given, scaled)) continue;
    fail(FOVEATE_INVALID_ARGUMENT, name_of(operand), " is given, but it needs ",
         scaled == kK && given.has(kCacheSeqlens) ? "an FP8 cache" : "FP8 inputs", ", and ",
         name_of(scaled), " has dtype ", dtype_text(given.tensor(scaled).dtype));
  }
  if (given.has(kKNew) && given.has(kV) && !given.has(kVNew)) {
    fail(FOVEATE_INVALID_ARGUMENT, "v_new is missing, but k_new needs it when v is given");
  }
  if (given.has(kQRope) && given.has(kRotaryCos)) {
    fail(FOVEATE_INVALID_ARGUMENT,
         "rotary_cos is given, but it rotates the first columns, and can't be used with q_rope");
  }
  if (given.mask_summarized != 0 && !given.has(kMask)) {
    fail(FOVEATE_INVALID_ARGUMENT, "mask is missing, but mask_summary needs it");
  }
}

void check_dynamic_mask(const Description& given) {
  using enum Operand;
  if (!given.has(kKeyScores)) return check_range("keep", given.keep, 0, 0, "0 without key_scores");
  check_range("keep", given.keep, 1, kNoLimit, "at least 1");
  const auto refuse = [](const char* name, bool used) {
    if (!used) return;
    fail(FOVEATE_INVALID_ARGUMENT, name, " is given, but it can't be used with key_scores");
  };
  for (const Operand operand :
       {kCacheSeqlens, kAlibiSlopes, kBias, kMask, kSinks, kWeights, kMaxScores}) {
    refuse(name_of(operand), given.has(operand));
  }
  refuse("a window", given.window_left != -1 || given.window_right != -1);
  refuse("chunk", given.chunk != 0);
  refuse("dropout", given.dropout() != 0);
  refuse("FOVEATE_TANGENT", given.direction == FOVEATE_TANGENT);
  refuse("splits", given.splits != 0);
  refuse("batch_invariant", given.batch_invariant != 0);
}

void check_shard(const Description& given) {
  using enum Operand;
  check_range("key_stride", given.key_stride, 0, kMaxRows, "from 1 to 10^9");
  check_range("key_offset", given.key_offset, 0, kMaxRows, "from 0 to 10^9");
  if (!given.has(kTotalSeqlens)) {
    check_range("key_stride", given.key_stride, 0, 1, "1 without total_seqlens");
    return check_range("key_offset", given.key_offset, 0, 0, "0 without total_seqlens");
  }
  const auto refuse = [](const char* name, bool used) {
    if (!used) return;
    fail(FOVEATE_INVALID_ARGUMENT, name, " is given, but it can't be used with total_seqlens");
  };
  // Each of these counts positions by the cache's own slots.
  for (const Operand operand : {kKNew, kAlibiSlopes, kBias, kMask, kTailMask}) {
    refuse(name_of(operand), given.has(operand));
  }
  refuse("a window", given.window_left != -1 || given.window_right != -1);
  refuse("chunk", given.chunk != 0);
}

void check_typing(const Description& given, const OperandSpec& spec) {
  const foveate_dtype dtype = given.tensor(spec.operand).dtype;
  const auto match = [&](Operand other, const char* alternative = "") {
    check_dtype(spec.name, dtype, given.tensor(other).dtype, name_of(other), alternative);
  };
  switch (spec.typing) {
    case Typing::kLikeQ:
      return match(Operand::kQ);
    case Typing::kLikeQOrFloat32:
      if (dtype == FOVEATE_FLOAT32) return;
      return match(Operand::kQ, ", or float32");
    case Typing::kResult:
      if (!in_fp8(given, Operand::kQ)) return match(Operand::kQ);
      return check_dtype(spec.name, dtype, FOVEATE_BFLOAT16, nullptr, " with FP8 inputs");
    case Typing::kLikeQOrFp8:
      if (!given.has(Operand::kCacheSeqlens) || in_fp8(given, Operand::kQ))
        return match(Operand::kQ);
      if (is_fp8(dtype)) return;
      return match(Operand::kQ, ", or float8_e4m3");
    case Typing::kLikeK:
      return match(Operand::kK);
    case Typing::kLikeCos:
      return match(Operand::kRotaryCos);
    case Typing::kLikeBias:
      return match(Operand::kBias);
    default:
      return check_dtype(spec.name, dtype, static_cast<foveate_dtype>(spec.typing));
  }
}

void read_tensors(const Description& given, Problem& problem) {
  problem.dtype = in_fp8(given, Operand::kQ) ? FOVEATE_BFLOAT16 : given.tensor(Operand::kQ).dtype;
  check_floating("q", problem.dtype);
  problem.packed = given.has(Operand::kCuSeqlensQ);
  ShapeMatcher shapes(given.present);
  given.present.for_each([&](Operand operand) {
    const OperandSpec& spec = spec_of(operand);
    check_typing(given, spec);
    problem.layouts[operand] = shapes.match(spec.name, spec.axes, given.tensor(operand));
    check_strides(spec.name, given.tensor(operand), spec.written(given.direction, given.present));
  });
  problem.sequences = shapes.size(Dimension::kSequences);
  problem.rows_q = shapes.size(Dimension::kRowsQ);
  problem.rows_k = shapes.size(Dimension::kRowsK);
  problem.heads = shapes.size(Dimension::kHeads);
  problem.kv_heads = shapes.size(Dimension::kKvHeads);
  problem.head_dim = shapes.size(Dimension::kHeadDim);
  problem.value_dim = shapes.size(Dimension::kValueDim);
  problem.rows_new = shapes.size(Dimension::kRowsNew);
  problem.rotary_dim = 2 * shapes.size(Dimension::kPairs);
  if (given.has(Operand::kPageTable)) {
    const i64 slots = i64{shapes.size(Dimension::kPageSize)} * shapes.size(Dimension::kPagesARow);
    problem.rows_k = static_cast<int>(lesser<i64>(slots, kMaxRows));
  }
}

void check_sizes(const Description& given, const Problem& problem) {
  if (problem.heads % problem.kv_heads != 0) {
    fail(FOVEATE_INVALID_ARGUMENT, "q has ", problem.heads,
         " heads, but that must be a multiple of the ", problem.kv_heads, " heads of k and v");
  }
  const int first = problem.layouts[Operand::kQ].sizes[3];
  const int last = problem.layouts[Operand::kQRope].sizes[3];
  if (given.has(Operand::kQRope) && first + last != problem.head_dim) {
    fail(FOVEATE_INVALID_ARGUMENT, "q and q_rope have ", first, " and ", last,
         " columns, but together they must have the ", problem.head_dim, " of k");
  }
  if (!given.has(Operand::kV) && problem.value_dim > problem.head_dim) {
    fail(FOVEATE_INVALID_ARGUMENT, "out has dim_v ", problem.value_dim,
         ", but without v it must be at most the ", problem.head_dim, " columns of k");
  }
  if (problem.rotary_dim > problem.head_dim) {
    fail(FOVEATE_INVALID_ARGUMENT, "rotary_cos has ", problem.rotary_dim / 2,
         " columns, but it must have at most half of the ", problem.head_dim, " of q");
  }
  if (given.has(Operand::kDbias) && given.direction == FOVEATE_BACKWARD &&
      given.tensor(Operand::kDbias).shape != given.tensor(Operand::kBias).shape) {
    fail(FOVEATE_INVALID_ARGUMENT, "dbias has shape ", shape_text(given.tensor(Operand::kDbias)),
         ", but it must be ", shape_text(given.tensor(Operand::kBias)), " to match bias");
  }
  if (given.has(Operand::kSoftmaxState) && problem.layouts[Operand::kSoftmaxState].sizes[3] != 2) {
    fail(FOVEATE_INVALID_ARGUMENT, "softmax_state has shape ",
         shape_text(given.tensor(Operand::kSoftmaxState)), ", but its last size must be 2");
  }
  if (given.has(Operand::kOutResidual) && problem.dtype == FOVEATE_FLOAT32) {
    fail(FOVEATE_INVALID_ARGUMENT, "out_residual is given, but a float32 out has none");
  }
}

int window_bound(std::int64_t given) {
  return given == -1 || given >= kMaxRows ? rules::Band::kUnbounded : static_cast<int>(given);
}

void read_options(const Description& given, Problem& problem) {
  problem.direction = given.direction;
  problem.device_type = given.device_type;
  problem.device_index = given.device_index;
  problem.threads = given.threads;
  problem.band.left = window_bound(given.window_left);
  problem.causal_shard = given.causal != 0 && given.has(Operand::kTotalSeqlens);
  problem.shard = {greater(static_cast<int>(given.key_stride), 1),
                   static_cast<int>(given.key_offset)};
  problem.band.right =
      given.causal != 0 && !problem.causal_shard ? 0 : window_bound(given.window_right);
  problem.band.chunk = static_cast<int>(std::min<std::int64_t>(given.chunk, kMaxRows));
  problem.scores.scale = static_cast<float>(
      std::isnan(given.scale()) ? 1.0 / std::sqrt(problem.head_dim) : given.scale());
  problem.deterministic = given.deterministic != 0;
  problem.scores.softcap = static_cast<float>(given.softcap());
  constexpr u32 kSteps = rules::Dropout::kSteps;
  problem.dropped_steps =
      lesser(static_cast<u32>(std::lround(given.dropout() * kSteps)), kSteps - 1);
  problem.mask_summarized = given.mask_summarized != 0;
  problem.keep = static_cast<int>(std::min<std::int64_t>(given.keep, greater(problem.rows_k, 1)));
  problem.splits = given.splits;
  problem.batch_invariant = given.batch_invariant != 0;
  problem.rotary_interleaved = given.rotary_interleaved != 0;
  problem.cache_starts_unaligned = given.cache_starts_unaligned != 0;
  problem.max_seqlen_q = given.max_seqlen_q;
  problem.scheduled = given.scheduled != 0;
  problem.backend = given.backend;
  problem.schedule = given.schedule;
}

}  // namespace

void check_threads(int threads) {
  if (threads < 0 || threads > kMaxThreads) {
    fail(FOVEATE_INVALID_ARGUMENT, "threads is ", threads,
         ", but it must be from 0 (OpenMP's own count) to ", kMaxThreads);
  }
}

void check_direction(foveate_direction direction) {
  check_range("direction", direction, FOVEATE_FORWARD, FOVEATE_BACKWARD,
              "FOVEATE_FORWARD or FOVEATE_BACKWARD");
}

void check_device(foveate_device_type type, int index, int threads) {
  check_range("device_type", type, FOVEATE_DEVICE_CPU, FOVEATE_DEVICE_CUDA,
              "FOVEATE_DEVICE_CPU or FOVEATE_DEVICE_CUDA");
  check_range("device_index", index, 0, kNoLimit, "at least 0");
  if (type == FOVEATE_DEVICE_CPU) check_range("device_index", index, 0, 0, "0 on the CPU");
  check_threads(threads);
}

void check_use(const char* name, bool given, Use use, foveate_direction direction) {
  const char* pass = pass_name(direction);
  if (!given && (use == Use::kReads || use == Use::kWrites)) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " is missing, but the ", pass, " pass needs it");
  }
  if (given && use == Use::kUnused) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " is given, but the ", pass, " pass has no use for it");
  }
}

void check_dtype(const char* name, foveate_dtype dtype, foveate_dtype expected, const char* source,
                 const char* alternative) {
  if (dtype == expected) return;
  fail(FOVEATE_INVALID_DTYPE, name, " has dtype ", dtype_text(dtype), ", but it must be ",
       dtype_text(expected), source == nullptr ? "" : concat(" to match ", source), alternative);
}

void check_floating(const char* name, foveate_dtype dtype) {
  if (dtype == FOVEATE_FLOAT32 || dtype == FOVEATE_FLOAT16 || dtype == FOVEATE_BFLOAT16) return;
  fail(FOVEATE_INVALID_DTYPE, name, " has dtype ", dtype_text(dtype),
       ", but it must be float16, bfloat16 or float32");
}

Problem validate(const Description& description) {
  check_options(description);
  check_fp8_inputs(description);
  check_presence(description);
  check_combinations(description);
  check_dynamic_mask(description);
  check_shard(description);
  Problem problem;
  read_tensors(description, problem);
  check_sizes(description, problem);
  read_options(description, problem);
  check_flex(description, problem);
  problem.flex = description.flex;
  return problem;
}

}  // namespace foveate
