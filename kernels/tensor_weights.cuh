// A stage's weights and biases in shared memory, converted from the float32 `params`.
#pragma once
#include "tensor_activation.cuh"
#include "tensor_gemm.cuh"
#include "tensor_inputs.cuh"

// A layer's weights are 8 x 8 blocks with one row per unit, zero-padded to a multiple of 16 x 16.
// The biases follow, ordered so that a thread reads its pairs of two column blocks in one load.
template <int L, bool IN_SWEEP = false>
struct Weights {
  static constexpr int BLOCKS_PER_COLUMN = 2 * LayerShape<L>::K_STEPS;
  static constexpr int BLOCKS_PER_ROW = 2 * LayerShape<L - 1>::K_STEPS;
  static constexpr int ROW_BYTES = 128 * BLOCKS_PER_ROW, PART_BYTES = ROW_BYTES * BLOCKS_PER_COLUMN;
  static constexpr int OFFSET =
      IN_SWEEP ? LayerShape<L>::SWEEP_WEIGHTS_OFFSET : LayerShape<L>::WEIGHTS_OFFSET;
  static constexpr float PREACTIVATION_FACTOR =
      L < LAST_LAYER ? get_preactivation_factor(LayerShape<L>::ACTIVATION) : 1;
  static constexpr int BIASES_OFFSET = OFFSET + PARTS * PART_BYTES;

  // Calls visit(accumulator, bias) for each of this thread's accumulators.
  template <class Visitor>
  static DEVICE void for_each_bias(float* accumulators, Visitor visit) {
    const float* thread_biases =
        get_shared_pointer<float>(make_opaque(get_thread_index() % 4 * 16)) + BIASES_OFFSET / 4;
    RealVector<4> vector;
#pragma unroll
    for (int block = 0; block < LayerShape<L>::BLOCKS; ++block) {
      if (block % 2 == 0) vector = load_vector<4>(thread_biases + 8 * block);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        visit(accumulators[4 * block + k], vector.data[block % 2 * 2 + k % 2]);
      }
    }
  }

  static DEVICE Operand get_forward_operand() { return {OFFSET, 128, ROW_BYTES, PART_BYTES}; }
  static DEVICE Operand get_backward_operand() { return {OFFSET, ROW_BYTES, 128, PART_BYTES}; }

  // Each warp converts one row of blocks per iteration.
  static DEVICE void load_layer(const float* __restrict__ member_params, RangeCheck& range_check) {
    constexpr int UNIT_COUNT = LayerShape<L>::UNIT_COUNT, FAN_IN = LayerShape<L - 1>::UNIT_COUNT;
    constexpr bool IS_ALIGNED = (PARAMETER_COUNT | LayerShape<L>::PARAMS_OFFSET | FAN_IN) % 2 == 0;
    const unsigned thread = read_thread_index(), lane = thread % WARP_SIZE;
    member_params += LayerShape<L>::PARAMS_OFFSET;
    float amax = 0;
#pragma unroll 2
    for (int begin = 0; begin < BLOCKS_PER_COLUMN; begin += WARP_COUNT) {
      const int row_block = begin + thread / WARP_SIZE, unit = 8 * row_block + lane / 4;
      if (BLOCKS_PER_COLUMN % WARP_COUNT && row_block >= BLOCKS_PER_COLUMN) break;
      const float* source = member_params + (unit * FAN_IN + get_pair_column(thread, 0));
      unsigned* destination = get_shared_pointer<unsigned>(OFFSET + row_block * ROW_BYTES) + lane;
#pragma unroll
      for (int column_block = 0; column_block < BLOCKS_PER_ROW; ++column_block) {
        RealVector<2> pair = {};
        if (UNIT_COUNT % 16 == 0 || unit < UNIT_COUNT) {
          pair = load_pair<FAN_IN, IS_ALIGNED>(source, thread, column_block);
        }
        amax = fmax(amax, fmax(fabs(pair.data[0]), fabs(pair.data[1])));
        Fragment<1> halves;
        halves.set_pair(0, OPERAND_SCALE * pair.data[0], OPERAND_SCALE * pair.data[1]);
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
          destination[part * PART_BYTES / 4 + column_block * WARP_SIZE] =
              halves.part_words[part][0];
        }
      }
    }
    range_check.observe_amax(RangeCheck::WEIGHTS + L, amax);
    range_check.require(OPERAND_SCALE * amax <= MAX_FLOAT16);
    for (unsigned index = thread; index < 16 * LayerShape<L>::K_STEPS; index += BLOCK_THREADS) {
      const unsigned unit = index / 16 * 16 + index / 2 % 2 * 8 + index / 4 % 4 * 2 + index % 2;
      get_shared_pointer<float>(BIASES_OFFSET)[index] =
          unit < UNIT_COUNT ? PREACTIVATION_FACTOR * member_params[UNIT_COUNT * FAN_IN + unit] : 0;
    }
  }
};

// Loads the Stage `Layers` into shared memory, overwriting the previous stage.
template <class Layers>
DEVICE void load_layers(const float* __restrict__ member_params, RangeCheck& range_check) {
  __syncthreads();
  static_for<Layers::BOTTOM, Layers::TOP>([&](auto previous_layer) {
    constexpr int L = decltype(previous_layer)::VALUE, BLOCKS = LayerShape<L>::BLOCKS;
    if constexpr (Layers::HAS_WEIGHTS) {
      Weights<L + 1, Layers::IS_SWEEP>::load_layer(member_params, range_check);
    }
#pragma unroll
    for (int index = 0;
         index < 2 * PARTS * (Layers::HAS_OPERANDS && !LayerShape<L + 1>::TRANSPOSED); ++index) {
      const int part = index / 2;
      const int offset = LayerShape<L>::ACTIVATIONS_OFFSET + part * get_part_bytes(BLOCKS);
      const float value = part ? 0 : OPERAND_SCALE;
      *get_pair_pointer(offset, 2 * BLOCKS + index % 2) = pack_half2(value, value);
    }
  });
  sync_operands();
}
