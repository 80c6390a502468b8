// How a team makes a step's schedule.
#pragma once

#include "schedule/prefixes.hpp"

namespace foveate::schedule {

// All that the host decides about a step.
struct StepRecipe {
  Tiling tiles;       // the forward kernel's
  Tiling decodes;     // the decoding kernel's; a request is short if it fits one of these tiles
  int ctas;           // of the forward kernel, one for each multiprocessor
  int forced_splits;  // 0: balance the step
  int most_results;   // of the forward kernel's split results, when it balances
  int finds_prefixes;
  int has_cta_for_each;  // item; only without a decoding kernel
  int spare_ctas;        // without whose multiprocessors decoding is no slower
  // A multiprocessor's time to decode a key of one head, against its time for a tile to meet one.
  float decode_pace;
};

class StepMaker {
 public:
  FOVEATE_SHARED StepMaker(const StepRecipe& recipe, const Step& step, const rules::Batch& batch)
      : recipe_(recipe), step_(step), batch_(batch) {}

  // The schedule's memory may be dirty. If the offsets fall, it will fit no run.
  template <class Team>
  FOVEATE_SHARED void make(const rules::Pages& pages, Team& team) const {
    const bool in_order = is_in_order(batch_, team);
    if (team.rank() == 0) step_.header->signature = in_order ? step_.signature : 0;
    if (!in_order) return;
    FOVEATE_SHORT_LOOP
    for (int index = team.rank(); index < all_sequences(); index += team.size()) {
      const rules::Sequence sequence = batch_.at(index);
      const bool is_short = step_.shares > 0 && recipe_.decodes.tiles(sequence) == 1;
      step_.requests[index] = {sequence, {0, is_short ? 1 : 0}, 0, 0, 0, 0, 0, 0, 0, 0, 0};
    }
    team.sync();
    if (recipe_.finds_prefixes != 0) {
      Prefixes{step_, pages, recipe_.tiles, batch_.sequences}.find(
          recipe_.most_results / recipe_.tiles.heads, team);
    }
    const Tally line = step_.shares > 0 ? line_up(team) : Tally{};
    const Tiling& decodes = recipe_.decodes;
    const float decoding = (static_cast<float>(line.units) * static_cast<float>(decodes.columns) *
                                recipe_.decode_pace +
                            static_cast<float>(line.entries) * kItemKeys) *
                           static_cast<float>(decodes.heads);
    const int ctas = list_tiles(decoding, team);
    if (step_.shares > 0) share_out(line.units, recipe_.ctas - ctas, team);
  }

  // As a batch, it is what the forward kernel takes: the long requests, and the groups.
  FOVEATE_SHARED int all_sequences() const { return batch_.all_sequences(); }
  FOVEATE_SHARED rules::Sequence at(int index) const {
    const Request& request = step_.requests[index];
    rules::Sequence sequence = request.sequence;
    if (request.units.empty()) return sequence;
    sequence.batch = rules::Sequence::kListed;
    sequence.q = {request.first_token, request.tokens, request.tokens};
    sequence.k.length = request.shared;
    return sequence;
  }

 private:
  // Times count in keys that a tile meets. Starting and finishing an item takes this many.
  static constexpr float kItemKeys = 240;
  // And a row of a split result takes this many from the whole GPU, to write and to join.
  static constexpr float kResultRowKeys = 0.03F;
  // Joining takes this many more if there is any to do.
  static constexpr float kJoinKeys = 300;

  // Sums over the items of one head.
  struct Load {
    float keys;
    float longest;  // the greatest, not a sum
    float result_rows;
    int items;
    int results;

    FOVEATE_SHARED constexpr Load operator+(const Load& other) const {
      return {keys + other.keys, greater(longest, other.longest), result_rows + other.result_rows,
              items + other.items, results + other.results};
    }
    template <class Map>
    FOVEATE_SHARED constexpr Load mapped(Map map) const {
      return {map(keys), map(longest), map(result_rows), map(items), map(results)};
    }
  };

  // Lays the short requests end to end, and counts them and their blocks.
  template <class Team>
  FOVEATE_SHARED Tally line_up(Team& team) const {
    Tally line{};
    FOVEATE_SHORT_LOOP
    for (int index = team.rank(); index - team.rank() < all_sequences(); index += team.size()) {
      Request* request = index < all_sequences() ? step_.requests + index : nullptr;
      Tally mine{};
      if (request != nullptr && !request->units.empty()) {
        const Range keys = Step::own_keys(recipe_.decodes, *request);
        mine = {1, greater(ceil_div(keys.size(), recipe_.decodes.columns), 1), 0};
      }
      const Sums<Tally> sums = team.sums(mine);
      const int first = line.units + sums.before.units;
      if (request != nullptr) request->units = {first, first + mine.units};
      line = line + sums.total;
    }
    team.sync();
    return line;
  }

