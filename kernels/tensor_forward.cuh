// The forward pass of a tile on tensor cores: x[l] = f(W[l] x[l-1] + b[l]), in registers.
#pragma once
#include "tensor_weights.cuh"

// y = PREACTIVATION_FACTOR (W[L] x + b[L]). In float32 the biases are added last, so that they do
// not increase the truncation error.
template <int L, bool IN_SWEEP = false>
struct LayerPreactivations {
  static constexpr int BLOCKS = LayerShape<L>::BLOCKS;
  using Layer = Weights<L, IN_SWEEP>;

  float data[4 * BLOCKS];

  DEVICE explicit LayerPreactivations(LayerFragment<L - 1>& layer_inputs) {
    // Truncation shrinks a sum of several steps by about 1 ulp. Unlike rounding error, this bias
    // would not average out over the samples.
    constexpr double TRUNCATION = LayerShape<L - 1>::K_STEPS > 1 ? 0x1p-23 : 0;
    constexpr float FACTOR =
        Layer::PREACTIVATION_FACTOR * (1 + TRUNCATION) / (OPERAND_SCALE * OPERAND_SCALE);
    if constexpr (PARTS == 1) {
      Layer::for_each_bias(data, [](float& sum, float bias) { sum = bias; });
    }
    multiply_fragment<BLOCKS, false, PARTS == 1>(data, layer_inputs, Layer::get_forward_operand());
    if constexpr (PARTS == 2) {
      Layer::for_each_bias(data, [](float& sum, float bias) { sum = sum * FACTOR + bias; });
    }
  }
};

template <int L>
struct LayerActivations {
  LayerFragment<L> activations, derivatives;

  DEVICE explicit LayerActivations(const float* preactivations) {
#pragma unroll
    for (int pair = 0; pair < activations.PAIRS; ++pair) {
      const Activation activation0 =
          apply_hidden_activation(LayerShape<L>::ACTIVATION, preactivations[2 * pair]);
      const Activation activation1 =
          apply_hidden_activation(LayerShape<L>::ACTIVATION, preactivations[2 * pair + 1]);
      activations.set_pair(pair, activation0.value, activation1.value);
      if constexpr (LayerShape<L>::STORES_DERIVATIVES) {
        derivatives.set_pair(pair, activation0.derivative, activation1.derivative);
      }
    }
  }

  // An activation that underflows is indistinguishable from 0, so the amax must reach MIN_AMAX even
  // if every activation is 0.
  DEVICE void check_range(const TileRows& rows, RangeCheck& range_check) const {
    if (range_check.is_satisfied(RangeCheck::ACTIVATIONS + L, RangeCheck::ACTIVATIONS + L + 1)) {
      return;
    }
    float amax_values[2] = {};
#pragma unroll
    for (int pair = 0; pair < activations.PAIRS; ++pair) {
      float high_parts[2];
      unpack_half2(activations.part_words[0][pair], high_parts[0], high_parts[1]);
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        if (has_column<LayerShape<L>::UNIT_COUNT>(get_thread_index(), pair, k)) {
          amax_values[pair % 2] = fmax(amax_values[pair % 2], fabs(high_parts[k]));
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float amax = amax_values[row] / OPERAND_SCALE + 1e-30f;
      if (rows.data[row] != NO_ROW) range_check.observe_amax(RangeCheck::ACTIVATIONS + L, amax);
    }
  }
};

// Computes a tile's activations of layer END from those of layer L, within one segment. If
// `store_operands`, each layer's operands for the backward pass are stored to shared memory.
template <int L, int END>
DEVICE LayerFragment<END> run_forward(LayerFragment<L> activations, bool store_operands,
                                      const TileRows& rows, RangeCheck& range_check) {
  if (store_operands) store_shared(LayerShape<L>::ACTIVATIONS_OFFSET, activations);
  if constexpr (L == END) {
    return activations;
  } else {
    const LayerActivations<L + 1> next_layer(LayerPreactivations<L + 1>(activations).data);
    next_layer.check_range(rows, range_check);
    if (LayerShape<L + 1>::STORES_DERIVATIVES && store_operands) {
      store_shared(LayerShape<L + 1>::DERIVATIVES_OFFSET, next_layer.derivatives);
    }
    return run_forward<L + 1, END>(next_layer.activations, store_operands, rows, range_check);
  }
}

// As run_forward, within a sweep, which checkpoints the input of each segment.
template <int L, int END>
DEVICE void run_forward_sweep(LayerFragment<L> activations, Checkpoint checkpoint,
                              const TileRows& rows, RangeCheck& range_check) {
  const LayerActivations<L + 1> next_layer(LayerPreactivations<L + 1, true>(activations).data);
  next_layer.check_range(rows, range_check);
  if constexpr (LayerShape<L + 1>::HAS_CHECKPOINT) {
    checkpoint.store_fragment<L + 1>(Checkpoint::ACTIVATIONS_OR_DELTAS, next_layer.activations);
    if constexpr (LayerShape<L + 1>::STORES_DERIVATIVES) {
      checkpoint.store_fragment<L + 1>(Checkpoint::DERIVATIVES, next_layer.derivatives);
    }
  }
  if constexpr (L + 1 < END) {
    run_forward_sweep<L + 1, END>(next_layer.activations, checkpoint, rows, range_check);
  }
}

// Returns the output layer of this thread's `row` (0 or 1). All lanes of the warp must call.
DEVICE OutputLayer get_output_layer(const LayerPreactivations<LAST_LAYER>& preactivations,
                                    int row) {
  return OutputLayer::from_logits<4>(LayerShape<LAST_LAYER>::ACTIVATION, [&](auto visit) {
#pragma unroll
    for (int index = 0; index < 2 * LayerShape<LAST_LAYER>::BLOCKS; ++index) {
      const int pair = index / 2 * 2 + row, k = index % 2;
      if (has_column<OUTPUT_COUNT>(get_thread_index(), pair, k)) {
        visit(preactivations.data[2 * pair + k]);
      }
    }
  });
}
