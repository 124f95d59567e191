// Elementwise kernels of the layer-wise path: operand packing, and the output layer, x = f(y) with
// its loss and deltas. layerwise_layers.cu has the GEMMs. Layer sizes and activation functions are
// run-time arguments, so one compilation serves every network.
//
//   layer_table   a Header and one Layer per layer: see layerwise_chunk.cuh
//   params        (members, parameter_count) weights and biases
//   scales        (group, layers) Scale records for mixed-precision training, otherwise null
//
// The grids are (blocks, members of the group). In packing, a thread owns 8 elements of a row. In
// the output layer, THREADS_PER_SAMPLE threads own one sample.
#include "layerwise_outputs.cuh"

// A thread packs one BlockRow. Consecutive threads take the rows of one 8 x 8 block.
struct BlockRowIndex {
  int row, column_block;

  DEVICE BlockRowIndex(unsigned block, const Matrix& matrix) {
    const unsigned index = block * BLOCK_THREADS + threadIdx.x;
    row = index / 8 / matrix.column_blocks * 8 + index % 8;
    column_block = index / 8 % matrix.column_blocks;
  }
};

DEVICE void pack_weights(const Chunk& chunk, const Real* member_params, float* scales, int block) {
  for (int layer = 1;; ++layer) {
    const Matrix weights = chunk.get_weights(layer);
    const int block_count = ceil_div(8 * weights.row_blocks * weights.column_blocks, BLOCK_THREADS);
    if (block >= block_count) {
      block -= block_count;
      continue;
    }
    const BlockRowIndex index(block, weights);
    const int fan_in = chunk.get_unit_count(layer - 1), first_column = 8 * index.column_block;
    const BlockRow block_row = load_block_row(
        member_params + chunk.layers[layer].params_offset + index.row * fan_in + first_column,
        index.row < chunk.get_unit_count(layer) ? fan_in - first_column : 0);
    if (index.row / 8 < weights.row_blocks) {
      weights.store_row(index.row, index.column_block, block_row);
    }
    if (MIXED && scales) {
      update_amax(&chunk.get_scale(scales, layer).weight_amax, compute_amax(block_row));
    }
    return;
  }
}

// The first `input_blocks` blocks pack the chunk's inputs, and the rest pack the weights. If
// `has_invalid_input` is not null, an out-of-range input sets it and makes the row's outputs NaN.
KERNEL pack_operands(const Index* __restrict__ layer_table, char* workspaces, char* shared_inputs,
                     const double* __restrict__ step_parameters, Index first_member,
                     Index sample_count, const Real* __restrict__ params,
                     const Real* __restrict__ inputs, const Index* __restrict__ splits,
                     const Index* __restrict__ row_indices, const Key* __restrict__ shuffle_keys,
                     const Index* __restrict__ batch_offset, Index batch, Index batch_size,
                     Index subset, Index start_index, float* scales, bool* has_invalid_input,
                     Index input_blocks) {
  const Chunk chunk(layer_table, workspaces, shared_inputs, sample_count);
  const bool is_active = chunk.is_active(step_parameters, first_member);
  if (blockIdx.x >= input_blocks) {
    const Real* member_params = params + (first_member + blockIdx.y) * chunk.header.parameter_count;
    if (is_active) pack_weights(chunk, member_params, scales, blockIdx.x - input_blocks);
    return;
  }
  const Matrix activations = chunk.get_activations(0);
  const BlockRowIndex index(blockIdx.x, activations);
  if ((shared_inputs ? blockIdx.y > 0 : !is_active) || index.row / 8 >= activations.row_blocks) {
    return;
  }
  const ChunkRows rows(splits, row_indices, shuffle_keys, batch_offset, first_member, batch,
                       batch_size, subset, start_index);
  const Index row = rows.find_row(chunk, index.row);
  const int unit_count = chunk.get_unit_count(0), first_column = 8 * index.column_block;
  BlockRow block_row = load_block_row(inputs + row * unit_count + first_column,
                                      row == NO_ROW ? 0 : unit_count - first_column);
#pragma unroll
  for (Real& input : block_row.data) {
    if (!has_invalid_input || is_valid_input(input, MIXED)) continue;
    *has_invalid_input = true;
    input = __uint_as_float(0x7FC00000);
  }
  activations.store_row(index.row, index.column_block, block_row);
}

