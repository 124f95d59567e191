// The two GEMMs of the tensor-core kernels, on wgmma (sm_90a) or mma.sync (sm_80 and later).
//
//   multiply_fragment       C (TILE_SAMPLES x N) = or += A (registers) B (K x N, shared memory)
//   multiply_over_samples   C (64 x N) = A^T B per warpgroup; K = TILE_SAMPLES, in shared memory
//
// Split operands need three products: low x high, high x low, high x high. Tensor cores truncate
// each addition, so the small products are accumulated first, while the sum is still small.
#pragma once
#include "tensor_fragment.cuh"

constexpr int TERMS = 2 * PARTS - 1;

DEVICE constexpr int get_a_part(int term) { return term == TERMS - 3; }
DEVICE constexpr int get_b_part(int term) { return term == TERMS - 2; }

// A matrix of 8 x 8 blocks of 128 bytes in shared memory. Strides are in bytes, between blocks.
struct Operand {
  int offset, k_stride, mn_stride, part_stride;

  // One `step` is 16 elements along K.
  DEVICE int get_offset(int part, int step, int mn_block) const {
    return offset + part * part_stride + 2 * step * k_stride + mn_block * mn_stride;
  }
};

// Returns the number of column blocks in the GEMM that starts at `first_block` of `block_count`.
DEVICE constexpr int get_gemm_blocks(int first_block, int block_count) {
  return block_count - first_block <= 9 ? block_count - first_block : 8;
}

// Calls function(Constant<first_block>{}) for each GEMM into which COUNT column blocks are split.
template <int COUNT, class Function>
DEVICE void for_each_gemm(Function function) {
  static_for<0, (COUNT > 1 ? COUNT - 1 : 1), 8>(function);
}

#if WGMMA

// Makes the block's stores to shared memory visible to its GEMMs.
DEVICE void sync_operands() {
  fence_proxy_async();
  __syncthreads();
}

DEVICE Key get_descriptor(Operand operand, int part, int step, int mn_block, unsigned base = 0) {
  const unsigned descriptor_base =
      make_opaque((get_shared_address(get_shared_pointer<char>(0)) + base) / 16);
  const unsigned descriptor_offset =
      operand.get_offset(part, step, mn_block) / 16 + (operand.k_stride / 16 << 16);
  return pack_uint64(descriptor_base + descriptor_offset, operand.mn_stride / 16);
}

template <int COUNT>
DEVICE void wait_for_accumulators(float* accumulators) {
  wgmma_commit();
  wgmma_wait();
  fence_registers<COUNT>(accumulators);
}

template <int N_BLOCKS, bool TRANSPOSE_B, bool ACCUMULATE, int K_BLOCKS>
DEVICE void multiply_fragment(float* accumulators, Fragment<K_BLOCKS>& a, Operand b) {
  constexpr int STEPS = (K_BLOCKS + 1) / 2;
  fence_fragment(a);
  fence_registers<ACCUMULATE * 4 * N_BLOCKS>(accumulators);
  wgmma_fence();
  for_each_gemm<N_BLOCKS>([&](auto first_block) {
    constexpr int FIRST_BLOCK = decltype(first_block)::VALUE;
    constexpr int N = 8 * get_gemm_blocks(FIRST_BLOCK, N_BLOCKS);
    const auto issue_wgmma = [&](auto accumulate, int term, int step) {
      wgmma_m64k16<N, TRANSPOSE_B, decltype(accumulate)::VALUE>(
          accumulators + 4 * FIRST_BLOCK, a.part_words[get_a_part(term)] + 4 * step,
          get_descriptor(b, get_b_part(term), step, FIRST_BLOCK));
    };
    issue_wgmma(Constant<ACCUMULATE>{}, 0, 0);
#pragma unroll
    for (int index = 1; index < TERMS * STEPS; ++index) {
      issue_wgmma(Constant<true>{}, index / STEPS, index % STEPS);
    }
  });
  wait_for_accumulators<4 * N_BLOCKS>(accumulators);
}