  // If decoding has most of the multiprocessors, its shares fill them once, with a little room for
  // the idle CTAs to pass through. Otherwise they go in waves, and the last take any that come
  // free.
  template <class Team>
  FOVEATE_SHARED void share_out(int units, int multiprocessors, Team& team) const {
    const int all = recipe_.ctas;
    const int room = multiprocessors == all       ? all
                     : 2 * multiprocessors >= all ? multiprocessors - 1
                                                  : 2 * multiprocessors;
    const int size = greater(ceil_div(units, greater(step_.shares * room / all, 1)), 1);
    if (team.rank() == 0) step_.header->share_units = size;
    FOVEATE_SHORT_LOOP
    for (int share = team.rank(); share < step_.shares; share += team.size()) {
      const auto starts_by = [&](int index) {
        return step_.requests[index].units.begin <= share * size;
      };
      step_.first_requests[share] = i64{share} * size < units
                                        ? rules::last_where(all_sequences(), starts_by)
                                        : all_sequences();
    }
  }

  template <class Sequences, class Team>
  FOVEATE_SHARED Load load_of(const Shares& shares, Sequences& sequences, Team& team) const {
    const Tiling& tiling = recipe_.tiles;
    Load load{};
    sequences.each([&](const auto& seq, bool real) {
      if (!real || seq.tiles == 0) return;
      const rules::Sequence& sequence = seq.sequence;
      const rules::Visibility visibility{sequence.is_listed() ? rules::Band{} : tiling.band,
                                         sequence.q.length, sequence.k.length};
      const int splits = shares.splits(tiling, seq.blocks);
      const int keys = round_up(visibility.typical_partners(Side::kQuery), tiling.columns);
      const int longest = lesser(ceil_div(seq.blocks, splits) * tiling.columns, 2 * keys);
      const int parts = splits > 1 || sequence.is_listed() ? splits : 0;
      load =
          load + Load{static_cast<float>(seq.tiles) *
                          (static_cast<float>(keys) + static_cast<float>(splits) * kItemKeys),
                      static_cast<float>(longest) + kItemKeys,
                      static_cast<float>(parts) * static_cast<float>(sequence.q.span * tiling.pack),
                      seq.tiles * splits, seq.tiles * parts};
    });
    return team.sums(load).total;
  }

  // The more alike the items are, the more a partial last wave wastes.
  FOVEATE_SHARED float time_of(const Load& load, int ctas) const {
    const auto heads = static_cast<float>(recipe_.tiles.heads);
    const int items = greater(load.items * recipe_.tiles.heads, 1);
    const float mean = load.keys * heads / static_cast<float>(items);
    const float likeness = mean / greater(load.longest, 1.0F);
    // With several waves and no parts, cut_tail() may fill most of it.
    const float unfilled =
        load.results == 0 && items > ctas ? lesser(mean, mean / 4 + 2 * kJoinKeys) : mean;
    const float idle = static_cast<float>(round_up(items, ctas) - items) * unfilled * likeness;
    const float even = (load.keys * heads + idle) / static_cast<float>(ctas);
    return greater(even, load.longest) + load.result_rows * heads * kResultRowKeys;
  }

  // Tries parts that fill one wave or a few.
  template <class Sequences, class Team>
  FOVEATE_SHARED Shares best_shares(Load& load, int ctas, Sequences& sequences, Team& team) const {
    const Tiling& tiling = recipe_.tiles;
    const float blocks = (load.keys - static_cast<float>(load.items) * kItemKeys) *
                         static_cast<float>(tiling.heads) / static_cast<float>(tiling.columns);
    const float ideal = load.keys * static_cast<float>(tiling.heads) / static_cast<float>(ctas);
    Shares best{1, 0, false};
    float least = time_of(load, ctas);
    FOVEATE_SHORT_LOOP
    for (int choice = 0; choice < 8 && least > 1.06F * ideal; ++choice) {
      const int waves = choice / 2 + 1;
      const Shares shares{0, static_cast<float>(waves * ctas) / greater(blocks, 1.0F),
                          choice % 2 == 1};
      const Load tried = load_of(shares, sequences, team);
      const float time = time_of(tried, ctas);
      if (time >= least && choice % 2 == 1 && tried.items * tiling.heads > 2 * ctas) break;
      if (time >= least || tried.results * tiling.heads > recipe_.most_results) continue;
      best = shares;
      least = time;
      load = tried;
    }
    return best;
  }

