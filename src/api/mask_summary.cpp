// Checks a mask that is summarised apart from any problem.
#include "api/edition.hpp"
#include "api/planless.hpp"
#include "cpu/small_kernels.hpp"
#include "gpu/steps/mask_summarizer.hpp"
#include "problem/pointers.hpp"
#include "problem/shapes.hpp"
#include "problem/validate.hpp"

namespace foveate {
namespace {

// One that has nothing but the mask.
Problem problem_of(const foveate_tensor* mask) {
  require_pointer(mask, "mask");
  const TensorDescription tensor = describe("mask", *mask);
  check_dtype("mask", tensor.dtype, FOVEATE_BOOL);
  Problem problem;
  const Layout layout = ShapeMatcher({}).match("mask", spec_of(Operand::kMask).axes, tensor);
  check_strides("mask", tensor, false);
  problem.layouts[Operand::kMask] = layout;
  problem.heads = layout.sizes[2];
  return problem;
}

}  // namespace

std::size_t mask_summary_size(const foveate_tensor* mask) {
  return mask_summary_of(problem_of(mask), nullptr).bytes();
}

void summarize_mask(const foveate_tensor* mask, foveate_device_type device_type, int device_index,
                    int threads, void* summary, std::size_t summary_size, void* stream) {
  check_device(device_type, device_index, threads);
  check_stream(device_type, stream);
  Problem problem = problem_of(mask);
  problem.device_index = device_index;
  const std::size_t bytes = mask_summary_of(problem, nullptr).bytes();
  if (bytes == 0) return;
  if (summary_size < bytes) {
    fail(FOVEATE_INVALID_ARGUMENT, "summary_size is ", summary_size, ", but the mask needs ", bytes,
         " bytes");
  }
  require_pointer(summary, "summary");
  require_alignment(summary, "summary", FOVEATE_MASK_SUMMARY_ALIGNMENT);
  check_address("mask", mask->data, 1);
  if (summary == mask->data) fail_for_shared_address("summary", "mask");

  Buffers buffers{.data = {}, .stream = stream};
  buffers.data[Operand::kMask] = mask->data;
  if (device_type == FOVEATE_DEVICE_CPU) {
    cpu::summarize_mask(problem, buffers, summary, threads);
  } else {
    gpu::summarize_mask(problem, buffers, summary, fetch_kernel);
  }
}

}  // namespace foveate
