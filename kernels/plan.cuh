// Compile-time configuration of the FMA kernels, from bpgpu/backends/cuda/design.py.
//
// Layer l has four GEMMs, each C(m, n) = sum over k of A(m, k) B(n, k):
//
//   kind    m        n        k        A          B
//   FPROP   sample   unit     input    x[l-1]     W[l]
//   DGRAD   sample   input    unit     delta[l]   W[l]
//   WGRAD   unit     input    sample   delta[l]   x[l-1]
//   BGRAD   unit     -        sample   delta[l]   1
//
// C is partitioned into thread tiles of `rows` x `columns`. A thread holds one in registers. If
// WGRAD or BGRAD has too few tiles to occupy the threads, its samples are split among several
// `groups` (split-K), each with a separate C.
#pragma once
#include "block.cuh"

enum GemmKind { FPROP, DGRAD, WGRAD, BGRAD };

struct Tiling {
  int rows, columns, groups;
  // Where the gradient accumulators persist across sample tiles: from `accumulator_offset` in the
  // thread's registers or, if `in_global`, in the thread's slots of the block's workspace.
  int in_global, accumulator_offset;
};

struct Layer {
  int unit_count, padded_count, activation_kind;
  int params_offset;                      // in a member's `params`
  int weights_offset, biases_offset;      // in shared memory, in bytes
  int activations_offset, deltas_offset;  // in shared memory, in bytes
  int offload_offset, offload_bytes;      // in the workspace, in bytes, if offloaded
  Tiling tilings[4];
};

constexpr Layer LAYERS[] = LAYER_TABLE;
constexpr int LAST_LAYER = sizeof(LAYERS) / sizeof(Layer) - 1;

template <int L>
struct LayerShape {
  static constexpr int UNIT_COUNT = LAYERS[L].unit_count, PADDED_COUNT = LAYERS[L].padded_count;
  static constexpr int ACTIVATION = LAYERS[L].activation_kind;
  static constexpr int PARAMS_OFFSET = LAYERS[L].params_offset;
  static constexpr int WEIGHTS_OFFSET = LAYERS[L].weights_offset;
  static constexpr int BIASES_OFFSET = LAYERS[L].biases_offset;
  static constexpr int ACTIVATIONS_OFFSET = LAYERS[L].activations_offset;
  static constexpr int DELTAS_OFFSET = LAYERS[L].deltas_offset;
  static constexpr int OFFLOAD_OFFSET = LAYERS[L].offload_offset;
  static constexpr int OFFLOAD_BYTES = LAYERS[L].offload_bytes;
};

template <int L, GemmKind GEMM_KIND>
struct Gemm {
  static constexpr bool REDUCES_SAMPLES = GEMM_KIND == WGRAD || GEMM_KIND == BGRAD;
  static constexpr int UNIT_COUNT = LAYERS[L].padded_count, FAN_IN = LAYERS[L - 1].padded_count;
  static constexpr int ROWS = LAYERS[L].tilings[GEMM_KIND].rows;
  static constexpr int COLUMNS = LAYERS[L].tilings[GEMM_KIND].columns;
  static constexpr int GROUPS = LAYERS[L].tilings[GEMM_KIND].groups;
  static constexpr int ACCUMULATOR_OFFSET = LAYERS[L].tilings[GEMM_KIND].accumulator_offset;
  static constexpr bool IN_GLOBAL = LAYERS[L].tilings[GEMM_KIND].in_global;

  static constexpr int M = REDUCES_SAMPLES ? UNIT_COUNT : TILE_SAMPLES;
  static constexpr int N = GEMM_KIND == FPROP ? UNIT_COUNT : GEMM_KIND == BGRAD ? 1 : FAN_IN;
  static constexpr int K = REDUCES_SAMPLES      ? TILE_SAMPLES
                           : GEMM_KIND == FPROP ? FAN_IN
                                                : UNIT_COUNT;
  static constexpr unsigned TILES_M = M / ROWS, TILES_N = N / COLUMNS;
  static constexpr unsigned TILE_COUNT = TILES_M * TILES_N * GROUPS;
  static constexpr int ITERATIONS = (TILE_COUNT + BLOCK_THREADS - 1) / BLOCK_THREADS;
  static constexpr bool ALL_THREADS_ACTIVE = TILE_COUNT % BLOCK_THREADS == 0;
  static_assert(M % ROWS == 0 && N % COLUMNS == 0 && K % GROUPS == 0);
};

// A matrix in shared memory. Layout::get_offset(row, column) returns an element's offset.
template <class Layout>
struct Matrix : Layout {
  Real* data;

  DEVICE explicit Matrix(int byte_offset) : data(get_shared_pointer<Real>(byte_offset)) {}
  DEVICE Real* get_pointer(unsigned row, unsigned column) const {
    return data + Layout::get_offset(row, column);
  }
};

// The row pitch is an odd multiple of 16 bytes, so eight consecutive rows have no bank conflict.
template <int COLUMNS>
struct PaddedRowLayout {
  static DEVICE constexpr unsigned get_offset(unsigned row, unsigned column) {
    return row * (COLUMNS % 8 ? COLUMNS : COLUMNS + 4) + column;
  }
};
