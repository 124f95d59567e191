// One pipeline stage of a GEMM, with A and B in shared memory and the accumulators in registers.
//
// A warp owns WARP_ROWS x WARP_COLUMNS of the tile, in the accumulator layout of mma_m16n8k16. The
// instruction is wgmma or mma.sync on tensor cores, mma_m8n8k4 in float64, and otherwise FMA.
#pragma once
#include "layerwise_matrix.cuh"

constexpr int WARPS_N = !WGMMA && TILE_COLUMNS >= 64 ? 2 : 1;
constexpr int WARP_ROWS = TILE_ROWS * WARPS_N / WARP_COUNT;
constexpr int WARP_COLUMNS = TILE_COLUMNS / WARPS_N;
constexpr int ROW_STEPS = WARP_ROWS / 16, COLUMN_BLOCKS = WARP_COLUMNS / 8;

DEVICE unsigned get_warp_row() { return threadIdx.x / WARP_SIZE / WARPS_N * WARP_ROWS; }
DEVICE unsigned get_warp_column() { return threadIdx.x / WARP_SIZE % WARPS_N * WARP_COLUMNS; }

// Each group of 16 rows has an extra column block for A's row sums, which are the bias gradient.
struct Accumulators {
  Real data[ROW_STEPS][4 * COLUMN_BLOCKS + 4];
};

// WIDTH x STAGE_K elements of a packed matrix in shared memory, as (PART_COUNT, rows, columns)
// blocks. A transposed operand has one row per k.
template <bool TRANSPOSED_, int WIDTH, int STAGE_K_, int PART_COUNT_>
struct Operand {
  static constexpr bool TRANSPOSED = TRANSPOSED_;
  static constexpr int STAGE_K = STAGE_K_, PART_COUNT = PART_COUNT_;
  static constexpr int BLOCKS_PER_ROW = (TRANSPOSED ? WIDTH : STAGE_K) / 8;
  static constexpr int K_STRIDE = PART_BYTES * (TRANSPOSED ? BLOCKS_PER_ROW : 1);
  static constexpr int MN_STRIDE = PART_BYTES * (TRANSPOSED ? 1 : BLOCKS_PER_ROW);
  static constexpr int PART_STRIDE = WIDTH * STAGE_K / 64 * PART_BYTES;
  static constexpr int BYTES = PART_COUNT * PART_STRIDE;

  int offset;

  DEVICE int get_offset(int part, int mn_block, int k_block) const {
    return offset + part * PART_STRIDE + mn_block * MN_STRIDE + k_block * K_STRIDE;
  }

  DEVICE Real get_element(int mn_block, int mn, int k_block, int k) const {
    return get_shared_pointer<Real>(
        get_offset(0, mn_block, k_block))[TRANSPOSED ? 8 * k + mn : 8 * mn + k];
  }
};

#if TENSOR_CORES

// The partial products by decreasing magnitude: (0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0).
// Tensor cores truncate each addition, so the smallest terms are accumulated first.
DEVICE constexpr int get_a_part(int term) { return term == 5 ? 2 : term == 2 || term == 3; }
DEVICE constexpr int get_b_part(int term) { return term == 4 ? 2 : term == 1 || term == 3; }

template <class A>
struct Fragments {
  static constexpr int STEPS = A::STAGE_K / 16;

  unsigned data[A::PART_COUNT][STEPS][ROW_STEPS][4];

  // Calls visit(part, step, row_step) for each fragment, least significant part first.
  template <class Visitor>
  static DEVICE void for_each_fragment(Visitor visit) {
#pragma unroll
    for (int index = A::PART_COUNT * STEPS * ROW_STEPS - 1; index >= 0; --index) {
      visit(index / (STEPS * ROW_STEPS), index / ROW_STEPS % STEPS, index % ROW_STEPS);
    }
  }

  DEVICE explicit Fragments(A a) {
    const unsigned lane = threadIdx.x % WARP_SIZE;
    const unsigned lane_address = get_shared_address(get_shared_pointer<char>(0)) + lane % 8 * 16 +
                                  a.get_offset(0, get_warp_row() / 8 + lane / 8 % 2, lane / 16);
    for_each_fragment([&](int part, int step, int row_step) {
      const unsigned address = lane_address + A{}.get_offset(part, 2 * row_step, 2 * step);
      ldmatrix_x4<A::TRANSPOSED>(data[part][step][row_step], address);
    });
  }

  DEVICE void add_row_sums(Accumulators& accumulators) const {
    constexpr unsigned ONES = MIXED ? 0x3C003C00 : 0x3F803F80;
    const unsigned ones[] = {ONES, ONES};
    for_each_fragment([&](int part, int step, int row_step) {
      mma_m16n8k16<!MIXED>(accumulators.data[row_step] + 4 * COLUMN_BLOCKS,
                           data[part][step][row_step], ones);
    });
  }
};

#endif

// multiply_stage adds `a` `b` to `accumulators`. It may skip the columns from `column_count` on.
// All threads of the block must call.
#if WGMMA

