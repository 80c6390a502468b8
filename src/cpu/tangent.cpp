// Shares out the tangent pass: a task for each tile of query rows.
#include "cpu/pass.hpp"

namespace foveate::cpu {
namespace {

class Tangent final : public Pass {
 public:
  Tangent(const Problem& problem, const Kernels& kernels) : Pass(problem, kernels) {
    choose_tiling({kernels.backward_rows, kernels.panel, threads() == 1 ? 1 : 4 * i64{threads()}},
                  0, kernels.tangent_scratch);
  }

  void run(const Buffers& buffers) const override {
    Call call = start(buffers);
    call.dbias = score_tensor_of(problem(), problem().layouts[Operand::kDbias],
                                 buffers.data[Operand::kDbias]);
    call.dsinks = broadcast_view_of(problem(), buffers, Operand::kDsinks);
    const rules::Batch batch = batch_of(problem(), buffers);
    const int kv_heads = problem().kv_heads;
    run_team(threads(), [&](Worker& worker) {
      for (int seq = 0; seq < batch.all_sequences(); ++seq) {
        const Sequence sequence = batch.at(seq);
        share_padding(worker, {call.dout, call.dlse}, {}, sequence, problem().heads);
        // The last tiles come first: under a causal mask they are the longest.
        const i64 tiles = tiles_of(sequence);
        worker.share(tiles * kv_heads, [&](i64 task) {
          const QueryRows rows =
              tile_of(sequence, static_cast<int>(task % kv_heads), tiles - 1 - task / kv_heads);
          kernels().tangent(call, {rows, decodes(sequence), keys_seen_by(rows)},
                            scratch_of(buffers, worker));
        });
      }
    });
  }
};

}  // namespace

std::unique_ptr<Plan> plan_tangent(const Problem& problem, const Kernels& kernels) {
  return std::make_unique<Tangent>(problem, kernels);
}

}  // namespace foveate::cpu
