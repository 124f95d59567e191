// Compile-time configuration of the tensor-core kernels, from bpgpu/backends/cuda/tensor_config.py.
//
// A block is one or two warpgroups, and a tile has 16 samples per warp. Columns are counted in
// blocks of 8. A segment is a range of layers whose weights, operands and gradient fit in shared
// memory and registers together. A block processes a chunk of tiles one segment at a time. Forward
// sweeps first advance the chunk to the top segment. A sweep covers as many segments as their
// weights fit in shared memory.
#pragma once
#include "activation.cuh"
#include "block.cuh"
#include "tensor_instructions.cuh"

struct Layer {
  int unit_count, activation_kind;
  int params_offset;
  // In shared memory, in bytes. A layer's activations belong to the segment of the next layer.
  int sweep_weights_offset, weights_offset, activations_offset, deltas_offset, derivatives_offset;
  int checkpoint_offset;  // in words, in a thread's workspace for one tile; -1 if none
  bool transposed;        // whether the WGRAD GEMM has one row per input instead of per unit
  bool sliced;  // whether it is too wide for a segment and needs one stage per slice of units
};

constexpr Layer LAYERS[] = LAYER_TABLE;
constexpr int SEGMENT_BOUNDS[] = SEGMENT_TABLE, SWEEP_BOUNDS[] = SWEEP_TABLE;
constexpr int LAST_LAYER = sizeof(LAYERS) / sizeof(Layer) - 1;
constexpr int TOP_SEGMENT = sizeof(SEGMENT_BOUNDS) / sizeof(int) - 2;
constexpr int SWEEP_COUNT = sizeof(SWEEP_BOUNDS) / sizeof(int) - 1;
constexpr int INPUT_COUNT = LAYERS[0].unit_count, OUTPUT_COUNT = LAYERS[LAST_LAYER].unit_count;
constexpr int TILE_SAMPLES = 16 * WARP_COUNT;

// Values derived from threadIdx are computed once and kept in registers. The widest float32 kernels
// have no free registers, so they use the volatile read and recompute the values at each use.
DEVICE unsigned get_thread_index() {
  return BLOCK_THREADS == 256 && PARTS == 2 ? read_thread_index() : threadIdx.x;
}

template <int L>
struct LayerShape {
  static constexpr int UNIT_COUNT = LAYERS[L].unit_count, ACTIVATION = LAYERS[L].activation_kind;
  static constexpr int BLOCKS = (UNIT_COUNT + 7) / 8, K_STEPS = (UNIT_COUNT + 15) / 16;
  static constexpr int PARAMS_OFFSET = LAYERS[L].params_offset;
  static constexpr int WEIGHTS_OFFSET = LAYERS[L].weights_offset;
  static constexpr int SWEEP_WEIGHTS_OFFSET = LAYERS[L].sweep_weights_offset;
  static constexpr int ACTIVATIONS_OFFSET = LAYERS[L].activations_offset;
  static constexpr int DELTAS_OFFSET = LAYERS[L].deltas_offset;
  static constexpr int DERIVATIVES_OFFSET = LAYERS[L].derivatives_offset;
  static constexpr int CHECKPOINT_OFFSET = LAYERS[L].checkpoint_offset;
  static constexpr bool TRANSPOSED = LAYERS[L].transposed, SLICED = LAYERS[L].sliced;
  static constexpr bool STORES_DERIVATIVES = IS_TRAINING && stores_derivative(ACTIVATION);
  static constexpr bool HAS_CHECKPOINT = LAYERS[L].checkpoint_offset >= 0;
};

// A stage is one loop over a chunk's tiles. It processes layers BOTTOM + 1 to TOP, starting from
// the activations or deltas of layer INPUT. Shared memory holds weights, WGRAD operands, or both.
template <int BOTTOM_, int TOP_, bool WEIGHTS, bool OPERANDS, int INPUT_ = BOTTOM_>
struct Stage {
  static constexpr int BOTTOM = BOTTOM_, TOP = TOP_, INPUT = INPUT_;
  static constexpr bool HAS_WEIGHTS = WEIGHTS, HAS_OPERANDS = OPERANDS, IS_SWEEP = false;
};

template <int S>
using Segment = Stage<SEGMENT_BOUNDS[S], SEGMENT_BOUNDS[S + 1], true, IS_TRAINING>;

template <int S>
struct Sweep : Stage<SWEEP_BOUNDS[S], SWEEP_BOUNDS[S + 1], true, false> {
  static constexpr bool IS_SWEEP = true;
};

template <int VALUE_>
struct Constant {
  static constexpr int VALUE = VALUE_;
};

// Calls function(Constant<i>{}) for i = BEGIN, BEGIN + STEP, ... below END.
template <int BEGIN, int END, int STEP = 1, class Function>
DEVICE void static_for(Function function) {
  if constexpr (BEGIN < END) {
    function(Constant<BEGIN>{});
    static_for<BEGIN + STEP, END, STEP>(function);
  }
}
