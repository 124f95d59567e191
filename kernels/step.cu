// The control kernels of a training step that the host does not wait for. They run around the pass
// and the kernels of update.cu: see bpgpu/backends/cuda/step_queue.py.
//
//   step_counters   (members) number of steps so far; a step's slot is its counter modulo
//   `capacity` invalid_step    1 + the counter of the last step whose batch failed validate_batch
//   is_nonfinite    (members) set by reduce_partials, and cleared here
//   rate_log        (capacity, members) learning rates
//   step_log        (capacity, members, METRIC_COUNT + 1): the training metric sums, then the
//   status
#include "outputs.cuh"

// Makes rows 0 to `sample_count` each member's training rows. A thread owns one member. If
// `step_parameters` is not null, also resets them to those of an active member.
KERNEL write_splits(Index* __restrict__ splits, double* __restrict__ step_parameters, Index members,
                    Index sample_count) {
  const Index member = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (member >= members) return;
  reinterpret_cast<Split*>(splits)[member] = {{{0, sample_count, 0}, {}}, 0, sample_count, 0, 0};
  for (int row = 0; step_parameters && row <= RESTORE; ++row) {
    step_parameters[row * members + member] = row == ACTIVE;
  }
}

// Checks what a finite loss does not imply: that sample weights are not negative, and that targets
// are from bounds[0] to bounds[1]. If `has_classes`, they must be integers, or rows that sum to 1.
KERNEL validate_batch(const Real* __restrict__ targets, const Real* __restrict__ sample_weights,
                      const double* __restrict__ bounds, const Index* __restrict__ step_counters,
                      Index* invalid_step, Index sample_count, Index target_width,
                      Index has_classes) {
  const Index row = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= sample_count) return;
  bool is_valid = !sample_weights || sample_weights[row] >= 0;
  double sum = 0;
  for (Index column = 0; column < target_width; ++column) {
    const double target = targets[row * target_width + column];
    is_valid &= bounds[0] <= target && target <= bounds[1];
    sum += target;
  }
  if (is_valid && has_classes) {
    is_valid = target_width == 1 ? sum == double(Index(sum)) : fabs(sum - 1) <= bounds[2];
  }
  if (!is_valid) *invalid_step = step_counters[0] + 1;
}

// Returns whether this thread's share of `count` values is valid. `values` may be null.
DEVICE bool scan_values(const Real* values, Index count, bool is_mixed) {
  bool is_valid = true;
  for (Index index = threadIdx.x; values && index < count; index += blockDim.x) {
    is_valid &= is_valid_input(values[index], is_mixed);
  }
  return is_valid;
}

// Logs the step, and tells update_parameters to apply it, to skip it if the batch is invalid, or to
// roll back if the member diverged. The grid is (1, members), with one warp per block.
KERNEL check_step(const Real* __restrict__ inputs, const Real* __restrict__ targets,
                  const Real* __restrict__ sample_weights, const Real* __restrict__ target_jacobian,
                  const double* __restrict__ metric_sums, const double* __restrict__ rate_log,
                  const Index* __restrict__ invalid_step, bool* is_nonfinite, Index* step_counters,
                  double* __restrict__ gradient_sums, double* __restrict__ step_parameters,
                  double* __restrict__ step_log, Index sample_count, Index input_count,
                  Index target_width, Index jacobian_width, Index parameter_count, Index capacity,
                  Index is_mixed) {
  const Index member = blockIdx.y, members = gridDim.y;
  const bool has_failed = is_nonfinite[member];
  bool is_valid = true;
  if (has_failed) {
    is_valid = scan_values(inputs, sample_count * input_count, is_mixed) &&
               scan_values(targets, sample_count * target_width, false) &&
               scan_values(sample_weights, sample_count, false) &&
               scan_values(target_jacobian, sample_count * jacobian_width, false);
  }
  is_valid = warp_reduce_sum<WARP_SIZE>(Real(!is_valid)) == 0;
  __syncthreads();
  if (threadIdx.x > 0) return;

  const Index counter = step_counters[member]++, entry = counter % capacity * members + member;
  const int status = !is_valid || *invalid_step == counter + 1 ? STEP_INVALID
                     : has_failed                              ? STEP_DIVERGED
                                                               : STEP_APPLIED;
  is_nonfinite[member] = false;
  step_parameters[LEARNING_RATE * members + member] = rate_log[entry];
  step_parameters[SAVE_ROLLBACK * members + member] = status == STEP_APPLIED;
  step_parameters[RESTORE * members + member] = status == STEP_DIVERGED;
  // update_parameters skips a member whose sample weights sum to 0.
  if (status != STEP_APPLIED) gradient_sums[member * (parameter_count + 1) + parameter_count] = 0;
  for (int metric = 0; metric < METRIC_COUNT; ++metric) {
    step_log[entry * (METRIC_COUNT + 1) + metric] = metric_sums[member * METRIC_SUM_COUNT + metric];
  }
  step_log[entry * (METRIC_COUNT + 1) + METRIC_COUNT] = status;
}
