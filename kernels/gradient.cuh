// Accumulates G[l] = sum over samples of delta[l] x[l-1]^T and the bias gradients across sample
// tiles, and flushes them to the block's float64 partial sums, in the order of `params`.
#pragma once
#include "forward.cuh"

// Reduces the (GROUPS, BAND_ROWS, FAN_IN) scratch array, whose row pitch is PITCH, over its groups
// into `element_count` elements of `partial`. A thread loads BATCH_SIZE elements of `partial`
// together to overlap their latencies.
template <int GROUPS, unsigned BAND_ROWS, unsigned PITCH, unsigned FAN_IN>
DEVICE void reduce_groups(double* partial, unsigned element_count, bool accumulate) {
  constexpr int BATCH_SIZE =
      constexpr_min((BAND_ROWS * FAN_IN + BLOCK_THREADS - 1) / BLOCK_THREADS, 8u);
#pragma unroll 1
  for (unsigned begin = read_thread_index(); begin < element_count;
       begin += BATCH_SIZE * BLOCK_THREADS) {
    double accumulators[BATCH_SIZE], *thread_partial = partial + begin;
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; ++k) {
      accumulators[k] = accumulate && begin + k * BLOCK_THREADS < element_count
                            ? thread_partial[k * BLOCK_THREADS]
                            : 0;
    }
#pragma unroll 1
    for (int group = 0; group < GROUPS; ++group) {
      const Real* scratch = get_shared_pointer<Real>(SCRATCH_OFFSET) + group * BAND_ROWS * PITCH;
#pragma unroll
      for (int k = 0; k < BATCH_SIZE; ++k) {
        const unsigned n = begin + k * BLOCK_THREADS;
        if (n < element_count) accumulators[k] += scratch[n + n / FAN_IN * (PITCH - FAN_IN)];
      }
    }
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; ++k) {
      if (begin + k * BLOCK_THREADS < element_count)
        thread_partial[k * BLOCK_THREADS] = accumulators[k];
    }
  }
}

// After unrolling, every index into `registers` is a constant, so the array stays in registers.
struct GradientAccumulator {
  Real registers[REGISTER_ACCUMULATOR_COUNT + 1];
  char* workspace;

  // Accumulators in global memory are interleaved by thread, so that a warp's accesses coalesce.
  template <class Tile>
  DEVICE Real* get_global_pointer(const Tile& tile, int iteration, int vector_index) const {
    Real* thread_base =
        reinterpret_cast<Real*>(workspace) +
        (iteration * Tile::ACCUMULATOR_COUNT * BLOCK_THREADS + tile.thread * Tile::VECTOR_WIDTH);
    return thread_base +
           (Tile::ACCUMULATOR_OFFSET + vector_index * Tile::VECTOR_WIDTH) * BLOCK_THREADS;
  }

