#include "problem/sparse_reader.hpp"

namespace foveate {

void SparseReader::needs(const char* name, const void* given, const char* other,
                         const void* needed) {
  if (given == nullptr || needed != nullptr) return;
  fail(FOVEATE_INVALID_ARGUMENT, other, " is missing, but ", name, " needs it");
}

void SparseReader::refuse(const char* name, const void* given, const char* beside) {
  if (given == nullptr) return;
  fail(FOVEATE_INVALID_ARGUMENT, name, " is given, but it can't be used with ", beside);
}

void SparseReader::check_at_least(const char* name, std::int64_t value, std::int64_t least) {
  if (value >= least) return;
  fail(FOVEATE_INVALID_ARGUMENT, name, " is ", value, ", but it must be at least ", least);
}

rules::View SparseReader::read(Operand operand, const foveate_tensor* tensor, foveate_dtype dtype,
                               bool written, const char* source) {
  if (tensor == nullptr) return {};
  const OperandSpec& spec = spec_of(operand);
  const TensorDescription described = describe(spec.name, *tensor);
  check_dtype(spec.name, described.dtype, dtype, source);
  dense_.layouts[operand] = shapes_.match(spec.name, spec.axes, described);
  problem_.buffers.data[operand] = tensor->data;
  note(spec.name, described, tensor->data, written);
  return view_of(dense_.layouts[operand], tensor->data);
}

rules::View SparseReader::read_scaled_rows(const foveate_tensor& k, rules::ScaledRow row) {
  TensorDescription described = describe("k", k);
  check_dtype("k", described.dtype, FOVEATE_FLOAT8_E4M3, nullptr, " with scaled rows");
  if (row.value_dim % rules::ScaledRow::kSharing != 0 || row.head_dim % 8 != 0 ||
      row.value_dim > row.head_dim) {
    fail(FOVEATE_INVALID_ARGUMENT, "q has ", row.head_dim, " columns and out ", row.value_dim,
         ", but scaled rows need a multiple of 8, and no more than that in multiples of 128");
  }
  constexpr int kLast = FOVEATE_MAX_RANK - 1;
  const TensorDescription whole = described;
  described.shape[kLast] = row.head_dim;
  Layout& layout = dense_.layouts[Operand::kK];
  layout = shapes_.match("k", spec_of(Operand::kK).axes, described);
  if (whole.shape[kLast] != row.bytes() || whole.strides[kLast] != 1) {
    fail(FOVEATE_INVALID_ARGUMENT, "k has shape ", shape_text(whole), " and strides ",
         strides_text(whole), ", but a scaled row with these dims is ", row.bytes(),
         " neighbouring bytes");
  }
  problem_.buffers.data[Operand::kK] = k.data;
  note("k", whole, k.data, false);
  return view_of(layout, k.data);
}

rules::View SparseReader::read_floats(const char* name, const foveate_tensor* tensor,
                                      const Axes& axes, bool written) {
  if (tensor == nullptr) return {};
  const TensorDescription described = describe(name, *tensor);
  check_dtype(name, described.dtype, FOVEATE_FLOAT32);
  const Layout layout = shapes_.match(name, axes, described);
  note(name, described, tensor->data, written);
  return view_of(layout, tensor->data);
}

rules::KeyLists SparseReader::read_lists(const char* name, const foveate_tensor* tensor,
                                         bool written) {
  if (tensor == nullptr) return {};
  const Layout layout = match_lists(name, *tensor, written);
  const bool wide = !written && layout.dtype == FOVEATE_INT64;
  if (!wide) check_dtype(name, layout.dtype, FOVEATE_INT32, nullptr, written ? "" : " or int64");
  note(name, describe(name, *tensor), tensor->data, written);
  const i64 bytes = bytes_of(layout.dtype);
  return {.data = static_cast<char*>(tensor->data),
          .batch_stride = layout.batch * bytes,
          .row_stride = layout.row * bytes,
          .list_stride = layout.head * bytes,
          .entry_stride = layout.dim * bytes,
          .wide = wide,
          .count = layout.sizes[2],
          .keep = layout.sizes[3]};
}

rules::View SparseReader::read_like_lists(const char* name, const foveate_tensor* tensor,
                                          bool written) {
  if (tensor == nullptr) return {};
  const Layout layout = match_lists(name, *tensor, written);
  check_dtype(name, layout.dtype, FOVEATE_FLOAT32);
  note(name, describe(name, *tensor), tensor->data, written);
  return view_of(layout, tensor->data);
}

int SparseReader::read_block(std::int64_t block) const {
  check_at_least("block", block, 1);
  return static_cast<int>(lesser<i64>(block, greater(dense_.rows_k, 1)));
}

void SparseReader::finish() {
  for (const Access& access : accesses_) {
    for (const Access& other : accesses_) {
      if (access.written && &other != &access && other.address == access.address) {
        fail_for_shared_address(access.name, other.name);
      }
    }
  }
  rules::SparseOperands& operands = problem_.operands;
  operands.queries.batch = batch_of(dense_, problem_.buffers);
  operands.pages = pages_of(dense_, problem_.buffers);
  operands.groups = greater(operands.lists.count, operands.kv_heads);
  dense_.cache_starts_unaligned =
      dense_.cached() && !(aligned(operands.k.data, 16) && aligned(operands.v.data, 16));
}

void SparseReader::check_backend() const {
  const foveate_backend backend = dense_.backend;
  if (backend < FOVEATE_BACKEND_AUTO || backend > FOVEATE_BACKEND_PORTABLE) {
    fail(FOVEATE_INVALID_ARGUMENT, "backend is ", backend,
         ", but it must be a FOVEATE_BACKEND_* value");
  }
  const bool on_cpu = dense_.device_type == FOVEATE_DEVICE_CPU;
  if (backend != FOVEATE_BACKEND_AUTO && (backend == FOVEATE_BACKEND_CPU) != on_cpu) {
    fail(FOVEATE_INVALID_ARGUMENT, "backend is ", backend, ", which doesn't run on ",
         on_cpu ? "the CPU" : "a CUDA device", ", where the tensors are");
  }
}

void SparseReader::set_sizes() {
  rules::SparseOperands& operands = problem_.operands;
  dense_.sequences = shapes_.size(Dimension::kSequences);
  dense_.rows_q = shapes_.size(Dimension::kRowsQ);
  dense_.rows_k = shapes_.size(Dimension::kRowsK);
  if (dense_.has(Operand::kPageTable)) {
    const i64 slots = i64{shapes_.size(Dimension::kPageSize)} * shapes_.size(Dimension::kPagesARow);
    dense_.rows_k = static_cast<int>(lesser<i64>(slots, kMaxRows));
  }
  operands.batch_entries = dense_.batch_entries();
  operands.heads = dense_.heads = shapes_.size(Dimension::kHeads);
  operands.kv_heads = dense_.kv_heads = shapes_.size(Dimension::kKvHeads);
  operands.head_dim = dense_.head_dim = shapes_.size(Dimension::kHeadDim);
  operands.value_dim = dense_.value_dim = shapes_.size(Dimension::kValueDim);
  if (dense_.heads % dense_.kv_heads != 0) {
    fail(FOVEATE_INVALID_ARGUMENT, "q has ", dense_.heads,
         " heads, but that must be a multiple of the ", dense_.kv_heads, " heads of k");
  }
}

Layout SparseReader::match_lists(const char* name, const foveate_tensor& given, bool written) {
  const TensorDescription tensor = describe(name, given);
  if (first_lists_ != nullptr && (tensor.rank != lists_.rank || tensor.shape != lists_.shape)) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor), ", but it must be ",
         shape_text(lists_), " to match ", first_lists_);
  }
  const int row_axis = dense_.packed ? 0 : 1;
  const std::int64_t lists = tensor.shape[row_axis + 1];
  const std::int64_t keep = tensor.shape[row_axis + 2];
  if (tensor.rank != row_axis + 3 || tensor.shape[row_axis] != dense_.rows_q ||
      (!dense_.packed && tensor.shape[0] != dense_.sequences) || keep < 0 || keep > kMaxRows) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor), ", but it must be (",
         dense_.packed ? "" : concat(dense_.sequences, ", "), dense_.rows_q,
         ", lists, keep) to match q, with keep at most ", kMaxRows);
  }
  if (lists < 1 || dense_.heads % lists != 0 ||
      (lists % dense_.kv_heads != 0 && dense_.kv_heads % lists != 0)) {
    fail(FOVEATE_INVALID_ARGUMENT, name, " has shape ", shape_text(tensor), ", with ", lists,
         " lists a query, but their number must divide the ", dense_.heads,
         " heads of q, and divide or be a multiple of the ", dense_.kv_heads, " of k");
  }
  check_strides(name, tensor, written);
  if (first_lists_ == nullptr) {
    first_lists_ = name;
    lists_ = tensor;
  }
  return {.present = true,
          .dtype = tensor.dtype,
          .sizes = {dense_.batch_entries(), dense_.rows_q, static_cast<int>(lists),
                    static_cast<int>(keep)},
          .batch = dense_.packed ? 0 : tensor.strides[0],
          .row = tensor.strides[row_axis],
          .head = tensor.strides[row_axis + 1],
          .dim = tensor.strides[row_axis + 2]};
}

void SparseReader::note(const char* name, const TensorDescription& tensor, const void* address,
                        bool written) {
  check_strides(name, tensor, written);
  if (tensor.empty()) return;
  check_address(name, address, bytes_of(tensor.dtype));
  accesses_.push_back({name, address, written});
}

}  // namespace foveate
