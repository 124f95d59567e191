// The forward pass of a tile of TILE_SAMPLES samples, in shared memory: x[l] = f(W[l] x[l-1] +
// b[l]).
//
// Activations have one row per sample, and weights one row per unit. Padding weights are 0. If
// shared memory is too small, STREAM_WEIGHTS loads the weights from global memory layer by layer,
// and activations are offloaded to the block's workspace until the backward pass needs them.
#pragma once
#include "gemm_fma.cuh"
#include "outputs.cuh"
#include "plan.cuh"

// For input loading and the loss, THREADS_PER_SAMPLE threads share a sample, and each thread
// handles SAMPLES_PER_THREAD samples.
constexpr int THREADS_PER_SAMPLE = BLOCK_THREADS > TILE_SAMPLES ? BLOCK_THREADS / TILE_SAMPLES : 1;
constexpr int SAMPLES_PER_THREAD = TILE_SAMPLES > BLOCK_THREADS ? TILE_SAMPLES / BLOCK_THREADS : 1;
constexpr int INPUT_COUNT = LayerShape<0>::UNIT_COUNT;
constexpr int OUTPUT_COUNT = LayerShape<LAST_LAYER>::UNIT_COUNT;
static_assert(THREADS_PER_SAMPLE <= WARP_SIZE &&
              THREADS_PER_SAMPLE * TILE_SAMPLES == SAMPLES_PER_THREAD * BLOCK_THREADS);

DEVICE unsigned get_sample_index(int sample_slot) {
  return sample_slot * BLOCK_THREADS + read_thread_index() / THREADS_PER_SAMPLE;
}
DEVICE unsigned get_sample_lane() { return read_thread_index() % THREADS_PER_SAMPLE; }

template <int L>
DEVICE auto get_activations() {
  return Matrix<PaddedRowLayout<LayerShape<L>::PADDED_COUNT>>(LayerShape<L>::ACTIVATIONS_OFFSET);
}

// Deltas alias the activations unless both are live at once. Stored derivatives occupy this buffer
// until the deltas overwrite them.
template <int L>
DEVICE auto get_deltas() {
  return Matrix<PaddedRowLayout<LayerShape<L>::PADDED_COUNT>>(LayerShape<L>::DELTAS_OFFSET);
}

template <int L>
DEVICE auto get_weights() {
  return Matrix<WeightLayout<LayerShape<L - 1>::PADDED_COUNT>>(LayerShape<L>::WEIGHTS_OFFSET);
}

DEVICE auto get_sample_outputs(int sample_slot) {
  Real* preactivations =
      get_activations<LAST_LAYER>().get_pointer(get_sample_index(sample_slot), 0);
  constexpr int VECTOR_WIDTH = OUTPUT_COUNT % 4 == 0 ? 4 : OUTPUT_COUNT % 2 == 0 ? 2 : 1;
  return SampleOutputs<THREADS_PER_SAMPLE, VECTOR_WIDTH>(
      LayerShape<LAST_LAYER>::ACTIVATION, OUTPUT_COUNT, get_sample_lane(), preactivations);
}

template <int L>
DEVICE void load_weights(const Real* __restrict__ member_params) {
  constexpr unsigned FAN_IN = LayerShape<L - 1>::UNIT_COUNT;
  constexpr unsigned PADDED_COUNT = LayerShape<L - 1>::PADDED_COUNT;
  constexpr int VECTOR_WIDTH = constexpr_min(PADDED_COUNT, 4u);
  constexpr bool ALIGNED = PARAMETER_COUNT % VECTOR_WIDTH == 0 &&
                           LayerShape<L>::PARAMS_OFFSET % VECTOR_WIDTH == 0 &&
                           FAN_IN % VECTOR_WIDTH == 0;
#pragma unroll 2
  for (unsigned n = read_thread_index() * VECTOR_WIDTH;
       n < LayerShape<L>::PADDED_COUNT * PADDED_COUNT; n += BLOCK_THREADS * VECTOR_WIDTH) {
    const unsigned unit = n / PADDED_COUNT, input_index = n % PADDED_COUNT;
    const Real* source = member_params + LayerShape<L>::PARAMS_OFFSET + unit * FAN_IN + input_index;
    RealVector<VECTOR_WIDTH> vector = {};
    if constexpr (ALIGNED) {
      if (unit < LayerShape<L>::UNIT_COUNT && input_index < FAN_IN) {
        vector = load_vector<VECTOR_WIDTH>(source);
      }
    } else {
#pragma unroll
      for (int k = 0; k < VECTOR_WIDTH; ++k) {
        if (unit < LayerShape<L>::UNIT_COUNT && input_index + k < FAN_IN) {
          vector.data[k] = source[k];
        }
      }
    }
    store_vector(get_weights<L>().get_pointer(unit, input_index), vector);
  }
}

