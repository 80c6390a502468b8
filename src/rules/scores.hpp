// How the dot product of a query and a key becomes a logit.
#pragma once

#include "rules/portable.hpp"

namespace foveate::rules {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

struct Scores {
  float scale;

  // True when the logit is a plain positive multiple of the dot product. A kernel may then take
  // maxima and apply masks on the dot products, and fold the scale into its exponential.
  FOVEATE_SHARED constexpr bool foldable() const { return scale > 1e-30F && scale < 1e30F; }

  // `Value` is a float or a vector of floats.
  template <class Value>
  FOVEATE_SHARED constexpr Value logit(Value dot) const {
    return dot * scale;
  }
};

}  // namespace foveate::rules
