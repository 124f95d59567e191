// Accumulates G[l] = sum over samples of delta[l] (x[l-1], 1)^T in registers, across tiles.
//
// The GEMM has one row per unit, and one column per input plus one for the bias. Each iteration
// covers 16 rows per warp. An output layer with few units is TRANSPOSED, and sums its bias gradient
// separately.
//
// Tensor cores truncate, so they sum one tile only. That sum is then scaled and added with
// round-to-nearest, which keeps a long sum unbiased.
#pragma once
#include "tensor_gemm.cuh"
#include "tensor_range.cuh"

// For a sliced layer, this holds only the slice that starts at FIRST_UNIT.
template <int L, int FIRST_UNIT = 0>
struct LayerGradient {
  static constexpr bool TRANSPOSED = LayerShape<L>::TRANSPOSED;
  static constexpr int UNIT_COUNT = LayerShape<L>::UNIT_COUNT;
  static constexpr int FAN_IN = LayerShape<L - 1>::UNIT_COUNT;
  static constexpr int SLICE_UNITS =
      LayerShape<L>::SLICED ? constexpr_min(TILE_SAMPLES, UNIT_COUNT - FIRST_UNIT) : UNIT_COUNT;
  static constexpr int DELTA_BLOCKS = (SLICE_UNITS + 7) / 8;
  static constexpr int ROW_COUNT = TRANSPOSED ? FAN_IN : SLICE_UNITS;
  static constexpr int N_BLOCKS =
      TRANSPOSED ? LayerShape<L>::BLOCKS : LayerShape<L - 1>::BLOCKS + 1;
  static constexpr int ITERATIONS = (ROW_COUNT + TILE_SAMPLES - 1) / TILE_SAMPLES;

  // The compiler eliminates the elements that are never flushed.
  float accumulators[ITERATIONS][4 * N_BLOCKS] = {};
  float bias_sums[TRANSPOSED ? 2 * N_BLOCKS : 1] = {};
  float inverse_delta_scale = 0;  // of the deltas in shared memory

  // Returns the deltas if `is_delta`, and otherwise the activations, starting at column `block`.
  static DEVICE Operand get_operand(bool is_delta, int block) {
    const int offset =
        is_delta ? LayerShape<L>::DELTAS_OFFSET : LayerShape<L - 1>::ACTIVATIONS_OFFSET;
    const int part_bytes = get_part_bytes(is_delta ? DELTA_BLOCKS : LayerShape<L - 1>::BLOCKS);
    return {offset + block * COLUMN_BLOCK_BYTES, 128, COLUMN_BLOCK_BYTES, part_bytes};
  }

  // All threads of the block must call, after sync_operands. On return the operands may be
  // overwritten.
  DEVICE void accumulate_tile() {
#pragma unroll
    for (int iteration = 0; iteration < ITERATIONS; ++iteration) {
      for_each_gemm<N_BLOCKS>([&](auto first_block) {
        constexpr int FIRST_BLOCK = decltype(first_block)::VALUE;
        constexpr int BLOCKS = get_gemm_blocks(FIRST_BLOCK, N_BLOCKS);
        float tile_sums[4 * BLOCKS];
        multiply_over_samples<BLOCKS>(
            tile_sums, get_operand(!TRANSPOSED, iteration * TILE_SAMPLES / 8),
            get_operand(TRANSPOSED, FIRST_BLOCK), ROW_COUNT - iteration * TILE_SAMPLES);
#pragma unroll
        for (int index = 0; index < 4 * BLOCKS; ++index) {
          accumulators[iteration][4 * FIRST_BLOCK + index] +=
              inverse_delta_scale / OPERAND_SCALE * tile_sums[index];
        }
      });
    }
    __syncthreads();
  }

  // `deltas` are the unscaled deltas of the output layer.
  DEVICE void accumulate_output_biases(const float* deltas) {
#pragma unroll
    for (int index = 0; index < 2 * N_BLOCKS * TRANSPOSED; ++index) {
      const int begin = index / 2 * 4 + index % 2;
      bias_sums[index] += deltas[begin] + deltas[begin + 2];
    }
  }

