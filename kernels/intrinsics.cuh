// Wrappers for the CUDA intrinsics and PTX instructions that the kernels use. The test emulator
// reimplements each name in this file, and compiles the kernels unmodified.
#pragma once
#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void

DEVICE char* get_shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

// Volatile reads of threadIdx.x and blockIdx. If the compiler knew them to be invariant, it would
// hoist every layer's address arithmetic out of the tile loop and keep the results in registers.
template <unsigned LIMIT>
DEVICE unsigned read_bounded_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < LIMIT);
  return index;
}

DEVICE uint3 read_block_index() {
  uint3 block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block.x));
  asm volatile("mov.u32 %0, %%ctaid.y;" : "=r"(block.y));
  asm volatile("mov.u32 %0, %%ctaid.z;" : "=r"(block.z));
  return block;
}

// `address` must be a multiple of alignof(T).
template <class T>
DEVICE T& get_vector_ref(const void* address) {
  return *static_cast<T*>(const_cast<void*>(address));
}

DEVICE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// Starts an asynchronous copy of 16 bytes, or a zero fill if !is_valid. Both addresses must be
// multiples of 16. If !is_valid, `global_source` is not read and may be out of bounds. The copy is
// synchronous below sm_80.
DEVICE void cp_async(void* shared_target, const void* global_source, bool is_valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(unsigned(__cvta_generic_to_shared(shared_target))),
                 "l"(__cvta_generic_to_global(global_source)), "r"(is_valid ? 16 : 0)
               : "memory");
#else
  uint4 bytes = {};
  if (is_valid) bytes = get_vector_ref<uint4>(global_source);
  get_vector_ref<uint4>(shared_target) = bytes;
#endif
}

// Commits this thread's uncommitted copies as one group, which may be empty.
DEVICE void cp_async_commit_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the last PENDING of this thread's groups are in flight. Other threads need a
// barrier as well before they read the data.
template <int PENDING>
DEVICE void cp_async_wait_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

DEVICE void atomic_max(unsigned* global_address, unsigned value) {
  atomicMax(global_address, value);
}

#if __CUDA_ARCH__ >= 800
// c (8 x 8) += a (8 x 4) b (4 x 8), by a whole warp. Lane 4 g + t holds the elements (g, t) of a,
// (t, g) of b, and (g, 2 t) and (g, 2 t + 1) of c.
DEVICE void mma_m8n8k4(double* c, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(c[0]), "+d"(c[1])
               : "d"(a), "d"(b));
}
#endif

template <class T>
DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

DEVICE float compute_exp(float y) { return __expf(y); }

DEVICE float compute_reciprocal(float y) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

#endif
