// Runs a kernel on the CPU, one block at a time, with one fiber per thread.
//
// A warp runs until all its lanes wait at a barrier before the next warp starts. The first fault
// aborts the launch with a message.
#include "runtime.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>

namespace emulator {

Launch launch;
int current_thread;
char* stacks;

namespace {

enum FiberState { READY, AT_BARRIER, AT_WARP_OPERATION, DONE };

struct Fiber {
  void* jump_buffer[5];
  bool started;
  FiberState state;
  WarpOperation operation;
};

Fiber fibers[MAX_THREADS];
void* warp_operands[MAX_THREADS];
void* scheduler_jump_buffer[5];
char fault_message[256];

// The built-in setjmp and longjmp switch stacks without the system call that swapcontext makes.
[[gnu::noipa, noreturn]] void switch_context(void** jump_buffer) {
  __builtin_longjmp(jump_buffer, 1);
}

[[gnu::noipa]] void suspend_fiber(FiberState state) {
  fibers[current_thread].state = state;
  if (!__builtin_setjmp(fibers[current_thread].jump_buffer)) switch_context(scheduler_jump_buffer);
}

void run_kernel_loop() {
  for (;;) {
    launch.kernel(launch.arguments);
    check_wgmma_at_exit();
    check_copies_at_exit();
    suspend_fiber(DONE);
  }
}

[[gnu::noipa]] void run_fiber(int thread) {
  current_thread = thread;
  if (__builtin_setjmp(scheduler_jump_buffer)) return;
  if (fibers[current_thread].started) switch_context(fibers[current_thread].jump_buffer);
  fibers[current_thread].started = true;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + current_thread * STACK_BYTES;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_kernel_loop, 0);
  setcontext(&context);
}

void run_warp(int first_thread, bool reverse) {
  Fiber* lanes = fibers + first_thread;
  while (!fault_message[0]) {
    int waiting_count = 0;
    for (int n = 0; n < WARP_SIZE && !fault_message[0]; ++n) {
      const int lane = reverse ? WARP_SIZE - 1 - n : n;
      if (lanes[lane].state == READY) run_fiber(first_thread + lane);
    }
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      waiting_count += lanes[lane].state == AT_WARP_OPERATION;
    }
    if (!waiting_count || fault_message[0]) return;
    const auto is_at_same_operation = [&](Fiber& fiber) {
      return fiber.state == AT_WARP_OPERATION && fiber.operation == lanes->operation;
    };
    if (!std::all_of(lanes, lanes + WARP_SIZE, is_at_same_operation)) {
      return record_fault("divergence: part of a warp is missing at a warp-level operation",
                          current_thread);
    }
    lanes->operation(warp_operands + first_thread);
    for (int lane = 0; lane < WARP_SIZE; ++lane) lanes[lane].state = READY;
  }
}

void run_block(bool reverse) {
  const int warp_count = launch.thread_count / WARP_SIZE;
  reset_shared_memory();
  reset_wgmma_state();
  reset_copy_queues();
  for (unsigned waiting_count = launch.thread_count; waiting_count && !fault_message[0];) {
    start_barrier_interval();
    mark_in_flight_reads();
    for (unsigned thread = 0; thread < launch.thread_count; ++thread) fibers[thread].state = READY;
    for (int n = 0; n < warp_count; ++n) {
      run_warp((reverse ? warp_count - 1 - n : n) * WARP_SIZE, reverse);
    }
    waiting_count = std::count_if(fibers, fibers + launch.thread_count,
                                  [](Fiber& fiber) { return fiber.state != DONE; });
    if (waiting_count && waiting_count < launch.thread_count) {
      record_fault("divergence: part of a block is missing at a barrier", current_thread);
    }
    check_warpgroups();
  }
}

struct Shuffle {
  unsigned long long input;
  int lane_mask;
  unsigned long long output;
};

void shuffle_lanes(void* const* operands) {
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    Shuffle& lane_operands = get_operands<Shuffle>(operands, lane);
    lane_operands.output =
        get_operands<Shuffle>(operands, (lane ^ lane_operands.lane_mask) % WARP_SIZE).input;
  }
}

void reduce_max(void* const* operands) {
  unsigned maximum = 0;
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    maximum = std::max(maximum, get_operands<unsigned>(operands, lane));
  }
  for (int lane = 0; lane < WARP_SIZE; ++lane) get_operands<unsigned>(operands, lane) = maximum;
}

}  // namespace

void record_fault(const char* message, int thread_index) {
  if (fault_message[0]) return;
  snprintf(fault_message, sizeof fault_message, "%s, in thread %d of block (%u, %u, %u)", message,
           thread_index, launch.block_index.x, launch.block_index.y, launch.block_index.z);
}

void raise_fault(const char* message) {
  record_fault(message, current_thread);
  switch_context(scheduler_jump_buffer);
}

void run_warp_operation(WarpOperation operation, void* operands) {
  fibers[current_thread].operation = operation;
  warp_operands[current_thread] = operands;
  suspend_fiber(AT_WARP_OPERATION);
}

Dim3 get_thread_index() { return {unsigned(current_thread), 0}; }
Dim3 get_block_index() { return launch.block_index; }
Dim3 get_block_dim() { return {launch.thread_count, 1, 1}; }
Dim3 get_grid_dim() { return launch.grid_dim; }
void sync_threads() { suspend_fiber(AT_BARRIER); }

unsigned long long shuffle_xor(unsigned long long bits, int lane_mask) {
  Shuffle shuffle = {bits, lane_mask};
  run_warp_operation(shuffle_lanes, &shuffle);
  return shuffle.output;
}

unsigned redux_max(unsigned value) {
  run_warp_operation(reduce_max, &value);
  return value;
}

// Returns the first fault, or an empty string. `regions` holds the start and end of each array.
extern "C" const char* emulate_launch(void (*kernel)(const long long*), const long long* arguments,
                                      const void* regions, int region_count, const Dim3* grid,
                                      unsigned thread_count, unsigned shared_bytes, int reverse) {
  if (!stacks) {
    stacks = static_cast<char*>(mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  }
  if (fault_message[0]) {
    std::fill_n(fibers, MAX_THREADS, Fiber{});  // A fault leaves fibers suspended.
  }
  fault_message[0] = 0;
  const Region* first_region = static_cast<const Region*>(regions);
  launch = {kernel,
            arguments,
            *grid,
            {},
            thread_count,
            shared_bytes,
            {first_region, first_region + region_count}};
  const size_t block_count = size_t(grid->x) * grid->y * grid->z;
  for (size_t n = 0; n < block_count && !fault_message[0]; ++n) {
    const size_t block_index = reverse ? block_count - 1 - n : n;
    launch.block_index = {unsigned(block_index % grid->x),
                          unsigned(block_index / grid->x % grid->y),
                          unsigned(block_index / grid->x / grid->y)};
    run_block(reverse);
  }
  return fault_message;
}

}  // namespace emulator