  // Stores this thread's accumulators for one GEMM row, or adds them if `accumulate`. `destination`
  // is the partial sum of its first column, and STRIDE is the distance between columns.
  template <int COLUMNS, int STRIDE>
  static DEVICE void flush_row(const float* accumulators, float* destination, bool accumulate,
                               unsigned thread, float& zero_if_finite) {
    constexpr int BLOCKS = (COLUMNS + 7) / 8;
    constexpr int VECTOR_WIDTH =
        (LayerShape<L>::PARAMS_OFFSET | COLUMNS) % 2 == 0 && !TRANSPOSED ? 2 : 1;
    constexpr int VECTOR_COUNT = 2 * BLOCKS / VECTOR_WIDTH;
    const auto get_column = [](int vector_index) {
      return vector_index * VECTOR_WIDTH / 2 * 8 + vector_index * VECTOR_WIDTH % 2;
    };
    const auto is_in_bounds = [&](int vector_index) {
      return has_column<COLUMNS>(thread, vector_index * VECTOR_WIDTH / 2 * 2,
                                 vector_index * VECTOR_WIDTH % 2);
    };
    RealVector<VECTOR_WIDTH> vectors[VECTOR_COUNT] = {};
    if (accumulate) {
#pragma unroll
      for (int vector_index = 0; vector_index < VECTOR_COUNT; ++vector_index) {
        if (is_in_bounds(vector_index)) {
          vectors[vector_index] =
              load_vector<VECTOR_WIDTH>(destination + get_column(vector_index) * STRIDE);
        }
      }
    }
#pragma unroll
    for (int vector_index = 0; vector_index < VECTOR_COUNT; ++vector_index) {
      if (!is_in_bounds(vector_index)) continue;
#pragma unroll
      for (int k = 0; k < VECTOR_WIDTH; ++k) {
        vectors[vector_index].data[k] +=
            accumulators[vector_index * VECTOR_WIDTH / 2 * 4 + vector_index * VECTOR_WIDTH % 2 + k];
        zero_if_finite += 0 * vectors[vector_index].data[k];
      }
      store_vector(destination + get_column(vector_index) * STRIDE, vectors[vector_index]);
    }
  }

  // Reduces across warps in the output delta buffer, which is unused between tiles.
  DEVICE void flush_output_biases(float* biases, bool accumulate) const {
    const unsigned thread = read_thread_index();
    float* warp_sums = get_shared_pointer<float>(LayerShape<L>::DELTAS_OFFSET);
#pragma unroll
    for (int index = 0; index < 2 * N_BLOCKS; ++index) {
      float sum = bias_sums[index];
      for (int lane_mask = 4; lane_mask < WARP_SIZE; lane_mask *= 2) {
        sum += shuffle_xor(sum, lane_mask);
      }
      const int unit = get_pair_column(thread, index) + index % 2;
      if (thread % WARP_SIZE < 4) warp_sums[unit * WARP_COUNT + thread / WARP_SIZE] = sum;
    }
    __syncthreads();
    for (int unit = thread; unit < UNIT_COUNT; unit += BLOCK_THREADS) {
      float sum = 0;
      for (float warp_sum : load_vector<WARP_COUNT>(warp_sums + unit * WARP_COUNT).data) {
        sum += warp_sum;
      }
      biases[unit] = accumulate ? biases[unit] + sum : sum;
    }
  }

  DEVICE void flush_accumulators(float* partials, bool accumulate, RangeCheck& range_check) const {
    const unsigned thread = read_thread_index();
    const int column = get_pair_column(thread, 0);
    float* weights = partials + (LayerShape<L>::PARAMS_OFFSET + FIRST_UNIT * FAN_IN);
    float* biases = partials + (LayerShape<L>::PARAMS_OFFSET + UNIT_COUNT * FAN_IN + FIRST_UNIT);
    float zero_if_finite = 0;
#pragma unroll
    for (int index = 0; index < 2 * ITERATIONS; ++index) {
      const int row = index / 2 * TILE_SAMPLES + get_pair_row(thread, index % 2);
      const float* row_accumulators = accumulators[index / 2] + index % 2 * 2;
      if (row >= ROW_COUNT) continue;
      if constexpr (TRANSPOSED) {
        flush_row<UNIT_COUNT, FAN_IN>(row_accumulators, weights + (row + column * FAN_IN),
                                      accumulate, thread, zero_if_finite);
      } else {
        flush_row<FAN_IN, 1>(row_accumulators, weights + (row * FAN_IN + column), accumulate,
                             thread, zero_if_finite);
        flush_row<1, 1>(row_accumulators + 4 * (N_BLOCKS - 1), biases + row, accumulate, thread,
                        zero_if_finite);
      }
    }
    if constexpr (TRANSPOSED) flush_output_biases(biases, accumulate);
    range_check.require_finite(zero_if_finite);
  }
};

// The gradient accumulators of layers BOTTOM + 1 to L.
template <int BOTTOM, int L>
struct GradientAccumulator {
  LayerGradient<L> top_layer;
  GradientAccumulator<BOTTOM, L - 1> lower_layers;

  DEVICE void accumulate_lowest_layer() {
    if constexpr (L - 1 == BOTTOM) {
      top_layer.accumulate_tile();
    } else {
      lower_layers.accumulate_lowest_layer();
    }
  }

  DEVICE void flush_accumulators(float* partial, bool accumulate, RangeCheck& range_check) {
    top_layer.flush_accumulators(partial, accumulate, range_check);
    lower_layers.flush_accumulators(partial, accumulate, range_check);
  }
};

template <int BOTTOM>
struct GradientAccumulator<BOTTOM, BOTTOM> {
  DEVICE void flush_accumulators(float*, bool, RangeCheck&) {}
};
