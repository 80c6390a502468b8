// What a thread does with a graph for its cells of a block, beside changing their scores: it masks
// them, and adds to the gradients of the tensors that they read.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/fragment/cell_set.cuh"
#include "kernels/fragment/rows.cuh"
#include "kernels/ptx/atomics.cuh"

namespace foveate::kernels {

// What a rules::SharedMask has in the slots of a thread's two rows.
struct SharedCells {
  Both<u32> words;
  Both<int> first_columns;
};

template <class Rule, Side kSide, int kColumns>
struct GraphCells {
  const rules::GraphArguments& given;
  int sequence;
  Both<int> heads;
  Both<int> tokens;
  int column;  // the block's first

  FOVEATE_DEVICE bool is_shared() const {
    return Rule::kSharesMask && rules::SharedMask::kSide % kColumns == 0 &&
           given.shared_mask.serves(kSide);
  }

  // If is_shared(). Nothing waits for these loads until shown().
  FOVEATE_DEVICE SharedCells load_shared() const {
    const rules::SharedMask& shared = given.shared_mask;
    // Only packed queries can lie in two lines.
    const auto slots = both([&](int half) {
      return shared.slot(sequence, tokens[kSide == Side::kQuery ? half : 0], column);
    });
    return {both([&](int half) { return shared.word(slots[half], tokens[half], ptx::lane() % 4); }),
            both([&](int half) { return shared.first_columns[slots[half]]; })};
  }

  // Each row's cells in full blocks of the map, and those in partial ones that the mask keeps.
  // `load()` gives what load_shared() does.
  template <class Load>
  FOVEATE_DEVICE Both<u32> shown(Load load) const {
    if (is_shared()) {
      const SharedCells loaded = load();
      const u32 within = static_cast<u32>(column) % rules::SharedMask::kSide;
      const int first = column - static_cast<int>(within);
      const Both<u32> found = both([&](int half) { return loaded.words[half] >> within / 4; });
      const bool there = (loaded.first_columns[0] == first) & (loaded.first_columns[1] == first);
      if (!ptx::any_lane(!there)) return found;
    }
    return find_shown();
  }

  FOVEATE_DEVICE Both<u32> find_shown() const {
    constexpr Side kAcross = opposite(kSide);
    const rules::BlockMap& map = given.map;
    const auto states_at = [&](int block) {
      return both([&](int half) {
        return map.plane(sequence,
                         heads[half])[i64{map.block_of(kSide, tokens[half])} * map.stride(kSide) +
                                      i64{block} * map.stride(kAcross)];
      });
    };
    int block = map.block_of(kAcross, column);
    Both<rules::BlockState> states = states_at(block);  // which arrive while the mask is found
    const Both<u32> kept = kept_by_mask();
    u32 found[2] = {};
    FOVEATE_NO_UNROLL
    for (const int last = map.block_of(kAcross, column + kColumns - 1);;) {
      const int begin = block * map.size(kAcross).value - column;
      const u32 cells = CellSet<kColumns>::cells_in({begin, begin + map.size(kAcross).value});
      FOVEATE_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (states[half] == rules::BlockState::kFull) found[half] |= cells;
        if (states[half] == rules::BlockState::kPartial) found[half] |= cells & kept[half];
      }
      if (block == last) break;
      states = states_at(++block);
    }
    __syncwarp();  // as the mask may have branches, and the caller waits for a product next
    return {{found[0], found[1]}};
  }

  // `ds` has the gradients of the logits, and 0 where they are hidden. The whole warp calls it.
  FOVEATE_DEVICE void learn(const Fragment<kColumns>& scores, const Fragment<kColumns>& ds) const {
    Rule::LearnedLoads::each([&]<class Load>(Load, int) {
      const auto term = [&](int index) {
        const rules::Share share = Load::share(given, place(Cell{index}), scores.value[index]);
        return Term{share.element, ds.value[index] == 0 ? 0 : ds.value[index] * share.derivative};
      };
      if constexpr (Load::kByKeyAlone) {
        add_by_column(given.tensors[Load::kTensor], term);
      } else if (Load::kByDistance && has_one_element<Load>()) {
        add_at_once(given.tensors[Load::kTensor], term);
      } else {
        add_in_runs(given.tensors[Load::kTensor], term);
      }
      __syncwarp();
    });
  }

  FOVEATE_DEVICE rules::Place place(Cell cell, int further = 0) const {
    const int own = tokens[cell.half()];
    const int other = column + further + thread_column() + cell.column();
    const bool by_query = kSide == Side::kQuery;
    return {sequence, heads[cell.half()], by_query ? own : other, by_query ? other : own};
  }

