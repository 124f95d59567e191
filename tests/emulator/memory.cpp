// Bounds checks and race detection.
//
// Kernels are compiled with -fsanitize=thread but linked to the hooks at the end of this file,
// which intercept every load and store. An access is a fault if it is outside the launch's arrays,
// or if it races in shared memory with another thread's access or with a wgmma.
#include <algorithm>
#include <cstring>

#include "runtime.h"

namespace emulator {
namespace {

constexpr int MULTIPLE_THREADS = -1;

// The last accesses of a 4-byte word of shared memory.
struct Shadow {
  long long write_interval, read_interval;
  long long writer_fence_count;  // The writer's fence_counts entry at the time of the write.
  int writer, reader;
};

alignas(16) char shared_memory_buffer[MAX_SHARED_BYTES];
Shadow shadows[MAX_SHARED_BYTES / 4];
// For each 16 bytes, the last interval in which a wgmma that reads them was in flight.
long long async_read_intervals[MAX_SHARED_BYTES / 16];
// For each 16 bytes, whether they are the target of a cp_async in flight.
bool is_copy_target[MAX_SHARED_BYTES / 16];
// An interval extends from one barrier to the next. `interval` only increases, so `shadows` needs
// no reset.
long long interval, previous_block_interval;
// Each thread's number of fence_proxy_async calls: now, and at the last barrier.
long long fence_counts[MAX_THREADS], barrier_fence_counts[MAX_THREADS];

void check_shared_bounds(size_t offset, size_t size) {
  if (offset > launch.shared_bytes || size > launch.shared_bytes - offset) {
    raise_fault("shared memory is out of bounds");
  }
}

void check_no_copy_in_flight(size_t offset) {
  if (is_copy_target[offset / 16]) {
    raise_fault(
        "a race in shared memory: an access to a cp_async target before cp_async_wait_group");
  }
}

void check_visible_to_wgmma(const Shadow& word) {
  if (word.write_interval <= previous_block_interval) return;
  if (word.write_interval == interval) {
    raise_fault("a race in shared memory: no __syncthreads between a store and wgmma's read");
  }
  if (fence_counts[word.writer] == word.writer_fence_count) {
    raise_fault("a race in shared memory: no fence_proxy_async between a store and wgmma's read");
  }
  if (barrier_fence_counts[word.writer] == word.writer_fence_count) {
    raise_fault(
        "a race in shared memory: no __syncthreads between fence_proxy_async and wgmma's read");
  }
}

}  // namespace

void reset_shared_memory() {
  memset(shared_memory_buffer, 0xFF, launch.shared_bytes);  // NaN in every precision
  std::fill_n(is_copy_target, (launch.shared_bytes + 15) / 16, false);
  previous_block_interval = interval;
}

void start_barrier_interval() {
  ++interval;
  std::copy_n(fence_counts, launch.thread_count, barrier_fence_counts);
}

void check_shared_access(size_t offset, size_t size, bool is_write) {
  check_shared_bounds(offset, size);
  for (size_t index = offset / 4; index < (offset + size + 3) / 4; ++index) {
    check_no_copy_in_flight(4 * index);
    Shadow& word = shadows[index];
    const bool has_other_writer = word.write_interval == interval && word.writer != current_thread;
    const bool has_other_reader = word.read_interval == interval && word.reader != current_thread;
    if (has_other_writer || (is_write && has_other_reader)) raise_fault("a race in shared memory");
    if (is_write) {
      if (async_read_intervals[index / 4] == interval) {
        raise_fault(
            "a race in shared memory: a store to a wgmma operand before the __syncthreads that "
            "follows wgmma_wait");
      }
      word.write_interval = interval;
      word.writer = current_thread;
      word.writer_fence_count = fence_counts[current_thread];
    } else {
      word.reader = has_other_reader ? MULTIPLE_THREADS : current_thread;
      word.read_interval = interval;
    }
  }
}

void acquire_copy_target(size_t offset) {
  check_shared_access(offset, 16, true);
  is_copy_target[offset / 16] = true;
}

void release_copy_target(size_t offset) {
  is_copy_target[offset / 16] = false;
  check_shared_access(offset, 16, true);
}

void check_async_read(size_t offset) {
  if (offset > launch.shared_bytes || offset + 128 > launch.shared_bytes) {
    raise_fault("shared memory is out of bounds for a wgmma operand");
  }
  for (size_t row = offset / 16; row < offset / 16 + 8; ++row) {
    if (async_read_intervals[row] == interval) continue;  // Checked, and not writable since.
    check_no_copy_in_flight(16 * row);
    for (int word = 0; word < 4; ++word) check_visible_to_wgmma(shadows[4 * row + word]);
  }
  mark_async_read(offset);
}

void mark_async_read(size_t offset) {
  std::fill_n(async_read_intervals + offset / 16, 8, interval);
}

void check_access(const void* address, size_t size, bool is_write) {
  if (is_on_stack(address)) return check_accumulator_access(address, size);
  const size_t offset = static_cast<const char*>(address) - shared_memory_buffer;
  if (offset < MAX_SHARED_BYTES) return check_shared_access(offset, size, is_write);
  check_global_bounds(address, size);
}

void check_global_bounds(const void* address, size_t size) {
  const char* start = static_cast<const char*>(address);
  for (const Region& region : launch.regions) {
    if (region.start <= start && start + size <= region.end) return;
  }
  raise_fault("global memory is out of bounds");
}

char* get_shared_memory() { return shared_memory_buffer; }
void fence_proxy_async() { ++fence_counts[current_thread]; }
void check_prefetch(const void* address) { check_access(address, 1, false); }

unsigned get_shared_address(const void* pointer) {
  return SHARED_BASE + (static_cast<const char*>(pointer) - shared_memory_buffer);
}

void check_alignment(const void* address, unsigned long alignment) {
  if (reinterpret_cast<size_t>(address) % alignment) raise_fault("a vector is misaligned");
}

void atomic_max(unsigned* global_address, unsigned value) {
  check_alignment(global_address, sizeof value);
  check_global_bounds(global_address, sizeof value);
  *global_address = std::max(*global_address, value);
}

#define DEFINE_HOOKS(size)                                                                 \
  extern "C" void __tsan_read##size(void* address) { check_access(address, size, false); } \
  extern "C" void __tsan_write##size(void* address) { check_access(address, size, true); }

DEFINE_HOOKS(1)
DEFINE_HOOKS(2)
DEFINE_HOOKS(4)
DEFINE_HOOKS(8)
DEFINE_HOOKS(16)
extern "C" void __tsan_read_range(void* start, size_t size) { check_access(start, size, false); }
extern "C" void __tsan_write_range(void* start, size_t size) { check_access(start, size, true); }
extern "C" void __tsan_init() {}

}  // namespace emulator