// Loads the parameters that stay in shared memory for the whole launch. A barrier must follow.
template <int L = 1>
DEVICE void load_resident_parameters(const Real* __restrict__ member_params) {
  const Real* biases = member_params + LayerShape<L>::PARAMS_OFFSET +
                       LayerShape<L>::UNIT_COUNT * LayerShape<L - 1>::UNIT_COUNT;
  for (unsigned unit = read_thread_index(); unit < LayerShape<L>::PADDED_COUNT;
       unit += BLOCK_THREADS) {
    get_shared_pointer<Real>(LayerShape<L>::BIASES_OFFSET)[unit] =
        unit < LayerShape<L>::UNIT_COUNT ? biases[unit] : 0;
  }
  if constexpr (!STREAM_WEIGHTS) load_weights<L>(member_params);
  if constexpr (L < LAST_LAYER) load_resident_parameters<L + 1>(member_params);
}

// Offloads layer L's activations to `workspace` if TO_GLOBAL, and otherwise reloads them. A thread
// reloads exactly the bytes that it stored, so no global memory fence is needed.
template <int L, bool TO_GLOBAL>
DEVICE void transfer_offloaded_activations(char* workspace) {
  using Bytes = AlignedVector<unsigned, 4>;
  const int begin = read_thread_index() * 16;
  char* shared_base = get_shared_pointer<char>(LayerShape<L>::ACTIVATIONS_OFFSET + begin);
  char* global_base = workspace + begin;
#pragma unroll 8
  for (int step = 0; step < LayerShape<L>::OFFLOAD_BYTES; step += BLOCK_THREADS * 16) {
    if (begin + step >= LayerShape<L>::OFFLOAD_BYTES) break;
    Bytes& shared_vector = get_vector_ref<Bytes>(shared_base + step);
    Bytes& global_vector =
        get_vector_ref<Bytes>(global_base + LayerShape<L>::OFFLOAD_OFFSET + step);
    (TO_GLOBAL ? global_vector : shared_vector) = TO_GLOBAL ? shared_vector : global_vector;
  }
}

template <int COLUMNS>
DEVICE void prefetch_row(const Real* matrix, Index row) {
  constexpr int CACHE_LINE_ELEMENTS = 128 / sizeof(Real);
  for (int column = get_sample_lane() * CACHE_LINE_ELEMENTS; row != NO_ROW && column < COLUMNS;
       column += THREADS_PER_SAMPLE * CACHE_LINE_ELEMENTS) {
    prefetch_l2(matrix + row * COLUMNS + column);
  }
}

