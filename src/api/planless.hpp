// The calls that need no plan: summarising a mask, classifying blocks, and merging partial results.
#pragma once

#include <cstddef>

#include "foveate/foveate.h"

namespace foveate {

std::size_t mask_summary_size(const foveate_tensor* mask);
void summarize_mask(const foveate_tensor* mask, foveate_device_type device_type, int device_index,
                    int threads, void* summary, std::size_t summary_size, void* stream);

struct Classification;
void classify_blocks(const Classification& job, foveate_device_type device_type, int device_index,
                     int threads, void* stream);

void merge(const foveate_merge_problem* given, void* stream);

}  // namespace foveate
