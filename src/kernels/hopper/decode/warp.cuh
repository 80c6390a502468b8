// One warp's share of a work item in the decoding kernel. Expects `constexpr DecodeConfig kConfig`.
#pragma once

#include "kernels/fragment/logits.cuh"
#include "kernels/hopper/cp_async.cuh"
#include "kernels/ptx/mma.cuh"
#include "schedule/blocks.hpp"

namespace foveate::hopper {

constexpr Variant kVariant = kConfig.variant;

// The output is summed transposed, as V^T P^T, so that 8 queries fill a product. A thread's rows of
// the scores are then as the right operand needs them.
class DecodeWarp {
  static constexpr int kTeam = kConfig.team;
  static constexpr int kOwnKeys = kConfig.warp_keys();  // that the warp fetches
  static constexpr int kKeys = kTeam * kOwnKeys;
  static constexpr int kHalves = kConfig.halves;
  static constexpr int kKeyBytes = kConfig.row_bytes(kVariant.head_dim);
  static constexpr int kValueBytes = kConfig.row_bytes(kVariant.value_dim);
  // FP8 widens to fp16 in one instruction, and weights fit that too.
  // NVRTC 12.1 needs the cast.
  static constexpr Element kWeight = kVariant.fp8 ? Element::kFloat16 : Element(kVariant.element);

  static constexpr Element kKey =
      kConfig.fp8_queries ? Element::kFloat16 : Element(kVariant.element);

  struct Tiles {
    Tile<kKeys, kKeyBytes / 2> k;
    Tile<kKeys, kValueBytes / 2> v;
  };
  static_assert(kControlBytes + kConfig.kWarps / kTeam * sizeof(Tiles) == kConfig.shared_bytes());

 public:
  // Starts the first loads.
  FOVEATE_DEVICE DecodeWarp(const DecodeParams& params, const schedule::Tiling& tiling,
                            const schedule::WorkItem& item)
      : params_(params),
        tiling_(tiling),
        item_(item),
        warp_(ptx::warp()),
        keys_{ptx::uniform(item.columns.begin) + team() * kKeys, ptx::uniform(item.columns.end)},
        tiles_(reinterpret_cast<Tiles*>(&ptx::dynamic_shared<char>() + kControlBytes)[team()]),
        rows_(params.inputs.pages, tiling.band, item),
        logits_(params.scores) {
    rows_.look_up(keys_.begin + member() * kOwnKeys);
    fetch<kKeyBytes>(tiles_.k, params.inputs.k, keys_.begin);
    fetch<kValueBytes>(tiles_.v, params.inputs.v, keys_.begin);
  }

  FOVEATE_DEVICE void run() {
    const Both<Row> mine = queries();
    load_queries(mine);
    logits_.begin(item_.visibility(tiling_.band), mine, item_.columns);
    logits_.enter(item_.sequence, {{mine[0].position.head, mine[1].position.head}});
    softmax_.begin();
    schedule::BandBlocks<kConfig.columns()>::each_rising(keys_, [&](int key, int next) {
      rows_.look_up(next + member() * kOwnKeys);
      Fragment<kKeys> scores = dots();
      fetch<kKeyBytes>(tiles_.k, params_.inputs.k, next);
      logits_.apply(scores, schedule::Block{key, 0});
      softmax_.absorb(scores, logits_.units());
      rescale([&](int half) { return softmax_.shrink(half); });
      add_values(scores);
      fetch<kValueBytes>(tiles_.v, params_.inputs.v, next);
    });
  }

  // As its rows of the team's split result.
  FOVEATE_DEVICE void store(const kernels::SplitResults& to) {
    const Row first = queries()[0];
    const rules::BroadcastView& scales = params_.value_scale;
    const bool scaled = kVariant.fp8 && scales.given() && item_.sequence.q.length > 0;
    const float scale = scaled ? *scales.at<float>(item_.sequence.index, first.position.head) : 1;
    rescale([&](int half) {
      const auto [state, correction] = softmax_.total<kWeight>(half, logits_.units());
      if (kernels::thread_column() == 0)
        to.state(team(), first_row() + kernels::thread_row(half)) = state;
      return state.sum == 0 ? 0 : correction * scale;
    });
    // An FP8 matrix brings neighbouring columns to one thread.
    const int dim = kernels::thread_row(0) * (kVariant.fp8 ? 2 : 1);
    FOVEATE_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      out_[half].each([&](float& x, Cell cell) {
        to.row_of(team(),
                  first_row() + 8 * half + kernels::thread_column() +
                      cell.index %
                          2)[cell.index / 4 * 16 + dim + cell.half() * (kVariant.fp8 ? 1 : 8)] = x;
      });
    }
  }

 private:
  FOVEATE_DEVICE int team() const { return warp_ / kTeam; }
  FOVEATE_DEVICE int member() const { return warp_ % kTeam; }
  FOVEATE_DEVICE int first_row() const { return member() * kConfig.warp_rows(); }

  FOVEATE_DEVICE void sync_team() const {
    if constexpr (kTeam > 1) {
      ptx::named_sync(1 + team(), 32 * kTeam);
    } else {
      __syncwarp();
    }
  }

  FOVEATE_DEVICE Both<Row> queries() const {
    const Both<Row> rows = kernels::thread_rows(item_, Side::kQuery, first_row(), tiling_.pack);
    return {{rows[0], rows[kHalves - 1]}};
  }

