/* Causal attention over a prompt, in C.
 *
 * Token t has the value t in every column, and all keys are alike. So each token weighs those up
 * to itself equally, and its result is t / 2.
 */
#include "support.h"

enum { kTokens = 201, kHeads = 2, kDim = 128, kElements = kTokens * kHeads * kDim };

static void check(foveate_status status) {
  if (status != FOVEATE_OK) give_up(foveate_last_error());
}

/* (batch, length, heads, dim), filled with first + step * token. */
static foveate_tensor ramp(foveate_device_type device, int first, int step) {
  static uint16_t host[kElements];
  for (int i = 0; i < kElements; ++i) {
    const int token = i / (kHeads * kDim);
    host[i] = to_bf16((float)(first + step * token));
  }
  void* data = allocate(device, sizeof host);
  copy(device, data, host, sizeof host);

  const int64_t shape[4] = {1, kTokens, kHeads, kDim};
  foveate_tensor tensor;
  check(foveate_tensor_init(&tensor, sizeof tensor, data, FOVEATE_BFLOAT16, 4, shape));
  return tensor;
}

int main(int count, char** arguments) {
  const foveate_device_type device = device_from(count, arguments);
  const foveate_tensor q = ramp(device, 1, 0);
  const foveate_tensor k = ramp(device, 1, 0);
  const foveate_tensor v = ramp(device, 0, 1);
  const foveate_tensor out = ramp(device, -1, 0);

  foveate_problem problem;
  check(foveate_problem_init(&problem, sizeof problem));
  problem.device_type = device;
  problem.q = &q;
  problem.k = &k;
  problem.v = &v;
  problem.out = &out;
  problem.causal = 1;

  foveate_plan* plan;
  check(foveate_plan_create(&problem, &plan));
  const size_t bytes = foveate_plan_workspace_size(plan);
  void* workspace = allocate(device, bytes);
  check(foveate_plan_run(plan, &problem, workspace, bytes, NULL));

  static uint16_t results[kTokens][kHeads][kDim];
  copy(device, results, out.data, sizeof results);
  printf("%s\n", foveate_plan_summary(plan));
  for (int token = 0; token < kTokens; token += 100) {
    printf("token %d: %.1f\n", token, from_bf16(results[token][0][0]));
  }

  foveate_plan_destroy(plan);
  void* const blocks[] = {workspace, q.data, k.data, v.data, out.data};
  for (size_t i = 0; i < sizeof blocks / sizeof *blocks; ++i) release(device, blocks[i]);
  return 0;
}
