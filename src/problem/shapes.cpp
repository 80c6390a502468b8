#include "problem/shapes.hpp"

#include <algorithm>
#include <vector>

#include "problem/error.hpp"

namespace foveate {
namespace {

// Far beyond any memory, and small enough that a back end can pad it and count it in bytes.
constexpr std::int64_t kMaxElements = 1ULL << 56U;

// The axes of a Layout, in the order of its sizes.
enum Place : std::uint8_t { kAtBatch, kAtRow, kAtHead, kAtDim };
constexpr std::array kStrides{&Layout::batch, &Layout::row, &Layout::head, &Layout::dim};

// How an axis relates to the dimension that it is based on.
enum class Fit : std::uint8_t { kSame, kOneMore, kSameOrOne, kAnyHeads, kAnySize };

struct DimensionSpec {
  const char* name;
  Place place;
  Dimension base;
  Fit fit = Fit::kSame;
  int smallest = 0;

  bool broadcasts() const { return fit != Fit::kSame && fit != Fit::kOneMore; }
};

// Whether a tensor does without this axis of the operand table.
bool lacks(OperandSet present, Dimension dimension) {
  if (dimension == Dimension::kBatchQ) return present.has(Operand::kCuSeqlensQ);
  if (dimension == Dimension::kBatchK) return present.has(Operand::kCuSeqlensK);
  if (dimension == Dimension::kBatchNew) return present.has(Operand::kCuSeqlensNew);
  return dimension == Dimension::kNone;
}

// What any other axis is, given the operands that are present.
DimensionSpec spec_of(OperandSet present, Dimension dimension) {
  using enum Dimension;
  using enum Fit;
  const bool packed_q = present.has(Operand::kCuSeqlensQ);
  const bool packed_k = present.has(Operand::kCuSeqlensK);
  const bool packed_new = present.has(Operand::kCuSeqlensNew);
  const bool cached = present.has(Operand::kCacheSeqlens);
  const bool paged = present.has(Operand::kPageTable);
  const bool rope = present.has(Operand::kQRope);
  // clang-format off
  switch (dimension) {
    case kRowsQ:         return {packed_q ? "tokens_q" : "len_q", kAtRow, kRowsQ};
    case kRowsNew:       return {packed_new ? "tokens_new" : "len_new", kAtRow, kRowsNew};
    case kHeads:         return {"heads", kAtHead, kHeads, kSame, 1};
    case kKvHeads:       return {"kv_heads", kAtHead, kKvHeads, kSame, 1};
    case kHeadDim:       return {"dim", kAtDim, kHeadDim, kSame, 1};
    case kQueryDim:      return {"dim", kAtDim, rope ? kQueryDim : kHeadDim, kSame, 1};
    case kRopeDim:       return {"dim_rope", kAtDim, kRopeDim, kSame, 1};
    case kValueDim:      return {"dim_v", kAtDim, kValueDim, kSame, 1};
    case kSequences:     return {"batch", kAtRow, kSequences};
    case kOffsets:       return {"batch + 1", kAtRow, kSequences, kOneMore, 1};
    case kPagesARow:     return {"pages a row", kAtRow, kPagesARow};
    case kPositions:     return {"positions", kAtRow, kPositions};
    case kPairs:         return {"rotated dims / 2", kAtDim, kPairs, kSame, 1};
    case kStateWords:    return {"words", kAtDim, kStateWords};
    case kBatchOrOne:    return {"batch", kAtBatch, kSequences, kSameOrOne};
    case kKvHeadsOrOne:  return {"kv_heads", kAtHead, kKvHeads, kSameOrOne};
    case kSharedHeads:   return {"heads", kAtHead, kHeads, kAnyHeads, 1};
    case kWeightRows:    return {"len_q", kAtRow, packed_q ? kWeightRows : kRowsQ};
    case kWeightColumns: return {"len_k", kAtDim, packed_k ? kWeightColumns : kRowsK};
    case kTailRows:      return {"len_q", kAtRow, packed_q ? kTailRows : kRowsQ};
    case kTailColumns:   return {"len_q", kAtDim, packed_q ? kTailRows : kRowsQ};
    // clang-format on
    case kQueriesOrOne:
      if (packed_q || present.has(Operand::kSeqlensQ)) return {"len_q", kAtRow, kNone, kAnySize};
      return {"len_q", kAtRow, kRowsQ, kSameOrOne};
    case kKeysOrOne:
      if (packed_k || cached || present.has(Operand::kSeqlensK)) {
        return {"len_k", kAtDim, kNone, kAnySize};
      }
      return {"len_k", kAtDim, kRowsK, kSameOrOne};
    case kRowsK:
      if (paged) return {"page_size", kAtRow, kPageSize, kSame, 1};
      if (cached) return {"capacity", kAtRow, kRowsK};
      return {packed_k ? "tokens_k" : "len_k", kAtRow, kRowsK};
    case kBatchK:
      if (paged) return {"pages", kAtBatch, kPages};
      [[fallthrough]];
    case kCacheEntries:
      if (present.has(Operand::kCacheRows)) return {"rows", kAtBatch, kCacheEntries};
      [[fallthrough]];
    default:
      return {"batch", kAtBatch, kSequences};
  }
}

std::string text_of(OperandSet present, const std::vector<Dimension>& axes) {
  const auto name_of = [&](Dimension axis) { return spec_of(present, axis).name; };
  return concat("(", joined(axes, ", ", name_of), axes.size() == 1 ? ",)" : ")");
}

const char* form_hint(OperandSet present, Dimension first) {
  const bool packed = lacks(present, first);
  const bool cached = present.has(Operand::kCacheSeqlens);
  if (first == Dimension::kBatchNew) {
    return packed ? ", since cu_seqlens_new is given" : ", unless cu_seqlens_new is given";
  }
  if (first == Dimension::kBatchQ && cached) {
    return packed ? ", since cu_seqlens_q is given" : ", unless cu_seqlens_q is given";
  }
  if (cached || (first != Dimension::kBatchQ && first != Dimension::kBatchK)) return "";
  return packed ? ", since cu_seqlens_q and cu_seqlens_k are given"
                : ", unless cu_seqlens_q and cu_seqlens_k are given";
}

void check_extent(const char* name, const TensorDescription& tensor) {
  // Sizes are at most kMaxRows, so neither total can overflow before it passes its limit.
  __extension__ using Wide = __int128;
  Wide elements = 1;
  Wide last_offset = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.strides[axis] < 0) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " has strides ", strides_text(tensor),
           ", but none may be negative");
    }
    const std::int64_t size = std::max<std::int64_t>(tensor.shape[axis], 1);
    elements *= size;
    last_offset += Wide{size - 1} * tensor.strides[axis];
    if (elements > kMaxElements || last_offset >= kMaxElements) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor), " and strides ",
           strides_text(tensor), ", but it must hold and span at most ", kMaxElements, " elements");
    }
  }
}

