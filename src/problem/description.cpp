#include "problem/description.hpp"

#include <cmath>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include "foveate/sparse.h"
#include "problem/error.hpp"
#include "problem/flex.hpp"

namespace foveate {
namespace {

static_assert(std::has_unique_object_representations_v<Options>);
static_assert(std::has_unique_object_representations_v<TensorDescription>);

struct Dtype {
  foveate_dtype value;
  const char* name;
  int bytes;
};

constexpr auto kDtypes = std::to_array<Dtype>({
    {FOVEATE_BFLOAT16, "bfloat16", 2},
    {FOVEATE_FLOAT16, "float16", 2},
    {FOVEATE_FLOAT32, "float32", 4},
    {FOVEATE_FLOAT8_E4M3, "float8_e4m3", 1},
    {FOVEATE_FLOAT8_E4M3_FNUZ, "float8_e4m3_fnuz", 1},
    {FOVEATE_INT8, "int8", 1},
    {FOVEATE_INT32, "int32", 4},
    {FOVEATE_INT64, "int64", 8},
    {FOVEATE_BOOL, "bool", 1},
});

constexpr double kDefaultScale = std::numeric_limits<double>::quiet_NaN();

// A problem must reach its last required tensor. Every field after that has a default.
constexpr std::size_t kSmallestProblem = offsetof(foveate_problem, lse);
constexpr std::size_t kSmallestMerge = offsetof(foveate_merge_problem, out_residuals);
constexpr std::size_t kSmallestTensor = sizeof(foveate_tensor);
// No release will have a struct this large, so a larger size was never initialised.
constexpr std::size_t kLargestStruct = 4096;

constexpr foveate_problem kDefaultProblem = [] {
  foveate_problem problem{};
  problem.scale = kDefaultScale;
  problem.window_left = -1;
  problem.window_right = -1;
  return problem;
}();

void check_struct_size(const char* name, std::size_t size, std::size_t smallest) {
  // Both structs are aligned as a pointer is, so any other size would end inside a field.
  if (size < smallest || size > kLargestStruct || size % alignof(void*) != 0) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has struct_size ", size,
         ", but it must be the struct's sizeof, as set by its _init function");
  }
}

// A program built for a later release may run on this one, unless it uses what that release added.
template <class Struct>
void check_readable(const char* name, const Struct& given, std::size_t smallest) {
  if (given.struct_size == sizeof(Struct)) return;
  check_struct_size(name, given.struct_size, smallest);
  const auto* bytes = reinterpret_cast<const unsigned char*>(&given);
  for (std::size_t at = sizeof(Struct); at < given.struct_size; ++at) {
    if (bytes[at] != 0) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " sets a field at byte ", at, ", but Foveate ",
           foveate_version(), " knows only its first ", sizeof(Struct),
           " bytes; upgrade the library");
    }
  }
}

template <class Struct>
void write_struct(const char* name, Struct* target, std::size_t size, std::size_t smallest,
                  Struct value) {
  require_pointer(target, name);
  check_struct_size(name, size, smallest);
  value.struct_size = size;
  std::memset(target, 0, size);
  std::memcpy(target, &value, std::min(size, sizeof(Struct)));
}

// The options that a description holds just as they are given.
template <class Visit>
void for_each_option(const Visit& visit) {
  visit("direction", &Options::direction, &foveate_problem::direction);
  visit("device_type", &Options::device_type, &foveate_problem::device_type);
  visit("device_index", &Options::device_index, &foveate_problem::device_index);
  visit("threads", &Options::threads, &foveate_problem::threads);
  visit("window_left", &Options::window_left, &foveate_problem::window_left);
  visit("window_right", &Options::window_right, &foveate_problem::window_right);
  visit("chunk", &Options::chunk, &foveate_problem::chunk);
  visit("keep", &Options::keep, &foveate_problem::keep);
  visit("key_stride", &Options::key_stride, &foveate_problem::key_stride);
  visit("key_offset", &Options::key_offset, &foveate_problem::key_offset);
  visit("causal", &Options::causal, &foveate_problem::causal);
  visit("deterministic", &Options::deterministic, &foveate_problem::deterministic);
  visit("backend", &Options::backend, &foveate_problem::backend);
  visit("schedule", &Options::schedule, &foveate_problem::schedule);
  visit("splits", &Options::splits, &foveate_problem::splits);
  visit("batch_invariant", &Options::batch_invariant, &foveate_problem::batch_invariant);
  visit("rotary_interleaved", &Options::rotary_interleaved, &foveate_problem::rotary_interleaved);
  visit("scheduled", &Options::scheduled, &foveate_problem::scheduled);
}

