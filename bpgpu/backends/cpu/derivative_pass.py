"""The fused pass with derivatives with respect to the inputs. `backends.derivatives` has its
equations, and kernels/derivative_pass.cu describes its arguments.

A thread's scratch buffer has six planes, each with one row of PITCH floats per unit of every layer:

    x    activations
    y    pre-activations, and df their derivatives, unless these follow from x
    a    adjoints, which the tangents then overwrite
    e    df × a, and later the deltas of the backward sweep
    s    sources; with one seed, they overwrite e

These are followed by one row per target, one for the sample weights and two for row indices.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from bpgpu.backends import protocol as p
from bpgpu.backends.cpu import arguments as c
from bpgpu.backends.cpu import passes, tile
from bpgpu.backends.cpu import vector as simd
from bpgpu.backends.cpu.activation import DERIVATIVE_FROM_OUTPUT, apply_activation, sigmoid
from bpgpu.backends.cpu.arguments import Arguments
from bpgpu.backends.cpu.intrinsics import gep, is_null, njit_internal, sizeof, to_pointer
from bpgpu.backends.cpu.loss import evaluate_loss
from bpgpu.backends.cpu.vector import PITCH, VECTOR_BYTES, Pointer, Value
from bpgpu.network.activations import ACTIVATION_CODES, SECOND_DERIVATIVES
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import SquaredError

TILE_SIZE = 128
"""Samples per tile. It is half that of `passes`, so that the additional planes stay in cache."""
SOFTMAX, SQUARED_ERROR_CODE = ACTIVATION_CODES["softmax"], SquaredError().code


class Planes(NamedTuple):
    """Pointers to one row of each plane."""

    x: Any
    y: Any
    df: Any
    a: Any
    e: Any
    s: Any


def get_scratch_length(architecture: Architecture) -> int:
    """Return the number of floats in one thread's scratch buffer."""
    return (len(Planes._fields) * sum(architecture.sizes) + architecture.sizes[-1] + 3) * PITCH


@njit_internal
def run_pass(
    job: Arguments, scratch: int, mode: int, member: int, subset: int, span: Any, g: Any, sums: Any
) -> None:
    """Process positions span[0] to span[1], as `passes.run_pass` does.

    The mode PREDICT writes `outputs` and `jacobians`. EVALUATE computes everything but G.
    """
    size, last_layer = sizeof(job.inputs), gep(job.layers, (job.layer_count - 1) * c.LAYER_FIELDS)
    m, k = last_layer[c.OUT_WIDTH], job.layers[c.IN_WIDTH]
    first, last = _get_planes(job, scratch, 0), _get_planes(job, scratch, last_layer[c.ROW])
    targets = gep(first.x, 6 * job.unit_count * PITCH)
    w = gep(targets, m * PITCH)
    rows = to_pointer(scratch + (6 * job.unit_count + m + 1) * PITCH * size, job.layers)
    weights, lanes = gep(job.weights, member * job.param_count), VECTOR_BYTES // size
    learns, squared_error = (
        mode >= passes.TRAIN,
        0.0 if mode == passes.PREDICT else sums[p.SQUARED_ERROR],
    )
    backpropagates = learns or not (is_null(job.input_gradients) and is_null(job.output_tangents))
    for index in range(job.param_count * learns):
        g[index] = 0
    position, stop = span
    while position < stop:
        end = min(stop, position + TILE_SIZE)
        count, position, _ = passes.select_rows(job, mode, member, subset, position, end, rows)
        n = (count + lanes - 1) // lanes
        for i in range(count, n * lanes):
            rows[i] = rows[0]
        passes.load_sample_weights(job, rows, count, n * lanes, w)
        tile.gather_rows(job.inputs, job.input_stride, k, rows, first.x, n)
        _sweep_forward(job, scratch, weights, n)
        member_row = member * job.sample_count
        if mode == passes.PREDICT:
            _scatter_rows(last.x, m, rows, count, gep(job.outputs, member_row * m), m)
        for seed in range(job.seed_count * (subset == p.TRAINING)):
            _load_seed(job, last_layer, last, seed, rows, n, lanes)
            _sweep_adjoints(job, scratch, weights, n)
            if mode == passes.PREDICT:
                jacobians = gep(job.jacobians, (member_row * m + seed) * k)
                _scatter_rows(first.a, k, rows, count, jacobians, m * k)
                continue
            _load_direction(job, first, seed, rows, w, n, lanes, sums)
            if backpropagates:
                _sweep_tangents(job, scratch, weights, g, learns, seed > 0, n)
            if not is_null(job.output_tangents):
                _scatter_rows(last.a, m, rows, count, job.output_tangents, m)
        if mode == passes.PREDICT:
            continue
        if is_null(job.targets):
            for i in range(m * PITCH):
                targets[i] = 0
        else:
            tile.gather_rows(job.targets, job.target_stride, m, rows, targets, n)
        evaluate_loss(job.loss, job.loss_parameter, m, last.y, last.x, last.df, targets, w, n, sums)
        if backpropagates:
            _sweep_backward(job, scratch, weights, g, learns, n)
        if not is_null(job.input_gradients):
            _scatter_rows(first.a, k, rows, count, job.input_gradients, k)
    if mode != passes.PREDICT and job.loss == SQUARED_ERROR_CODE:
        sums[p.LOSS] += sums[p.SQUARED_ERROR] - squared_error


