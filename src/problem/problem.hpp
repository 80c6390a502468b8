// A validated problem, in the one form that every back end reads.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "foveate/foveate.h"
#include "rules/append.hpp"
#include "rules/batch.hpp"
#include "rules/broadcast_view.hpp"
#include "rules/key_shard.hpp"
#include "rules/mask_summary.hpp"
#include "rules/pages.hpp"
#include "rules/score_rule.hpp"
#include "rules/scores.hpp"
#include "rules/visibility.hpp"

namespace foveate {

namespace rules {
struct KeyIntervals;
}
namespace graph {
struct Graph;
}

enum class Operand : std::uint8_t {
  kQ,
  kK,
  kV,
  kOut,
  kLse,
  kDout,
  kDlse,
  kDq,
  kDk,
  kDv,
  kCuSeqlensQ,
  kCuSeqlensK,
  kSeqlensQ,
  kSeqlensK,
  kCacheSeqlens,
  kCacheRows,
  kLeftpad,
  kPageTable,
  kQScale,
  kKScale,
  kVScale,
  kKNew,
  kVNew,
  kCuSeqlensNew,
  kRotaryCos,
  kRotarySin,
  kRotaryPositions,
  kAlibiSlopes,
  kBias,
  kMask,
  kSinks,
  kDbias,
  kDsinks,
  kWeights,
  kKeyScores,
  kKeyMask,
  kDkeyScores,
  kOutResidual,
  kSoftmaxState,
  kTailMask,
  kQRope,
  kTotalSeqlens,
  kMaxScores,
};
constexpr std::size_t kOperands = 43;

constexpr const char* pass_name(foveate_direction direction) {
  if (direction == FOVEATE_TANGENT) return "tangent";
  return direction == FOVEATE_FORWARD ? "forward" : "backward";
}

// The operands that are indexed by the query's and the key's positions within their sequence.
inline constexpr std::array kScoreOperands{Operand::kMask,    Operand::kBias,
                                           Operand::kDbias,   Operand::kWeights,
                                           Operand::kKeyMask, Operand::kTailMask};

// The operand's name in the C API.
const char* name_of(Operand operand);

[[gnu::always_inline]] constexpr bool is_fp8(foveate_dtype dtype) {
  return dtype == FOVEATE_FLOAT8_E4M3 || dtype == FOVEATE_FLOAT8_E4M3_FNUZ;
}

// Of a dtype that q or a bias may have, but for FP8.
[[gnu::always_inline]] constexpr Element element_of(foveate_dtype dtype) {
  if (dtype == FOVEATE_FLOAT32) return Element::kFloat32;
  return dtype == FOVEATE_FLOAT16 ? Element::kFloat16 : Element::kBFloat16;
}

// Of an enumeration whose values are below 64.
template <class Enum>
class EnumSet {
 public:
  constexpr EnumSet() = default;
  constexpr EnumSet(std::initializer_list<Enum> members) noexcept {
    for (const Enum member : members) add(member);
  }

  // Those up to `last`, which leaves out any that the enumeration gains later.
  static constexpr EnumSet through(Enum last) noexcept {
    EnumSet set;
    set.bits_ = 2 * bit(last) - 1;
    return set;
  }

  constexpr void add(Enum member) { bits_ |= bit(member); }
  constexpr bool has(Enum member) const { return (bits_ & bit(member)) != 0; }

  // In the enumeration's order. Absent values cost nothing.
  template <class Visit>
  constexpr void for_each(const Visit& visit) const {
    for (u64 rest = bits_; rest != 0; rest &= rest - 1) {
      visit(static_cast<Enum>(std::countr_zero(rest)));
    }
  }

 private:
  static constexpr u64 bit(Enum member) { return u64{1} << static_cast<unsigned>(member); }

  u64 bits_ = 0;
};

using OperandSet = EnumSet<Operand>;
static_assert(kOperands <= 64);

template <class T>
struct PerOperand {
  std::array<T, kOperands> values{};

  T& operator[](Operand operand) { return values[static_cast<std::size_t>(operand)]; }
  const T& operator[](Operand operand) const { return values[static_cast<std::size_t>(operand)]; }
};

// Strides in elements, by the meaning of the axis. An axis that the tensor lacks has stride 0:
// `batch` when packed, `dim` of the LSE, and all but `row` of an index vector. So has an axis that
// is broadcast. `batch` is also a cache's rows or pages, and a page table's rows; `dim` is also the
// key axis of a mask, a bias and the weights.
struct Layout {
  bool present = false;
  foveate_dtype dtype = 0;
  std::array<int, 4> sizes{1, 1, 1, 1};  // batch, row, head, dim; 1 for an axis that it lacks
  i64 batch = 0;
  i64 row = 0;
  i64 head = 0;
  i64 dim = 0;
};

struct Scores {
  float scale = 0;
  float softcap = 0;  // 0: none
};

struct BoundRule {
  const rules::RuleSpec* spec = nullptr;
  rules::Capture capture;
};

// What a plan knows of a foveate_flex. It has no padding, as it is part of a plan's key.
struct FlexShape {
  const graph::Graph* graph = nullptr;  // null: none is given
  int batch = 0;                        // of the lists of blocks; 0 without them, as are the next
  int heads = 0;
  int block_q = 0;
  int block_k = 0;
  i64 exact_sums = 0;  // the elements of the gradients, if their bits must repeat

