// The activation functions and derivatives of activation.cuh, for hidden-layer operands scaled by
// OPERAND_SCALE. The most common ones have a variant with fewer instructions.
#pragma once
#include "tensor_fragment.cuh"

// Returns the factor that is folded into the unscaling of a hidden layer's pre-activations.
DEVICE constexpr float get_preactivation_factor(int kind) {
  return PARTS == 2 && kind == SIGMOID ? -1.44269504f : 1;
}

// Returns the activation and derivative times OPERAND_SCALE. `y` is the pre-activation times
// get_preactivation_factor(kind).
DEVICE Activation apply_hidden_activation(int kind, float y) {
  Activation activation = apply_activation(kind, y / get_preactivation_factor(kind));
  if constexpr (PARTS == 1) {
    // As integers, negative floats are negative and the GPU's NaN is positive, so NaN propagates.
    if (kind == RELU) activation.value = __int_as_float(max(__float_as_int(y), 0));
    if (kind == SIGMOID) activation.value = fma(0.5f, tanh_approx(0.5f * y), 0.5f);
    if (kind == TANH) activation.value = fma(0.5f, tanh_approx(y), 0.5f);
    if (kind == SYMMETRIC_TANH) activation.value = tanh_approx(y);
    return activation;
  }
  activation = {OPERAND_SCALE * activation.value, OPERAND_SCALE * activation.derivative};
  constexpr float INVERSE_SCALE = 1 / OPERAND_SCALE;
  // The range check requires NaN to propagate, and fmax would discard it.
  if (kind == RELU) activation.value = fma(fabs(y), OPERAND_SCALE / 2, OPERAND_SCALE / 2 * y);
  if (kind == SIGMOID) {
    activation.value = compute_reciprocal(fma(exp2_approx(y), INVERSE_SCALE, INVERSE_SCALE));
  }
  return activation;
}

// Rounds `deltas` times `factor` to float16 parts.
template <int BLOCKS>
DEVICE Fragment<BLOCKS> pack_deltas(const float* deltas, float factor) {
  Fragment<BLOCKS> fragment;
#pragma unroll
  for (int pair = 0; pair < fragment.PAIRS; ++pair) {
    fragment.set_pair(pair, factor * deltas[2 * pair], factor * deltas[2 * pair + 1]);
  }
  return fragment;
}

// Multiplies `deltas` by `factor` and by the derivatives. `derivative_source` holds the derivatives
// if the layer stores them, and otherwise its activations.
template <int L>
DEVICE void multiply_by_derivatives(float* deltas, float factor,
                                    const LayerFragment<L>& derivative_source) {
  constexpr int ACTIVATION = LayerShape<L>::ACTIVATION;
  const float unscaled_factor = factor / OPERAND_SCALE;
#pragma unroll
  for (int index = 0; index < 2 * derivative_source.PAIRS; ++index) {
    const float x = derivative_source.get_pair(index / 2).data[index % 2];
    if constexpr (LayerShape<L>::STORES_DERIVATIVES) {
      deltas[index] *= x * unscaled_factor;
    } else if constexpr (ACTIVATION == SIGMOID) {
      deltas[index] *= x * fma(x, -unscaled_factor / OPERAND_SCALE, unscaled_factor);
    } else {
      deltas[index] *= compute_derivative_from_output(ACTIVATION, x / OPERAND_SCALE) * factor;
    }
  }
}

// Fuses multiply_by_derivatives and pack_deltas. Some derivatives are applied in half2 arithmetic.
template <int L>
DEVICE LayerFragment<L> pack_with_derivatives(float* deltas, float factor,
                                              const LayerFragment<L>& derivative_source) {
  constexpr int ACTIVATION = LayerShape<L>::ACTIVATION;
  if constexpr (ACTIVATION == RELU || (ACTIVATION == SIGMOID && PARTS == 1)) {
    LayerFragment<L> fragment = pack_deltas<LayerShape<L>::BLOCKS>(deltas, factor);
#pragma unroll
    for (int pair = 0; pair < fragment.PAIRS; ++pair) {
      const unsigned x = derivative_source.part_words[0][pair];
      const unsigned derivatives =
          ACTIVATION == RELU ? compare_greater_half2(x, 0) : subtract_product_half2(x, x, x);
      for (auto& part : fragment.part_words) part[pair] = multiply_half2(part[pair], derivatives);
    }
    return fragment;
  } else {
    multiply_by_derivatives<L>(deltas, factor, derivative_source);
    return pack_deltas<LayerShape<L>::BLOCKS>(deltas, 1);
  }
}
