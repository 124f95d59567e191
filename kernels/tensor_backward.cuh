// The backward pass of a tile on tensor cores, in registers:
//
//   delta[l-1] = f'(y[l-1]) W[l]^T delta[l]
//
// Deltas include the sample weight. In shared memory they overwrite their layer's activations.
#pragma once
#include "tensor_forward.cuh"
#include "tensor_gradient.cuh"

struct BackwardState {
  DeltaScale scale;
  Checkpoint checkpoint;
  float fast_prop_factors[2];  // fp / w, for the thread's two rows
};

// Loads layer L's stored derivatives or, if it stores none, the activations that determine them.
template <int L, int BOTTOM>
DEVICE LayerFragment<L> load_derivative_source(Checkpoint checkpoint,
                                               const LayerFragment<L>* activations) {
  if constexpr (LayerShape<L>::STORES_DERIVATIVES) {
    if constexpr (L == BOTTOM) return checkpoint.load_fragment<L>(Checkpoint::DERIVATIVES);
    return load_shared<L>(LayerShape<L>::DERIVATIVES_OFFSET);
  }
  const int part_count = LayerShape<L>::ACTIVATION == LINEAR ? 0
                         : LayerShape<L>::ACTIVATION == RELU ? 1
                                                             : PARTS;
  return activations ? *activations : load_shared<L>(LayerShape<L>::ACTIVATIONS_OFFSET, part_count);
}

// Computes accumulators = W[L]^T delta[L], and updates `scale` to the scale of the result.
template <int L>
DEVICE void compute_dgrad(float* accumulators, LayerFragment<L>& deltas, DeltaScale& scale) {
  multiply_fragment<LayerShape<L - 1>::BLOCKS, true, false>(accumulators, deltas,
                                                            Weights<L>::get_backward_operand());
  scale.inverse_scale /= OPERAND_SCALE;
}

// Applies FAST-Prop, x[L] += fp delta[L] / w, to the copy of x that WGRAD reads.
template <int L>
DEVICE void apply_fast_prop(const float* deltas, const BackwardState& state) {
  LayerFragment<L> activations = load_shared<L>(LayerShape<L>::ACTIVATIONS_OFFSET);
#pragma unroll
  for (int pair = 0; pair < activations.PAIRS; ++pair) {
    const float factor =
        state.fast_prop_factors[pair % 2] * state.scale.inverse_scale * OPERAND_SCALE;
    const RealVector<2> x = activations.get_pair(pair);
    activations.set_pair(pair, x.data[0] + factor * deltas[2 * pair],
                         x.data[1] + factor * deltas[2 * pair + 1]);
  }
  store_shared(LayerShape<L>::ACTIVATIONS_OFFSET, activations);
}

// Backpropagates from layer L to the segment's input, whose deltas are stored to the checkpoint.
// GradientAccumulator::accumulate_lowest_layer computes the lowest layer's gradient later.
// `previous_activations` are those of layer L - 1 if they are still in registers, or null.
template <int BOTTOM, int L>
DEVICE void run_backward(LayerFragment<L> deltas, GradientAccumulator<BOTTOM, L>& gradient,
                         BackwardState& state, RangeCheck& range_check,
                         const LayerFragment<L - 1>* previous_activations = nullptr) {
  const auto load_derivatives = [&] {
    return load_derivative_source<L - 1, BOTTOM>(state.checkpoint, previous_activations);
  };
  gradient.top_layer.inverse_delta_scale = state.scale.inverse_scale;
  store_shared(LayerShape<L>::DELTAS_OFFSET, deltas);
  float accumulators[4 * LayerShape<L - 1>::BLOCKS];
  if constexpr (L > 1) {
    compute_dgrad<L>(accumulators, deltas, state.scale);
    if constexpr (FAST_PROP_ENABLED) {
      multiply_by_derivatives<L - 1>(accumulators, 1, load_derivatives());
      apply_fast_prop<L - 1>(accumulators, state);
    }
    DeltaScale::store_warp_amax<DeltaScale::HIDDEN_AMAX>(accumulators);
  }
  sync_operands();
  LayerFragment<L - 1> previous_deltas;
  if constexpr (L > 1) {
    const float factor = state.scale.compute_scale_factor(DeltaScale::HIDDEN_AMAX, range_check);
    previous_deltas = FAST_PROP_ENABLED
                          ? pack_deltas<LayerShape<L - 1>::BLOCKS>(accumulators, factor)
                          : pack_with_derivatives<L - 1>(accumulators, factor, load_derivatives());
    if constexpr (LayerShape<L - 1>::BLOCKS > 8) {
      // `factor` is never 0. The branch prevents the compiler from overlapping the packing with the
      // WGRAD GEMM, for which a wide layer has too few registers.
      fence_fragment(previous_deltas);
      if (factor == 0) return;
    }
  }
  if constexpr (L - 1 > BOTTOM) {
    gradient.top_layer.accumulate_tile();
    run_backward<BOTTOM, L - 1>(previous_deltas, gradient.lower_layers, state, range_check);
  } else if constexpr (BOTTOM > 0) {
    state.checkpoint.store_fragment<BOTTOM>(Checkpoint::ACTIVATIONS_OR_DELTAS, previous_deltas);
  }
}
