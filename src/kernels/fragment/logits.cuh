// Applies the rules for scores, visibility and dropout to fragments, for every kernel. Expects the
// chain `kernels::ScoreRules`.
#pragma once

#include "kernels/common/variant.hpp"
#include "kernels/fragment/cell_set.cuh"
#include "kernels/fragment/graph_cells.cuh"
#include "kernels/fragment/graph_terms.cuh"
#include "kernels/fragment/packed_keys.cuh"
#include "kernels/fragment/rows.cuh"
#include "kernels/fragment/score_rules.cuh"
#include "kernels/fragment/softmax.cuh"

namespace foveate::kernels {

// For a thread's two rows, which are of kSide.
template <Variant kVariant, Side kSide>
class Logits {
 public:
  // Whether a backward kernel calls learn(), and leaves the rules' derivative to that.
  static constexpr bool kLearns = kVariant.rules.learns && kSide == Side::kQuery;

  FOVEATE_DEVICE explicit Logits(const ScoreParams& params) : params_(params) {}

  FOVEATE_DEVICE Units units() const {
    if constexpr (kFoldsLate) return Units(folds() ? key_scale_ * params_.scale : 1.0F);
    return Units(params_.unit_of(kVariant));
  }

  // `columns` are the work item's. An empty block has none.
  FOVEATE_DEVICE void begin(const rules::Visibility& visibility, const Both<Row>& rows,
                            Range columns) {
    // Rows past the length borrow the last row's view, which keeps full blocks free of masking.
    const int last = greater(visibility.length(kSide) - 1, 0);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      token_[half] = lesser(rows[half].token, last);
      seen_[half] = visibility.partners(kSide, token_[half]).meet(columns);
      const int distance = kSide == Side::kQuery ? visibility.distance(token_[half], 0)
                                                 : -visibility.distance(0, token_[half]);
      own_column_[half] = distance - thread_column();
    }
    upper_token_ = rows[0].token;
    if constexpr (kPackedKeys) packed_keys_.begin();
  }

