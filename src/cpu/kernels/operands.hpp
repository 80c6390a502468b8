// Packs rows of the caller's tensors into operands of the matrix product.
#pragma once

#include <type_traits>

#include "cpu/kernels/prefetch.hpp"
#include "cpu/kernels/product.hpp"
#include "cpu/kernels/rows.hpp"
#include "cpu/kernels/scratch.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// The words that hold a padded row.
FOVEATE_INLINE int words_in(int width) { return padded(width) / kPerWord; }

// The rows or the depth of a product over a head dim.
FOVEATE_INLINE int in_units(int width) { return round_up(width, kUnit); }

constexpr int kRowsAhead = 8;

// For a product whose depth runs along the rows.
[[gnu::noinline]] inline void pack_along(const Tensor& tensor, RowList rows, int count, Matrix to) {
  with_cache_dtype(tensor.dtype, [&]<class Type>(Type) {
    const RowFormat<Type> format(tensor);
    Prefetcher ahead(rows, count, dense_bytes(tensor));
    ahead.fetch_rows(kRowsAhead);
    for (int i = 0; i < count; ++i) {
      ahead.fetch_rows(1);
      const std::byte* row = rows[i];
      float* words = to.row(i);
      if (kPerWord == 2 && std::is_same_v<Type, Bfloat16> && row != nullptr &&
          format.whole_lines()) {
        for (int word = 0; word < format.width() / 2; word += kLanes) {
          store(words + word, load(row + word * sizeof(float)));
        }
        continue;
      }
      for (int column = 0; column < format.width(); column += kPanel) {
        put_along(words + column / kPerWord, format.read(row, column));
      }
    }
  });
}

// For a product whose depth runs across the rows, of which there is an even count.
[[gnu::noinline]] inline void pack_across(const Tensor& tensor, RowList rows, int count,
                                          Matrix to) {
  with_cache_dtype(tensor.dtype, [&]<class Type>(Type) {
    const RowFormat<Type> format(tensor);
    Prefetcher ahead(rows, count, dense_bytes(tensor));
    ahead.fetch_rows(kRowsAhead);
    for (int i = 0; i < count; i += 2) {
      ahead.fetch_rows(2);
      const std::byte* first = rows[i];
      const std::byte* second = rows[i + 1];
      for (int column = 0; column < format.width(); column += kPanel) {
        put_across(to.from(i / kPerWord, column), format.read(first, column),
                   format.read(second, column));
      }
    }
  });
}

// A tile of keys or values as the left operand, one row of the product for each key.
class KeyRows {
 public:
  KeyRows(Scratch& scratch, int keys, int width) : words_(scratch.matrix(keys, words_in(width))) {}

  void pack(const Tensor& tensor, RowList rows, int count) const {
    pack_along(tensor, rows, count, words_);
  }
  Left from(int key) const { return {words_.row(key), words_.stride, 1}; }

 private:
  Matrix words_;
};

// The same transposed: one row of the product for each column, and the keys as its depth.
class KeyColumns {
 public:
  KeyColumns(Scratch& scratch, int keys, int width)
      : across_(scratch.matrix(keys / kPerWord, padded(width))),
        transposed_(scratch.matrix(kLeftByRows ? padded(width) : 0, keys / kPerWord)) {}

  void pack(const Tensor& tensor, RowList rows, int count) const {
    pack_across(tensor, rows, count, across_);
    if (kLeftByRows) transpose(across_, count / kPerWord, padded(tensor.width), transposed_);
  }
  Left from(int key) const {
    if (kLeftByRows) return {transposed_.data + key / kPerWord, transposed_.stride, 1};
    return {across_.row(key / kPerWord), 1, across_.stride};
  }

 private:
  Matrix across_;
  Matrix transposed_;
};

// A tile with one query row in each lane, as one panel after another.
class Panels {
 public:
  Panels(Scratch& scratch, int rows, int lines)
      : data_(scratch.take(i64{rows} * lines)), lines_(lines) {}

  // `row` is a multiple of kPanel.
  Matrix at(int row) const { return {data_ + i64{row} * lines_, kPanel}; }
  void clear(int row) const { fill(at(row).data, i64{kPanel} * lines_, 0); }

  // `staging` holds kPanel rows.
  void pack(int row, const Tensor& tensor, RowList rows, Matrix staging) const {
    pack_along(tensor, rows, kPanel, staging);
    transpose(staging, kPanel, lines_, at(row));
  }
  void unpack(int row, Matrix staging) const { transpose(at(row), lines_, kPanel, staging); }

 private:
  float* data_;
  int lines_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
