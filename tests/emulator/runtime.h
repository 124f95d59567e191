// The interfaces between the runtime's source files. Kernels see only shim.h.
#pragma once
#include <cstddef>
#include <vector>

#define EMULATOR_RUNTIME
#include "shim.h"

#pragma GCC visibility push(hidden)
namespace emulator {

constexpr int WARP_SIZE = 32, WARPGROUP_SIZE = 4 * WARP_SIZE, MAX_THREADS = 1024;
constexpr size_t STACK_BYTES = 1 << 17, MAX_SHARED_BYTES = 1 << 18;
// The address of a block's first byte of shared memory. It is nonzero, as on Hopper.
constexpr unsigned SHARED_BASE = 1024;

// runtime.cpp: the scheduler.

struct Region {
  const char *start, *end;
};

struct Launch {
  void (*kernel)(const long long*);
  const long long* arguments;
  Dim3 grid_dim, block_index;
  unsigned thread_count;
  size_t shared_bytes;
  std::vector<Region> regions;
};

extern Launch launch;
extern int current_thread;
extern char* stacks;

inline bool is_on_stack(const void* address) {
  const char* stack = stacks + current_thread * STACK_BYTES;
  return size_t(static_cast<const char*>(address) - stack) < STACK_BYTES;
}

// Records the launch's first fault. Only a fiber may call raise_fault, which also stops it.
void record_fault(const char* message, int thread_index);
[[noreturn]] void raise_fault(const char* message);

// Suspends the fiber until all lanes of its warp have called with the same `operation`, which then
// runs once, outside any fiber, on the 32 lanes' `operands`.
using WarpOperation = void (*)(void* const* operands);
void run_warp_operation(WarpOperation operation, void* operands);

template <class T>
T& get_operands(void* const* operands, int lane) {
  return *static_cast<T*>(operands[lane]);
}

// memory.cpp: bounds checks and race detection.

void reset_shared_memory();
void start_barrier_interval();
void check_access(const void* address, size_t size, bool is_write);
void check_shared_access(size_t offset, size_t size, bool is_write);
// Raises a fault unless the `size` bytes at `address` are within one of the launch's arrays.
void check_global_bounds(const void* address, size_t size);
// Each counts as a write of the 16 bytes at `offset`. Any access between the two calls is a fault.
void acquire_copy_target(size_t offset);
void release_copy_target(size_t offset);
// `offset` is that of a 128-byte block of a wgmma operand.
void check_async_read(size_t offset);
void mark_async_read(size_t offset);

// async_copy.cpp: the checks that the scheduler calls.

void reset_copy_queues();
void check_copies_at_exit();

// float16.cpp: conversions.

constexpr unsigned CANONICAL_NAN = 0x7FFFFFFF;
extern float half_to_float[1 << 16];

// tensor_cores.cpp: the arithmetic of one warp's 16 rows.

// The 16 rows of one column of A or of the accumulator.
struct alignas(32) Column {
  float rows[16];
};

// BFLOAT selects the format of a 16-bit element: bfloat16 if true, and otherwise float16.

// A 16 x 16 matrix A. Bit k of a mask is set if column k has such an element.
struct MatrixA {
  Column columns[16];
  unsigned nonzero_mask = 0, nonfinite_mask = 0;

  template <bool BFLOAT>
  void set_element(int row, int k, unsigned short half);
  template <bool BFLOAT>
  void set_fragment(int lane, const unsigned* fragment);
};

// Adds `a` `b` to `accumulators`. Element k of column `b` is b[k / 8 * block_stride + k % 8 *
// stride].
template <bool BFLOAT>
void accumulate_column(Column& accumulators, const MatrixA& a, const unsigned short* b,
                       size_t stride, size_t block_stride);

// Returns the accumulator element that `lane` holds in its register `index`.
inline float& get_accumulator_element(Column* columns, int lane, int index) {
  return columns[index / 4 * 8 + lane % 4 * 2 + index % 2].rows[lane / 4 + index / 2 % 2 * 8];
}

// wgmma.cpp: the checks that the scheduler and the memory hooks call.

void reset_wgmma_state();
void check_accumulator_access(const void* address, size_t size);
void check_wgmma_at_exit();
void check_warpgroups();
void mark_in_flight_reads();

}  // namespace emulator
#pragma GCC visibility pop