// Each axis must step over everything that the axes with smaller strides reach.
void check_no_overlap(const char* name, const TensorDescription& tensor) {
  if (tensor.empty()) return;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    std::int64_t reach = 0;
    for (int inner = 0; inner < tensor.rank; ++inner) {
      if (inner == axis || tensor.strides[inner] > tensor.strides[axis]) continue;
      reach += (tensor.shape[inner] - 1) * tensor.strides[inner];
    }
    if (tensor.strides[axis] <= reach) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor), " and strides ",
           strides_text(tensor), ", but it is written, so its axes must not overlap");
    }
  }
}

}  // namespace

Layout ShapeMatcher::match(const char* name, const Axes& axes, const TensorDescription& tensor) {
  std::vector<Dimension> held;
  for (const Dimension axis : axes) {
    if (!lacks(present_, axis)) held.push_back(axis);
  }
  if (tensor.rank != std::ssize(held)) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has ", tensor.rank,
         tensor.rank == 1 ? " dimension" : " dimensions", ", but it must have ", held.size(), ": ",
         text_of(present_, held), form_hint(present_, axes[0]));
  }
  Layout layout{.present = true, .dtype = tensor.dtype};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const DimensionSpec spec = spec_of(present_, held[axis]);
    const std::int64_t size = tensor.shape[axis];
    if (const std::string expected = flaw(name, held[axis], size); !expected.empty()) {
      fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor), " as ",
           text_of(present_, held), ", but ", spec.name, " must be ", expected);
    }
    layout.sizes[spec.place] = static_cast<int>(size);
    layout.*kStrides[spec.place] = size == 1 && spec.broadcasts() ? 0 : tensor.strides[axis];
  }
  return layout;
}

// What the size should have been; empty if it is right.
std::string ShapeMatcher::flaw(const char* name, Dimension dimension, std::int64_t given) {
  const DimensionSpec spec = spec_of(present_, dimension);
  const int extra = spec.fit == Fit::kOneMore ? 1 : 0;
  Size& base = sizes_[static_cast<std::size_t>(spec.base)];
  if (base.set_by.empty()) {
    if (given < spec.smallest) return concat("at least ", spec.smallest);
    if (given > kMaxRows) return concat("at most ", kMaxRows);
    if (spec.fit != Fit::kAnySize) base = {static_cast<int>(given) - extra, name};
    return "";
  }
  if (given == base.value + extra || (given == 1 && spec.broadcasts())) return "";
  const std::string expected = concat(base.value + extra, " to match ", base.set_by);
  if (spec.fit == Fit::kAnyHeads) {
    const int kv_heads = size(Dimension::kKvHeads);
    return given == kv_heads ? "" : concat(expected, ", ", kv_heads, " to match k, or 1");
  }
  return spec.broadcasts() ? expected + ", or 1" : expected;
}

void check_strides(const char* name, const TensorDescription& tensor, bool written) {
  check_extent(name, tensor);
  if (written) check_no_overlap(name, tensor);
}

}  // namespace foveate
