// Hopper's asynchronous warpgroup MMA, and the checks of its fence, commit and wait protocol.
//
// Issuing a wgmma only queues it and fills its accumulator with NaN. A warp executes its whole
// queue at wgmma_wait. Reading shared memory then is equivalent to reading it at any time since the
// issue, because a store to an operand in between is a fault.
#include <algorithm>

#include "runtime.h"

namespace emulator {
namespace {

constexpr int MAX_COLUMNS = 256;

// An operand in shared memory, in 8 x 8 blocks of 128 bytes. The members are in bytes.
struct SharedMatrix {
  static constexpr unsigned long long DESCRIPTOR_MASK = 0x3FFF'3FFF'3FFF;
  size_t start, k_stride, mn_stride;

  explicit SharedMatrix(unsigned long long descriptor)
      : start((descriptor & 0x3FFF) * 16 - SHARED_BASE),
        k_stride((descriptor >> 16 & 0x3FFF) * 16),
        mn_stride((descriptor >> 32 & 0x3FFF) * 16) {}

  size_t get_block_offset(int mn, int k) const {
    return start + mn / 8 * mn_stride + k / 8 * k_stride;
  }

  const unsigned short* get_block(int mn, int k) const {
    return reinterpret_cast<const unsigned short*>(get_shared_memory() + get_block_offset(mn, k));
  }
};

struct Accumulator {
  float* registers;
  int register_count;
  size_t saved_index;  // The index of its initial values in WgmmaState::saved_values.
};

struct Instruction {
  unsigned long long a_descriptor, b_descriptor;
  unsigned a_fragment[4];
  int column_count, accumulator_index;
  bool a_in_shared, transpose_b, accumulate, is_bfloat;
};

// One thread's state. The vectors hold the instructions in flight and their accumulators.
struct WgmmaState {
  std::vector<Instruction> instructions;
  std::vector<Accumulator> accumulators;
  std::vector<float> saved_values;
  bool fenced, has_uncommitted;
  // The number of wgmmas since the kernel's start, and a hash of their fields that must be uniform.
  unsigned long long issue_count, issue_hash;