  bool has_lists() const { return block_q != 0; }
  bool operator==(const FlexShape&) const = default;
};

struct Problem {
  foveate_direction direction = FOVEATE_FORWARD;
  foveate_device_type device_type = FOVEATE_DEVICE_CPU;
  int device_index = 0;
  int threads = 0;  // as given: 0 is OpenMP's own count

  foveate_dtype dtype = FOVEATE_FLOAT32;  // the output's, and q's unless fp8_inputs()
  bool packed = false;
  int sequences = 0;
  int rows_q = 0;  // of each batch entry, or of the whole tensor when packed; at most kMaxRows
  int rows_k = 0;
  int heads = 0;  // a multiple of kv_heads; both are at least 1
  int kv_heads = 0;
  int head_dim = 0;  // at least 1; q has its first columns, and any kQRope the rest
  int value_dim = 0;
  PerOperand<Layout> layouts;

  rules::Band band;
  Scores scores;
  // One from outside the library, which only C++ can give. With a dynamic mask, its sites are those
  // of the packed keys.
  BoundRule given_rule;
  FlexShape flex{};
  bool deterministic = false;
  u32 dropped_steps = 0;  // rules::Dropout's
  bool mask_summarized = false;

  int keep = 0;  // with kKeyScores; at most rows_k, unless that is 0
  // The keys are a dynamic mask's packed ones, which Buffers::key_intervals describes. Only the
  // plan of a dynamic mask poses such a problem.
  bool key_intervals = false;

  int splits = 0;  // 0: automatic
  bool batch_invariant = false;

  // With a cache, rows_k is the capacity of one sequence, and `packed` speaks of q alone. Without
  // kV, the values are the first value_dim columns of k.
  int rows_new = 0;
  int rotary_dim = 0;  // the columns that rotate
  bool rotary_interleaved = false;
  bool cache_starts_unaligned = false;  // on a GPU, k or v starts off a 16-byte line
  // With a cache and packed q, a hint that may be wrong; 0: unknown. Above 128 it is rounded up to
  // a power of two.
  int max_seqlen_q = 0;
  bool scheduled = false;  // runs read Buffers::step_schedule; requires cached()
  // Causality by the positions of a shard's keys, with kTotalSeqlens. The band then hides nothing.
  bool causal_shard = false;
  rules::KeyShard shard{};

  foveate_backend backend = FOVEATE_BACKEND_AUTO;
  foveate_schedule schedule = FOVEATE_SCHEDULE_AUTO;

  // The size of the tensors' batch axis.
  int batch_entries() const { return packed ? 1 : sequences; }
  int group_size() const { return heads / kv_heads; }
  bool has(Operand operand) const { return layouts[operand].present; }
  // Whether the lengths of the sequences are held in tensors.
  bool ragged() const {
    return packed || cached() || has(Operand::kSeqlensQ) || has(Operand::kSeqlensK);
  }
  bool cached() const { return has(Operand::kCacheSeqlens); }
  // A sequence of the batch's mean lengths, counting any padding.
  rules::Visibility mean_sequence() const {
    const int parts = packed ? greater(sequences, 1) : 1;
    return {band, rows_q / parts, rows_k / parts};
  }
  // Whether q is FP8. Then so are k and v, which may be a cache.
  bool fp8_inputs() const { return is_fp8(layouts[Operand::kQ].dtype); }
  // Whether k and v are FP8, and q isn't.
  bool fp8_cache() const { return is_fp8(layouts[Operand::kK].dtype) && !fp8_inputs(); }
  bool fnuz() const { return layouts[Operand::kK].dtype == FOVEATE_FLOAT8_E4M3_FNUZ; }
};

// What changes from one run of a plan to the next.
struct Buffers {
  PerOperand<void*> data;
  const void* mask_summary = nullptr;
  const i64* dropout_state = nullptr;
  void* workspace = nullptr;
  void* stream = nullptr;
  const rules::KeyIntervals* key_intervals = nullptr;
  void* step_schedule = nullptr;
  std::size_t step_schedule_size = 0;  // at least the plan's step_schedule_bytes()
  const foveate_flex* flex = nullptr;
};

// The batch, reading its index vectors wherever `buffers` has them.
rules::Batch batch_of(const Problem& problem, const Buffers& buffers);

rules::Pages pages_of(const Problem& problem, const Buffers& buffers);
rules::Rotary rotary_of(const Problem& problem, const Buffers& buffers);
// Of a mask, bias, slopes, sinks, scales, their gradients or the weights; not given() if absent.
rules::BroadcastView broadcast_view_of(const Problem& problem, const Buffers& buffers,
                                       Operand operand);
// That of softmax_state in a plan's own memory. The weights need it, though a caller may give none.
Layout own_softmax_state(const Problem& problem);
// Of a tensor of floating-point numbers.
rules::View view_of(const Layout& layout, void* data);
// The shape of the mask's summary, which lies or will lie at `data`.
rules::MaskSummary mask_summary_of(const Problem& problem, void* data);

// The longest sequence that one of kScoreOperands serves: kMaxRows if it is absent or broadcast.
int room_in(const Problem& problem, Operand operand, Side side);

// Throws FOVEATE_INVALID_INDEX_DATA, naming the first bad offset, length, cache row, live page or
// rotary position. The index tensors must be in host memory.
void check_index_data(const Problem& problem, const Buffers& buffers);

}  // namespace foveate
