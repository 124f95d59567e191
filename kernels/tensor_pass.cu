// One training or evaluation pass over a member's samples on tensor cores, as in fused_pass.cu:
//
//   G[l] = sum over samples of w delta[l] (x[l-1] + fp delta[l-1])^T, and the metric sums
//
//   inputs           (rows, INPUT_COUNT)
//   targets          (rows, TARGET_WIDTH)
//   params           (members, PARAMETER_COUNT) weights and biases
//   float_partials   (members, blocks, PARTIAL_PITCH): G and the metric sums, for update.cu
//   needs_fallback   (members, blocks): in float32, the blocks that fused_pass.cu must recompute
//   workspaces       (members, blocks, chunk_tiles, CHECKPOINT_WORDS, BLOCK_THREADS) words
//
// The grid is (blocks, members). A block owns every gridDim.x-th tile, and processes `chunk_tiles`
// at a time. A thread owns the fragment described in tensor_fragment.cuh. A network of several
// segments uses activation checkpointing: a forward sweep stores each segment's input, and the
// backward sweep recomputes the layers in between.
#include "tensor_stages.cuh"

// `subset_mask` has one bit per subset to process. A CUDA graph captures `batch` by value, so the
// host advances `*batch_offset`, which is added to it, between replays.
KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    tensor_pass(const float* __restrict__ inputs, const float* __restrict__ targets,
                const float* __restrict__ loss_parameter, const float* __restrict__ sample_weights,
                const Index* __restrict__ splits, const Index* __restrict__ row_indices,
                const Key* __restrict__ shuffle_keys, const Index* __restrict__ batch_offset,
                const double* __restrict__ step_parameters, const float* __restrict__ params,
                float* __restrict__ float_partials, bool* __restrict__ needs_fallback,
                char* __restrict__ workspaces, Index chunk_tiles, Index needs_gradient,
                Index subset_mask, Index batch, Index batch_size) {
  if (!StepParameters{step_parameters, gridDim.y, blockIdx.y}[ACTIVE]) return;
  const ChunkArrays arrays{inputs, params, workspaces, chunk_tiles};
  RangeCheck range_check;
#pragma unroll 1
  for (int subset = TRAINING; subset <= VALIDATION; ++subset) {
    const auto get_sampler = [&] {
      const Index batch_index = batch_size ? batch + *batch_offset : 0;
      return RowSampler{splits,      row_indices, shuffle_keys, read_block_index().y,
                        batch_index, batch_size,  subset};
    };
    const auto find_row = [&](Index position) { return get_sampler().get_row(position); };
    const bool computes_gradient = needs_gradient && subset == TRAINING;
    const bool is_contiguous = !batch_size && !get_sampler().get_split().spans[subset].is_indexed;
    // The first chunk initializes the partial sums, even if it has no tiles.
    for (int first_tile = 0;; first_tile += chunk_tiles) {
      const int block_tile_count =
          subset_mask >> subset & 1 ? count_block_tiles(get_sampler().count_positions()) : 0;
      if (first_tile > 0 && first_tile >= block_tile_count) break;
      const Chunk chunk{arrays, find_row, is_contiguous, first_tile,
                        constexpr_min<int>(chunk_tiles, block_tile_count - first_tile)};
      const Pass pass{targets,        loss_parameter, sample_weights,   step_parameters,
                      float_partials, subset,         computes_gradient};
      chunk.run_sweeps(range_check);
      pass.run_top_segment(chunk, range_check);
      if (computes_gradient) pass.run_lower_segments(chunk, range_check);
    }
    // Validation rows must not mask a failed range check of the training rows.
    range_check.write_fallback_flag(needs_fallback + get_global_block_index(), subset != TRAINING);
  }
}
