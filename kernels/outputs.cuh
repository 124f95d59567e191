// The output layer of one sample: x = f(y), its weighted deltas, and the metric sums.
#pragma once
#include "loss.cuh"
#include "row_sampler.cuh"

// Inference validates each input on loading it, which saves the host a separate pass over the data.
DEVICE bool is_valid_input(Real input, bool mixed) {
  return mixed ? fabs(input) <= Real(MAX_FLOAT16) : input - input == 0;
}

// The output activation of one sample, including the softmax normalization.
struct OutputLayer {
  int kind;
  Real max_logit = 0, log_sum_exp = 0;

  // for_each_logit(visit) calls visit(y) for each of this lane's pre-activations. All lanes of the
  // warp must call.
  template <int THREADS_PER_SAMPLE, class ForEachLogit>
  static DEVICE OutputLayer from_logits(int kind, ForEachLogit for_each_logit) {
    if (kind != SOFTMAX) return {kind};
    Real max_logit = -Real(3e38), exp_sum = 0;
    for_each_logit([&](Real y) { max_logit = fmax(max_logit, y); });
    max_logit = warp_reduce_max<THREADS_PER_SAMPLE>(max_logit);
    for_each_logit([&](Real y) { exp_sum += compute_exp(y - max_logit); });
    return {kind, max_logit, log(warp_reduce_sum<THREADS_PER_SAMPLE>(exp_sum))};
  }

  DEVICE Real log_softmax(Real y) const { return y - max_logit - log_sum_exp; }

  DEVICE Activation compute_activation(Real y) const {
    return kind == SOFTMAX ? Activation{compute_exp(log_softmax(y)), 1} : apply_activation(kind, y);
  }

  // Returns the weighted delta of one output, and adds its contribution to `metric_sums`.
  DEVICE Real compute_delta(Loss loss, Real y, Real target, Real weight,
                            Real (&metric_sums)[METRIC_COUNT]) const {
    const Activation output = compute_activation(y);
    const Real residual = target - output.value, squared_error = weight * residual * residual;
    metric_sums[SQUARED_ERROR_SUM] += squared_error;
    if (fabs(output.derivative) < Real(SATURATION_THRESHOLD))
      metric_sums[SATURATED_ERROR_SUM] += squared_error;
    return loss.compute_delta(weight, target, output, kind == SOFTMAX ? log_softmax(y) : y,
                              metric_sums[LOSS_SUM]);
  }
};

// One sample's output pre-activations in memory. THREADS_PER_SAMPLE adjacent lanes process
// interleaved vectors of VECTOR_WIDTH units.
template <int THREADS_PER_SAMPLE, int VECTOR_WIDTH = 1>
struct SampleOutputs : OutputLayer {
  static constexpr int STEP = THREADS_PER_SAMPLE * VECTOR_WIDTH;

  int unit_count, first_unit;
  Real* preactivations;

  // All lanes of the warp must call, including those whose position has no sample.
  DEVICE SampleOutputs(int kind, int unit_count, int lane, Real* preactivations)
      : OutputLayer(from_logits<THREADS_PER_SAMPLE>(
            kind,
            [&](auto visit) {
              for (int unit = lane * VECTOR_WIDTH; unit < unit_count; unit += STEP) {
                for (Real y : load_vector<VECTOR_WIDTH>(preactivations + unit).data) visit(y);
              }
            })),
        unit_count(unit_count),
        first_unit(lane * VECTOR_WIDTH),
        preactivations(preactivations) {}

  // Stores the outputs to `destination`, or NaN unless `is_valid` is true in all of the sample's
  // lanes. All lanes of the warp must call, with a null `destination` if the position has no
  // sample.
  DEVICE void store_predictions(Real* destination, bool is_valid, bool* has_invalid_input) const {
    if (!is_valid) *has_invalid_input = true;
    const bool is_invalid_sample = warp_reduce_sum<THREADS_PER_SAMPLE>(Real(!is_valid)) > 0;
    for (int unit = first_unit; destination && unit < unit_count; unit += STEP) {
      auto vector = load_vector<VECTOR_WIDTH>(preactivations + unit);
      for (Real& y : vector.data) {
        y = is_invalid_sample ? __uint_as_float(0x7FC00000) : compute_activation(y).value;
      }
      store_vector(destination + unit, vector);
    }
  }

  // Overwrites the pre-activations with the weighted deltas, and adds to `metric_sums`. `targets`
  // has `target_width` columns. A single target for several outputs is a class index.
  DEVICE void evaluate_loss(Loss loss, const Real* __restrict__ targets, int target_width,
                            Index row, Real weight, Real (&metric_sums)[METRIC_COUNT]) const {
    if (row == NO_ROW) {
      for (int unit = first_unit; unit < unit_count; unit += STEP) {
        store_vector<VECTOR_WIDTH>(preactivations + unit, {});
      }
      return;
    }
    if (first_unit == 0) metric_sums[WEIGHT_SUM] += weight;
#pragma unroll 4
    for (int unit = first_unit; unit < unit_count; unit += STEP) {
      const auto target_vector = target_width < unit_count
                                     ? encode_one_hot(targets[row] - unit)
                                     : load_vector<VECTOR_WIDTH>(targets + row * unit_count + unit);
      auto vector = load_vector<VECTOR_WIDTH>(preactivations + unit);
#pragma unroll
      for (int k = 0; k < VECTOR_WIDTH; ++k) {
        vector.data[k] =
            compute_delta(loss, vector.data[k], target_vector.data[k], weight, metric_sums);
      }
      store_vector(preactivations + unit, vector);
    }
  }

  static DEVICE RealVector<VECTOR_WIDTH> encode_one_hot(Real hot_index) {
    RealVector<VECTOR_WIDTH> vector;
#pragma unroll
    for (int k = 0; k < VECTOR_WIDTH; ++k) vector.data[k] = hot_index == k;
    return vector;
  }
};
