// The four sweeps of derivative_pass.cu over one tile, whose equations are in
// bpgpu/backends/derivatives.py. Each layer has up to five planes of (samples, units) values:
//
//   activations      x; for the output layer, y
//   preactivations   y, or x where f' and f'' follow from x
//   deltas           e = f' a in the adjoint sweep, then the deltas of the backward sweep
//   tangents         the adjoints a, then the tangents of x
//   sources          the sum over seeds of f'' a (tangent of y), which is added to the deltas
//
// The host aliases planes that are not live at once. With one seed, `sources` overwrites `deltas`.
#pragma once
#include "gradient.cuh"

struct PlaneOffsets {
  int preactivations, tangents, sources;
};

constexpr PlaneOffsets PLANES[] = PLANE_TABLE;

template <int L>
struct Planes {
  using Plane = Matrix<PaddedRowLayout<LayerShape<L>::PADDED_COUNT>>;
  static constexpr int KIND = LayerShape<L>::ACTIVATION;
  static constexpr bool HAS_PREACTIVATIONS = L == LAST_LAYER || stores_derivative(KIND);
  static constexpr int PREACTIVATIONS = PLANES[L].preactivations;
  static constexpr int TANGENTS = PLANES[L].tangents, SOURCES = PLANES[L].sources;

  Plane activations = get_activations<L>(), deltas = get_deltas<L>();
  Plane preactivations{PREACTIVATIONS}, tangents{TANGENTS}, sources{SOURCES};

  // Returns x and f' from an element of `preactivations`.
  static DEVICE Activation recompute_activation(Real stored) {
    if constexpr (HAS_PREACTIVATIONS) return apply_activation(KIND, stored);
    return {stored, compute_derivative_from_output(KIND, stored)};
  }
};

// Multiplies `operand` by W[L] (FPROP) or its transpose (DGRAD), and then synchronizes the block.
// Calls epilogue(sums, locate, column) for each vector of the result, where locate(plane) is the
// vector's address in a plane of the result's layer.
template <int L, GemmKind KIND, class Operand, class Epilogue>
DEVICE void run_gemm(Operand operand, Epilogue epilogue) {
  using Tile = ThreadTile<L, KIND>;
#pragma unroll 1
  for (int iteration = 0; iteration < Tile::ITERATIONS; ++iteration) {
    const Tile tile(iteration);
    if (!tile.in_bounds) continue;
    Real accumulators[Tile::ACCUMULATOR_COUNT] = {};
    tile.multiply_accumulate(accumulators, operand, get_weights<L>());
#pragma unroll
    for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
      RealVector<Tile::VECTOR_WIDTH> sums;
#pragma unroll
      for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
        sums.data[k] = accumulators[vector_index * Tile::VECTOR_WIDTH + k];
      }
      const auto locate = [&](auto plane) { return get_vector_pointer(plane, tile, vector_index); };
      epilogue(sums, locate, tile.column + Tile::get_vector_column(vector_index));
    }
  }
  __syncthreads();
}

// y[l] = W[l] x[l-1] + b[l] and x[l] = f(y[l]).
template <int L = 1>
DEVICE void sweep_forward() {
  constexpr int WIDTH = ThreadTile<L, FPROP>::VECTOR_WIDTH;
  const Planes<L> layer;
  run_gemm<L, FPROP>(get_activations<L - 1>(), [&](auto y, auto locate, unsigned column) {
    auto x = load_vector<WIDTH>(get_shared_pointer<Real>(LayerShape<L>::BIASES_OFFSET) + column);
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      y.data[k] += x.data[k];
      x.data[k] = apply_activation(Planes<L>::KIND, y.data[k]).value;
    }
    if constexpr (Planes<L>::HAS_PREACTIVATIONS) store_vector(locate(layer.preactivations), y);
    if constexpr (L < LAST_LAYER) store_vector(locate(layer.activations), x);
  });
  if constexpr (L < LAST_LAYER) sweep_forward<L + 1>();
}

// Computes W[L]^T deltas[L], and stores it times f' to deltas[L-1]. An ADJOINT sweep also stores
// the plain product, and the backward sweep adds the sources if `has_sources`.
template <int L, bool ADJOINT>
DEVICE void propagate_layer(bool has_sources) {
  constexpr int WIDTH = ThreadTile<L, DGRAD>::VECTOR_WIDTH;
  const Planes<L - 1> layer;
  run_gemm<L, DGRAD>(get_deltas<L>(), [&](auto sums, auto locate, unsigned) {
    if constexpr (L > 1) {
      if constexpr (ADJOINT && HAS_TANGENTS) store_vector(locate(layer.tangents), sums);
      const auto stored = load_vector<WIDTH>(locate(layer.preactivations));
      RealVector<WIDTH> sources = {};
      if (has_sources) sources = load_vector<WIDTH>(locate(layer.sources));
#pragma unroll
      for (int k = 0; k < WIDTH; ++k) {
        const Real derivative = Planes<L - 1>::recompute_activation(stored.data[k]).derivative;
        sums.data[k] = derivative * sums.data[k] + sources.data[k];
      }
    }
    store_vector(locate(layer.deltas), sums);
  });
}

// a[l-1] = W[l]^T e[l] and e[l-1] = f' a[l-1], down to the inputs.
template <int L = LAST_LAYER>
DEVICE void sweep_adjoints() {
  propagate_layer<L, true>(false);
  if constexpr (L > 1) sweep_adjoints<L - 1>();
}

// Carries tangents[0] up through the network, and adds e[l] tangents[l-1]^T to G[l].
template <int L = 1>
DEVICE void sweep_tangents(GradientAccumulator& gradient, bool needs_gradient, bool is_first_seed) {
  constexpr int WIDTH = ThreadTile<L, FPROP>::VECTOR_WIDTH;
  const Planes<L> layer;
  const Planes<L - 1> previous;
  if (needs_gradient) gradient.accumulate_gemm<L, WGRAD>(previous.tangents);
  if constexpr (SEED_COUNT == 1) __syncthreads();
  run_gemm<L, FPROP>(previous.tangents, [&](auto tangents, auto locate, unsigned) {
    const auto stored = load_vector<WIDTH>(locate(layer.preactivations));
    const auto adjoints = load_vector<WIDTH>(locate(layer.tangents));
    RealVector<WIDTH> sources = {};
    if (!is_first_seed) sources = load_vector<WIDTH>(locate(layer.sources));
#pragma unroll
    for (int k = 0; k < WIDTH; ++k) {
      const Activation activation = Planes<L>::recompute_activation(stored.data[k]);
      const Real curvature = compute_second_derivative(Planes<L>::KIND, stored.data[k], activation);
      sources.data[k] += curvature * adjoints.data[k] * tangents.data[k];
      tangents.data[k] *= activation.derivative;
    }
    store_vector(locate(layer.sources), sources);
    store_vector(locate(layer.tangents), tangents);
  });
  if constexpr (L < LAST_LAYER) sweep_tangents<L + 1>(gradient, needs_gradient, is_first_seed);
}

// Backpropagates deltas[L] with the sources, and adds each layer's contribution to G.
template <int L = LAST_LAYER>
DEVICE void sweep_backward(GradientAccumulator& gradient, bool needs_gradient,
                           bool reaches_inputs) {
  if (needs_gradient) gradient.accumulate_layer<L>();
  if (L > 1 || reaches_inputs) propagate_layer<L, false>(HAS_TANGENTS);
  if constexpr (L > 1) sweep_backward<L - 1>(gradient, needs_gradient, reaches_inputs);
}