  // The kernels run side by side, as one is bound by memory and the other isn't. They share the
  // multiprocessors so as to end together. Returns the forward kernel's.
  template <class Sequences, class Team>
  FOVEATE_SHARED int divide(float decoding, Shares& shares, Load& load, Sequences& sequences,
                            Team& team) const {
    const int all = recipe_.ctas;
    const int heads = recipe_.tiles.heads;
    const Load whole = load;
    const float work = whole.keys * static_cast<float>(heads);
    const float margin = (work + decoding) / static_cast<float>(all) + 8 * kItemKeys;
    // NOLINTBEGIN(bugprone-incorrect-roundings): it is positive, and a device has no <cmath>
    const int fair = static_cast<int>(
        (work + margin) / (work + decoding + 2 * margin) * static_cast<float>(all) + 0.5F);
    // NOLINTEND(bugprone-incorrect-roundings)
    // Beside a memory that is kept busy, a few tiles take over twice their time.
    const float slack = decoding / static_cast<float>(all) - 6 * kItemKeys;
    const int spare = recipe_.spare_ctas;
    const int enough = slack * static_cast<float>(spare) > 2.2F * work
                           ? 1 + static_cast<int>(2.2F * work / slack)
                           : spare;
    int best = 0;
    float least = 0;
    // More than its share may let equal items fill a wave.
    FOVEATE_SHORT_LOOP
    for (int tenths = 10; tenths <= 14; tenths += 4) {
      const int room = decoding == 0
                           ? all
                           : clamped(greater(fair, enough) * tenths / 10, 1, greater(all - 1, 1));
      Load tried = whole;
      const Shares cut = best_shares(tried, room, sequences, team);
      const int ctas = lesser(tried.items * heads, room);
      // Beside a memory that is kept busy, a tile's loads are slow to come.
      const float tiles = time_of(tried, room) * (2 * ctas < all ? 1.25F : 1);
      const float decodes = decoding / static_cast<float>(greater(all - greater(ctas, all / 8), 1));
      if (tenths > 10 && greater(tiles, decodes) >= least) break;
      best = ctas;
      least = greater(tiles, decodes);
      shares = cut;
      load = tried;
      if (decoding == 0 || ctas == 0 || tiles <= decodes) break;
    }
    return best;
  }

  // The last item is the shortest, so it says how much a partial last wave wastes at the least.
  FOVEATE_SHARED void cut_tail(int items, int ctas) const {
    Table& table = *step_.table;
    const Entry& entry = table.entries()[table.entry_count - 1];
    // Lone tiles are bound by memory, and the last ones are quicker as it is.
    if (recipe_.tiles.tiles(entry.sequence) == 1) return;
    const int tail = lesser(items % ctas, items - entry.first_unit * recipe_.tiles.heads);
    const int keys = item_of<true>(recipe_.tiles, entry, items - 1).columns.size();
    float least = static_cast<float>(keys) - kJoinKeys;
    FOVEATE_SHORT_LOOP
    for (int splits = 2; splits <= lesser(8, keys / Splitting::kFewestKeys) &&
                         tail * splits <= recipe_.most_results;
         ++splits) {
      const int parts = tail * splits + items % ctas - tail;
      const float time = static_cast<float>(ceil_div(parts, ctas)) *
                             (static_cast<float>(ceil_div(keys, splits)) + kItemKeys) +
                         static_cast<float>(parts * recipe_.tiles.rows) * kResultRowKeys;
      if (time >= least) continue;
      least = time;
      table.tail_items = tail;
      table.tail_splits = splits;
    }
  }

  // Returns the forward kernel's CTAs.
  template <class Team>
  FOVEATE_SHARED int list_tiles(float decoding, Team& team) const {
    const Tiling& tiling = recipe_.tiles;
    detail::Sequences<Team, false, StepMaker> sequences(tiling, *this, team);
    Shares shares{greater(recipe_.forced_splits, 1), 0, false};
    Load load = load_of(shares, sequences, team);
    const int room =
        recipe_.forced_splits == 0 ? divide(decoding, shares, load, sequences, team) : recipe_.ctas;
    const int items = load.items * tiling.heads;
    const int ctas = recipe_.has_cta_for_each != 0 ? items : lesser(items, room);
    if (team.rank() == 0) step_.header->ctas = ctas;
    list_sequences(
        *step_.table, sequences, team,
        [&](const auto& seq) { return seq.tiles == 0 ? 0 : shares.splits(tiling, seq.blocks); },
        [&](const Entry& entry) {
          if (!entry.sequence.is_listed()) return;
          step_.requests[entry.sequence.index].splits = entry.splits;
          step_.requests[entry.sequence.index].first_split_unit = entry.first_split_unit;
        });
    team.sync();
    const Entry* entries = step_.table->entries();
    FOVEATE_SHORT_LOOP
    for (int cta = team.rank(); cta < lesser(ctas, recipe_.ctas); cta += team.size()) {
      const int entry = rules::last_where(step_.table->entry_count, [&](int index) {
        return entries[index].first_unit * tiling.heads <= cta;
      });
      step_.first_items[cta] = item_of<true>(tiling, entries[entry], cta);
    }
    if (team.rank() == 0 && recipe_.forced_splits == 0 && load.results == 0 && items > room)
      cut_tail(items, room);
    return ctas;
  }

  const StepRecipe& recipe_;
  const Step& step_;
  const rules::Batch& batch_;
};

}  // namespace foveate::schedule
