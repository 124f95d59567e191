"""Loss functions on the rows of a tile, which `evaluate_loss` looks up by `Loss.name`.

Each adds the weighted loss to `total` and returns the weighted output delta. `w` is the sample
weight, `t` the target, `x` the output, `y` its pre-activation, `df` the activation's derivative and
`k` the loss parameter.
"""

from bpgpu.backends.cpu import vector as simd
from bpgpu.backends.cpu.activation import softplus
from bpgpu.backends.cpu.tile import reduce_lanes
from bpgpu.backends.cpu.vector import Pointer, Value, Variable
from bpgpu.backends.protocol import METRIC_COUNT, SATURATION_THRESHOLD
from bpgpu.network.loss import KERNEL_LOSSES, LOG_EPSILON


def squared_error(total: Variable, w: Value, t: Value, x: Value, df: Value, **_: Value) -> Value:
    return w * (t - x) * df


def cross_entropy(total: Variable, w: Value, t: Value, x: Value, y: Value, **_: Value) -> Value:
    total.add_product(w * t, -y)
    return w * (t - x)


def huber(total: Variable, w: Value, t: Value, x: Value, df: Value, k: Value, **_: Value) -> Value:
    residual = t - x
    clipped = k.where(residual > k, (-k).where(residual < -k, residual))
    total.add_product(w * clipped, residual - 0.5 * clipped)
    return w * clipped * df


def quantile(
    total: Variable, w: Value, t: Value, x: Value, df: Value, k: Value, **_: Value
) -> Value:
    gradient = w * (k - 1).where(t < x, k)
    total.add_product(gradient, t - x)
    return gradient * df


def poisson(total: Variable, w: Value, t: Value, x: Value, df: Value, **_: Value) -> Value:
    inverse = 1 / (x + LOG_EPSILON)
    total.add_product(w, abs(t * ((t + LOG_EPSILON) * inverse).call_intrinsic("log") - (t - x)))
    return w * (t - x) * ((df + LOG_EPSILON) * inverse)


def binary_cross_entropy(
    total: Variable, w: Value, t: Value, x: Value, y: Value, **_: Value
) -> Value:
    total.add_product(w, softplus(-abs(y))[0] + (1 - t).where(y > 0, -t) * y)
    return w * (t - x)


def upstream_gradient(
    total: Variable, w: Value, t: Value, x: Value, df: Value, **_: Value
) -> Value:
    return w * t * df


@simd.to_intrinsic
def evaluate_loss(
    code: Value,
    parameter: Pointer,
    m: Value,
    y: Pointer,
    x: Pointer,
    e: Pointer,
    targets: Pointer,
    weights: Pointer,
    n: Value,
    metrics: Pointer,
) -> None:
    """Replace the output derivatives in `e` with weighted deltas, and add to the `metrics` sums.

    `m` is the number of outputs, and `n` the number of vectors per row.
    """
    sums = [Variable(x.make_constant(0)) for _ in range(METRIC_COUNT)]
    weight, squared, loss, saturated = sums
    for index, loss_class in enumerate(KERNEL_LOSSES):
        with simd.emit_if(code.equals(index)):
            for vector in simd.emit_loop(n):
                w = (weights + vector * x.lanes).load()
                weight.set(weight.get() + w)
                for row in simd.emit_row_loop(m):
                    offset = row + vector * x.lanes
                    t, value, df = ((array + offset).load() for array in (targets, x, e))
                    residual = t - value
                    squared.add_product(w * residual, residual)
                    is_saturated = abs(df) < SATURATION_THRESHOLD
                    saturated.add_product(w * residual, residual.where(is_saturated, 0))
                    kwargs = {"df": df, "y": (y + offset).load(), "k": parameter.broadcast()}
                    (e + offset).store(globals()[loss_class.name](loss, w, t, value, **kwargs))
    metrics.store(metrics.load(METRIC_COUNT) + reduce_lanes([total.get() for total in sums]))


@simd.to_intrinsic
def encode_one_hot(m: Value, targets: Pointer, n: Value) -> None:
    """Expand a row of `n` vectors of class indices in `targets` to `m` one-hot rows, in place."""
    for vector in simd.emit_loop(n):
        countdown = Variable((targets + vector * targets.lanes).load())
        for row in simd.emit_row_loop(m):
            destination = targets + row + vector * targets.lanes
            destination.store(targets.make_constant(1).where(countdown.get().equals(0), 0))
            countdown.set(countdown.get() - 1)