  // Follows begin(), for a kernel that sums over its rows.
  FOVEATE_DEVICE void hide_unused(const Both<Row>& rows) {
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!rows[half].used) seen_[half] = {0, 0};
    }
  }

  // Follows begin(), and comes again when the query heads change.
  FOVEATE_DEVICE void enter(const rules::Sequence& sequence, Both<int> heads) {
    key_scale_ = 0;
    rules_.clear();
    bias_.clear();
    mask_.clear();
    sequence_ = sequence.index;
    heads_ = heads;
    // A sequence without partners may have an index that nothing is given for.
    if (sequence.q.length == 0 || sequence.k.length == 0) return;
    const int index = sequence.index;
    if constexpr (kVariant.fp8) {
      key_scale_ = params_.key_scale.given() ? *params_.key_scale.at<float>(index, heads[0]) : 1;
      if (params_.query_scale.given())
        key_scale_ *= *params_.query_scale.at<float>(index, heads[0]);
    }
    if constexpr (kPackedKeys)
      packed_keys_.enter(params_.key_intervals, sequence, heads, token_, seen_);
    if constexpr (kVariant.dropout) stream_ = params_.dropout.stream(index, heads[0]);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      RuleRow measured = row(half);
      measured.index.len_q = sequence.q.length;
      measured.index.len_k = sequence.k.length;
      rules_.enter(params_.captures, measured, half);
      bias_.enter(&params_.bias, row(half), half);
      mask_.enter(&params_.mask, row(half), half);
    }
  }

  // Whether the band or a length hides part of a block from the warp.
  template <int kColumns>
  FOVEATE_DEVICE bool cuts(int column) const {
    const Range columns{column, column + kColumns};
    return ptx::any_lane(!seen_[0].covers(columns) || !seen_[1].covers(columns));
  }

  // Whether apply_to_whole() can stand in for apply(), where nothing is hidden, staged or read
  // directly.
  FOVEATE_DEVICE bool suits_whole_blocks() const {
    return !(kFoldsLate && ptx::any_lane(!folds()));
  }

  template <int kColumns, class AnyTerms>
  FOVEATE_DEVICE void apply_to_whole(Fragment<kColumns>& dots, int column,
                                     const AnyTerms& terms) const {
    apply_chain(dots, column, terms, Ignore{});
  }

  // A graph's terms. A kernel whose rows aren't packed may ask while the block's product runs, and
  // put the answer in the block. Otherwise each cell finds its own.
  template <int kColumns, bool kWanted = true>
  using Terms = Either<kHasGraph && ScoreRules::kCount != 0 && kWanted,
                       SharedTerms<Generated, kSide, kColumns>, NoTerms>;

  template <int kColumns, bool kWanted = true>
  FOVEATE_DEVICE Terms<kColumns, kWanted> terms(int column) const {
    return {params_, sequence_, heads_[0], upper_token_, column};
  }

  // Makes another block's terms this one's. Those of the rows alone stay as they are.
  template <class AnyTerms>
  FOVEATE_DEVICE void move_terms(AnyTerms& terms, int column) const {
    terms.template find<false>(params_, sequence_, heads_[0], upper_token_, column);
  }

  // For rows that are keys, and a graph that has addends. A block may have these in place of terms.
  // If it is also `folded`, its shifts have the query's addend, and so apply() leaves that out.
  template <class Rule = Generated>
  FOVEATE_DEVICE Both<float> key_addends() const {
    return both([&](int half) {
      return Rule::key_addend(graph_of(params_), {sequence_, heads_[0], 0, token_[half]}, 0);
    });
  }

  // For a masked block. A kernel may start these loads long before it asks what is shown, and put
  // them in the block.
  template <int kColumns>
  FOVEATE_DEVICE SharedCells shared_cells(int column) const {
    if constexpr (kVariant.mask == Access::kListed) {
      const auto cells = graph_cells<kColumns>(column);
      if (cells.is_shared()) return cells.load_shared();
    }
    return {};
  }

  // The cells that a graph's mask shows. A kernel may ask while the block's product runs, and put
  // the answer in the block.
  template <int kColumns, class Block>
  FOVEATE_DEVICE Both<u32> shown(const Block& block) const {
    Both<u32> cells{{~0U, ~0U}};
    if constexpr (requires { block.shown; }) {
      cells = block.shown;
    } else if constexpr (kVariant.mask == Access::kListed) {
      const auto own = graph_cells<kColumns>(block.column);
      const auto load = [&] {
        if constexpr (requires { block.shared_cells; }) {
          return block.shared_cells;
        } else {
          return own.load_shared();
        }
      };
      if (block.masked) cells = own.shown(load);
      // Or the compiler would put this off until its use.
      for (u32& word : cells.of) ptx::pin(word);
    }
    return cells;
  }

  // The cells that the band and a staged or listed mask leave. The block may have the answer.
  template <int kColumns, class Block>
  FOVEATE_DEVICE CellSet<kColumns> visible(const Block& block) const {
    CellSet<kColumns> cells;
    if constexpr (requires { block.visible; }) {
      cells = block.visible;
    } else {
      FOVEATE_UNROLL
      for (int half = 0; half < 2; ++half) {
        cells.assign(half, {seen_[half].begin - block.column, seen_[half].end - block.column});
        if constexpr (kVariant.mask == Access::kStaged) {
          if (block.masked) cells.keep(half, block.mask_words(half));
        }
      }
      if constexpr (kVariant.mask == Access::kListed) {
        const Both<u32> listed = shown<kColumns>(block);
        cells.keep_cells(0, listed[0]);
        cells.keep_cells(1, listed[1]);
      }
    }
    return cells;
  }

  // Turns the dot products of `block` into logits in units(), with -inf for hidden cells. The block
  // has a `column`, and gives whatever is staged. If the rules have a derivative, it goes to
  // `on_derivative(cell, derivative)` as soon as it is known, as there is no room to keep it.
  template <int kColumns, class Block, class OnDerivative = Ignore>
  FOVEATE_DEVICE void apply(Fragment<kColumns>& dots, const Block& block,
                            OnDerivative on_derivative = {}) const {
    if constexpr (requires { block.key_addends; }) {
      if (block.folded) {
        dots.each([&](float& x, Cell cell) {
          x = fmaf(x, params_.scale, block.key_addends[cell.half()]);
        });
      } else {
        apply_chain(dots, block.column, terms<kColumns>(block.column), Ignore{});
      }
      add_and_hide(dots, block);
    } else if constexpr (kVariant.rules.guarded && kVariant.rules.derivative) {
      Fragment<kColumns> found;
      apply_chain(dots, block.column, terms_of(block),
                  [&](Cell cell, float x) { found.value[cell.index] = x; });
      add_and_hide(dots, block);
      found.each([&](float x, Cell cell) {
        on_derivative(cell, dots.value[cell.index] == -ptx::infinity() ? 0 : x);
      });
    } else {
      apply_chain(dots, block.column, terms_of(block), on_derivative);
      add_and_hide(dots, block);
    }
  }

  // Takes a block's dot products and the gradients of its logits, which it adds to those of a
  // graph's tensors and then turns into dS. Unused rows must be hidden. Of warps that share rows,
  // only one `adds`.
  template <int kColumns>
  FOVEATE_DEVICE void learn(Fragment<kColumns> dots, Fragment<kColumns>& ds, int column,
                            bool adds = true) const {
    Fragment<kColumns> scores = dots;
    scores.each([&](float& x, Cell) { x = ptx::rounded_product(x, params_.scale); });
    if (adds) graph_cells<kColumns>(column).learn(scores, ds);
    apply_chain(dots, column, NoTerms{}, [&](Cell cell, float derivative) {
      float& x = ds.value[cell.index];
      x = x == 0 ? 0 : x * derivative;
    });
  }

  // For a kernel whose rows are keys: takes each block's dS, and writes the sums as the gradients
  // of a dynamic mask's scores.
  template <int kColumns>
  FOVEATE_DEVICE void add_to_scores(Fragment<kColumns>& ds) {
    if constexpr (kPackedKeys) packed_keys_.add(ds);
  }
  FOVEATE_DEVICE void store_scores(const rules::Sequence& sequence, const Both<Row>& rows) const {
    if constexpr (kPackedKeys) packed_keys_.store(params_.key_intervals, sequence, rows);
  }

  // The cells of a block that dropout keeps. Rows must not be packed.
  template <int kColumns>
  class Survivors {
   public:
    FOVEATE_DEVICE bool has(Cell cell) const {
      return !kVariant.dropout || (bits_[cell.index / 32] & 1U << cell.index % 32) != 0;
    }
    FOVEATE_DEVICE float keep(Cell cell, float x) const { return has(cell) ? x : 0; }

   private:
    friend Logits;
    u32 bits_[ceil_div(kColumns, 64)] = {};
  };

  template <int kColumns>
  FOVEATE_DEVICE Survivors<kColumns> survivors(int column) const {
    Survivors<kColumns> result;
    if constexpr (kVariant.dropout) {
      constexpr bool kQueries = kSide == Side::kQuery;
      FOVEATE_UNROLL
      for (int first = kColumns / 2 - 8; first >= 0; first -= 8) {
        // Eight cells, from the draws of two neighbouring columns.
        const Both<rules::RandomBits> drawn = both([&](int which) {
          const int other = column + thread_column() + Cell{first + which}.column();
          return rules::Dropout::draw(stream_, kQueries ? upper_token_ : other,
                                      kQueries ? other : upper_token_);
        });
        FOVEATE_UNROLL
        for (int i = 7; i >= 0; --i) {
          const int down = Cell{i}.half() * 8;
          const int across = i / 4 * 8;
          params_.dropout.shift_in(result.bits_[first / 32], drawn[i % 2], kQueries ? down : across,
                                   kQueries ? across : down);
        }
      }
      // Or the compiler would put off the draws, which can run under a product, until their use.
      FOVEATE_UNROLL
      for (u32& word : result.bits_) ptx::pin(word);
    }
    return result;
  }

  FOVEATE_DEVICE float survivor_scale() const {
    return kVariant.dropout ? params_.survivor_scale : 1.0F;
  }

 private:
  static constexpr bool kPackedKeys = kVariant.key_intervals != Access::kNone;
  // Any scales that don't fold then take the slow path.
  static constexpr bool kFoldsLate = kVariant.folds_late();
  static constexpr bool kHasRules = ScoreRules::kCount > 0;

  using Bias = Either<kVariant.bias_fp32, rules::Bias<Element::kFloat32, float>,
                      rules::Bias<Element(kVariant.element), u16>>;
  template <Access kAccess, class Rule>
  using IfDirect = Either<kAccess == Access::kDirect, rules::Chain<Rule>, rules::Chain<>>;

  // A kernel may have asked sooner, and put the answer in the block.
  template <int kColumns, class Block>
  FOVEATE_DEVICE bool is_cut(const Block& block) const {
    if constexpr (requires { block.cut; }) {
      return block.cut;
    } else {
      return cuts<kColumns>(block.column);
    }
  }

  template <class Block>
  FOVEATE_DEVICE static auto terms_of(const Block& block) {
    if constexpr (requires { block.terms; }) {
      return block.terms;
    } else {
      return NoTerms{};
    }
  }

  // Only for a kernel that has a graph.
  template <int kColumns>
  FOVEATE_DEVICE GraphCells<Generated, kSide, kColumns> graph_cells(int column) const {
    return {graph_of(params_), sequence_, heads_, {{token_[0], token_[1]}}, column};
  }

  FOVEATE_DEVICE bool folds() const { return rules::foldable(key_scale_ * params_.scale); }

  // The first of the last len_q keys, where the rows are queries.
  FOVEATE_DEVICE int tail_start() const { return own_column_[0] + thread_column() - token_[0]; }

  FOVEATE_DEVICE RuleRow row(int half) const {
    return {{sequence_, heads_[half], kSide, token_[half]}, own_column_[half]};
  }

  // The scale, unless it is left for later, and then the rules. Products are unfused, so that every
  // kernel rounds a logit alike.
  template <int kColumns, class AnyTerms, class OnDerivative>
  FOVEATE_DEVICE void apply_chain(Fragment<kColumns>& dots, int column, const AnyTerms& terms,
                                  OnDerivative on_derivative) const {
    const float scale = (kVariant.fp8 ? key_scale_ : 1.0F) * params_.scale;
    const auto rescale = [&] {
      dots.each([&](float& x, Cell) { x = ptx::rounded_product(x, scale); });
    };
    if constexpr (!kHasRules && kVariant.folded == Folded::kNothing && !kPackedKeys) rescale();
    int last_derivative = -1;
    ScoreRules::each([&]<class Rule>(Rule, int index) {
      if (Rule::kTraits.derivative) last_derivative = index;
    });
    Fragment<kColumns> derivatives;
    derivatives.each([](float& x, Cell) { x = 1; });
    ScoreRules::each([&]<class Rule>(Rule, int index) {
      const rules::Capture& capture = params_.captures[index];
      const Fragment<kColumns> unscaled = dots;
      if (index == 0 && !Rule::kTraits.scaled) rescale();
      if (Rule::kTraits.tail && kSide == Side::kQuery && column + kColumns <= tail_start()) return;
      const float inner = index == 0 ? scale * capture.inner : capture.inner;
      const bool folded = kVariant.folded == Folded::kLastRule && index == ScoreRules::kCount - 1;
      typename AnyTerms::Reader reader;
      dots.each([&](float& x, Cell cell) {
        const rules::GraphInputs inputs{Rule::kTraits.anywhere ? reader.at(terms, cell) : nullptr,
                                        unscaled.value[cell.index], index == 0 ? scale : 1};
        rules::Dual<float> y{};
        if (!Rule::kTraits.guarded || Rule::kTraits.anywhere ||
            seen_[cell.half()].holds(column + thread_column() + cell.column())) {
          y = rules_.template apply<Rule>(index, params_.captures, row(cell.half()), column, cell,
                                          Rule::kTraits.scaled ? x * inner : x,
                                          kHasGraph ? &graph_of(params_) : nullptr, inputs);
        }
        float& derivative = derivatives.value[cell.index];
        if constexpr (Rule::kTraits.derivative) derivative *= y.derivative;
        if (index == last_derivative) {
          on_derivative(cell, kPackedKeys && params_.key_intervals.for_scores ? 1.0F : derivative);
        }
        x = Rule::kTraits.scaled && !folded ? ptx::rounded_product(y.value, capture.outer)
                                            : y.value;
      });
    });
  }

  // What is built in: a dynamic mask, the bias, the band and the mask.
  template <int kColumns, class Block>
  FOVEATE_DEVICE void add_and_hide(Fragment<kColumns>& dots, const Block& block) const {
    if constexpr (kPackedKeys) {
      packed_keys_.apply(dots, block, kHasRules ? 1.0F : params_.scale, token_);
      if constexpr (kSide == Side::kQuery) return;  // the intervals say all
    }
    if constexpr (kVariant.bias == Access::kStaged) {
      block.each_bias([&](Cell cell, float bias) {
        dots.value[cell.index] = Bias::template add<DeviceMath>(dots.value[cell.index], bias);
      });
    }
    constexpr bool kReadsCells =
        kVariant.bias == Access::kDirect || kVariant.mask == Access::kDirect;
    if (kReadsCells || block.masked || !suits_whole_blocks() || is_cut<kColumns>(block)) {
      if constexpr (kFoldsLate) {
        const float factor = folds() ? 1.0F : key_scale_ * params_.scale;
        dots.each([&](float& x, Cell) { x *= factor; });
      }
      const CellSet<kColumns> cells = visible<kColumns>(block);
      dots.each([&](float& x, Cell cell) {
        const auto after = [&](const auto& chain, const rules::Capture& capture, float score) {
          return chain.value(&capture, row(cell.half()), block.column, cell, score);
        };
        x = cells.has(cell) ? after(mask_, params_.mask, after(bias_, params_.bias, x))
                            : -ptx::infinity();
      });
    }
  }

  // The compiler drops whichever of these the variant never reads.
  const ScoreParams& params_;
  Range seen_[2];
  int sequence_;
  Both<int> heads_;
  int token_[2];
  int upper_token_;
  int own_column_[2];
  float key_scale_;
  rules::RandomBits stream_{};
  AppliedRules<ScoreRules> rules_;
  AppliedRules<IfDirect<Access(kVariant.bias), Bias>> bias_;
  AppliedRules<IfDirect<Access(kVariant.mask), rules::Mask>> mask_;
  PackedKeys<kVariant.key_intervals, kSide> packed_keys_;
};

}  // namespace foveate::kernels
