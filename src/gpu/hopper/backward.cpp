// Launches kernels/hopper/query_gradient.cuh, then key_gradient.cuh. No two blocks add to the same
// result, so backward needs no fp32 copy of a gradient and always repeats bit for bit.
#include <vector>

#include "core/error.hpp"
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

class BackwardPlan final : public Plan {
 public:
  explicit BackwardPlan(const Problem& problem)
      : problem_(problem),
        queries_(problem, query_gradient_config(problem), Side::kQuery, workspace_),
        keys_(problem, key_gradient_config(problem), Side::kKey, workspace_),
        shift_offset_(workspace_.reserve(statistic_bytes())),
        delta_offset_(workspace_.reserve(statistic_bytes())) {
    std::vector requests{queries_.request(), keys_.request()};
    if (queries_.schedule.needs_table() || keys_.schedule.needs_table()) {
      requests.push_back(gpu::prepare_request(kTarget, prepare_));
    }
    gpu::load_kernels(problem.device_index, requests);
  }

  std::size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string summary() const override {
    return concat("hopper backward: dq (", queries_.schedule.summary(), "), then dk and dv (",
                  keys_.schedule.summary(), ")");
  }

  void run(const Buffers& buffers) const override {
    check_alignment(problem_, buffers);
    const gpu::DeviceScope scope(problem_.device_index);
    gpu::check_index_data_if_asked(problem_, buffers);

    const QueryGradientParams query_params = bind_queries(buffers);
    const KeyGradientParams key_params = bind_keys(buffers);
    gpu::Launches launches(buffers.stream);
    launches.prepare(prepare_, {query_params.schedule, key_params.schedule});
    launches.add(queries_.kernel, queries_.schedule.blocks(), &query_params);
    launches.add(keys_.kernel, keys_.schedule.blocks(), &key_params);
  }

 private:
  using enum Operand;

  std::size_t statistic_bytes() const {
    return sizeof(float) * problem_.batch_entries() * problem_.heads * problem_.rows_q;
  }

  RowStatistics statistics(const Buffers& buffers) const {
    const auto plane = [&](std::size_t offset) {
      void* data = static_cast<char*>(buffers.workspace) + offset;
      const i64 rows = problem_.rows_q;
      return Strided<float>{static_cast<float*>(data), rows * problem_.heads, rows, 1};
    };
    return {plane(shift_offset_), plane(delta_offset_)};
  }

  QueryGradientParams bind_queries(const Buffers& buffers) const {
    const int rows = queries_.config.rows();
    const int columns = queries_.config.shape.columns;
    return {.q = tensor_map(problem_, buffers, kQ, rows),
            .k = tensor_map(problem_, buffers, kK, columns),
            .v = tensor_map(problem_, buffers, kV, columns),
            .dout_map = tensor_map(problem_, buffers, kDout, rows),
            .out_map = tensor_map(problem_, buffers, kOut, rows),
            .out = strided<const u16>(problem_, buffers, kOut),
            .dout = strided<const u16>(problem_, buffers, kDout),
            .lse = strided<const float>(problem_, buffers, kLse),
            .dlse = strided<const float>(problem_, buffers, kDlse),
            .dq = strided<u16>(problem_, buffers, kDq),
            .statistics = statistics(buffers),
            .schedule = queries_.schedule.bind(batch_of(problem_, buffers), buffers.workspace),
            .scores = problem_.scores,
            .group_size = problem_.group_size()};
  }

  KeyGradientParams bind_keys(const Buffers& buffers) const {
    const int rows = keys_.config.rows();
    const int columns = keys_.config.shape.columns;
    return {.q = tensor_map(problem_, buffers, kQ, columns),
            .k = tensor_map(problem_, buffers, kK, rows),
            .v = tensor_map(problem_, buffers, kV, rows),
            .dout = tensor_map(problem_, buffers, kDout, columns),
            .dk = strided<u16>(problem_, buffers, kDk),
            .dv = strided<u16>(problem_, buffers, kDv),
            .statistics = statistics(buffers),
            .schedule = keys_.schedule.bind(batch_of(problem_, buffers), buffers.workspace),
            .scores = problem_.scores,
            .group_size = problem_.group_size()};
  }

  Problem problem_;
  gpu::WorkspaceLayout workspace_;
  Stage<QueryGradientConfig> queries_;
  Stage<KeyGradientConfig> keys_;
  std::size_t shift_offset_;
  std::size_t delta_offset_;
  gpu::Kernel prepare_;
};

}  // namespace

std::unique_ptr<Plan> plan_backward(const Problem& problem) {
  return std::make_unique<BackwardPlan>(problem);
}

}  // namespace foveate::hopper
