// One fused training or evaluation pass over a member's samples, on the FMA pipe:
//
//   G[l] = sum over samples of w delta[l] (x[l-1] + fp delta[l-1])^T, and the metric sums
//
// G is the negative gradient, w the sample weight, and fp the FAST-Prop coefficient.
//
//   inputs           (rows, INPUT_COUNT)
//   targets          (rows, TARGET_WIDTH)
//   params           (members, PARAMETER_COUNT) weights and biases
//   partials         (members, blocks, PARAMETER_COUNT + METRIC_SUM_COUNT) float64, for update.cu
//   needs_fallback   (members, blocks) from tensor_pass.cu, or null to run every block
//   workspaces       (members, blocks, WORKSPACE_BYTES): accumulators and offloaded activations
//
// The grid is (blocks, members, 2). A block owns every gridDim.x-th tile of a member's training
// rows or validation rows. A thread owns a register tile of each GEMM: see plan.cuh.
#include "backward.cuh"

// `subset_mask` has one bit per subset to process. A CUDA graph captures `batch` by value, so the
// host advances `*batch_offset`, which is added to it, between replays.
KERNEL __launch_bounds__(BLOCK_THREADS, MIN_BLOCKS_PER_SM)
    fused_pass(const Real* __restrict__ inputs, const Real* __restrict__ targets,
               const Real* __restrict__ loss_parameter, const Real* __restrict__ sample_weights,
               const Index* __restrict__ splits, const Index* __restrict__ row_indices,
               const Key* __restrict__ shuffle_keys, const Index* __restrict__ batch_offset,
               const double* __restrict__ step_parameters, const Real* __restrict__ params,
               double* __restrict__ partials, const bool* __restrict__ needs_fallback,
               char* __restrict__ workspaces, Index needs_gradient, Index subset_mask, Index batch,
               Index batch_size) {
  // These values are recomputed at each use, so that they occupy no registers in between.
  const auto get_member_settings = [&] {
    return StepParameters{step_parameters, gridDim.y, read_block_index().y};
  };
  const auto get_member_params = [&] {
    return params + Index(read_block_index().y) * PARAMETER_COUNT;
  };
  const auto get_global_block_index = [&] {
    return Index(read_block_index().y) * gridDim.x + read_block_index().x;
  };
  const auto computes_gradient = [&] { return needs_gradient && read_block_index().z == TRAINING; };
  const auto get_tile_start = [&](unsigned iteration) {
    return (Index(iteration) * gridDim.x + read_block_index().x) * TILE_SAMPLES;
  };
  const auto get_sampler = [&] {
    const Index batch_index = batch_size ? batch + *batch_offset : 0;
    return RowSampler{splits,
                      row_indices,
                      shuffle_keys,
                      read_block_index().y,
                      batch_index,
                      batch_size,
                      int(read_block_index().z)};
  };
  const auto has_tile = [&](unsigned iteration) {
    return (subset_mask >> read_block_index().z & 1) &&
           get_tile_start(iteration) < get_sampler().count_positions();
  };

  if (!get_member_settings()[ACTIVE] ||
      (needs_fallback && !needs_fallback[get_global_block_index()])) {
    return;
  }
  Index row[SAMPLES_PER_THREAD];
  if (has_tile(0)) {
    load_resident_parameters(get_member_params());
#pragma unroll
    for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
      row[sample_slot] = get_sampler().get_row(get_tile_start(0) + get_sample_index(sample_slot));
    }
  }
  unsigned iteration = 0;
  do {
    Real metric_sums[METRIC_COUNT] = {};
    GradientAccumulator gradient;
    gradient.workspace = workspaces + get_global_block_index() * WORKSPACE_BYTES;
    gradient.clear_accumulators(computes_gradient());
#pragma unroll 1
    while (has_tile(iteration)) {
#pragma unroll
      for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
        load_inputs(inputs, row[sample_slot], sample_slot);
      }
      run_forward(get_member_params(), gradient.workspace, computes_gradient());
      ++iteration;
#pragma unroll
      for (int sample_slot = 0; sample_slot < SAMPLES_PER_THREAD; ++sample_slot) {
        const Real weight = get_sample_weight(row[sample_slot], sample_weights);
        const Loss loss{LOSS_KIND, loss_parameter};
        get_sample_outputs(sample_slot)
            .evaluate_loss(loss, targets, TARGET_WIDTH, row[sample_slot], weight, metric_sums);
        if (FAST_PROP_ENABLED && get_sample_lane() == 0) {
          get_shared_pointer<Real>(FAST_PROP_FACTORS_OFFSET)[get_sample_index(sample_slot)] =
              compute_fast_prop_factor(get_member_settings()[FAST_PROP], weight);
        }
        row[sample_slot] =
            get_sampler().get_row(get_tile_start(iteration) + get_sample_index(sample_slot));
        prefetch_row<INPUT_COUNT>(inputs, row[sample_slot]);
        prefetch_row<TARGET_WIDTH>(targets, row[sample_slot]);
      }
      __syncthreads();
      if (computes_gradient()) run_backward(get_member_params(), gradient);
      if (iteration % FLUSH_TILES == 0) break;
    }
    double* partial = partials + get_global_block_index() * (PARAMETER_COUNT + METRIC_SUM_COUNT);
    const bool accumulate = iteration > FLUSH_TILES;
    flush_metric_sums(metric_sums, get_shared_pointer<double>(SCRATCH_OFFSET),
                      partial + PARAMETER_COUNT + read_block_index().z * METRIC_COUNT, accumulate);
    if (computes_gradient()) gradient.flush_accumulators(partial, accumulate);
  } while (has_tile(iteration));
}