@njit_internal
def _get_planes(job: Arguments, scratch: int, row: int) -> Planes:
    x, size = gep(to_pointer(scratch, job.inputs), row * PITCH), job.unit_count * PITCH
    sources = gep(x, (5 if job.seed_count > 1 else 4) * size)
    return Planes(x, gep(x, size), gep(x, 2 * size), gep(x, 3 * size), gep(x, 4 * size), sources)


@njit_internal
def _get_layer(job: Arguments, scratch: int, depth: int) -> tuple[Any, int, int, Planes, Planes]:
    """Return a layer's table row, its output and input widths, and its and its inputs' planes."""
    layer = gep(job.layers, depth * c.LAYER_FIELDS)
    m, k, row = layer[c.OUT_WIDTH], layer[c.IN_WIDTH], layer[c.ROW]
    return layer, m, k, _get_planes(job, scratch, row), _get_planes(job, scratch, row - k)


@njit_internal
def _sweep_forward(job: Arguments, scratch: int, weights: Any, n: int) -> None:
    for depth in range(job.layer_count):
        layer, m, k, planes, inputs = _get_layer(job, scratch, depth)
        stores_df, is_relu = layer[c.DERIVATIVE] < 0, layer[c.DERIVATIVE] == passes.RELU
        y = planes.y if stores_df else planes.x
        tile.run_forward_gemm(gep(weights, layer[c.OFFSET]), m, k, inputs.x, y, is_relu, n)
        if not is_relu:
            apply_activation(layer[c.ACTIVATION], m, y, planes.x, planes.df, stores_df, n)


@njit_internal
def _load_seed(
    job: Arguments, layer: Any, last: Planes, seed: int, rows: Any, n: int, lanes: int
) -> None:
    """Write the output layer's adjoints. For softmax, they are a row of its Jacobian."""
    m = layer[c.OUT_WIDTH]
    if not is_null(job.seeds):
        tile.gather_rows(job.seeds, m, m, rows, last.a, n)
        return
    for unit in range(m):
        a, x, selected = (
            gep(last.a, unit * PITCH),
            gep(last.x, unit * PITCH),
            gep(last.x, seed * PITCH),
        )
        for i in range(n * lanes):
            a[i] = unit == seed
        if layer[c.ACTIVATION] == SOFTMAX:
            for i in range(n * lanes):
                a[i] = selected[i] * (a[i] - x[i])


@njit_internal
def _sweep_adjoints(job: Arguments, scratch: int, weights: Any, n: int) -> None:
    for depth in range(job.layer_count - 1, -1, -1):
        layer, m, k, planes, inputs = _get_layer(job, scratch, depth)
        _scale_rows(
            layer[c.DERIVATIVE], m, planes.x, planes.df, planes.a, planes.s, False, planes.e, n
        )
        tile.multiply_matrix(gep(weights, layer[c.OFFSET]), 1, k, k, m, planes.e, inputs.a, n)


@njit_internal
def _load_direction(
    job: Arguments, first: Planes, seed: int, rows: Any, w: Any, n: int, lanes: int, sums: Any
) -> None:
    """Replace the inputs' adjoints by the direction of `seed`, which is 0 in padding lanes."""
    k, is_given = job.layers[c.IN_WIDTH], is_null(job.target_jacobian)
    source = gep(job.directions if is_given else job.target_jacobian, seed * k)
    stride, total = job.seed_count * k if is_given else job.jacobian_stride, 0.0
    tile.gather_rows(source, stride, k, rows, first.y, n)
    for column in range(k):
        a, values = gep(first.a, column * PITCH), gep(first.y, column * PITCH)
        if is_given:
            for i in range(n * lanes):
                a[i] = w[i] * values[i]
            continue
        for i in range(n * lanes):
            residual = values[i] - a[i]
            a[i] = w[i] * job.loss_parameter[1] * residual
            total += a[i] * residual
    sums[p.LOSS] += job.loss_parameter[2] * total


