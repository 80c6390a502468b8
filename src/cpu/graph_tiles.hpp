// An expression graph on the CPU's tiles of scores. One copy serves every instruction set.
#pragma once

#include "cpu/work.hpp"

namespace foveate::cpu {

// Scores that lie key by key, with `rows` of them for each.
struct GraphTile {
  int sequence;
  int rows;              // a power of two, at most 32
  const Query* queries;  // for each row, as are the next two
  const int* begin;      // the keys that the band leaves it
  const int* end;
  Range heads;  // these two hold those of all the rows
  Range positions;
  Range keys;
};

// The part of `keys` outside which the lists of blocks hide everything from the tile's rows.
Range listed_keys(const Call& call, const GraphTile& tile);

// Turns dot products into logits, with -inf where the graph or the band hides them. If the graph
// has a derivative, that is written too.
void apply_graph(const Call& call, const GraphTile& tile, float* dots, float* derivatives);

// Adds to the gradients of the graph's tensors.
void learn_from(const Call& call, const GraphTile& tile, const float* dots, const float* dlogits);

// Comes before a pass: maps the lists of blocks, and clears any gradients.
void prepare_graph(const BoundFlex& flex);
// Comes after backward.
void round_exact_sums(const BoundFlex& flex);

}  // namespace foveate::cpu
