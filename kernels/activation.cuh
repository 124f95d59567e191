// Activation functions f(y) and their derivatives f'(y), which stay finite for any magnitude of y.
// If `kind` is a constant, the compiler folds the switch and eliminates an unused derivative.
#pragma once
#include "common.cuh"

struct Activation {
  Real value, derivative;
};

DEVICE Activation sigmoid(Real y) {
  const Real z = compute_exp(-y), value = compute_reciprocal(1 + z);
  return {value, value * (y < 0 ? 1 - value : z * value)};
}

// The ratio z / (u - 1) corrects the rounding error of 1 + z for small z (Goldberg, 1991).
DEVICE Real softplus(Real y) {
  const Real z = compute_exp(-fabs(y)), u = 1 + z;
  return (y < 0 ? 0 : y) + (u == 1 ? z : log(u) * (z / (u - 1)));
}

DEVICE Activation apply_activation(int kind, Real y) {
  switch (kind) {
    case SIGMOID:
      return sigmoid(y);
    case TANH: {
      const Activation doubled = sigmoid(2 * y);
      return {doubled.value, 2 * doubled.derivative};
    }
    case GAUSSIAN: {
      const Real value = compute_exp(-y * y);
      return {value, -2 * (y * value)};
    }
    case SECH: {
      const Real z = compute_exp(-fabs(y)), value = 2 * z * compute_reciprocal(1 + z * z);
      return {value, -value * tanh(y)};
    }
    case RELU:
      return {y < 0 ? 0 : y, Real(y > 0)};
    case SYMMETRIC_TANH:
      return {tanh(y), 4 * sigmoid(2 * y).derivative};
    case SILU: {
      const Activation gate = sigmoid(y);
      return {y * gate.value, gate.value + y * gate.derivative};
    }
    case SOFTPLUS:
      return {softplus(y), sigmoid(y).value};
    default:
      return {y, 1};
  }
}

// Whether the forward pass stores the derivative. Otherwise it is recomputed from the activation.
DEVICE constexpr bool stores_derivative(int kind) { return STORED_DERIVATIVE_MASK >> kind & 1; }

DEVICE Real compute_derivative_from_output(int kind, Real x) {
  switch (kind) {
    case SIGMOID:
      return fma(-x, x, x);
    case TANH:
      return 2 * fma(-x, x, x);
    case RELU:
      return Real(x > 0);
    case SYMMETRIC_TANH:
      return fma(-x, x, Real(1));
    default:
      return 1;
  }
}

// Returns f''(y). Activations that store no derivative do not read `y`.
DEVICE Real compute_second_derivative(int kind, Real y, Activation activation) {
  const Real x = activation.value, derivative = activation.derivative;
  switch (kind) {
    case SIGMOID:
      return derivative * (1 - 2 * x);
    case TANH:
      return 2 * derivative * (1 - 2 * x);
    case GAUSSIAN:
      return -2 * (x + y * derivative);
    case SECH:
      return x * (1 - 2 * x * x);
    case SYMMETRIC_TANH:
      return -2 * x * derivative;
    case SILU: {
      const Activation gate = sigmoid(y);
      return 2 * gate.derivative + gate.derivative * y * (1 - 2 * gate.value);
    }
    case SOFTPLUS:
      return sigmoid(y).derivative;
    default:
      return 0;
  }
}
