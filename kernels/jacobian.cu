// Jacobian kernels for Levenberg-Marquardt, J = sqrt(w H) dy/dparams, where y is the output
// pre-activation, H the loss's Gauss-Newton curvature and w the sample weight.
//
// The arrays and arguments are those of layerwise.cu. The group has two members: the parameters at
// which J is evaluated, and the trial parameters. Output deltas are written to the first member's
// workspace, and layerwise_layers.cu backpropagates them. Mixed precision is not supported.
//
// In the first two kernels, THREADS_PER_SAMPLE threads own one sample.
#include "layerwise_outputs.cuh"

struct Sample {
  const Real* targets;
  Real weight;
  bool is_class_index;

  DEVICE Sample(const Chunk& chunk, const Real* all_targets, int target_width,
                const Real* sample_weights, const Index* splits, const Index* row_indices,
                Index start_index) {
    const ChunkRows rows(splits, row_indices, nullptr, nullptr, 0, 0, 0, TRAINING, start_index);
    const Index row = rows.find_row(chunk, get_sample_index());
    targets = row == NO_ROW ? nullptr : all_targets + row * target_width;
    weight = get_sample_weight(row, sample_weights);
    is_class_index = target_width < chunk.get_unit_count(chunk.header.last_layer);
  }

  DEVICE Real get_target(int unit) const {
    return !targets ? 0 : is_class_index ? Real(*targets == unit) : targets[unit];
  }
};

// Computes the output deltas from the trial's outputs and the derivatives at which J is evaluated,
// and the trial's metric sums.
KERNEL evaluate_trial(const Index* __restrict__ layer_table, char* workspaces, Index sample_count,
                      const Real* __restrict__ targets, Index target_width, Index loss,
                      const Real* __restrict__ loss_parameter,
                      const Real* __restrict__ sample_weights, const Index* __restrict__ splits,
                      const Index* __restrict__ row_indices, Index start_index,
                      Index trial_member) {
  const Chunk chunk(layer_table, workspaces, nullptr, sample_count);
  const Sample sample(chunk, targets, target_width, sample_weights, splits, row_indices,
                      start_index);
  const auto trial =
      get_sample_outputs(Chunk(layer_table, workspaces, nullptr, sample_count, trial_member));
  Real metric_sums[METRIC_COUNT] = {};
  if (trial.first_unit == 0) metric_sums[WEIGHT_SUM] = sample.weight;
  store_output_deltas(chunk, [&](int unit) {
    const Real y = trial.preactivations[unit], target = sample.get_target(unit);
    const Real derivative =
        trial.compute_activation(chunk.get_preactivations(get_sample_index())[unit]).derivative;
    const Activation output{trial.compute_activation(y).value, derivative};
    metric_sums[SQUARED_ERROR_SUM] +=
        sample.weight * (target - output.value) * (target - output.value);
    return Loss{int(loss), loss_parameter}.compute_delta(
        sample.weight, target, output, trial.kind == SOFTMAX ? trial.log_softmax(y) : y,
        metric_sums[LOSS_SUM]);
  });
  flush_metric_sums(metric_sums, get_shared_pointer<double>(0), chunk.get_metric_sums(blockIdx.x),
                    false);
}

