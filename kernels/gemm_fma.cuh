// The GEMM on the FMA pipe. A thread owns a register tile of up to 8 x 8, for which four 16-byte
// loads from shared memory supply 64 multiply-adds.
#pragma once
#include "plan.cuh"

// A thread reads four consecutive weight rows, so padding is inserted after every fourth row.
template <int COLUMNS>
struct WeightLayout {
  static DEVICE constexpr unsigned get_offset(unsigned row, unsigned column) {
    return row * COLUMNS + (COLUMNS % 4 ? 0 : row / 4 * 4) + column;
  }
};

// A thread's accumulators are VECTOR_COUNT vectors of VECTOR_WIDTH contiguous elements of a row of
// C. Vector v starts at (row + get_vector_row(v), column + get_vector_column(v)).
template <int L, GemmKind GEMM_KIND>
struct ThreadTile : Gemm<L, GEMM_KIND> {
  using Base = Gemm<L, GEMM_KIND>;
  using Base::TILES_N, Base::COLUMNS, Base::TILES_M, Base::GROUPS, Base::REDUCES_SAMPLES,
      Base::ROWS;

  static constexpr int VECTOR_WIDTH = COLUMNS < 4 ? COLUMNS : 4;
  static constexpr int VECTOR_HEIGHT = !REDUCES_SAMPLES ? 1 : ROWS < 4 ? ROWS : 4;
  static constexpr int ACCUMULATOR_COUNT = ROWS * COLUMNS;
  static constexpr int VECTOR_COUNT = ACCUMULATOR_COUNT / VECTOR_WIDTH;

  unsigned thread, row, column, group;
  bool in_bounds;

  DEVICE explicit ThreadTile(int iteration) : thread(read_thread_index()) {
    const unsigned tile_index = iteration * BLOCK_THREADS + thread;
    const unsigned index_in_group = tile_index % (TILES_M * TILES_N);
    in_bounds = Base::ALL_THREADS_ACTIVE || tile_index < Base::TILE_COUNT;
    group = GROUPS == 1 ? 0 : tile_index / (TILES_M * TILES_N);
    if constexpr (TILES_M % 2 == 0 && TILES_N % 2 == 0) {
      // Four lanes cover 2 x 2 thread tiles. Each address is then also read by a lane at distance 1
      // or 2, so shared memory serves a 16-byte load in two wavefronts instead of four.
      row = (index_in_group / 4 / (TILES_N / 2) * 2 + index_in_group / 2 % 2) * VECTOR_HEIGHT;
      column = (index_in_group / 4 % (TILES_N / 2) * 2 + index_in_group % 2) * VECTOR_WIDTH;
    } else {
      row = index_in_group / TILES_N * VECTOR_HEIGHT;
      column = index_in_group % TILES_N * VECTOR_WIDTH;
    }
  }

  static DEVICE constexpr int get_row_offset(int i) {
    return i / VECTOR_HEIGHT * VECTOR_HEIGHT * TILES_M + i % VECTOR_HEIGHT;
  }
  static DEVICE constexpr int get_column_offset(int j) {
    return j / VECTOR_WIDTH * VECTOR_WIDTH * TILES_N + j % VECTOR_WIDTH;
  }
  static DEVICE constexpr int get_vector_row(int vector_index) {
    return get_row_offset(vector_index * VECTOR_WIDTH / COLUMNS);
  }
  static DEVICE constexpr int get_vector_column(int vector_index) {
    return get_column_offset(vector_index * VECTOR_WIDTH % COLUMNS);
  }

  template <class A, class B>
  DEVICE void multiply_accumulate(Real* accumulators, A a, B b) const {
    constexpr int K_WIDTH = REDUCES_SAMPLES ? 1 : Base::K < 4 ? Base::K : 4;
    constexpr int STEP = K_WIDTH * GROUPS, STEPS = Base::K / STEP;
    constexpr int UNROLL = ACCUMULATOR_COUNT * K_WIDTH >= MAX_UNROLLED_FMAS
                               ? 1
                               : MAX_UNROLLED_FMAS / (ACCUMULATOR_COUNT * K_WIDTH);
    const Real* a_pointer = REDUCES_SAMPLES ? a.get_pointer(group, row) : a.get_pointer(row, 0);
    const Real* b_pointer =
        GEMM_KIND == FPROP ? b.get_pointer(column, 0) : b.get_pointer(group, column);
#pragma unroll UNROLL
    for (int step = 0; step < STEPS; ++step) {
      Real a_values[ROWS][K_WIDTH], b_values[COLUMNS][K_WIDTH];
      if constexpr (REDUCES_SAMPLES) {
        load_mn_major<A, VECTOR_HEIGHT, TILES_M>(a_values, a_pointer);
      } else {
        load_k_major<A, 1, TILES_M>(a_values, a_pointer);
      }
      if constexpr (GEMM_KIND == FPROP) {
        load_k_major<B, VECTOR_WIDTH, TILES_N>(b_values, b_pointer);
      } else if constexpr (GEMM_KIND == BGRAD) {
        b_values[0][0] = 1;
      } else {
        load_mn_major<B, VECTOR_WIDTH, TILES_N>(b_values, b_pointer);
      }
#pragma unroll
      for (int k = 0; k < K_WIDTH; ++k) {
#pragma unroll
        for (int n = 0; n < ACCUMULATOR_COUNT; ++n) {
          accumulators[n] += a_values[n / COLUMNS][k] * b_values[n % COLUMNS][k];
        }
      }
      a_pointer += REDUCES_SAMPLES ? A::get_offset(STEP, 0) : STEP;
      b_pointer += GEMM_KIND == FPROP ? STEP : B::get_offset(STEP, 0);
    }
  }

  // Loads from a matrix that is contiguous along k. The thread owns CONTIGUOUS_COUNT of every
  // CONTIGUOUS_COUNT x VECTOR_STRIDE rows.
  template <class Layout, int CONTIGUOUS_COUNT, int VECTOR_STRIDE, int COUNT, int K_WIDTH>
  static DEVICE void load_k_major(Real (&destination)[COUNT][K_WIDTH], const Real* source) {
#pragma unroll
    for (int n = 0; n < COUNT; ++n) {
      const auto vector = load_vector<K_WIDTH>(
          source +
          Layout::get_offset(
              n / CONTIGUOUS_COUNT * CONTIGUOUS_COUNT * VECTOR_STRIDE + n % CONTIGUOUS_COUNT, 0));
#pragma unroll
      for (int k = 0; k < K_WIDTH; ++k) destination[n][k] = vector.data[k];
    }
  }

  // Loads from a matrix that has one row per k.
  template <class Layout, int CONTIGUOUS_COUNT, int VECTOR_STRIDE, int COUNT, int K_WIDTH>
  static DEVICE void load_mn_major(Real (&destination)[COUNT][K_WIDTH], const Real* source) {
#pragma unroll
    for (int k = 0; k < K_WIDTH; ++k) {
#pragma unroll
      for (int n = 0; n < COUNT; n += CONTIGUOUS_COUNT) {
        const auto vector =
            load_vector<CONTIGUOUS_COUNT>(source + Layout::get_offset(k, n * VECTOR_STRIDE));
#pragma unroll
        for (int element = 0; element < CONTIGUOUS_COUNT; ++element) {
          destination[n + element][k] = vector.data[element];
        }
      }
    }
  }
};