// `a` starts at warpgroup 0's first column and has `column_count` columns from there. The
// accumulators of any further columns are undefined.
template <int N_BLOCKS>
DEVICE void multiply_over_samples(float* accumulators, Operand a, Operand b, int column_count) {
  // The reduction proves to the compiler that the value is warp-uniform, as a descriptor requires.
  const int warpgroup = BLOCK_THREADS == 128 ? 0 : redux_max(get_thread_index() / 128);
  if (column_count < TILE_SAMPLES && 64 * warpgroup >= column_count) return;
  wgmma_fence();
  const auto issue_wgmma = [&](auto accumulate, int term, int step) {
    wgmma_m64k16_transposed<8 * N_BLOCKS, decltype(accumulate)::VALUE>(
        accumulators, get_descriptor(a, get_a_part(term), step, 0, 8 * warpgroup * a.mn_stride),
        get_descriptor(b, get_b_part(term), step, 0));
  };
  issue_wgmma(Constant<false>{}, 0, 0);
#pragma unroll
  for (int index = 1; index < TERMS * WARP_COUNT; ++index) {
    issue_wgmma(Constant<true>{}, index / WARP_COUNT, index % WARP_COUNT);
  }
  wait_for_accumulators<4 * N_BLOCKS>(accumulators);
}

#else

DEVICE void sync_operands() { __syncthreads(); }

// Accumulates the product of one warp's 16 x 16 operand `a` and 16 rows of one part of `b`.
template <int N_BLOCKS, bool TRANSPOSE_B>
DEVICE void multiply_step(float* accumulators, const unsigned* a, Operand b, int part, int step) {
  const unsigned lane = get_thread_index() % WARP_SIZE;
#pragma unroll
  for (int block = 0; block < N_BLOCKS; block += 2) {
    const bool has_next = block + 1 < N_BLOCKS;
    unsigned words[4];
    const unsigned lane_offset =
        lane / 8 % 2 * b.k_stride + has_next * (lane / 16) * b.mn_stride + lane % 8 * 16;
    ldmatrix_x4<TRANSPOSE_B>(words,
                             get_lane_address(lane_offset) + b.get_offset(part, step, block));
    mma_m16n8k16(accumulators + 4 * block, a, words);
    if (has_next) mma_m16n8k16(accumulators + 4 * block + 4, a, words + 2);
  }
}

template <int COUNT>
DEVICE void clear_accumulators(float* accumulators) {
#pragma unroll
  for (int index = 0; index < COUNT; ++index) accumulators[index] = 0;
}

template <int N_BLOCKS, bool TRANSPOSE_B, bool ACCUMULATE, int K_BLOCKS>
DEVICE void multiply_fragment(float* accumulators, Fragment<K_BLOCKS>& a, Operand b) {
  constexpr int STEPS = (K_BLOCKS + 1) / 2;
  if constexpr (!ACCUMULATE) clear_accumulators<4 * N_BLOCKS>(accumulators);
#pragma unroll
  for (int index = 0; index < TERMS * STEPS; ++index) {
    const int term = index / STEPS, step = index % STEPS;
    const unsigned* words = a.part_words[get_a_part(term)] + 4 * step;
    multiply_step<N_BLOCKS, TRANSPOSE_B>(accumulators, words, b, get_b_part(term), step);
  }
}

template <int N_BLOCKS>
DEVICE void multiply_over_samples(float* accumulators, Operand a, Operand b, int column_count) {
  const int lane = get_thread_index() % WARP_SIZE, warp = get_thread_index() / WARP_SIZE;
  clear_accumulators<4 * N_BLOCKS>(accumulators);
  if (column_count < TILE_SAMPLES && 16 * warp >= column_count) return;
  const unsigned lane_offset =
      lane / 16 * a.k_stride + (2 * warp + lane / 8 % 2) * a.mn_stride + lane % 8 * 16;
#pragma unroll
  for (int term = 0; term < TERMS; ++term) {
#pragma unroll 2  // Further unrolling hoists more loads and causes register spills.
    for (int step = 0; step < WARP_COUNT; ++step) {
      unsigned words[4];
      ldmatrix_x4<true>(words,
                        get_lane_address(lane_offset) + a.get_offset(get_a_part(term), step, 0));
      multiply_step<N_BLOCKS, true>(accumulators, words, b, get_b_part(term), step);
    }
  }
}

#endif
