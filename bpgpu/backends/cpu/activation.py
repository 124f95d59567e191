"""Activation functions and the FAST-Prop look-ahead, on the rows of a tile.

`apply_activation` looks up each elementwise function by name. It takes the pre-activation `y`, and
returns the activation and its derivative.
"""

import math
from collections.abc import Callable

from numpy.polynomial import Chebyshev, Polynomial

from bpgpu.backends.cpu import vector as simd
from bpgpu.backends.cpu.vector import Pointer, Value, Variable
from bpgpu.network.activations import ACTIVATION_CODES, ELEMENTWISE

UNROLL_FACTOR = 4
"""Number of vectors per iteration, so that their dependency chains overlap."""


def compute_exp(x: Value) -> tuple[Value, Value]:
    """Return exp(x) and exp(x) - 1 for x <= 0, each accurate to a few ULP."""
    scale, r, series = _decompose_exp(x, 1)
    return series.fmuladd(r, 1) * scale, (scale * r).fmuladd(series, scale - 1)


def _decompose_exp(x: Value, sign: int) -> tuple[Value, Value, Value]:
    """Return 2ⁿ, r and s such that sign x = n ln 2 + sign r, and exp(sign x) = 2ⁿ (1 + r s).

    Adding `magic` leaves n plus the exponent bias in the low mantissa bits. At the lower clamp
    those bits are 0, so 2ⁿ is 0. NaN propagates. `sign=1` requires x <= 0.
    """
    bias, mantissa_bits, term_count = (127, 23, 5) if x.bits == 32 else (1023, 52, 11)
    limit, magic = bias * math.log(2), 1.5 * 2**mantissa_bits + bias
    x = x.full_like(-limit).where(x < -limit, x)
    x = x if sign > 0 else x.full_like(limit).where(x > limit, x)
    rounded = x.fmuladd(sign / math.log(2), magic)
    r = (rounded - magic).fmuladd(-sign * math.log(2), x)
    polynomial = _fit_exp_polynomial(term_count)
    highest, *lower = (c * sign ** (term_count - i) for i, c in enumerate(polynomial))
    series = r.full_like(highest)
    for coefficient in lower:
        series = series.fmuladd(r, coefficient)
    return rounded.to_exponent(), r, series


def _fit_exp_polynomial(term_count: int) -> list[float]:
    """Return polynomial coefficients of (exp(r) - 1) / r for |r| <= ln 2 / 2, highest power first.

    The Taylor series is truncated in the Chebyshev basis, which gives a near-minimax error.
    """
    taylor = Polynomial([1 / math.factorial(power) for power in range(1, 20)])
    chebyshev = taylor.convert(kind=Chebyshev, domain=[-math.log(2) / 2, math.log(2) / 2])
    return list(chebyshev.truncate(term_count).convert(kind=Polynomial).coef[::-1])


def sigmoid(y: Value) -> tuple[Value, Value]:
    scale, r, series = _decompose_exp(y, -1)
    exp_r = series.fmuladd(r, 1)
    value = 1 / exp_r.fmuladd(scale, 1)
    return value, exp_r * scale * value * value


def gaussian(y: Value) -> tuple[Value, Value]:
    value, _ = compute_exp(-y * y)
    return value, -2 * (y * value)


def tanh(y: Value) -> tuple[Value, Value]:
    value, df = sigmoid(y + y)
    return value, df + df


def sech(y: Value) -> tuple[Value, Value]:
    z, expm1 = compute_exp(-abs(y))
    inverse = 1 / z.fmuladd(z, 1)
    value = (z + z) * inverse
    return value, (value * inverse * expm1.fmuladd(z, expm1)).call_intrinsic("copysign", -y)


def linear(y: Value) -> tuple[Value, Value]:
    return y, y.full_like(1)


def relu(y: Value) -> tuple[Value, Value]:
    return y.full_like(0).where(y < 0, y), y.full_like(1).where(y > 0, 0)


