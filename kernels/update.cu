// Gradient reduction and the optimizer step, params += increment(G), with the update rules of
// bpgpu/optim/updates.py. G is the negative gradient.
//
//   partials          (members, partial_count, parameter_count + METRIC_SUM_COUNT) float64, or null
//   float_partials    the same in float32 with an even row pitch, from tensor_pass.cu, or null
//   needs_fallback    (members, partial_count): selects the float64 row if both arrays exist
//   gradient_sums     (members, parameter_count + 1) float64: masked G, then the sample weight sum
//   metric_sums       (members, METRIC_SUM_COUNT) float64
//   masks, params, best_params, rollback_params, moment1, moment2   (members, parameter_count)
//   optimizer_table   (members, OPTIMIZER_COLUMNS)
//   learning_rates    (members) float64
//   is_nonfinite      (members) or null: set if one of the member's sums is NaN or infinite
//   has_overflow      one flag or null: set if an updated parameter is NaN or infinite
//   snapshots         (epochs, members, parameter_count)
//
// The grids are (blocks, members). A block owns a range of columns, and a thread one column.
#include "common.cuh"

struct Partials {
  const double* doubles;
  const float* floats;
  const bool* needs_fallback;
  Index parameter_count, partial_count;

  // Sums one column over a member's partials `first_partial`, `first_partial` + `stride`, ...
  DEVICE double sum_column(Index member, Index column, unsigned first_partial = 0,
                           unsigned stride = 1) const {
    const Index column_count = parameter_count + METRIC_SUM_COUNT;
    double sum = 0;
#pragma unroll 8
    for (Index partial_index = first_partial; partial_index < partial_count;
         partial_index += stride) {
      const Index slot = member * partial_count + partial_index;
      const bool is_double = needs_fallback ? needs_fallback[slot] : !floats;
      sum += is_double ? doubles[slot * column_count + column]
                       : floats[slot * (column_count + column_count % 2) + column];
    }
    return sum;
  }
};

// Each group of `column_warps` warps owns 32 columns and splits their partials among its warps. The
// summation order is deterministic. `start_index` is the first column, which skips G after an
// evaluation pass.
KERNEL reduce_partials(const double* __restrict__ partials,
                       const float* __restrict__ float_partials,
                       const bool* __restrict__ needs_fallback, const bool* __restrict__ masks,
                       const double* __restrict__ step_parameters,
                       double* __restrict__ gradient_sums, double* __restrict__ metric_sums,
                       bool* is_nonfinite, Index parameter_count, Index partial_count,
                       Index column_warps, Index start_index, Index accumulate_gradients,
                       Index accumulate_metrics) {
  const unsigned warps_per_column = column_warps;
  const unsigned global_warp = (blockIdx.x * blockDim.x + threadIdx.x) / WARP_SIZE;
  const unsigned warp = global_warp % warps_per_column;
  const Index member = blockIdx.y;
  const Index column =
      start_index + global_warp / warps_per_column * WARP_SIZE + threadIdx.x % WARP_SIZE;
  const Index column_count = parameter_count + METRIC_SUM_COUNT;
  double* thread_sums = reinterpret_cast<double*>(get_shared_memory());
  const bool is_summed =
      column < column_count && StepParameters{step_parameters, gridDim.y, member}[ACTIVE];
  const Partials partial_sums{partials, float_partials, needs_fallback, parameter_count,
                              partial_count};
  double sum = is_summed ? partial_sums.sum_column(member, column, warp, warps_per_column) : 0;
  thread_sums[threadIdx.x] = sum;
  __syncthreads();
  if (warp > 0 || column >= column_count) return;
  for (unsigned other_warp = 1; other_warp < warps_per_column; ++other_warp) {
    sum += thread_sums[threadIdx.x + other_warp * WARP_SIZE];
  }
  if (is_nonfinite && sum - sum != 0) is_nonfinite[member] = true;

  static_assert(TRAINING == 0 && WEIGHT_SUM == 0, "the sum of the sample weights must follow G");
  if (start_index == 0 && column <= parameter_count) {
    const bool is_pruned =
        masks && column < parameter_count && !masks[member * parameter_count + column];
    double& total = gradient_sums[member * (parameter_count + 1) + column];
    total = is_pruned ? 0 : accumulate_gradients ? total + sum : sum;
  }
  if (column >= parameter_count) {
    double& total = metric_sums[member * METRIC_SUM_COUNT + column - parameter_count];
    total = accumulate_metrics ? total + sum : sum;
  }
}

struct OptimizerStep {
  double learning_rate, momentum;
  Index step_index;
  const double* constants;
};

// Each update rule returns the parameter's increment and updates its optimizer state.
DEVICE double compute_momentum_update(double negative_gradient, double decay, Real& velocity,
                                      OptimizerStep step) {
  const double increment =
      step.learning_rate * (negative_gradient - decay) + step.momentum * velocity;
  velocity = increment;
  return increment;
}

DEVICE double compute_rprop_update(double negative_gradient, double decay, Real& previous_sign,
                                   Real& step_size, OptimizerStep step) {
  const double increase = step.constants[0], decrease = step.constants[1];
  const double sign = (negative_gradient > decay) - (negative_gradient < decay);
  const double sign_product = sign * previous_sign;
  double next_step_size = step_size == 0 ? step.learning_rate : step_size;
  next_step_size *= sign_product > 0 ? increase : sign_product < 0 ? decrease : 1;
  next_step_size = fmin(fmax(next_step_size, step.constants[2]), step.constants[3]);
  step_size = next_step_size;
  previous_sign = sign_product < 0 ? 0 : sign;
  return previous_sign * next_step_size;
}

