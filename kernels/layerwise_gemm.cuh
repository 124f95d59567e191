// The GEMM of two packed matrices. A block owns one TILE_ROWS x TILE_COLUMNS tile of the result.
//
// The K loop is a multistage pipeline: stages are copied to a ring buffer in shared memory while
// earlier ones are multiplied. The result tile then overwrites the buffer, so an epilogue can read
// it in any order.
#pragma once
#include "layerwise_stage.cuh"

constexpr int TILE_PITCH = TILE_COLUMNS + 4;
static_assert(TILE_ROWS * TILE_PITCH * sizeof(Real) <= SHARED_BYTES);

// Returns the address of an element of the result tile. Column TILE_COLUMNS holds A's row sums.
DEVICE Real* get_tile_pointer(int row, int column) {
  return get_shared_pointer<Real>(0) + row * TILE_PITCH + column;
}

// Starts the asynchronous copy of the operand at (`mn`, `k`). Out-of-bounds blocks are zero-filled.
template <class Target>
DEVICE void copy_operand(Target target, const Matrix& matrix, int mn, int k) {
  constexpr int VECTORS_PER_PART = PART_BYTES / 16, BLOCKS_PER_ROW = Target::BLOCKS_PER_ROW;
  static_assert(Target::PART_STRIDE % (16 * BLOCK_THREADS) == 0);
  const unsigned thread_block_offset = threadIdx.x / VECTORS_PER_PART;
  const int row_block = (Target::TRANSPOSED ? k : mn) / 8u + thread_block_offset / BLOCKS_PER_ROW;
  const int column_block =
      (Target::TRANSPOSED ? mn : k) / 8u + thread_block_offset % BLOCKS_PER_ROW;
  const int remaining_rows = matrix.row_blocks - row_block;
  const int remaining_columns = matrix.column_blocks - column_block;
  const char* thread_base = matrix.base + threadIdx.x % VECTORS_PER_PART * 16;
  const unsigned first_block = row_block * matrix.column_blocks + column_block;
  // All counts are powers of two, so `thread_block_offset` + `block` has no carry.
#pragma unroll
  for (int block = 0; block < Target::PART_STRIDE / PART_BYTES;
       block += BLOCK_THREADS / VECTORS_PER_PART) {
    const int row_offset = block / BLOCKS_PER_ROW, column_offset = block % BLOCKS_PER_ROW;
    const char* source =
        thread_base +
        Index(first_block + row_offset * matrix.column_blocks + column_offset) * BLOCK_BYTES;
#pragma unroll
    for (int part = 0; part < Target::PART_COUNT; ++part) {
      cp_async(get_shared_pointer<char>(target.get_offset(part, 0, 0) + block * PART_BYTES) +
                   16 * threadIdx.x,
               source + part * PART_BYTES,
               row_offset < remaining_rows && column_offset < remaining_columns);
    }
  }
}

// Returns the number of partial products that are significant with `part_count` parts per operand.
DEVICE constexpr int count_terms(int part_count) { return part_count * (part_count + 1) / 2; }

// Calls visit(index, fetch(index)) for index = begin, begin + step, ... below `end`. It issues
// BATCH_SIZE fetches together, since a load after a store would incur the full memory latency.
template <int BATCH_SIZE, class Fetch, class Visitor>
DEVICE void for_each_index(int begin, int end, int step, Fetch fetch, Visitor visit) {
#pragma unroll 1
  for (; begin < end; begin += BATCH_SIZE * step) {
    decltype(fetch(0)) fetched[BATCH_SIZE];
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; ++k) {
      fetched[k] = fetch(begin + k * step < end ? begin + k * step : begin);
    }
#pragma unroll
    for (int k = 0; k < BATCH_SIZE; ++k) {
      if (begin + k * step < end) visit(begin + k * step, fetched[k]);
    }
  }
}

struct Tile {
  int first_row, first_column;

  // Tiles with the same rows have consecutive block indices, for cache locality.
  static DEVICE Tile from_index(int index, int column_count) {
    const int tiles_per_row = ceil_div(column_count, TILE_COLUMNS);
    return {index / tiles_per_row * TILE_ROWS, index % tiles_per_row * TILE_COLUMNS};
  }

