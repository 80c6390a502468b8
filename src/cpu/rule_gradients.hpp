// What backward does for dbias and dsinks before and after its tiles.
#pragma once

#include <cstddef>

#include "cpu/team.hpp"
#include "cpu/work.hpp"

namespace foveate::cpu {

// The fp32 numbers in which dbias is summed. 0 if it is absent or can be summed where it lies.
i64 bias_sum_floats(const Problem& problem);

// Where tiles add to dbias: in `memory`, which holds bias_sum_floats, or in dbias itself.
ScoreTensor bias_sums(const Problem& problem, const Buffers& buffers, float* memory);

// Lists the tasks that round the sums into dbias, if they lie elsewhere.
void share_bias_rounding(Worker& worker, const Kernels& kernels, const Problem& problem,
                         const Buffers& buffers, const Tensor& sums);

// Where tiles leave each row's term of dsinks: a number for each row of each head, in `memory`.
Tensor sink_terms(const Problem& problem, std::byte* memory);

void share_sink_sums(Worker& worker, const Problem& problem, const Buffers& buffers,
                     const Tensor& terms);

}  // namespace foveate::cpu
