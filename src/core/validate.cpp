#include "core/validate.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>

#include "core/error.hpp"
#include "core/operands.hpp"

namespace foveate {
namespace {

// Far beyond any memory, and small enough that a back end can pad it and count it in bytes.
constexpr std::int64_t kMaxElements = 1ULL << 56U;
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
  check_range("direction", given.direction, FOVEATE_FORWARD, FOVEATE_BACKWARD,
              "FOVEATE_FORWARD or FOVEATE_BACKWARD");
  check_range("device_type", given.device_type, FOVEATE_DEVICE_CPU, FOVEATE_DEVICE_CUDA,
              "FOVEATE_DEVICE_CPU or FOVEATE_DEVICE_CUDA");
  check_range("device_index", given.device_index, 0, kNoLimit, "at least 0");
  check_range("schedule", given.schedule, FOVEATE_SCHEDULE_AUTO,
              FOVEATE_SCHEDULE_DYNAMIC_PERSISTENT, "a FOVEATE_SCHEDULE_* value");
  if (given.device_type == FOVEATE_DEVICE_CPU) {
    check_range("device_index", given.device_index, 0, 0, "0 on the CPU");
    check_range("schedule", given.schedule, FOVEATE_SCHEDULE_AUTO, FOVEATE_SCHEDULE_AUTO,
                "automatic on the CPU");
  }
  check_threads(given.threads);
  check_range("window_left", given.window_left, -1, kNoLimit, "at least 0, or -1 for unbounded");
  check_range("window_right", given.window_right, -1, kNoLimit, "at least 0, or -1 for unbounded");
  check_range("chunk", given.chunk, 0, kNoLimit, "positive, or 0 for no chunks");
  if (std::abs(given.scale()) > std::numeric_limits<float>::max()) {
    fail(FOVEATE_INVALID_ARGUMENT, "scale is ", given.scale(),
         ", but it must be finite in float32");
  }
}

void check_presence(const Description& given) {
  const char* pass = given.direction == FOVEATE_FORWARD ? "forward" : "backward";
  for (const OperandSpec& spec : kOperandSpecs) {
    if (!given.has(spec.operand) && spec.required(given.direction)) {
      fail(FOVEATE_INVALID_ARGUMENT, spec.name, " is missing, but the ", pass, " pass needs it");
    }
    if (given.has(spec.operand) && spec.use(given.direction) == Use::kUnused) {
      fail(FOVEATE_INVALID_ARGUMENT, spec.name, " is given, but the ", pass,
           " pass has no use for it");
    }
  }
  if (given.has(Operand::kCuSeqlensQ) != given.has(Operand::kCuSeqlensK)) {
    const Operand missing =
        given.has(Operand::kCuSeqlensQ) ? Operand::kCuSeqlensK : Operand::kCuSeqlensQ;
    fail(FOVEATE_INVALID_ARGUMENT, name_of(missing),
         " is missing, but a packed batch needs both cu_seqlens_q and cu_seqlens_k");
  }
}

void check_dtype(const OperandSpec& spec, foveate_dtype dtype, foveate_dtype dtype_of_q) {
  if (spec.operand == Operand::kQ) {
    if (dtype == FOVEATE_FLOAT32 || dtype == FOVEATE_FLOAT16 || dtype == FOVEATE_BFLOAT16) return;
    fail(FOVEATE_INVALID_DTYPE, "q has dtype ", dtype_text(dtype),
         ", but it must be float16, bfloat16 or float32");
  }
  foveate_dtype expected = dtype_of_q;
  if (spec.element == Element::kFloat32) expected = FOVEATE_FLOAT32;
  if (spec.element == Element::kInt32) expected = FOVEATE_INT32;
  if (dtype != expected) {
    fail(FOVEATE_INVALID_DTYPE, spec.name, " has dtype ", dtype_text(dtype), ", but it must be ",
         dtype_text(expected), spec.element == Element::kLikeQ ? " to match q" : "");
  }
}

struct DimensionSpec {
  const char* dense_name;
  const char* packed_name;
  i64 Layout::* stride;
  int smallest;
  // The size is that of `base`, plus `extra`.
  Dimension base;
  int extra;
};

// In the order of `Dimension`.
constexpr std::array<DimensionSpec, kDimensions> kDimensionSpecs{{
    {},
    {"batch", "batch", &Layout::batch, 0, Dimension::kSequences, 0},
    {"len_q", "tokens_q", &Layout::row, 0, Dimension::kRowsQ, 0},
    {"len_k", "tokens_k", &Layout::row, 0, Dimension::kRowsK, 0},
    {"heads", "heads", &Layout::head, 1, Dimension::kHeads, 0},
    {"kv_heads", "kv_heads", &Layout::head, 1, Dimension::kKvHeads, 0},
    {"dim", "dim", &Layout::dim, 1, Dimension::kHeadDim, 0},
    {"dim_v", "dim_v", &Layout::dim, 1, Dimension::kValueDim, 0},
    {"batch", "batch", &Layout::row, 0, Dimension::kSequences, 0},
    {"batch + 1", "batch + 1", &Layout::row, 1, Dimension::kSequences, 1},
}};

// Matches tensors with their axes. The first tensor to have a dimension sets its size.
class ShapeMatcher {
 public:
  explicit ShapeMatcher(bool packed) : packed_(packed) {}

