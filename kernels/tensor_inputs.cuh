// Loads a tile's samples from global memory in the fragment layout.
#pragma once
#include "outputs.cuh"
#include "tensor_range.cuh"

// Loads this thread's pair in one column `block` of a row of COLUMNS elements. `first_pair` points
// to its pair in block 0.
template <int COLUMNS, bool IS_ALIGNED>
DEVICE RealVector<2> load_pair(const float* __restrict__ first_pair, unsigned thread, int block) {
  RealVector<2> pair = {};
  if constexpr (IS_ALIGNED) {
    if (has_column<COLUMNS>(thread, 2 * block, 0)) pair = load_vector<2>(first_pair + 8 * block);
  } else {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      if (has_column<COLUMNS>(thread, 2 * block, k)) pair.data[k] = first_pair[8 * block + k];
    }
  }
  return pair;
}

// The dataset rows of a thread's even and odd pairs. Each lane looks up one of the two.
struct TileRows {
  Index data[2];

  static DEVICE unsigned get_lookup_position() {
    return get_pair_row(get_thread_index(), get_thread_index());
  }

  // All lanes of the warp must call.
  DEVICE explicit TileRows(Index lane_row) {
    const Index other_row = shuffle_xor(lane_row, 1);
    data[0] = get_thread_index() % 2 ? other_row : lane_row;
    data[1] = get_thread_index() % 2 ? lane_row : other_row;
  }
};

// The two lanes that look up the same row prefetch alternate cache lines of it.
template <int COLUMNS>
DEVICE void prefetch_row(const float* matrix, Index lane_row) {
#pragma unroll
  for (int begin = 0; begin < COLUMNS; begin += 64) {
    const int column = begin + get_thread_index() % 4 / 2 * 32;
    if (lane_row != NO_ROW && column < COLUMNS) prefetch_l2(matrix + lane_row * COLUMNS + column);
  }
}

// A thread's elements of a (rows, COLUMNS) matrix, in the accumulator layout. Padding is 0.
template <int COLUMNS>
struct RowElements {
  static constexpr int PAIRS = (COLUMNS + 7) / 8 * 2;

  RealVector<2> pairs[PAIRS] = {};

  DEVICE RowElements(const float* __restrict__ matrix, const TileRows& rows) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (rows.data[row] == NO_ROW) continue;
      const float* first_pair = get_column_pointer(matrix + rows.data[row] * COLUMNS, 0);
#pragma unroll
      for (int pair = row; pair < PAIRS; pair += 2) {
        pairs[pair] =
            load_pair<COLUMNS, COLUMNS % 2 == 0>(first_pair, get_thread_index(), pair / 2);
      }
    }
  }
};

DEVICE LayerFragment<0> convert_inputs(const RowElements<INPUT_COUNT>& inputs,
                                       RangeCheck& range_check) {
  LayerFragment<0> activations;
#pragma unroll
  for (int pair = 0; pair < activations.PAIRS; ++pair) {
    RealVector<2> input_pair = inputs.pairs[pair];
    if constexpr (!IS_TRAINING && PARTS == 1) {
      // Inference outputs NaN for an out-of-range input. In float32 the fallback kernel does so.
      for (float& input : input_pair.data) {
        input = is_valid_input(input, true) ? input : __uint_as_float(0x7FFFFFFF);
      }
    }
    activations.set_pair(pair, OPERAND_SCALE * input_pair.data[0],
                         OPERAND_SCALE * input_pair.data[1]);
  }
  if (range_check.is_satisfied(RangeCheck::INPUT_COLUMNS, RangeCheck::BIT_COUNT)) {
    return activations;
  }
#pragma unroll
  for (int column = 0; column < activations.PAIRS; ++column) {
    const RealVector<2>* row_pairs = inputs.pairs + column / 2 * 2;
    const float amax =
        fmax(fabs(row_pairs[0].data[column % 2]), fabs(row_pairs[1].data[column % 2]));
    range_check.observe_amax(RangeCheck::INPUT_COLUMNS + column, amax);
  }
  return activations;
}