 private:
  struct Term {
    u32 element;
    float value;

    FOVEATE_DEVICE void add_to(const rules::CapturedTensor& tensor) const {
      tensor.add_to_gradient<ptx::Atomics>(element, value);
    }
  };

  // A few cells at a time, which bounds the registers and the code that a mask takes. Rows that are
  // keys have two sums, and so fewer registers to spare.
  FOVEATE_DEVICE Both<u32> kept_by_mask() const {
    constexpr int kKeyStep = Rule::kSharesMask ? 8 : 16;
    constexpr int kStep = kSide == Side::kKey ? kKeyStep : kColumns % 32 == 0 ? 32 : 16;
    Both<u32> kept{};
    FOVEATE_NO_UNROLL
    for (int first = 0; first < kColumns; first += kStep) {
      u32 found[2] = {};
      FOVEATE_UNROLL
      for (int index = 0; index < kStep / 2; ++index) {
        const Cell cell{index};
        if (Rule::keeps(given, place(cell, first), 0)) found[cell.half()] |= 1U << cell.ordinal();
      }
      kept.of[0] |= found[0] << first / 4;
      kept.of[1] |= found[1] << first / 4;
    }
    return kept;
  }

  // The warp's 16 rows meet the same element in each column.
  template <class TermOf>
  FOVEATE_DEVICE static void add_by_column(const rules::CapturedTensor& tensor, TermOf term) {
    FOVEATE_UNROLL
    for (int ordinal = 0; ordinal < kColumns / 4; ++ordinal) {
      const int upper = ordinal / 2 * 4 + ordinal % 2;
      Term sum = term(upper);
      sum.value += term(upper + 2).value;
      FOVEATE_UNROLL
      for (int step = 4; step < 32; step *= 2) sum.value += ptx::exchange(sum.value, step);
      if (ptx::lane() < 4) sum.add_to(tensor);
    }
  }

  // Whether all the warp's cells read the same, as they do far from the diagonal of a table of
  // clamped distances. The lanes share out the distances from the warp's last query to its first.
  template <class Load>
  FOVEATE_DEVICE bool has_one_element() const {
    const int first = ptx::from_lane(tokens[0], 0);
    const int last = ptx::from_lane(tokens[1], 31);
    const auto element = [&](int distance) {
      const int key = column + lesser(distance, last - first + kColumns - 1);
      return Load::share(given, {sequence, heads[0], last, key}, 0).element;
    };
    const u32 own = element(ptx::lane());
    bool differs = own != ptx::from_lane(own, 0);
    FOVEATE_UNROLL
    for (int base = 32; base < kColumns + 15; base += 32)
      differs |= element(base + ptx::lane()) != own;
    return !ptx::any_lane(differs);
  }

  template <class TermOf>
  FOVEATE_DEVICE static void add_at_once(const rules::CapturedTensor& tensor, TermOf term) {
    Term sum = term(0);
    FOVEATE_UNROLL
    for (int index = 1; index < kColumns / 2; ++index) sum.value += term(index).value;
    FOVEATE_UNROLL
    for (int step = 1; step < 32; step *= 2) sum.value += ptx::exchange(sum.value, step);
    if (ptx::lane() == 0) sum.add_to(tensor);
  }

  // Atomics on one address take turns, so neighbours that meet the same element join their terms.
  template <class TermOf>
  FOVEATE_DEVICE static void add_in_runs(const rules::CapturedTensor& tensor, TermOf term) {
    Term runs[2] = {term(0), term(2)};
    FOVEATE_UNROLL
    for (int index = 0; index < kColumns / 2; ++index) {
      if (Cell{index}.ordinal() == 0) continue;
      Term& run = runs[Cell{index}.half()];
      const Term next = term(index);
      if (next.element != run.element) {
        run.add_to(tensor);
        run = {next.element, 0};
      }
      run.value += next.value;
    }
    if (runs[0].element == runs[1].element) {
      runs[0].value += runs[1].value;
      runs[1].value = 0;
    }
    FOVEATE_UNROLL
    for (Term& run : runs) {
      FOVEATE_UNROLL
      for (int step = 1; step < 32; step *= 2) {
        const Term other{ptx::exchange(run.element, step), ptx::exchange(run.value, step)};
        const float joined = (ptx::lane() & step) == 0 ? run.value + other.value : 0;
        run.value = other.element == run.element ? joined : run.value;
      }
      run.add_to(tensor);
    }
  }
};

}  // namespace foveate::kernels
