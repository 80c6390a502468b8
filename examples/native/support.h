/* What both examples need beside Foveate: memory on either device, and bfloat16 numbers. */
#ifndef EXAMPLES_SUPPORT_H
#define EXAMPLES_SUPPORT_H

#include <foveate/foveate.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static inline void give_up(const char* reason) {
  fprintf(stderr, "%s\n", reason);
  exit(1);
}

#ifdef WITH_CUDA
static inline void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) give_up(cudaGetErrorString(error));
}
#endif

static inline foveate_device_type device_from(int count, char** arguments) {
  if (count == 1 || (count == 2 && strcmp(arguments[1], "cpu") == 0)) return FOVEATE_DEVICE_CPU;
  if (count != 2 || strcmp(arguments[1], "gpu") != 0) give_up("expected one argument: cpu or gpu");
#ifndef WITH_CUDA
  give_up("this example was built without the CUDA toolkit, so it can't allocate GPU memory");
#endif
  return FOVEATE_DEVICE_CUDA;
}

/* Aligned enough for any tensor or workspace. */
static inline void* allocate(foveate_device_type device, size_t bytes) {
  const size_t line = FOVEATE_WORKSPACE_ALIGNMENT;
  void* memory = NULL;
  if (device == FOVEATE_DEVICE_CPU) memory = aligned_alloc(line, (bytes / line + 1) * line);
#ifdef WITH_CUDA
  if (device == FOVEATE_DEVICE_CUDA) check_cuda(cudaMalloc(&memory, bytes + 1));
#endif
  if (memory == NULL) give_up("out of memory");
  return memory;
}

static inline void release(foveate_device_type device, void* memory) {
  if (device == FOVEATE_DEVICE_CPU) free(memory);
#ifdef WITH_CUDA
  if (device == FOVEATE_DEVICE_CUDA) check_cuda(cudaFree(memory));
#endif
}

/* Between the host and the device, either way. It waits for work on the default stream. */
static inline void copy(foveate_device_type device, void* to, const void* from, size_t bytes) {
  if (device == FOVEATE_DEVICE_CPU) memcpy(to, from, bytes);
#ifdef WITH_CUDA
  if (device == FOVEATE_DEVICE_CUDA) check_cuda(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
}

/* Exact for the small whole numbers of the examples. */
static inline uint16_t to_bf16(float number) {
  uint32_t bits;
  memcpy(&bits, &number, sizeof bits);
  return (uint16_t)(bits >> 16);
}

static inline float from_bf16(uint16_t half) {
  const uint32_t bits = (uint32_t)half << 16;
  float number;
  memcpy(&number, &bits, sizeof number);
  return number;
}

#endif