  void clear_queue() {
    instructions.clear();
    accumulators.clear();
    saved_values.clear();
    fenced = has_uncommitted = false;
  }
};

WgmmaState wgmma_states[MAX_THREADS];
bool block_uses_wgmma;

int get_first_row(int thread_index) { return thread_index % WARPGROUP_SIZE / WARP_SIZE * 16; }

// Calls `visit` with the offset of each block that the warp of `thread_index` reads.
void visit_operand_blocks(const Instruction& instruction, int thread_index, void (*visit)(size_t)) {
  const auto visit_range = [&](unsigned long long descriptor, int first, int count) {
    const SharedMatrix matrix(descriptor);
    for (int mn = first; mn < first + count; mn += 8) {
      for (int k = 0; k < 16; k += 8) visit(matrix.get_block_offset(mn, k));
    }
  };
  if (instruction.a_in_shared) {
    visit_range(instruction.a_descriptor, get_first_row(thread_index), 16);
  }
  visit_range(instruction.b_descriptor, 0, instruction.column_count);
}

bool overlaps(const Accumulator& accumulator, const void* address, size_t size) {
  const char* start = static_cast<const char*>(address);
  const char* registers = reinterpret_cast<const char*>(accumulator.registers);
  return start < registers + sizeof(float) * accumulator.register_count && registers < start + size;
}

// Returns the index of `d` among the accumulators in flight, adding it if necessary.
int acquire_accumulator(WgmmaState& state, float* d, int register_count, bool accumulate) {
  for (const Accumulator& other : state.accumulators) {
    if (other.registers == d && other.register_count == register_count) {
      return &other - state.accumulators.data();
    }
    if (overlaps(other, d, sizeof(float) * register_count)) {
      raise_fault("wgmma accumulators overlap partially with no wgmma_wait between them");
    }
  }
  if (!is_on_stack(d)) raise_fault("a wgmma accumulator is not a local variable");
  state.accumulators.push_back({d, register_count, state.saved_values.size()});
  if (accumulate) state.saved_values.insert(state.saved_values.end(), d, d + register_count);
  std::fill_n(reinterpret_cast<unsigned*>(d), register_count, CANONICAL_NAN);
  return state.accumulators.size() - 1;
}

void issue_instruction(float* d, Instruction instruction) {
  WgmmaState& state = wgmma_states[current_thread];
  if (!state.fenced) {
    raise_fault("wgmma with no wgmma_fence since the last wgmma_wait or the start");
  }
  if ((current_thread | (WARPGROUP_SIZE - 1)) >= launch.thread_count) {
    raise_fault("wgmma in a warpgroup of fewer than 4 warps");
  }
  if ((instruction.a_descriptor | instruction.b_descriptor) & ~SharedMatrix::DESCRIPTOR_MASK) {
    raise_fault("a wgmma descriptor has bits set outside its address and two offsets");
  }
  // check_uniformity verifies that lane 0's operands equal those of the whole warp.
  if (current_thread % WARP_SIZE == 0) {
    visit_operand_blocks(instruction, current_thread, check_async_read);
  }
  instruction.accumulator_index =
      acquire_accumulator(state, d, instruction.column_count / 2, instruction.accumulate);
  state.instructions.push_back(instruction);
  state.has_uncommitted = true;
  ++state.issue_count;
  const unsigned long long variant = instruction.accumulator_index << 13 |
                                     instruction.column_count << 4 | instruction.is_bfloat << 3 |
                                     instruction.a_in_shared << 2 | instruction.transpose_b << 1 |
                                     instruction.accumulate;
  for (const auto field : {variant, instruction.a_descriptor, instruction.b_descriptor}) {
    state.issue_hash = (state.issue_hash ^ state.issue_hash >> 32 ^ field) * 0x9E3779B97F4A7C15;
  }
}

// Records a fault and returns false unless these threads have issued the same wgmmas.
bool check_uniformity(int first_thread, int thread_count) {
  const WgmmaState& first_state = wgmma_states[first_thread];
  for (int index = first_thread + 1; index < first_thread + thread_count; ++index) {
    if (wgmma_states[index].issue_count != first_state.issue_count) {
      record_fault("the threads of a warpgroup issued different numbers of wgmmas", index);
      return false;
    }
    if (wgmma_states[index].issue_hash != first_state.issue_hash) {
      record_fault("the threads of a warpgroup issued wgmmas with different descriptors or shapes",
                   index);
      return false;
    }
  }
  return true;
}

template <bool BFLOAT>
void execute_instruction(int first_thread, size_t index, Column* accumulators) {
  const WgmmaState* lanes = wgmma_states + first_thread;
  const Instruction& instruction = lanes->instructions[index];
  MatrixA a;
  if (instruction.a_in_shared) {
    const SharedMatrix matrix(instruction.a_descriptor);
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16; row += 8) {
        const auto* halves = matrix.get_block(get_first_row(first_thread) + row, k) + k % 8 * 8;
        for (int n = 0; n < 8; ++n) a.set_element<BFLOAT>(row + n, k, halves[n]);
      }
    }
  } else {
    for (int lane = 0; lane < WARP_SIZE; ++lane) {
      a.set_fragment<BFLOAT>(lane, lanes[lane].instructions[index].a_fragment);
    }
  }
  if (!instruction.accumulate) std::fill_n(accumulators, instruction.column_count, Column{});
  const SharedMatrix b(instruction.b_descriptor);
  const int column_stride = instruction.transpose_b ? 1 : 8, k_stride = 8 / column_stride;
  for (int column = 0; column < instruction.column_count; ++column) {
    const auto* halves = b.get_block(column, 0) + column % 8 * column_stride;
    accumulate_column<BFLOAT>(accumulators[column], a, halves, k_stride, b.k_stride / 2);
  }
}