  Layout match(const OperandSpec& spec, const TensorDescription& tensor) {
    const Axes axes = axes_of(spec);
    if (tensor.rank != axes.rank) {
      fail(FOVEATE_INVALID_ARGUMENT, spec.name, " has ", tensor.rank,
           tensor.rank == 1 ? " dimension" : " dimensions", ", but it must have ", axes.rank, ": ",
           text_of(axes), form_hint(spec));
    }
    Layout layout{.present = true};
    for (int axis = 0; axis < axes.rank; ++axis) {
      match_size(spec, tensor, axes, axis);
      layout.*axes.specs[axis]->stride = tensor.strides[axis];
    }
    return layout;
  }

  int size(Dimension dimension) const { return sizes_[index(dimension)].value; }

 private:
  struct Axes {
    std::array<const DimensionSpec*, FOVEATE_MAX_RANK> specs{};
    int rank = 0;
  };

  struct Size {
    int value = 0;
    const char* set_by = nullptr;
  };

  static std::size_t index(Dimension dimension) { return static_cast<std::size_t>(dimension); }

  Axes axes_of(const OperandSpec& spec) const {
    Axes axes;
    for (const Dimension dimension : spec.axes) {
      if (dimension == Dimension::kNone || (packed_ && dimension == Dimension::kBatch)) continue;
      axes.specs[axes.rank++] = &kDimensionSpecs[index(dimension)];
    }
    return axes;
  }

  void match_size(const OperandSpec& spec, const TensorDescription& tensor, const Axes& axes,
                  int axis) {
    const DimensionSpec& dimension = *axes.specs[axis];
    const std::int64_t given = tensor.shape[axis];
    const auto refuse = [&](const auto&... expected) {
      fail(FOVEATE_INVALID_ARGUMENT, spec.name, " has shape ", shape_text(tensor), " as ",
           text_of(axes), ", but ", name(dimension), " must be ", expected...);
    };
    Size& size = sizes_[index(dimension.base)];
    if (size.set_by != nullptr) {
      const int expected = size.value + dimension.extra;
      if (given != expected) refuse(expected, " to match ", size.set_by);
      return;
    }
    if (given < dimension.smallest) refuse("at least ", dimension.smallest);
    if (given > kMaxRows) refuse("at most ", kMaxRows);
    size = {static_cast<int>(given) - dimension.extra, spec.name};
  }

  const char* name(const DimensionSpec& dimension) const {
    return packed_ ? dimension.packed_name : dimension.dense_name;
  }

  std::string text_of(const Axes& axes) const {
    std::string text;
    for (int axis = 0; axis < axes.rank; ++axis) {
      text += concat(axis == 0 ? "(" : ", ", name(*axes.specs[axis]));
    }
    return text + (axes.rank == 1 ? ",)" : ")");
  }

  const char* form_hint(const OperandSpec& spec) const {
    if (spec.axes[0] != Dimension::kBatch) return "";
    return packed_ ? ", since cu_seqlens_q and cu_seqlens_k are given"
                   : ", unless cu_seqlens_q and cu_seqlens_k are given";
  }

  bool packed_;
  std::array<Size, kDimensions> sizes_{};
};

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

void read_tensors(const Description& given, Problem& problem) {
  problem.dtype = given.tensors[Operand::kQ].dtype;
  problem.packed = given.has(Operand::kCuSeqlensQ);
  ShapeMatcher shapes(problem.packed);
  for (const OperandSpec& spec : kOperandSpecs) {
    if (!given.has(spec.operand)) continue;
    const TensorDescription& tensor = given.tensors[spec.operand];
    check_dtype(spec, tensor.dtype, problem.dtype);
    problem.layouts[spec.operand] = shapes.match(spec, tensor);
    check_extent(spec.name, tensor);
    if (spec.written(given.direction)) check_no_overlap(spec.name, tensor);
  }
  problem.sequences = shapes.size(Dimension::kSequences);
  problem.rows_q = shapes.size(Dimension::kRowsQ);
  problem.rows_k = shapes.size(Dimension::kRowsK);
  problem.heads = shapes.size(Dimension::kHeads);
  problem.kv_heads = shapes.size(Dimension::kKvHeads);
  problem.head_dim = shapes.size(Dimension::kHeadDim);
  problem.value_dim = shapes.size(Dimension::kValueDim);
  if (problem.heads % problem.kv_heads != 0) {
    fail(FOVEATE_INVALID_ARGUMENT, "q has ", problem.heads,
         " heads, but that must be a multiple of the ", problem.kv_heads, " heads of k and v");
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
  problem.band.right = given.causal != 0 ? 0 : window_bound(given.window_right);
  problem.band.chunk = static_cast<int>(std::min<std::int64_t>(given.chunk, kMaxRows));
  problem.scores.scale = static_cast<float>(
      std::isnan(given.scale()) ? 1.0 / std::sqrt(problem.head_dim) : given.scale());
  problem.deterministic = given.deterministic != 0;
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

Problem validate(const Description& description) {
  check_options(description);
  check_presence(description);
  Problem problem;
  read_tensors(description, problem);
  read_options(description, problem);
  return problem;
}

}  // namespace foveate