  // K and V are fetched in turn, so the one that is wanted is always the last but one.
  template <int kBytes, class Target>
  FOVEATE_DEVICE void fetch(const Target& tile, Strided<const char> tensor, int key) const {
    sync_team();
    if (key < keys_.end) {
      tensor.data = tensor.at({0, item_.head, 0});
      u64 rows[kOwnKeys / 32];
      rows_.addresses(tensor, rows);
      copy_rows<kBytes, 4, true>(tile, rows, member() * kOwnKeys);
    }
    ptx::commit_copies();
  }

  FOVEATE_DEVICE void await_tile() const {
    ptx::wait_for_copies<1>();
    sync_team();
  }

  // A thread finds four neighbouring columns of FP8 keys in a word, and Q must match.
  FOVEATE_DEVICE void load_queries(const Both<Row>& mine) {
    FOVEATE_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      using Two = Either<kConfig.fp8_queries, u16, u32>;
      const Two* row = reinterpret_cast<const Two*>(params_.inputs.q.at(mine[half].position)) +
                       ptx::lane() % 4 * (kVariant.fp8 ? 2 : 1);
      FOVEATE_UNROLL
      for (int i = 0; i < kVariant.head_dim / 8; ++i) {
        const Two two = mine[half].used ? row[i / 2 * 8 + i % 2 * (kVariant.fp8 ? 1 : 4)] : 0;
        q_[i / 2].word[i % 2 * 2 + half] = kConfig.fp8_queries ? ptx::widen_e4m3<kKey>(two) : two;
      }
    }
  }

  FOVEATE_DEVICE Fragment<kKeys> dots() const {
    constexpr int kStepsAtOnce = kVariant.fp8 ? 4 : 2;
    const auto& k = tiles_.k;
    const u32 lane = ptx::lane();
    Fragment<kKeys> sums;
    sums.clear();
    await_tile();
    FOVEATE_UNROLL
    for (int i = 0; i < ceil_div(kKeyBytes, 64) * kKeys / 8; ++i) {
      const int load = i / (kKeys / 8);
      const int octet = i % (kKeys / 8);
      const ptx::Words b = ptx::load_matrices<false>(k.address() + load / 2 * k.kPanelBytes +
                                                     8 * octet * k.kRowBytes +
                                                     k.offset(lane % 8, load % 2 * 4 + lane / 8));
      FOVEATE_UNROLL
      for (int j = 0; j < lesser(kStepsAtOnce, kVariant.head_dim / 16 - load * kStepsAtOnce); ++j) {
        const auto word = [&](int which) {
          if constexpr (!kVariant.fp8) return b.word[(2 * j + which) % 4];
          return ptx::widen_e4m3<kKey>(static_cast<u16>(b.word[j] >> (16 * which)));
        };
        ptx::mma<kKey>(&sums.value[4 * octet], q_[load * kStepsAtOnce + j], word(0), word(1));
      }
    }
    return sums;
  }

  FOVEATE_DEVICE void add_values(const Fragment<kKeys>& weights) {
    constexpr int kStepsAtOnce = kVariant.fp8 ? 2 : 1;
    const auto& v = tiles_.v;
    const u32 lane = ptx::lane();
    Packed<kWeight, kKeys> packed;
    packed.assign(weights);
    await_tile();
    FOVEATE_UNROLL
    for (int i = 0; i < kKeys / 16 * kValueBytes / 32; ++i) {
      const int keys = i / (kValueBytes / 32);
      const int load = i % (kValueBytes / 32);
      const ptx::Words a =
          ptx::load_matrices<true>(v.address() + load / 4 * v.kPanelBytes + v.row_step(keys) +
                                   v.offset(lane / 16 * 8 + lane % 8, load % 4 * 2 + lane / 8 % 2));
      FOVEATE_UNROLL
      for (int j = 0; j < kStepsAtOnce * kHalves; ++j) {
        const int step = j / kHalves;
        const int half = j % kHalves;
        ptx::mma<kWeight>(&out_[half].value[4 * (load * kStepsAtOnce + step)],
                          kVariant.fp8 ? widened(a.word[step], a.word[2 + step]) : a,
                          packed.value[4 * keys + half], packed.value[4 * keys + 2 + half]);
      }
    }
  }

  // Each word holds two columns of one key, then of the next; an operand pairs the keys.
  FOVEATE_DEVICE static ptx::Words widened(u32 earlier, u32 later) {
    ptx::Words wide;
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const u32 paired = ptx::pick_bytes(i < 2 ? earlier : later, 0, 0x3120);
      wide.word[i] = ptx::widen_e4m3<kWeight>(static_cast<u16>(paired >> (i % 2 * 16)));
    }
    return wide;
  }

  // Multiplies each query's sums by `factor_of(half)` of the thread whose row it is.
  template <class FactorOf>
  FOVEATE_DEVICE void rescale(FactorOf factor_of) {
    FOVEATE_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const float mine = factor_of(half);
      const Both<float> factor = kernels::both(
          [&](int which) { return ptx::from_lane(mine, 4 * (kernels::thread_column() + which)); });
      out_[half].each([&](float& x, Cell cell) { x *= factor[cell.index % 2]; });
    }
  }

  const DecodeParams& params_;
  const schedule::Tiling& tiling_;
  const schedule::WorkItem& item_;
  int warp_;
  Range keys_;  // from the team's first
  Tiles& tiles_;
  BlockRows<kOwnKeys> rows_;
  kernels::Logits<kVariant, Side::kQuery> logits_;
  kernels::Softmax softmax_;
  ptx::Words q_[kVariant.head_dim / 16] = {};
  Fragment<kVariant.value_dim / 2> out_[kHalves] = {};
};

}  // namespace foveate::hopper