  // Computes the tile over k in [`first_k`, `end_k`). `first_k` is a multiple of 64, and `end_k` is
  // a multiple of 64 or the K extent of both matrices. Split operands use the TERMS largest partial
  // products. If `needs_row_sums`, it also sums the rows of `a`. All threads of the block must
  // call.
  template <bool TRANSPOSE_A, bool TRANSPOSE_B, int TERMS = count_terms(PARTS)>
  DEVICE void compute_gemm(const Matrix& a, const Matrix& b, int first_k, int end_k,
                           bool needs_row_sums = false) const {
    constexpr int PART_COUNT = TERMS > 4 ? 3 : TERMS > 1 ? 2 : 1;
    constexpr int K_BYTES = (TILE_ROWS + TILE_COLUMNS) * PART_COUNT * PART_BYTES / 64;
    constexpr int STAGE_K =
        3 * MAX_STAGE_K * K_BYTES <= SHARED_BYTES ? MAX_STAGE_K : MAX_STAGE_K / 2;
    constexpr int STAGE_BYTES = STAGE_K * K_BYTES;
    constexpr int STAGES = constexpr_min(SHARED_BYTES / STAGE_BYTES, 4);
    static_assert(STAGES >= 2);
    using A = Operand<TRANSPOSE_A, TILE_ROWS, STAGE_K, PART_COUNT>;
    using B = Operand<TRANSPOSE_B, TILE_COLUMNS, STAGE_K, PART_COUNT>;

    const int stage_count = ceil_div(max(end_k - first_k, 0), STAGE_K);
    const int column_count = 8 * (TRANSPOSE_B ? b.column_blocks : b.row_blocks) - first_column;
    const auto copy_stage = [&](int stage) {
      if (stage < stage_count) {
        const int offset = stage % STAGES * STAGE_BYTES;
        copy_operand(A{offset}, a, first_row, first_k + stage * STAGE_K);
        copy_operand(B{offset + A::BYTES}, b, first_column, first_k + stage * STAGE_K);
      }
      cp_async_commit_group();
    };
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) copy_stage(stage);
    Accumulators accumulators = {};
#pragma unroll 1
    for (int stage = 0; stage < stage_count; ++stage) {
      cp_async_wait_group<STAGES - 2>();
      sync_stage();
      // Each of two warpgroups issues its copies while the other uses the tensor cores.
      const bool copies_first = !WGMMA || threadIdx.x < 128;
      if (copies_first) copy_stage(stage + STAGES - 1);
      const int offset = stage % STAGES * STAGE_BYTES;
      // In float32 each stage accumulates from 0, which limits its rounding or truncation error.
      constexpr bool IS_PROMOTED = !MIXED && sizeof(Real) == 4;
      Accumulators stage_accumulators = {};
      multiply_stage<TERMS>(IS_PROMOTED ? stage_accumulators : accumulators, A{offset},
                            B{offset + A::BYTES}, column_count, needs_row_sums);
      if (BLOCK_THREADS > 128 && !copies_first) copy_stage(stage + STAGES - 1);
#pragma unroll
      for (int index = 0; index < IS_PROMOTED * ROW_STEPS * (4 * COLUMN_BLOCKS + 4); ++index) {
        accumulators.data[index % ROW_STEPS][index / ROW_STEPS] +=
            stage_accumulators.data[index % ROW_STEPS][index / ROW_STEPS];
      }
    }
    __syncthreads();
    store_accumulators(accumulators, needs_row_sums);
    __syncthreads();
  }

  // Returns the block of 8 columns that this thread owns in for_each_row.
  DEVICE int get_column_block() const {
    static_assert(BLOCK_THREADS % TILE_COLUMNS == 0);
    return first_column / 8 + threadIdx.x % TILE_COLUMNS / 8;
  }

  // Calls visit(row, fetch(row)) for each of this thread's rows of the tile that is within
  // `matrix`.
  template <int BATCH_SIZE = 1, class Fetch, class Visitor>
  DEVICE void for_each_row(const Matrix& matrix, Fetch fetch, Visitor visit) const {
    if (get_column_block() >= matrix.column_blocks) return;
    const int begin = first_row + threadIdx.x / TILE_COLUMNS * 8 + threadIdx.x % 8;
    const int end = constexpr_min(first_row + TILE_ROWS, 8 * matrix.row_blocks);
    for_each_index<BATCH_SIZE>(begin, end, BLOCK_THREADS / TILE_COLUMNS * 8, fetch, visit);
  }

  DEVICE BlockRow load_row(int row) const {
    return load_vector<8>(get_tile_pointer(row - first_row, 8 * get_column_block() - first_column));
  }

  // Stores get_value(sum, previous) to this tile of the row-major `matrix`. `previous` is the
  // stored element if `read_previous`, and otherwise 0.
  template <class T, class GetValue>
  DEVICE void store_elements(T* matrix, int row_count, int column_count, bool read_previous,
                             GetValue get_value) const {
    const int column = threadIdx.x % TILE_COLUMNS;
    if (first_column + column >= column_count) return;
    T* thread_column = matrix + first_row * column_count + first_column + column;
    for_each_index<16>(
        threadIdx.x / TILE_COLUMNS, constexpr_min(TILE_ROWS, row_count - first_row),
        BLOCK_THREADS / TILE_COLUMNS,
        [&](int row) { return read_previous ? thread_column[row * column_count] : 0; },
        [&](int row, T previous) {
          thread_column[row * column_count] = get_value(*get_tile_pointer(row, column), previous);
        });
  }

  static DEVICE void store_accumulators(const Accumulators& accumulators, bool needs_row_sums) {
#pragma unroll
    for (int row = 0; row < 2 * ROW_STEPS; ++row) {
      Real* destination =
          get_tile_pointer(get_warp_row() + 8 * row + threadIdx.x % WARP_SIZE / 4, 0);
      const Real* pairs = accumulators.data[row / 2] + row % 2 * 2;
      const int column = get_warp_column() + threadIdx.x % 4 * 2;
#pragma unroll
      for (int block = 0; block < COLUMN_BLOCKS; ++block) {
        store_vector<2>(destination + column + 8 * block,
                        {{pairs[4 * block], pairs[4 * block + 1]}});
      }
      if (needs_row_sums && column == 0) destination[TILE_COLUMNS] = pairs[4 * COLUMN_BLOCKS];
    }
  }
};
