// Checks the tensors of a sparse problem against each other, and fills in a SparseProblem.
#pragma once

#include <vector>

#include "foveate/sparse.h"
#include "problem/pointers.hpp"
#include "problem/shapes.hpp"
#include "problem/sparse_problem.hpp"
#include "problem/validate.hpp"

namespace foveate {

// These throw a Failure that names the first bad argument, what it was and what was expected.
SparseProblem validate(const foveate_sparse_problem& given);
SparseProblem validate(const foveate_top_keys_problem& given);

// A tensor that is absent gives a null view.
class SparseReader {
 public:
  // `Given` is either of the C API's structs.
  template <class Given>
  SparseReader(const Given& given, SparseProblem& problem)
      : problem_(problem), dense_(problem.dense), shapes_(forms_of(given)) {
    check_direction(given.direction);
    check_device(given.device_type, given.device_index, given.threads);
    dense_.direction = given.direction;
    dense_.device_type = given.device_type;
    dense_.device_index = given.device_index;
    dense_.threads = given.threads;
    dense_.backend = given.backend;
    dense_.deterministic = given.deterministic != 0;
    dense_.packed = given.cu_seqlens_q != nullptr;
    problem.operands.queries.causal = given.causal != 0;
    check_backend();
    use("q", given.q, Use::kReads, Use::kReads);
    use("k", given.k, Use::kReads, Use::kReads);
    use("dq", given.dq, Use::kUnused, Use::kWrites);
    use("dk", given.dk, Use::kUnused, Use::kWrites);
    use("cache_seqlens", given.cache_seqlens, Use::kReadsIfGiven, Use::kUnused);
    needs("cache_rows", given.cache_rows, "cache_seqlens", given.cache_seqlens);
    needs("page_table", given.page_table, "cache_seqlens", given.cache_seqlens);
    if (given.cache_seqlens != nullptr) {
      refuse("cu_seqlens_k", given.cu_seqlens_k, "cache_seqlens");
      refuse("seqlens_k", given.seqlens_k, "cache_seqlens");
    } else {
      needs("cu_seqlens_q", given.cu_seqlens_q, "cu_seqlens_k", given.cu_seqlens_k);
      needs("cu_seqlens_k", given.cu_seqlens_k, "cu_seqlens_q", given.cu_seqlens_q);
    }
  }

  void use(const char* name, const foveate_tensor* tensor, Use forward, Use backward) const {
    check_use(name, tensor != nullptr, is_forward() ? forward : backward, dense_.direction);
  }
  static void needs(const char* name, const void* given, const char* other, const void* needed);
  static void refuse(const char* name, const void* given, const char* beside);
  static void check_at_least(const char* name, std::int64_t value, std::int64_t least);

  bool is_forward() const { return dense_.direction == FOVEATE_FORWARD; }

  // One that dense attention has too. `source` is the tensor from which its dtype comes.
  rules::View read(Operand operand, const foveate_tensor* tensor, foveate_dtype dtype,
                   bool written = false, const char* source = nullptr);
  // A k whose rows are ScaledRows.
  rules::View read_scaled_rows(const foveate_tensor& k, rules::ScaledRow row);
  // Any other fp32 tensor.
  rules::View read_floats(const char* name, const foveate_tensor* tensor, const Axes& axes,
                          bool written = false);

  // The first of these sets the shape of the others. They follow q and k.
  rules::KeyLists read_lists(const char* name, const foveate_tensor* tensor, bool written);
  rules::View read_like_lists(const char* name, const foveate_tensor* tensor, bool written);

  // Reads the offsets, lengths and pages, once q and k are read, and sets the sizes.
  template <class Given>
  void read_batch(const Given& given) {
    read(Operand::kCuSeqlensQ, given.cu_seqlens_q, FOVEATE_INT32);
    read(Operand::kCuSeqlensK, given.cu_seqlens_k, FOVEATE_INT32);
    read(Operand::kSeqlensQ, given.seqlens_q, FOVEATE_INT32);
    read(Operand::kSeqlensK, given.seqlens_k, FOVEATE_INT32);
    read(Operand::kCacheSeqlens, given.cache_seqlens, FOVEATE_INT32);
    read(Operand::kCacheRows, given.cache_rows, FOVEATE_INT32);
    read(Operand::kPageTable, given.page_table, FOVEATE_INT32);
    set_sizes();
  }

  // A block that is longer than the keys names no more than one of their length.
  int read_block(std::int64_t block) const;

  // Comes last.
  void finish();

 private:
  struct Access {
    const char* name;
    const void* address;
    bool written;
  };

  template <class Given>
  static OperandSet forms_of(const Given& given) {
    OperandSet present;
    if (given.cu_seqlens_q != nullptr) present.add(Operand::kCuSeqlensQ);
    if (given.cu_seqlens_k != nullptr) present.add(Operand::kCuSeqlensK);
    if (given.cache_seqlens != nullptr) present.add(Operand::kCacheSeqlens);
    if (given.cache_rows != nullptr) present.add(Operand::kCacheRows);
    if (given.page_table != nullptr) present.add(Operand::kPageTable);
    return present;
  }

  void check_backend() const;
  void set_sizes();
  Layout match_lists(const char* name, const foveate_tensor& given, bool written);
  void note(const char* name, const TensorDescription& tensor, const void* address, bool written);

  SparseProblem& problem_;
  Problem& dense_;
  ShapeMatcher shapes_;
  std::vector<Access> accesses_;
  const char* first_lists_ = nullptr;
  TensorDescription lists_{};
};

}  // namespace foveate