DEVICE void pack_scaled_deltas(const Chunk& chunk, Real inverse_scale) {
  const Real* deltas = chunk.get_preactivations(get_sample_index());
  store_output_deltas(chunk, [&](int unit) { return deltas[unit] * (1 / inverse_scale); });
}

// Overwrites the output pre-activations with the weighted deltas, and writes the block's metric
// sums. If `needs_gradient`, it packs the deltas or, in mixed precision, records their amax for
// pack_output_deltas.
KERNEL evaluate_loss(const Index* __restrict__ layer_table, char* workspaces,
                     const double* __restrict__ step_parameters, Index first_member,
                     Index sample_count, const Real* __restrict__ targets, Index target_width,
                     Index loss, const Real* __restrict__ loss_parameter,
                     const Real* __restrict__ sample_weights, const Index* __restrict__ splits,
                     const Index* __restrict__ row_indices, const Key* __restrict__ shuffle_keys,
                     const Index* __restrict__ batch_offset, Index batch, Index batch_size,
                     Index subset, Index start_index, float* scales, Index needs_gradient) {
  const Chunk chunk(layer_table, workspaces, nullptr, sample_count);
  if (!chunk.is_active(step_parameters, first_member)) return;
  const ChunkRows rows(splits, row_indices, shuffle_keys, batch_offset, first_member, batch,
                       batch_size, subset, start_index);
  const Index row = rows.find_row(chunk, get_sample_index());
  const SampleOutputs<THREADS_PER_SAMPLE> outputs = get_sample_outputs(chunk);
  Real metric_sums[METRIC_COUNT] = {};
  outputs.evaluate_loss({int(loss), loss_parameter}, targets, target_width, row,
                        get_sample_weight(row, sample_weights), metric_sums);
  // The barriers in this call also make the other lanes' deltas visible to this thread.
  flush_metric_sums(metric_sums, get_shared_pointer<double>(0), chunk.get_metric_sums(blockIdx.x),
                    false);
  if (!needs_gradient) return;
  if constexpr (!MIXED) return pack_scaled_deltas(chunk, 1);
  Real amax = 0;
  for (int unit = outputs.first_unit; unit < outputs.unit_count; unit += THREADS_PER_SAMPLE) {
    amax = fmax(amax, fabs(outputs.preactivations[unit]));
  }
  update_amax(&chunk.get_scale(scales, chunk.header.last_layer).delta_amax, amax);
}

KERNEL pack_output_deltas(const Index* __restrict__ layer_table, char* workspaces,
                          const double* __restrict__ step_parameters, Index first_member,
                          Index sample_count, float* scales) {
  const Chunk chunk(layer_table, workspaces, nullptr, sample_count);
  if (!chunk.is_active(step_parameters, first_member)) return;
  Scale& scale = chunk.get_scale(scales, chunk.header.last_layer);
  const float inverse_scale = Scale::choose_inverse_scale(scale.delta_amax);
  if (blockIdx.x == 0 && threadIdx.x == 0) scale.inverse_scale = inverse_scale;
  pack_scaled_deltas(chunk, inverse_scale);
}

// Writes the chunk's rows of `outputs`, which is (members, row_count, output units).
KERNEL store_outputs(const Index* __restrict__ layer_table, char* workspaces, Index first_member,
                     Index sample_count, Real* __restrict__ outputs, Index row_count,
                     Index start_index) {
  const Chunk chunk(layer_table, workspaces, nullptr, sample_count);
  const SampleOutputs<THREADS_PER_SAMPLE> sample_outputs = get_sample_outputs(chunk);
  const Index row = (first_member + blockIdx.y) * row_count + start_index + get_sample_index();
  sample_outputs.store_predictions(outputs + row * sample_outputs.unit_count, true, nullptr);
}