DEVICE void sync_stage() {
  fence_proxy_async();
  __syncthreads();
}

template <int TERMS, class A, class B>
DEVICE void multiply_stage(Accumulators& accumulators, A a, B b, int column_count,
                           bool needs_row_sums) {
  constexpr int N = constexpr_min(TILE_COLUMNS, 128), STEPS = A::STAGE_K / 16;
  const Fragments<A> fragments(a);
  if (needs_row_sums) fragments.add_row_sums(accumulators);
  const unsigned descriptor_base =
      (get_shared_address(get_shared_pointer<char>(0)) + b.offset) / 16;
  const auto fence_accumulators = [&] {
#pragma unroll
    for (int index = 0; index < 4 * COLUMN_BLOCKS; ++index) {
      fence_register(accumulators.data[0][index]);
    }
  };
  fence_accumulators();
  wgmma_fence();
#pragma unroll
  for (int begin = 0; begin < TILE_COLUMNS; begin += N) {
    if (begin > 0 && begin >= column_count) break;
#pragma unroll
    for (int index = TERMS * STEPS - 1; index >= 0; --index) {
      const int term = index / STEPS, step = index % STEPS;
      const unsigned descriptor_offset =
          B{}.get_offset(get_b_part(term), begin / 8, 2 * step) / 16 + (B::K_STRIDE / 16 << 16);
      wgmma_m64k16<N, B::TRANSPOSED, true, !MIXED>(
          accumulators.data[0] + begin / 2, fragments.data[get_a_part(term)][step][0],
          pack_uint64(descriptor_base + descriptor_offset, B::MN_STRIDE / 16));
    }
  }
  wgmma_commit();
  wgmma_wait();
  fence_accumulators();
}

#elif TENSOR_CORES

DEVICE void sync_stage() { __syncthreads(); }

template <int TERMS, class A, class B>
DEVICE void multiply_stage(Accumulators& accumulators, A a, B b, int column_count,
                           bool needs_row_sums) {
  constexpr int STEPS = A::STAGE_K / 16;
  if (int(get_warp_column()) >= column_count) return;
  const Fragments<A> fragments(a);
  if (needs_row_sums) fragments.add_row_sums(accumulators);
  const unsigned lane = threadIdx.x % WARP_SIZE;
  const unsigned lane_address = get_shared_address(get_shared_pointer<char>(0)) + lane % 8 * 16 +
                                b.get_offset(0, get_warp_column() / 8 + lane / 16, lane / 8 % 2);
#pragma unroll
  for (int index = TERMS * STEPS - 1; index >= 0; --index) {
    const int term = index / STEPS, step = index % STEPS;
#pragma unroll
    for (int block = 0; block < COLUMN_BLOCKS; block += 2) {
      unsigned words[4];
      ldmatrix_x4<B::TRANSPOSED>(words,
                                 lane_address + B{}.get_offset(get_b_part(term), block, 2 * step));
#pragma unroll
      for (int k = 0; k < 2 * ROW_STEPS; ++k) {
        mma_m16n8k16<!MIXED>(accumulators.data[k / 2] + 4 * (block + k % 2),
                             fragments.data[get_a_part(term)][step][k / 2], words + k % 2 * 2);
      }
    }
  }
}

#else

DEVICE void sync_stage() { __syncthreads(); }

template <int TERMS, class A, class B>
DEVICE void multiply_stage(Accumulators& accumulators, A a, B b, int column_count,
                           bool needs_row_sums) {
  if (int(get_warp_column()) >= column_count) return;
  const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll 1
  for (int k_block = 0; k_block < A::STAGE_K / 8; ++k_block) {
#pragma unroll
    for (int k = 0; k < 8; k += FLOAT64_MMA ? 4 : 1) {
      Real a_values[2 * ROW_STEPS];
#pragma unroll
      for (int row = 0; row < 2 * ROW_STEPS; ++row) {
        a_values[row] = a.get_element(get_warp_row() / 8 + row, g, k_block, k + FLOAT64_MMA * t);
      }
#pragma unroll
      for (int block = 0; block <= COLUMN_BLOCKS; ++block) {
        if (block == COLUMN_BLOCKS && !needs_row_sums) break;
        const auto get_b_value = [&](int column, int index) -> Real {
          if (block == COLUMN_BLOCKS) return 1;
          return b.get_element(get_warp_column() / 8 + block, column, k_block, index);
        };
#pragma unroll
        for (int row = 0; row < 2 * ROW_STEPS; ++row) {
          Real* pair = accumulators.data[row / 2] + 4 * block + row % 2 * 2;
#if FLOAT64_MMA
          mma_m8n8k4(pair, a_values[row], get_b_value(g, k + t));
#else
          pair[0] = fma(a_values[row], get_b_value(2 * t, k), pair[0]);
          pair[1] = fma(a_values[row], get_b_value(2 * t + 1, k), pair[1]);
#endif
        }
      }
    }
  }
}

#endif
