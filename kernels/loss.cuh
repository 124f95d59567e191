// The loss functions of bpgpu/network/loss.py, for one output unit. If `kind` is a constant, the
// compiler folds the switch.
#pragma once
#include "activation.cuh"

struct Loss {
  int kind;
  const Real* parameter;

  // Adds the weighted loss to `loss_sum`, and returns the weighted delta (the negative gradient
  // with respect to the pre-activation). For softmax, `y` is the logarithm of the output.
  DEVICE Real compute_delta(Real weight, Real target, Activation output, Real y,
                            Real& loss_sum) const {
    const Real residual = target - output.value;
    switch (kind) {
      case CROSS_ENTROPY:
        loss_sum -= weight * target * y;
        return weight * residual;
      case HUBER: {
        const Real loss_gradient = fmin(fmax(residual, -*parameter), *parameter);
        loss_sum += weight * loss_gradient * (residual - loss_gradient / 2);
        return weight * loss_gradient * output.derivative;
      }
      case QUANTILE: {
        const Real loss_gradient = *parameter - Real(residual < 0);
        loss_sum += weight * loss_gradient * residual;
        return weight * loss_gradient * output.derivative;
      }
      case POISSON: {
        const Real epsilon = Real(1e-20), inverse = 1 / (output.value + epsilon);
        loss_sum += weight * fabs(target * log((target + epsilon) * inverse) - residual);
        return weight * residual * ((output.derivative + epsilon) * inverse);
      }
      case BINARY_CROSS_ENTROPY:
        loss_sum += weight * (softplus(-fabs(y)) + (Real(y > 0) - target) * y);
        return weight * residual;
      case UPSTREAM_GRADIENT:
        return weight * target * output.derivative;
      default:
        return weight * residual * output.derivative;
    }
  }

  // Returns the square root of the Gauss-Newton curvature with respect to one output's
  // pre-activation. jacobian.cu handles softmax.
  DEVICE Real compute_curvature_root(Real target, Activation output) const {
    switch (kind) {
      case HUBER:
        return output.derivative * sqrt(*parameter / fmax(fabs(target - output.value), *parameter));
      case POISSON:
        return output.derivative / sqrt(output.value + Real(1e-20));
      case BINARY_CROSS_ENTROPY:
        return sqrt(output.derivative);
      default:
        return output.derivative;
    }
  }
};
