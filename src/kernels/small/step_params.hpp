// The arguments of the launches that start and finish a step.
#pragma once

#include "kernels/common/params.hpp"
#include "schedule/step_maker.hpp"

namespace foveate::kernels {

struct StepParams {
  schedule::StepRecipe recipe;
  schedule::Step step;
  rules::Batch batch;
  rules::Pages pages;
};

struct FinishStepParams {
  static constexpr int kResident = 4;  // CTAs on a multiprocessor
  static constexpr int kSlices = 4;    // CTAs that join a tile's parts, for each CTA that made one
  static constexpr int kSharedBytes = 3072;

  StepParams of;
  SplitResults tile_parts;  // neither has a count
  SplitResults decode_parts;
  Results results;
  int value_dim;
  float unit;            // ScoreParams::unit_of
  int slices = kSlices;  // for each part
  int audited = 0;       // the kernel that listed the tiles' parts has marked those at fault
};

}  // namespace foveate::kernels
