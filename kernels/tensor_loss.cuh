// The loss and the output deltas of a tile, in the accumulator layout.
#pragma once
#include "tensor_forward.cuh"

// The targets of a thread's outputs. A single target for several outputs is a class index.
struct Targets {
  static constexpr bool ARE_CLASSES = TARGET_WIDTH < OUTPUT_COUNT;

  RowElements<ARE_CLASSES ? 1 : OUTPUT_COUNT> elements;

  DEVICE float get_target(int pair, int k) const {
    if constexpr (!ARE_CLASSES) return elements.pairs[pair].data[k];
    return elements.pairs[pair % 2].data[0] == get_pair_column(get_thread_index(), pair) + k;
  }

  // All lanes of the warp must call.
  DEVICE Targets(const float* __restrict__ targets, const TileRows& rows)
      : elements(targets, rows) {
    if constexpr (ARE_CLASSES) {
      for (RealVector<2>& pair : elements.pairs) pair.data[0] = warp_reduce_sum<4>(pair.data[0]);
    }
  }
};

// Overwrites `preactivations` with the weighted deltas, and adds to `metric_sums`.
DEVICE void evaluate_loss(LayerPreactivations<LAST_LAYER>& preactivations, const Targets& targets,
                          const TileRows& rows, const float (&row_weights)[2], Loss loss,
                          float (&metric_sums)[METRIC_COUNT]) {
  float tile_metric_sums[METRIC_COUNT] = {};
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const OutputLayer outputs = get_output_layer(preactivations, row);
    if (get_thread_index() % 4 == 0) tile_metric_sums[WEIGHT_SUM] += row_weights[row];
#pragma unroll
    for (int index = 0; index < 2 * LayerShape<LAST_LAYER>::BLOCKS; ++index) {
      const int pair = index / 2 * 2 + row, k = index % 2;
      float& value = preactivations.data[2 * pair + k];
      const bool in_bounds =
          rows.data[row] != NO_ROW && has_column<OUTPUT_COUNT>(get_thread_index(), pair, k);
      value = in_bounds ? outputs.compute_delta(loss, value, targets.get_target(pair, k),
                                                row_weights[row], tile_metric_sums)
                        : 0;
    }
  }
#pragma unroll
  for (int metric = 0; metric < METRIC_COUNT; ++metric)
    metric_sums[metric] += tile_metric_sums[metric];
}
