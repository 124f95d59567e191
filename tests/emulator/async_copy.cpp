// Asynchronous copies from global to shared memory, and their commit and wait protocol.
//
// Issuing a copy only queues it and fills its target with NaN. The wait that retires its group
// copies the bytes. Both count as a store by the issuing thread, for race detection.
#include <cstring>

#include "runtime.h"

namespace emulator {
namespace {

constexpr size_t COPY_BYTES = 16;

struct AsyncCopy {
  size_t target_offset;
  const void* source;  // Null for a zero fill.
  long long group_index;
};

// One thread's copies in flight, in the order of issue.
struct CopyQueue {
  std::vector<AsyncCopy> copies;
  long long committed_group_count;
};

CopyQueue copy_queues[MAX_THREADS];

}  // namespace

void reset_copy_queues() {
  for (unsigned index = 0; index < launch.thread_count; ++index) copy_queues[index].copies.clear();
}

void check_copies_at_exit() {
  if (!copy_queues[current_thread].copies.empty()) {
    raise_fault("the kernel exits with a cp_async in flight and no cp_async_wait_group");
  }
}

void cp_async(void* shared_target, const void* global_source, bool is_valid) {
  check_alignment(shared_target, COPY_BYTES);
  check_alignment(global_source, COPY_BYTES);  // PTX makes no exception for a src-size of 0.
  if (is_valid) check_global_bounds(global_source, COPY_BYTES);
  const size_t offset = static_cast<char*>(shared_target) - get_shared_memory();
  acquire_copy_target(offset);
  memset(shared_target, 0xFF, COPY_BYTES);
  CopyQueue& queue = copy_queues[current_thread];
  queue.copies.push_back({offset, is_valid ? global_source : nullptr, queue.committed_group_count});
}

void cp_async_commit_group() { ++copy_queues[current_thread].committed_group_count; }

void cp_async_wait_group(int pending_group_count) {
  CopyQueue& queue = copy_queues[current_thread];
  const long long retired_group_count = queue.committed_group_count - pending_group_count;
  auto copy = queue.copies.begin();
  for (; copy != queue.copies.end() && copy->group_index < retired_group_count; ++copy) {
    release_copy_target(copy->target_offset);
    if (copy->source) {
      memcpy(get_shared_memory() + copy->target_offset, copy->source, COPY_BYTES);
    } else {
      memset(get_shared_memory() + copy->target_offset, 0, COPY_BYTES);
    }
  }
  queue.copies.erase(queue.copies.begin(), copy);
}

}  // namespace emulator