// Executes the warp's instructions on one accumulator, and writes the result to its registers.
void complete_accumulator(int first_thread, int accumulator_index) {
  const WgmmaState* lanes = wgmma_states + first_thread;
  Column accumulators[MAX_COLUMNS];
  bool is_first = true;
  for (size_t index = 0; index < lanes->instructions.size(); ++index) {
    const Instruction& instruction = lanes->instructions[index];
    if (instruction.accumulator_index != accumulator_index) continue;
    for (int lane = 0; is_first && instruction.accumulate && lane < WARP_SIZE; ++lane) {
      const Accumulator& accumulator = lanes[lane].accumulators[accumulator_index];
      for (int n = 0; n < accumulator.register_count; ++n) {
        get_accumulator_element(accumulators, lane, n) =
            lanes[lane].saved_values[accumulator.saved_index + n];
      }
    }
    is_first = false;
    const auto execute =
        instruction.is_bfloat ? execute_instruction<true> : execute_instruction<false>;
    execute(first_thread, index, accumulators);
  }
  for (int lane = 0; lane < WARP_SIZE; ++lane) {
    const Accumulator& accumulator = lanes[lane].accumulators[accumulator_index];
    for (int n = 0; n < accumulator.register_count; ++n) {
      accumulator.registers[n] = get_accumulator_element(accumulators, lane, n);
    }
  }
}

void execute_queue(void* const* operands) {
  const WgmmaState& first_state = get_operands<WgmmaState>(operands, 0);
  const int first_thread = &first_state - wgmma_states;
  if (!check_uniformity(first_thread, WARP_SIZE)) return;
  for (size_t index = 0; index < first_state.accumulators.size(); ++index) {
    complete_accumulator(first_thread, index);
  }
}

}  // namespace

void reset_wgmma_state() {
  if (!block_uses_wgmma) return;
  block_uses_wgmma = false;
  for (WgmmaState& state : wgmma_states) {
    state.clear_queue();
    state.issue_count = state.issue_hash = 0;
  }
}

// Stores to an A fragment are not checked: its stack slot may have been reused since the issue.
void check_accumulator_access(const void* address, size_t size) {
  if (!block_uses_wgmma) return;
  for (const Accumulator& accumulator : wgmma_states[current_thread].accumulators) {
    if (overlaps(accumulator, address, size)) {
      raise_fault("an access to a wgmma accumulator before wgmma_wait");
    }
  }
}

void check_wgmma_at_exit() {
  if (!wgmma_states[current_thread].instructions.empty()) {
    raise_fault("the kernel exits with wgmmas in flight and no wgmma_wait");
  }
}

void check_warpgroups() {
  if (!block_uses_wgmma) return;
  for (unsigned first = 0; first + WARPGROUP_SIZE <= launch.thread_count; first += WARPGROUP_SIZE) {
    check_uniformity(first, WARPGROUP_SIZE);
  }
}

// A wgmma that is in flight at a barrier also reads its operands in the next interval.
void mark_in_flight_reads() {
  for (unsigned first = 0; first < launch.thread_count; first += WARP_SIZE) {
    for (const Instruction& instruction : wgmma_states[first].instructions) {
      visit_operand_blocks(instruction, first, mark_async_read);
    }
  }
}

void wgmma_fence() { wgmma_states[current_thread].fenced = block_uses_wgmma = true; }
void wgmma_commit() { wgmma_states[current_thread].has_uncommitted = false; }

void wgmma_wait() {
  WgmmaState& state = wgmma_states[current_thread];
  if (state.has_uncommitted) raise_fault("wgmma_wait with no wgmma_commit after the last wgmma");
  if (!state.instructions.empty()) run_warp_operation(execute_queue, &state);
  state.clear_queue();
}

void issue_wgmma(float* d, const unsigned* a, unsigned long long b, int column_count,
                 bool transpose_b, bool accumulate, bool is_bfloat) {
  check_access(a, 16, false);
  issue_instruction(
      d,
      {0, b, {a[0], a[1], a[2], a[3]}, column_count, 0, false, transpose_b, accumulate, is_bfloat});
}

void issue_transposed_wgmma(float* d, unsigned long long a, unsigned long long b, int column_count,
                            bool accumulate) {
  issue_instruction(d, {a, b, {}, column_count, 0, true, true, accumulate, false});
}

}  // namespace emulator