  template <class Tile>
  DEVICE RealVector<Tile::VECTOR_WIDTH> load_accumulators(const Tile& tile, int iteration,
                                                          int vector_index) const {
    if constexpr (Tile::IN_GLOBAL) {
      return load_vector<Tile::VECTOR_WIDTH>(get_global_pointer(tile, iteration, vector_index));
    }
    RealVector<Tile::VECTOR_WIDTH> accumulators;
#pragma unroll
    for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
      accumulators.data[k] =
          registers[Tile::ACCUMULATOR_OFFSET + iteration * Tile::ACCUMULATOR_COUNT +
                    vector_index * Tile::VECTOR_WIDTH + k];
    }
    return accumulators;
  }

  template <class Tile>
  DEVICE void store_accumulators(const Tile& tile, int iteration, int vector_index,
                                 const RealVector<Tile::VECTOR_WIDTH>& accumulators) {
    if constexpr (Tile::IN_GLOBAL) {
      store_vector(get_global_pointer(tile, iteration, vector_index), accumulators);
    } else {
#pragma unroll
      for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
        registers[Tile::ACCUMULATOR_OFFSET + iteration * Tile::ACCUMULATOR_COUNT +
                  vector_index * Tile::VECTOR_WIDTH + k] = accumulators.data[k];
      }
    }
  }

  // Calls visit(tile, iteration) for each tile that this thread owns.
  template <class Tile, class Visitor>
  static DEVICE void for_each_thread_tile(Visitor visit) {
    constexpr int UNROLL = Tile::IN_GLOBAL ? 1 : Tile::ITERATIONS;
#pragma unroll UNROLL
    for (int iteration = 0; iteration < Tile::ITERATIONS; ++iteration) {
      const Tile tile(iteration);
      if (tile.in_bounds) visit(tile, iteration);
    }
  }

  template <int L, GemmKind GEMM_KIND, class Operand>
  DEVICE void accumulate_gemm(Operand layer_inputs) {
    using Tile = ThreadTile<L, GEMM_KIND>;
    for_each_thread_tile<Tile>([&](const Tile& tile, int iteration) {
      if constexpr (!Tile::IN_GLOBAL) {
        tile.multiply_accumulate(
            registers + Tile::ACCUMULATOR_OFFSET + iteration * Tile::ACCUMULATOR_COUNT,
            get_deltas<L>(), layer_inputs);
      } else {
        Real tile_sums[Tile::ACCUMULATOR_COUNT] = {};
        tile.multiply_accumulate(tile_sums, get_deltas<L>(), layer_inputs);
#pragma unroll
        for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
          auto accumulators = load_accumulators(tile, iteration, vector_index);
#pragma unroll
          for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
            accumulators.data[k] += tile_sums[vector_index * Tile::VECTOR_WIDTH + k];
          }
          store_accumulators(tile, iteration, vector_index, accumulators);
        }
      }
    });
  }

  template <int L>
  DEVICE void accumulate_layer() {
    accumulate_gemm<L, WGRAD>(get_activations<L - 1>());
    accumulate_gemm<L, BGRAD>(get_activations<L - 1>());
  }

  template <class Tile>
  DEVICE void clear_gemm() {
    for_each_thread_tile<Tile>([&](const Tile& tile, int iteration) {
#pragma unroll
      for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
        store_accumulators(tile, iteration, vector_index, {});
      }
    });
  }

  template <int L = 1>
  DEVICE void clear_accumulators(bool clear_global) {
    if constexpr (L == 1) {
#pragma unroll
      for (int n = 0; n < REGISTER_ACCUMULATOR_COUNT; ++n) registers[n] = 0;
    }
    if (ThreadTile<L, WGRAD>::IN_GLOBAL && clear_global) clear_gemm<ThreadTile<L, WGRAD>>();
    if (ThreadTile<L, BGRAD>::IN_GLOBAL && clear_global) clear_gemm<ThreadTile<L, BGRAD>>();
    if constexpr (L < LAST_LAYER) clear_accumulators<L + 1>(clear_global);
  }

  // Stages the accumulators in the activation buffers, which are unused between sample tiles, to
  // reduce the groups and coalesce the stores. A layer that exceeds those buffers is flushed in
  // bands of BAND_ROWS rows.
  template <int L, GemmKind GEMM_KIND>
  DEVICE void flush_gemm(double* __restrict__ partial, bool accumulate) const {
    using Tile = ThreadTile<L, GEMM_KIND>;
    constexpr unsigned UNIT_COUNT = LayerShape<L>::UNIT_COUNT;
    constexpr unsigned FAN_IN = GEMM_KIND == BGRAD ? 1 : LayerShape<L - 1>::UNIT_COUNT;
    constexpr unsigned BAND_ROWS =
        constexpr_min<unsigned>(Tile::M, SCRATCH_ELEMENTS / (Tile::GROUPS * Tile::N));
    Real* scratch = get_shared_pointer<Real>(SCRATCH_OFFSET);
    partial += LayerShape<L>::PARAMS_OFFSET +
               (GEMM_KIND == BGRAD ? UNIT_COUNT * LayerShape<L - 1>::UNIT_COUNT : 0);
#pragma unroll 1
    for (unsigned band_row = 0; band_row < UNIT_COUNT; band_row += BAND_ROWS) {
      for_each_thread_tile<Tile>([&](const Tile& tile, int iteration) {
#pragma unroll
        for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
          const unsigned row = tile.row + Tile::get_vector_row(vector_index) - band_row;
          const unsigned column = tile.column + Tile::get_vector_column(vector_index);
          if ((BAND_ROWS < Tile::M && row >= BAND_ROWS) || (GEMM_KIND == BGRAD && column > 0)) {
            continue;
          }
          store_vector(scratch + (tile.group * BAND_ROWS + row) * Tile::N + column,
                       load_accumulators(tile, iteration, vector_index));
        }
      });
      __syncthreads();
      const unsigned element_count = constexpr_min(BAND_ROWS, UNIT_COUNT - band_row) * FAN_IN;
      reduce_groups<Tile::GROUPS, BAND_ROWS, Tile::N, FAN_IN>(partial + band_row * FAN_IN,
                                                              element_count, accumulate);
      __syncthreads();
    }
  }

  template <int L = 1>
  DEVICE void flush_accumulators(double* partial, bool accumulate) const {
    flush_gemm<L, WGRAD>(partial, accumulate);
    flush_gemm<L, BGRAD>(partial, accumulate);
    if constexpr (L < LAST_LAYER) flush_accumulators<L + 1>(partial, accumulate);
  }
};