// Sets the output deltas to column `root_index` of the square root of the loss's curvature, as
// defined in bpgpu/network/loss.py.
KERNEL seed_curvature_root(const Index* __restrict__ layer_table, char* workspaces,
                           Index sample_count, const Real* __restrict__ targets, Index target_width,
                           Index loss, const Real* __restrict__ loss_parameter,
                           const Real* __restrict__ sample_weights,
                           const Index* __restrict__ splits, const Index* __restrict__ row_indices,
                           Index start_index, Index root_index) {
  const Chunk chunk(layer_table, workspaces, nullptr, sample_count);
  const Sample sample(chunk, targets, target_width, sample_weights, splits, row_indices,
                      start_index);
  const SampleOutputs<THREADS_PER_SAMPLE> outputs = get_sample_outputs(chunk);
  const auto get_output = [&](int unit) {
    return outputs.compute_activation(outputs.preactivations[unit]);
  };
  Real tail_sum = 0, magnitude = 0;
  for (int unit = root_index + 1 + outputs.first_unit;
       outputs.kind == SOFTMAX && unit < outputs.unit_count; unit += THREADS_PER_SAMPLE) {
    tail_sum += get_output(unit).value;
  }
  tail_sum = warp_reduce_sum<THREADS_PER_SAMPLE>(tail_sum) + Real(1e-30);
  if (outputs.unit_count) {
    const Activation output = get_output(root_index);
    magnitude = outputs.kind == SOFTMAX
                    ? sqrt(output.value * (tail_sum / (output.value + tail_sum)))
                    : Loss{int(loss), loss_parameter}.compute_curvature_root(
                          sample.get_target(root_index), output);
    magnitude *= sqrt(sample.weight);
  }
  store_output_deltas(chunk, [&](int unit) -> Real {
    if (unit == root_index) return magnitude;
    return unit > root_index && outputs.kind == SOFTMAX
               ? get_output(unit).value / tail_sum * -magnitude
               : 0;
  });
}

// Writes the chunk's J^T to `jacobian`, a packed (parameter_count, sample_count) matrix with
// `part_count` parts. A thread owns one parameter for JACOBIAN_SAMPLES samples. The grid is (sample
// blocks, parameter blocks).
KERNEL build_jacobian(const Index* __restrict__ layer_table, char* workspaces, char* shared_inputs,
                      Index sample_count, char* __restrict__ jacobian, Index part_count) {
  const Chunk chunk(layer_table, workspaces, shared_inputs, sample_count, 0);
  const int parameter = blockIdx.y * BLOCK_THREADS + threadIdx.x,
            parameter_count = chunk.header.parameter_count;
  const Matrix transposed(jacobian, parameter_count, sample_count);
  if (parameter / 8 >= transposed.row_blocks) return;
  int layer = chunk.header.last_layer;
  while (parameter < chunk.layers[layer].params_offset) --layer;
  const int index = parameter - chunk.layers[layer].params_offset;
  const int fan_in = chunk.get_unit_count(layer - 1);
  const int bias_index = index - chunk.get_unit_count(layer) * fan_in;
  const int unit = bias_index < 0 ? index / fan_in : bias_index, input_index = index % fan_in;
  const Matrix deltas = chunk.get_deltas(layer), activations = chunk.get_activations(layer - 1);
  const int begin = blockIdx.x * (JACOBIAN_SAMPLES / 8);
  const int end = constexpr_min(begin + JACOBIAN_SAMPLES / 8, transposed.column_blocks);
  for (int block = begin; block < end; ++block) {
    BlockRow block_row = {};
#pragma unroll
    for (int k = 0; k < 8 && parameter < parameter_count; ++k) {
      const Real value = activations.get_element(8 * block + k, input_index);
      block_row.data[k] = deltas.get_element(8 * block + k, unit) * (bias_index < 0 ? value : 1);
    }
    transposed.store_row(parameter, block, block_row, part_count);
  }
}

// Computes matrix = factors factors^T * (sum of `slice_sums`) + diag(diagonal) in the upper
// triangle, and 0 below it. The grid is (column blocks, rows).
KERNEL assemble_matrix(const double* __restrict__ slice_sums, const double* __restrict__ factors,
                       const double* __restrict__ diagonal, double* __restrict__ matrix,
                       Index parameter_count, Index slice_count) {
  const Index row = blockIdx.y, column = blockIdx.x * BLOCK_THREADS + threadIdx.x;
  if (column >= parameter_count) return;
  double sum = 0;
#pragma unroll 4
  for (Index slice = 0; slice < (column >= row ? slice_count : 0); ++slice) {
    sum += slice_sums[(slice * parameter_count + row) * parameter_count + column];
  }
  matrix[row * parameter_count + column] =
      factors[row] * factors[column] * sum + (row == column ? diagonal[row] : 0);
}