// 0 where the hint says nothing. Short queries choose kernels, so only long ones are rounded up.
std::int32_t rounded_hint(const foveate_problem& problem) {
  constexpr unsigned kExact = 128;
  if (problem.cache_seqlens == nullptr || problem.cu_seqlens_q == nullptr) return 0;
  const auto hint = static_cast<unsigned>(clamped<i64>(problem.max_seqlen_q, 0, kMaxRows));
  return static_cast<std::int32_t>(hint <= kExact ? hint : std::bit_ceil(hint));
}

// Folds whole 64-bit words into a hash, with one multiplication for all of them.
std::uint64_t mix(std::uint64_t state, const void* words, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += sizeof state) {
    std::uint64_t word = 0;
    std::memcpy(&word, static_cast<const char*>(words) + at, sizeof word);
    state = std::rotl(state, 23) + word;
  }
  return state * 0x9E3779B97F4A7C15ULL;
}

// Of a shape or strides. The rank may be invalid.
std::string tuple_text(const std::int64_t* values, int rank) {
  const int count = clamped<int>(rank, 0, FOVEATE_MAX_RANK);
  return concat("(", joined(std::span(values, count)), count == 1 ? ",)" : ")");
}

std::string tensor_text(const Description& description, Operand operand) {
  if (!description.has(operand)) return "absent";
  const TensorDescription& tensor = description.tensor(operand);
  return concat(dtype_text(tensor.dtype), " of rank ", tensor.rank, " with shape ",
                shape_text(tensor), " and strides ", strides_text(tensor));
}

}  // namespace

bool Description::operator==(const Description& other) const {
  const Options& options = *this;
  const Options& other_options = other;
  if (std::memcmp(&options, &other_options, sizeof options) != 0) return false;
  bool same = true;
  present.for_each([&](Operand operand) {
    same = same && std::memcmp(&tensor(operand), &other.tensor(operand), sizeof tensors_[0]) == 0;
  });
  return same;
}

std::size_t Description::hash() const {
  std::uint64_t state = mix(0, static_cast<const Options*>(this), sizeof(Options));
  present.for_each(
      [&](Operand operand) { state = mix(state, &tensor(operand), sizeof tensors_[0]); });
  return state;
}

void init_problem(foveate_problem* problem, std::size_t struct_size) {
  write_struct("problem", problem, struct_size, kSmallestProblem, kDefaultProblem);
}

void init_problem(foveate_merge_problem* problem, std::size_t struct_size) {
  write_struct("problem", problem, struct_size, kSmallestMerge, {});
}

void init_flex(foveate_flex* flex, std::size_t struct_size) {
  foveate_flex defaults{};
  defaults.block_size_q = defaults.block_size_k = 128;
  write_struct("flex", flex, struct_size, sizeof(foveate_flex), defaults);
}

void check_struct(const foveate_flex& flex) { check_readable("flex", flex, sizeof flex); }

foveate_merge_problem completed(const foveate_merge_problem* problem) {
  require_pointer(problem, "problem");
  check_readable("problem", *problem, kSmallestMerge);
  foveate_merge_problem whole{};
  std::memcpy(&whole, problem, std::min(problem->struct_size, sizeof whole));
  return whole;
}

template <class Struct>
void init_struct(Struct* problem, std::size_t struct_size, const Struct& defaults) {
  write_struct("problem", problem, struct_size, sizeof(Struct), defaults);
}
template void init_struct(foveate_sparse_problem*, std::size_t, const foveate_sparse_problem&);
template void init_struct(foveate_top_keys_problem*, std::size_t, const foveate_top_keys_problem&);

template <class Struct>
Struct read_struct(const Struct* problem) {
  require_pointer(problem, "problem");
  check_readable("problem", *problem, sizeof(Struct));
  return *problem;
}
template foveate_sparse_problem read_struct(const foveate_sparse_problem*);
template foveate_top_keys_problem read_struct(const foveate_top_keys_problem*);

void init_tensor(foveate_tensor* tensor, std::size_t struct_size, void* data, foveate_dtype dtype,
                 std::int32_t rank, const std::int64_t* shape) {
  if (rank < 0 || rank > FOVEATE_MAX_RANK) {
    fail(FOVEATE_INVALID_ARGUMENT, "rank is ", rank, ", but it must be from 0 to ",
         int{FOVEATE_MAX_RANK});
  }
  if (rank > 0) require_pointer(shape, "shape");

  foveate_tensor filled{};
  filled.data = data;
  filled.dtype = dtype;
  filled.rank = rank;
  std::int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    filled.shape[axis] = shape[axis];
    filled.strides[axis] = stride;
    if (shape[axis] < 0 ||
        __builtin_mul_overflow(stride, std::max<std::int64_t>(shape[axis], 1), &stride)) {
      fail(FOVEATE_INVALID_ARGUMENT, "shape is ", tuple_text(shape, rank),
           ", but its sizes must be at least 0 and their product must fit in 64 bits");
    }
  }
  write_struct("tensor", tensor, struct_size, kSmallestTensor, filled);
}

