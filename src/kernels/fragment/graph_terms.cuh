// A term is a part of a graph's logit that depends on the query alone, the key alone, or the
// distance between them. A warp's cells of a block have few values of it, so its lanes find a share
// each.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/fragment/rows.cuh"

namespace foveate::kernels {

template <class T>
FOVEATE_DEVICE u32 to_word(T x) {
  if constexpr (static_cast<T>(0.5F) == 0.5F) {
    return __float_as_uint(x);
  } else {
    return static_cast<u32>(x);
  }
}

template <class T>
FOVEATE_DEVICE T from_word(u32 word) {
  if constexpr (static_cast<T>(0.5F) == 0.5F) {
    return __uint_as_float(word);
  } else {
    return static_cast<T>(word);
  }
}

// Whether the rule's logit is the score plus its query_addend() and its key_addend().
template <class Rule>
constexpr bool kHasAddends = requires { &Rule::query_addend; };

struct NoTerms {
  NoTerms() = default;
  FOVEATE_DEVICE NoTerms(const ScoreParams&, int, int, int, int) {}
  template <bool>
  FOVEATE_DEVICE static void find(const ScoreParams&, int, int, int, int) {}

  struct Reader {
    FOVEATE_DEVICE static const u32* at(NoTerms, Cell) { return nullptr; }
  };
};

// For a warp whose rows are neighbouring tokens of one head.
template <class Rule, Side kSide, int kColumns>
class SharedTerms {
  using Terms = typename Rule::Terms;
  static constexpr int kCount = greater(Terms::kCount, 1);

 public:
  SharedTerms() = default;

  // `upper_token` is that of the thread's upper row, and `column` the block's first.
  FOVEATE_DEVICE SharedTerms(const ScoreParams& params, int sequence, int head, int upper_token,
                             int column) {
    find<true>(params, sequence, head, upper_token, column);
  }

  // Without kOfRows it keeps the terms of the rows alone, which serve any block.
  template <bool kOfRows>
  FOVEATE_DEVICE void find(const ScoreParams& params, int sequence, int head, int upper_token,
                           int column) {
    Terms::each([&]<class Term>(Term, int index) {
      const auto find_word = [&](int word, int row, int other) {
        const bool by_query = kSide == Side::kQuery;
        u32& found = words_[index][word];
        found = to_word(Term::value(
            graph_of(params), {sequence, head, by_query ? row : other, by_query ? other : row}, 0));
        ptx::pin(found);  // or the compiler would put this off until its use
      };
      FOVEATE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        if (Term::kAlong == kRows) {
          if (kOfRows && word < 2) find_word(word, upper_token + 8 * word, 0);
        } else if (Term::kAlong == rules::Along::kDistance) {
          // The last row meets the first column on lane 0.
          find_word(word, upper_token - thread_row(0) + 15,
                    column + 8 * kOctetsAWord * word + ptx::lane());
        } else if (32 * word < kColumns) {
          find_word(word, 0, column + 32 * word + ptx::lane());
        }
      }
    });
    __syncwarp();  // as a term may have branches, and the caller waits for a product next
  }

  // The whole warp must ask for each of its cells in turn.
  class Reader {
   public:
    FOVEATE_DEVICE const u32* at(const SharedTerms& shared, Cell cell) {
      const int i = cell.index % 4;
      Terms::each([&]<class Term>(Term, int index) {
        const u32* words = shared.words_[index];
        const auto on_diagonal = [&](int octet) {
          const int lane = 7 - thread_row(0) + thread_column() + i % 2;
          return ptx::from_lane(words[octet / kOctetsAWord], lane + octet % kOctetsAWord * 8);
        };
        u32& found = cells_[i][index];
        if (Term::kAlong == kRows) {
          found = words[cell.half()];
        } else if (Term::kAlong != rules::Along::kDistance) {
          found = i >= 2 ? cells_[i - 2][index]
                         : ptx::from_lane(words[cell.column() / 32],
                                          cell.column() % 32 + thread_column());
        } else if (i < 2) {
          // The lower row meets this octet as the upper one did the last.
          cells_[i + 2][index] = cell.index < 4 ? on_diagonal(0) : found;
          found = on_diagonal(cell.index / 4 + 1);
        }
      });
      return cells_[i];
    }

   private:
    u32 cells_[4][kCount] = {};
  };

 private:
  static constexpr rules::Along kRows =
      kSide == Side::kQuery ? rules::Along::kQuery : rules::Along::kKey;
  // A thread's upper row meets an octet of columns on one of 15 diagonals, and 32 lanes hold those
  // of this many octets.
  static constexpr int kOctetsAWord = 3;
  static constexpr int kWords = greater(ceil_div(kColumns / 8 + 1, kOctetsAWord), 2);

  u32 words_[kCount][kWords];
};

}  // namespace foveate::kernels
