// The backward pass of a tile: delta[l-1] = f'(y[l-1]) W[l]^T delta[l], and each layer's
// contribution to G. Deltas include the sample weight, so G needs no further factor.
#pragma once
#include "gradient.cuh"

template <int L>
DEVICE void compute_backward_tile(const ThreadTile<L, DGRAD>& tile) {
  using Tile = ThreadTile<L, DGRAD>;
  constexpr int ACTIVATION = LayerShape<L - 1>::ACTIVATION;
  Real accumulators[Tile::ACCUMULATOR_COUNT] = {};
  tile.multiply_accumulate(accumulators, get_deltas<L>(), get_weights<L>());
#pragma unroll
  for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
    Real* activation_pointer = get_vector_pointer(get_activations<L - 1>(), tile, vector_index);
    Real* delta_pointer = get_vector_pointer(get_deltas<L - 1>(), tile, vector_index);
    auto activations = load_vector<Tile::VECTOR_WIDTH>(activation_pointer);
    auto deltas = stores_derivative(ACTIVATION) ? load_vector<Tile::VECTOR_WIDTH>(delta_pointer)
                                                : activations;
#pragma unroll
    for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
      const Real derivative = stores_derivative(ACTIVATION)
                                  ? deltas.data[k]
                                  : compute_derivative_from_output(ACTIVATION, activations.data[k]);
      deltas.data[k] = derivative * accumulators[vector_index * Tile::VECTOR_WIDTH + k];
    }
    store_vector(delta_pointer, deltas);
    if constexpr (FAST_PROP_ENABLED) {
      const Real fast_prop_factor = get_shared_pointer<Real>(
          FAST_PROP_FACTORS_OFFSET)[tile.row + Tile::get_vector_row(vector_index)];
#pragma unroll
      for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
        activations.data[k] += fast_prop_factor * deltas.data[k];
      }
      store_vector(activation_pointer, activations);
    }
  }
}

template <int L>
DEVICE void propagate_deltas() {
#pragma unroll 1
  for (int iteration = 0; iteration < ThreadTile<L, DGRAD>::ITERATIONS; ++iteration) {
    const ThreadTile<L, DGRAD> tile(iteration);
    if (tile.in_bounds) compute_backward_tile(tile);
  }
}

// Backpropagates from delta[L], which must be visible to the whole block. FAST-Prop modifies x[L-1]
// before WGRAD reads it. Without FAST-Prop, WGRAD runs first so that delta[L-1] can overwrite
// x[L-1].
template <int L = LAST_LAYER>
DEVICE void run_backward(const Real* member_params, GradientAccumulator& gradient) {
  constexpr bool RELOAD_ACTIVATIONS = LayerShape<L - 1>::OFFLOAD_BYTES > 0;
  constexpr bool RELOAD_WEIGHTS = STREAM_WEIGHTS && 1 < L && L < LAST_LAYER;
  transfer_offloaded_activations<L - 1, false>(gradient.workspace);
  if constexpr (RELOAD_WEIGHTS) load_weights<L>(member_params);
  if constexpr (RELOAD_ACTIVATIONS || (RELOAD_WEIGHTS && FAST_PROP_ENABLED)) __syncthreads();
  if constexpr (L == 1) {
    gradient.accumulate_layer<L>();
    __syncthreads();
  } else if constexpr (FAST_PROP_ENABLED) {
    propagate_deltas<L>();
    __syncthreads();
    gradient.accumulate_layer<L>();
    if constexpr (LayerShape<L - 2>::OFFLOAD_BYTES > 0) __syncthreads();
  } else {
    gradient.accumulate_layer<L>();
    __syncthreads();
    propagate_deltas<L>();
    __syncthreads();
  }
  if constexpr (L > 1) run_backward<L - 1>(member_params, gradient);
}