TensorDescription describe(const char* name, const foveate_tensor& tensor) {
  check_readable(name, tensor, kSmallestTensor);
  TensorDescription copy{tensor.dtype, tensor.rank, {}, {}};
  for (int axis = 0; axis < FOVEATE_MAX_RANK && axis < tensor.rank; ++axis) {
    copy.shape[axis] = tensor.shape[axis];
    copy.strides[axis] = tensor.strides[axis];
  }
  return copy;
}

Description describe(const foveate_problem* problem, Buffers& buffers) {
  require_pointer(problem, "problem");
  check_readable("problem", *problem, kSmallestProblem);
  foveate_problem padded;
  if (problem->struct_size < sizeof(foveate_problem)) {
    padded = kDefaultProblem;
    std::memcpy(&padded, problem, problem->struct_size);
    problem = &padded;
  }

  Description description;
  for_each_option([&](const char*, auto held, auto given) { description.*held = problem->*given; });
  description.scale_bits =
      std::bit_cast<std::uint64_t>(std::isnan(problem->scale) ? kDefaultScale : problem->scale);
  description.mask_summarized = problem->mask_summary != nullptr ? 1 : 0;
  description.softcap_bits = std::bit_cast<std::uint64_t>(problem->softcap);
  description.dropout_bits = std::bit_cast<std::uint64_t>(problem->dropout);
  description.max_seqlen_q = rounded_hint(*problem);
  buffers.step_schedule = problem->step_schedule;
  buffers.step_schedule_size = problem->step_schedule_size;
  buffers.mask_summary = problem->mask_summary;
  buffers.dropout_state = reinterpret_cast<const i64*>(problem->dropout_state);
  buffers.flex = problem->flex;
  if (problem->flex != nullptr) {
    description.flex = describe(*problem->flex, problem->deterministic != 0);
  }
#pragma GCC unroll 64  // an absent operand then costs one test
  for (const OperandSpec& spec : kOperandSpecs) {
    const foveate_tensor* tensor = problem->*spec.field;
    if (tensor == nullptr) continue;
    description.add(spec.operand, describe(spec.name, *tensor));
    buffers.data[spec.operand] = tensor->data;
  }
  if (problem->cache_seqlens != nullptr && problem->device_type != FOVEATE_DEVICE_CPU) {
    const auto starts = std::bit_cast<std::uintptr_t>(buffers.data[Operand::kK]) |
                        std::bit_cast<std::uintptr_t>(buffers.data[Operand::kV]);
    description.cache_starts_unaligned = starts % 16 != 0 ? 1 : 0;
  }
  return description;
}

std::string first_difference(const Description& given, const Description& planned) {
  std::string text;
  const auto note = [&text](const char* name, const auto& now, const auto& before) {
    if (text.empty()) text = concat(name, " is ", now, ", but in the plan it is ", before);
  };
  const auto compare = [&](const char* name, auto field, auto... /*given*/) {
    if (given.*field != planned.*field) note(name, given.*field, planned.*field);
  };
  for_each_option(compare);
  if (given.scale_bits != planned.scale_bits) note("scale", given.scale(), planned.scale());
  compare("mask_summary != NULL", &Description::mask_summarized);
  compare("max_seqlen_q, rounded,", &Description::max_seqlen_q);
  if (given.softcap_bits != planned.softcap_bits)
    note("softcap", given.softcap(), planned.softcap());
  if (given.dropout_bits != planned.dropout_bits)
    note("dropout", given.dropout(), planned.dropout());
  if (given.flex != planned.flex) note("flex", text_of(given.flex), text_of(planned.flex));
  for (const OperandSpec& spec : kOperandSpecs) {
    const std::string now = tensor_text(given, spec.operand);
    const std::string before = tensor_text(planned, spec.operand);
    if (now != before) note(spec.name, now, before);
  }
  return text;
}

int bytes_of(foveate_dtype dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype, &Dtype::value);
  return found == kDtypes.end() ? 0 : found->bytes;
}

std::string dtype_text(foveate_dtype dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype, &Dtype::value);
  return found == kDtypes.end() ? concat("unknown (", dtype, ")") : found->name;
}

std::string shape_text(const TensorDescription& tensor) {
  return tuple_text(tensor.shape.data(), tensor.rank);
}

std::string strides_text(const TensorDescription& tensor) {
  return tuple_text(tensor.strides.data(), tensor.rank);
}

}  // namespace foveate