DEVICE double compute_power(double base, Index exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
  return result;
}

DEVICE double compute_adam_update(double negative_gradient, double decay, Real& first_moment,
                                  Real& second_moment, OptimizerStep step) {
  const double beta1 = step.constants[0], beta2 = step.constants[1], epsilon = step.constants[2];
  const double next_first_moment = beta1 * first_moment + (1 - beta1) * negative_gradient;
  const double next_second_moment =
      beta2 * second_moment + (1 - beta2) * negative_gradient * negative_gradient;
  const double denominator =
      sqrt(next_second_moment / (1 - compute_power(beta2, step.step_index))) + epsilon;
  first_moment = next_first_moment;
  second_moment = next_second_moment;
  return step.learning_rate *
         (next_first_moment / ((1 - compute_power(beta1, step.step_index)) * denominator) - decay);
}

// A thread owns one parameter. `step_counts` is (members, blocks): a counter shared between blocks
// could be incremented before another block had read it. If `partial_count` > 0, this kernel also
// performs the reduction of reduce_partials, and does not access `gradient_sums`.
KERNEL update_parameters(const double* __restrict__ gradient_sums, const bool* __restrict__ masks,
                         const bool* __restrict__ is_weight,
                         const double* __restrict__ optimizer_table,
                         const double* __restrict__ step_parameters,
                         const double* __restrict__ learning_rates, Real* __restrict__ params,
                         Real* __restrict__ best_params, Real* __restrict__ rollback_params,
                         Real* __restrict__ moment1, Real* __restrict__ moment2, Index* step_counts,
                         Index parameter_count, Index use_mean_gradient, Index needs_gradient,
                         const double* __restrict__ partials,
                         const float* __restrict__ float_partials,
                         const bool* __restrict__ needs_fallback, double* __restrict__ metric_sums,
                         bool* has_overflow, Index partial_count, Index accumulate_metrics) {
  const Index member = blockIdx.y, column = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  const StepParameters member_settings{step_parameters, gridDim.y, member};
  const bool is_active = member_settings[ACTIVE];
  const bool should_restore = is_active && member_settings[RESTORE];
  const Partials partial_sums{partials, float_partials, needs_fallback, parameter_count,
                              partial_count};
  const auto get_sum = [&](Index index) {
    return !is_active      ? 0
           : partial_count ? partial_sums.sum_column(member, index)
                           : gradient_sums[member * (parameter_count + 1) + index];
  };
  if (partial_count && column < METRIC_SUM_COUNT) {
    double& total = metric_sums[member * METRIC_SUM_COUNT + column];
    total = (accumulate_metrics ? total : 0) + get_sum(parameter_count + column);
  }
  const double weight_sum = needs_gradient ? get_sum(parameter_count) : 0;
  const double gradient_sum = needs_gradient && column < parameter_count ? get_sum(column) : 0;
  const bool should_step = is_active && !should_restore && weight_sum > 0;
  Index& step_count = step_counts[member * gridDim.x + blockIdx.x];
  const Index step_index = should_restore ? 0 : step_count + should_step;
  __syncthreads();
  if (threadIdx.x == 0) step_count = step_index;
  if (column >= parameter_count) return;

  const Index index = member * parameter_count + column;
  if (member_settings[SAVE_BEST]) best_params[index] = params[index];
  if (should_restore) {
    params[index] = rollback_params[index];
    moment1[index] = moment2[index] = 0;
  } else if (is_active && member_settings[SAVE_ROLLBACK]) {
    rollback_params[index] = params[index];
  }
  if (!should_step) return;

  const double* optimizer = optimizer_table + member * OPTIMIZER_COLUMNS;
  const OptimizerStep step{learning_rates[member], member_settings[MOMENTUM], step_index,
                           optimizer + OPTIMIZER_CONSTANTS};
  const double negative_gradient =
      (partial_count && !masks[index] ? 0 : gradient_sum) / (use_mean_gradient ? weight_sum : 1);
  const double decay = is_weight[column] ? optimizer[WEIGHT_DECAY] * params[index] : 0;
  const double increment =
      optimizer[OPTIMIZER_KIND] == OPTIMIZER_ADAM
          ? compute_adam_update(negative_gradient, decay, moment1[index], moment2[index], step)
      : optimizer[OPTIMIZER_KIND] == OPTIMIZER_RPROP
          ? compute_rprop_update(negative_gradient, decay, moment1[index], moment2[index], step)
          : compute_momentum_update(negative_gradient, decay, moment1[index], step);
  if (!masks[index]) return;
  const Real updated = params[index] + increment;
  params[index] = updated;
  if (has_overflow && updated - updated != 0) *has_overflow = true;
}

// Copies each member's snapshot of epoch `epochs[member]` to `best_params`, unless that is -1.
KERNEL copy_best_weights(const Real* __restrict__ snapshots, const Index* __restrict__ epochs,
                         Real* __restrict__ best_params, Index parameter_count) {
  const Index member = blockIdx.y, column = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (column >= parameter_count || epochs[member] < 0) return;
  best_params[member * parameter_count + column] =
      snapshots[(epochs[member] * gridDim.y + member) * parameter_count + column];
}
