// Block-level helpers shared by the FMA and tensor-core kernels. A block has BLOCK_THREADS threads.
#pragma once
#include "common.cuh"

constexpr int WARP_COUNT = BLOCK_THREADS / WARP_SIZE;

DEVICE unsigned read_thread_index() { return read_bounded_thread_index<BLOCK_THREADS>(); }

// With GLOBAL_BLOCK_MEMORY, a block's working memory is too large for shared memory, which then
// holds only its address in global memory.
#ifdef GLOBAL_BLOCK_MEMORY
DEVICE char* get_block_memory() { return get_vector_ref<char*>(get_shared_memory()); }

DEVICE void set_block_memory(char* address) {
  if (read_thread_index() == 0) get_vector_ref<char*>(get_shared_memory()) = address;
  __syncthreads();
}
#else
DEVICE char* get_block_memory() { return get_shared_memory(); }
DEVICE void set_block_memory(char*) {}
#endif

template <class T>
DEVICE T* get_shared_pointer(int offset) {
  return reinterpret_cast<T*>(get_block_memory() + offset);
}

// Reduces the threads' `metric_sums` into `partial`, adding to it if `accumulate`. `scratch` holds
// METRIC_COUNT doubles per warp.
template <class Partial>
DEVICE void flush_metric_sums(const Real (&metric_sums)[METRIC_COUNT], double* scratch,
                              Partial* partial, bool accumulate) {
  const unsigned thread = read_thread_index();
#pragma unroll
  for (int metric = 0; metric < METRIC_COUNT; ++metric) {
    const double sum = warp_reduce_sum<WARP_SIZE>(double(metric_sums[metric]));
    if (thread % WARP_SIZE == 0) scratch[thread / WARP_SIZE * METRIC_COUNT + metric] = sum;
  }
  __syncthreads();
  if (thread < METRIC_COUNT) {
    double sum = accumulate ? partial[thread] : 0;
    for (int warp = 0; warp < WARP_COUNT; ++warp) sum += scratch[warp * METRIC_COUNT + thread];
    partial[thread] = sum;
  }
  __syncthreads();
}