def symmetric_tanh(y: Value) -> tuple[Value, Value]:
    z, expm1 = compute_exp(-2 * abs(y))
    inverse = 2 / (1 + z)
    return (0.5 * expm1 * inverse).call_intrinsic("copysign", y), z * inverse * inverse


def silu(y: Value) -> tuple[Value, Value]:
    value, df = sigmoid(y)
    return y * value, y.fmuladd(df, value)


def softplus(y: Value) -> tuple[Value, Value]:
    """Compute softplus with log(1 + z) = 2 (s + s³/3 + ...), where s = z / (2 + z) <= 1/3."""
    z, _ = compute_exp(-abs(y))
    s, series = z * (1 / (2 + z)), y.full_like(0)
    for power in range(15 if y.bits == 32 else 33, 0, -2):
        series = series.fmuladd(s * s, 2 / power)
    return s.fmuladd(series, y.where(y > 0, 0)), sigmoid(y)[0]


DERIVATIVE_FROM_OUTPUT: dict[str, Callable[[Value], Value]] = {
    "sigmoid": lambda x: x.fmuladd(-x, x),
    "tanh": lambda x: (x + x) * (1 - x),
    "relu": lambda x: relu(x)[1],
    "symmetric_tanh": lambda x: x.fmuladd(-x, 1),
}
"""Derivatives as functions of the activation, so hidden layers need not store them. The output
layer always stores its derivatives, because detecting saturation needs accurate small values.
"""


@simd.to_intrinsic
def apply_activation(
    code: Value, m: Value, y: Pointer, x: Pointer, e: Pointer, store_df: Value, n: Value
) -> None:
    """Write activation `code` of `y` to `x` and, if `store_df`, its derivatives to `e`.

    `y` may alias `x`; both have `m` rows of `n` vectors. With `store_df`, softmax also writes log x
    to `y`.
    """
    for name in ELEMENTWISE:
        with simd.emit_if(code.equals(ACTIVATION_CODES[name])):
            for row in simd.emit_row_loop(m):
                for vector, width in simd.emit_block_loop(n, (UNROLL_FACTOR, 1)):
                    offset = row + vector * x.lanes
                    value, df = globals()[name]((y + offset).load(width * x.lanes))
                    (x + offset).store(value)
                    with simd.emit_if(store_df > 0):
                        (e + offset).store(df)
    with simd.emit_if(code.equals(ACTIVATION_CODES["softmax"])):
        for vector in simd.emit_loop(n):
            _emit_softmax(m, store_df > 0, *(rows + vector * x.lanes for rows in (y, x, e)))


@simd.to_intrinsic
def apply_look_ahead(fp: Pointer, m: Value, x: Pointer, e: Pointer, w: Pointer, n: Value) -> None:
    """Apply FAST-Prop's x += fp e, after dividing the sample weights `w` out of the deltas `e`."""
    for vector in simd.emit_loop(n):
        column = vector * x.lanes
        weight = (w + column).load()
        factor = (fp.broadcast() * (1 / weight)).where(weight > 0, 0)
        for row in simd.emit_row_loop(m):
            pointer = x + row + column
            pointer.store(factor.fmuladd((e + row + column).load(), pointer.load()))


def _emit_softmax(m: Value, for_loss: Value, y: Pointer, x: Pointer, derivatives: Pointer) -> None:
    maximum, total = Variable(y.load()), Variable(x.make_constant(0))
    for row in simd.emit_row_loop(m):
        value = (y + row).load()
        maximum.set(value.where(value > maximum.get(), maximum.get()))
    for row in simd.emit_row_loop(m):
        z, _ = compute_exp((y + row).load() - maximum.get())
        (x + row).store(z)
        total.set(total.get() + z)
    inverse = 1 / total.get()
    for row in simd.emit_row_loop(m):
        (x + row).store((x + row).load() * inverse)
    with simd.emit_if(for_loss):
        log_inverse = inverse.call_intrinsic("log")
        for row in simd.emit_row_loop(m):
            (y + row).store((y + row).load() - maximum.get() + log_inverse)
            (derivatives + row).store(x.make_constant(1))