// Returns whether all inputs that this thread loaded are valid.
DEVICE bool load_inputs(const Real* __restrict__ inputs, Index row, int sample_slot) {
  constexpr int PADDED_COUNT = LayerShape<0>::PADDED_COUNT;
  constexpr int VECTOR_WIDTH = constexpr_min(PADDED_COUNT, 4);
  const unsigned sample = get_sample_index(sample_slot), begin = get_sample_lane() * VECTOR_WIDTH;
  bool is_valid = true;
#pragma unroll 4
  for (int step = 0; step < PADDED_COUNT; step += THREADS_PER_SAMPLE * VECTOR_WIDTH) {
    const int column = begin + step;
    if (PADDED_COUNT % (THREADS_PER_SAMPLE * VECTOR_WIDTH) != 0 && column >= PADDED_COUNT) break;
    RealVector<VECTOR_WIDTH> vector = {};
    if constexpr (INPUT_COUNT % VECTOR_WIDTH == 0) {
      if (row != NO_ROW && column < INPUT_COUNT) {
        vector = load_vector<VECTOR_WIDTH>(inputs + row * INPUT_COUNT + column);
      }
    } else {
#pragma unroll
      for (int k = 0; k < VECTOR_WIDTH; ++k) {
        if (row != NO_ROW && column + k < INPUT_COUNT) {
          vector.data[k] = inputs[row * INPUT_COUNT + column + k];
        }
      }
    }
    store_vector(get_activations<0>().get_pointer(sample, column), vector);
    for (Real input : vector.data) is_valid &= is_valid_input(input, MIXED);
  }
  return is_valid;
}

// Returns the address of one vector of `tile` in `matrix`. Offsets are additive in every layout, so
// the second term is a compile-time constant.
template <class SharedMatrix, class Tile>
DEVICE auto* get_vector_pointer(SharedMatrix matrix, const Tile& tile, int vector_index) {
  return matrix.get_pointer(tile.row, tile.column) +
         SharedMatrix::get_offset(Tile::get_vector_row(vector_index),
                                  Tile::get_vector_column(vector_index));
}

template <int L>
DEVICE void compute_forward_tile(const ThreadTile<L, FPROP>& tile) {
  using Tile = ThreadTile<L, FPROP>;
  const Real* biases = get_shared_pointer<Real>(LayerShape<L>::BIASES_OFFSET) + tile.column;
  Real accumulators[Tile::ACCUMULATOR_COUNT];
#pragma unroll
  for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
    const auto bias =
        load_vector<Tile::VECTOR_WIDTH>(biases + Tile::get_vector_column(vector_index));
#pragma unroll
    for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
      accumulators[vector_index * Tile::VECTOR_WIDTH + k] = bias.data[k];
    }
  }
  tile.multiply_accumulate(accumulators, get_activations<L - 1>(), get_weights<L>());
#pragma unroll
  for (int vector_index = 0; vector_index < Tile::VECTOR_COUNT; ++vector_index) {
    RealVector<Tile::VECTOR_WIDTH> activations, derivatives;
#pragma unroll
    for (int k = 0; k < Tile::VECTOR_WIDTH; ++k) {
      const int kind = L == LAST_LAYER ? LINEAR : LayerShape<L>::ACTIVATION;
      const Activation activation =
          apply_activation(kind, accumulators[vector_index * Tile::VECTOR_WIDTH + k]);
      activations.data[k] = activation.value;
      derivatives.data[k] = activation.derivative;
    }
    store_vector(get_vector_pointer(get_activations<L>(), tile, vector_index), activations);
    if constexpr (IS_TRAINING && L < LAST_LAYER && stores_derivative(LayerShape<L>::ACTIVATION)) {
      store_vector(get_vector_pointer(get_deltas<L>(), tile, vector_index), derivatives);
    }
  }
}

// Computes the forward pass from layer L up. Other threads may still be storing the inputs on
// entry. On return, the output pre-activations are visible to the whole block.
template <int L = 1>
DEVICE void run_forward(const Real* member_params, char* workspace, bool needs_gradient) {
  if constexpr (STREAM_WEIGHTS) load_weights<L>(member_params);
  if constexpr (STREAM_WEIGHTS || L == 1) __syncthreads();
  if (needs_gradient) transfer_offloaded_activations<L - 1, true>(workspace);
#pragma unroll 1
  for (int iteration = 0; iteration < ThreadTile<L, FPROP>::ITERATIONS; ++iteration) {
    const ThreadTile<L, FPROP> tile(iteration);
    if (tile.in_bounds) compute_forward_tile(tile);
  }
  __syncthreads();
  if constexpr (L < LAST_LAYER) run_forward<L + 1>(member_params, workspace, needs_gradient);
}