@njit_internal
def _sweep_tangents(
    job: Arguments, scratch: int, weights: Any, g: Any, learns: bool, adds: bool, n: int
) -> None:
    for depth in range(job.layer_count):
        layer, m, k, planes, inputs = _get_layer(job, scratch, depth)
        _run_wgrad(gep(g, layer[c.OFFSET]), learns, m, k, planes.e, inputs.a, False, n)
        tile.multiply_matrix(gep(weights, layer[c.OFFSET]), k, 1, m, k, inputs.a, planes.e, n)
        code, stores_df = layer[c.ACTIVATION], layer[c.DERIVATIVE] < 0
        _update_tangents(code, stores_df, m, planes.x, job.unit_count * PITCH, planes.s, adds, n)


@njit_internal
def _sweep_backward(
    job: Arguments, scratch: int, weights: Any, g: Any, learns: bool, n: int
) -> None:
    """Backpropagate the output deltas, which are in the plane `df`, down to the inputs' `a`."""
    for depth in range(job.layer_count - 1, -1, -1):
        layer, m, k, planes, inputs = _get_layer(job, scratch, depth)
        is_last, has_sources = depth == job.layer_count - 1, job.seed_count > 0
        code, a = (_UNSCALED, planes.df) if is_last else (layer[c.DERIVATIVE], planes.a)
        _scale_rows(code, m, planes.x, planes.df, a, planes.s, has_sources, planes.e, n)
        _run_wgrad(gep(g, layer[c.OFFSET]), learns, m, k, planes.e, inputs.x, True, n)
        if depth > 0 or not is_null(job.input_gradients):
            tile.multiply_matrix(gep(weights, layer[c.OFFSET]), 1, k, k, m, planes.e, inputs.a, n)


@njit_internal
def _run_wgrad(g: Any, learns: bool, m: int, k: int, e: Any, x: Any, biases: bool, n: int) -> None:
    if learns:
        tile.compute_wgrad(g, 1, m, k, e, x, biases, n)


@njit_internal
def _scatter_rows(plane: Any, width: int, rows: Any, count: int, data: Any, stride: int) -> None:
    """Set data[rows[i], column] = plane[column, i], where `stride` is the row stride of `data`."""
    for column in range(width):
        for i in range(count):
            data[rows[i] * stride + column] = plane[column * PITCH + i]


_UNSCALED = -2


def _iter_offsets(m: Value, n: Value, lanes: int) -> Iterator[Value]:
    """Emit run-time loops over `m` rows of `n` vectors, and yield each vector's offset."""
    for row in simd.emit_row_loop(m):
        for vector in simd.emit_loop(n):
            yield row + vector * lanes


@simd.to_intrinsic
def _scale_rows(
    code: Value,
    m: Value,
    x: Pointer,
    df: Pointer,
    a: Pointer,
    s: Pointer,
    has_sources: Value,
    e: Pointer,
    n: Value,
) -> None:
    """Compute e = df × a, plus `s` if `has_sources`.

    `code` is the layer's DERIVATIVE field, or _UNSCALED for df = 1.
    """
    cases = {ACTIVATION_CODES[name]: (x, f) for name, f in DERIVATIVE_FROM_OUTPUT.items()}
    cases |= {-1: (df, lambda value: value), _UNSCALED: (x, lambda value: value.full_like(1))}
    for candidate, (plane, derivative) in cases.items():
        with simd.emit_if(code.equals(candidate)):
            for offset in _iter_offsets(m, n, x.lanes):
                product = simd.Variable(derivative((plane + offset).load()) * (a + offset).load())
                with simd.emit_if(has_sources > 0):
                    product.set(product.get() + (s + offset).load())
                (e + offset).store(product.get())


@simd.to_intrinsic
def _update_tangents(
    code: Value,
    stores_df: Value,
    m: Value,
    x: Pointer,
    size: Value,
    s: Pointer,
    adds: Value,
    n: Value,
) -> None:
    """From the tangents of y in the plane `e`, write those of x to `a`, and the sources to `s`.

    The planes that follow `x` are `size` floats apart. If `adds`, the sources are added to `s`.
    """
    y, stored_df, a, e = (x + size * index for index in range(1, 5))
    for name, candidate in ACTIVATION_CODES.items():
        with simd.emit_if(code.equals(candidate)):
            for offset in _iter_offsets(m, n, x.lanes):
                value, tangent = (x + offset).load(), (e + offset).load()
                df = simd.Variable(DERIVATIVE_FROM_OUTPUT.get(name, lambda v: v)(value))
                with simd.emit_if(stores_df > 0):
                    df.set((stored_df + offset).load())
                source = simd.Variable(x.make_constant(0))
                with simd.emit_if(adds > 0):
                    source.set((s + offset).load())
                if name in SECOND_DERIVATIVES:
                    ddf = SECOND_DERIVATIVES[name]((y + offset).load(), value, df.get(), sigmoid)
                    source.add_product(ddf * (a + offset).load(), tangent)
                (s + offset).store(source.get())
                (a + offset).store(df.get() * tangent)
