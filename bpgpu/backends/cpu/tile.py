"""GEMM microkernels and the loading of a tile of samples.

A tile has one row per unit and one column per sample, so vectors span samples and layer widths need
no padding. The row stride is PITCH. `m` and `k` are a layer's output and input widths, and `n` is
the number of vectors in use per row.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

from bpgpu.backends.cpu import vector as simd
from bpgpu.backends.cpu.activation import DERIVATIVE_FROM_OUTPUT, relu
from bpgpu.backends.cpu.vector import PITCH, REGISTERS, Pointer, Value, Variable
from bpgpu.network.activations import ACTIVATION_CODES

_Matrix = tuple[Pointer, Value | int, Value | int]
PANEL = 48
"""Number of weight columns in one packed panel."""

BLOCK_WIDTH = 4 if REGISTERS == 32 else 2
"""Width in vectors of a GEMM register block."""
_BLOCK_HEIGHTS = {BLOCK_WIDTH: (6, 4, 1), BLOCK_WIDTH // 2: (8, 1), 1: (8, 1)}
"""Row counts of the register blocks of accumulators, by block width in vectors."""
_DOT_ROWS = 4 if REGISTERS == 32 else 3
_DOT_INPUTS = 20
"""Number of input rows that stay in the L1 cache while `compute_wgrad` reads all delta rows."""


@simd.to_intrinsic
def gather_rows(
    data: Pointer, stride: Value, column_count: Value, rows: Pointer, tile: Pointer, n: Value
) -> None:
    """Set tile[column, p] = data[rows[p], column], where `stride` is the row stride of `data`."""
    lanes = tile.lanes
    widths = [width for width in (16, 8, 4, 2) if 16 // tile.size <= width <= lanes]
    for vector in simd.emit_loop(n):
        indices = rows + vector * lanes
        for column, width in simd.emit_block_loop(column_count, (*widths, 1)):
            # Hoisting the addresses out of this loop would cause register spills.
            samples = [data + (indices + p).load_scalar() * stride for p in range(lanes)]
            parts = [(sample + column).load(width) for sample in samples]
            for offset, values in enumerate(_transpose_rows(parts)):
                (tile + (column * PITCH + vector * lanes) + offset * PITCH).store(values)


@simd.to_intrinsic
def expand_features(
    columns: Pointer, params: Pointer, count: Value, raw: Pointer, x: Pointer, n: Value
) -> None:
    """Set x[i] = (clip(raw[columns[i]], low, high) - shift) × scale for each of `count` features.

    Row i of `params` is (low, high, shift, scale).
    """
    for feature in simd.emit_loop(count):
        low, high, shift, scale = ((params + feature * 4 + index).broadcast() for index in range(4))
        row = raw + (columns + feature).load_scalar() * PITCH
        for vector in simd.emit_loop(n):
            value = (row + vector * x.lanes).load()
            value = low.where(value < low, value)
            value = high.where(value > high, value)
            (x + feature * PITCH + vector * x.lanes).store((value - shift) * scale)


@simd.to_intrinsic
def run_forward_gemm(
    weights: Pointer, m: Value, k: Value, x: Pointer, y: Pointer, fuse_relu: Value, n: Value
) -> None:
    """Compute y = W x + b, and apply ReLU if `fuse_relu`, which is too cheap for a separate pass.

    `weights` holds the row-major (m, k) matrix W followed by the biases b.
    """
    matrix, biases = (weights, k, 1), weights + m * k
    for origin, sums in _emit_gemm(matrix, lambda i: (biases + i).broadcast(), m, k, x, n):
        with simd.emit_if(fuse_relu > 0):
            for total in sums.values():
                total.set(relu(total.get())[0])
        for offset, total in sums.items():
            (y + origin + offset).store(total.get())


@simd.to_intrinsic
def compute_dgrad(
    weights: Pointer,
    stride: Value,
    m: Value,
    k: Value,
    e: Pointer,
    code: Value,
    x: Pointer,
    e_in: Pointer,
    n: Value,
) -> None:
    """Compute the input deltas e_in = df × (Wᵀ e), where `stride` is the row stride of W.

    df is computed from the outputs `x` of the activation `code`. If `code` is -1, `x` holds df
    itself.
    """
    derivatives = {-1: lambda df: df}
    derivatives |= {ACTIVATION_CODES[name]: f for name, f in DERIVATIVE_FROM_OUTPUT.items()}
    for origin, sums in _emit_gemm((weights, 1, stride), lambda _: e.make_constant(0), k, m, e, n):
        for candidate, derivative in derivatives.items():
            with simd.emit_if(code.equals(candidate)):
                for offset, total in sums.items():
                    value = (x + origin + offset).load()
                    (e_in + origin + offset).store(derivative(value) * total.get())


@simd.to_intrinsic
def multiply_matrix(
    a: Pointer, row_step: Value, k_step: Value, m: Value, k: Value, x: Pointer, y: Pointer, n: Value
) -> None:
    """Compute y = A x, where A[i, j] = a[i × row_step + j × k_step] is an (m, k) matrix."""
    for origin, sums in _emit_gemm((a, row_step, k_step), lambda _: x.make_constant(0), m, k, x, n):
        for offset, total in sums.items():
            (y + origin + offset).store(total.get())


@simd.to_intrinsic
def pack_panel(weights: Pointer, stride: Value, m: Value, k: Value, panel: Pointer) -> None:
    """Copy the first `k` columns of the `m` rows of `weights` to `panel`, with row stride PANEL."""
    for i in simd.emit_loop(m):
        for j, width in simd.emit_block_loop(k, (panel.lanes, 1)):
            (panel + i * PANEL + j).store((weights + i * stride + j).load(width))


@simd.to_intrinsic
def compute_wgrad(
    g: Pointer,
    beta: Value,
    m: Value,
    k: Value,
    e: Pointer,
    x: Pointer,
    with_biases: Value,
    n: Value,
) -> None:
    """Compute g[i, j] = beta g[i, j] + Σ_p e[i, p] x[j, p] in float64, where `beta` is 0 or 1.

    If `with_biases` is 1, the bias gradients follow the (m, k) weight gradients in `g`.
    """

    def store_sums(pointers: list[Pointer], partials: list[Value]) -> None:
        with simd.emit_if(beta > 0):
            for pointer, values in zip(pointers, partials, strict=True):
                pointer.store(pointer.load(values.lanes) + values)
        with simd.emit_if(beta.equals(0)):
            for pointer, values in zip(pointers, partials, strict=True):
                pointer.store(values)

    for group in simd.emit_loop((k + (_DOT_INPUTS - 1)) // _DOT_INPUTS):
        start = group * _DOT_INPUTS
        remaining = k - start
        for i, height in simd.emit_block_loop(m, (_DOT_ROWS, 1)):
            count = remaining.where(remaining < _DOT_INPUTS, _DOT_INPUTS)
            for offset, width in simd.emit_block_loop(count, (4, 1)):
                j = start + offset
                pointers = [g + (i + row) * k + j for row in range(height)]
                store_sums(pointers, _compute_dots(e + i * PITCH, height, x + j * PITCH, width, n))
            with simd.emit_if(group < with_biases):
                store_sums([g + m * k + i], [_sum_rows(e + i * PITCH, height, n)])


def reduce_lanes(vectors: list[Value]) -> Value:
    """Return a float64 vector whose lane i is the horizontal sum of `vectors[i]`."""
    count, lanes, group = len(vectors), vectors[0].lanes, 128 // vectors[0].bits
    vectors = vectors + [vectors[0].full_like(0)] * (-count % 4)
    for _ in range(group.bit_length() - 1):
        vectors = [_unzip_lanes(a, b, 0) + _unzip_lanes(a, b, 1) for a, b in _group_pairs(vectors)]
    while (lanes := lanes // 2) >= group:
        low, high = range(lanes), range(lanes, 2 * lanes)
        vectors = [v.shufflevector(low) + v.shufflevector(high) for v in vectors]
    return _concat_vectors(vectors).to_float64().shufflevector(range(count))


def _emit_gemm(
    matrix: _Matrix, init: Callable[[Value], Value], m: Value, depth: Value, tile: Pointer, n: Value
) -> Iterator[tuple[Value, dict[int, Variable]]]:
    """Compute init(row) + Σ_k A[row, k] tile[k, column], one register block at a time.

    `matrix` is A's pointer, row stride and column stride. Yields each block's offset in the tile,
    and its accumulators by their offsets within the block.
    """
    a, row_step, k_step = matrix
    for vector, width in simd.emit_block_loop(n, list(_BLOCK_HEIGHTS)):
        strip, columns = tile + vector * tile.lanes, range(0, width * tile.lanes, tile.lanes)
        for top, height in simd.emit_block_loop(m, _BLOCK_HEIGHTS[width]):
            starts = [init(top + row) for row in range(height)]
            sums = {r * PITCH + c: Variable(starts[r]) for r in range(height) for c in columns}
            for k in simd.emit_loop(depth):
                values = [(strip + k * PITCH + column).load() for column in columns]
                for row in range(height):
                    weight = (a + top * row_step + row_step * row + k * k_step).broadcast()
                    for column, value in zip(columns, values, strict=True):
                        sums[row * PITCH + column].add_product(weight, value)
            yield top * PITCH + vector * tile.lanes, sums


def _compute_dots(a: Pointer, height: int, b: Pointer, width: int, n: Value) -> list[Value]:
    """Return the dot products of each of `height` rows of `a` with `width` rows of `b`."""
    sums = [[Variable(a.make_constant(0)) for _ in range(width)] for _ in range(height)]
    for vector in simd.emit_loop(n):
        a_rows = [(a + vector * a.lanes + row * PITCH).load() for row in range(height)]
        for column in range(width):
            b_row = (b + vector * b.lanes + column * PITCH).load()
            for line, a_row in zip(sums, a_rows, strict=True):
                line[column].add_product(a_row, b_row)
    if width > 1:
        return [reduce_lanes([total.get() for total in line]) for line in sums]
    dots = reduce_lanes([total.get() for (total,) in sums])
    return [dots.shufflevector([row]) for row in range(height)]


def _sum_rows(a: Pointer, height: int, n: Value) -> Value:
    sums = [Variable(a.make_constant(0)) for _ in range(height)]
    for vector in simd.emit_loop(n):
        for row, total in enumerate(sums):
            total.set(total.get() + (a + vector * a.lanes + row * PITCH).load())
    return reduce_lanes([total.get() for total in sums])


def _transpose_rows(rows: list[Value]) -> list[Value]:
    """Return the columns of the matrix `rows`, by permuting 128-bit groups and then their lanes."""
    group = min(rows[0].lanes, 128 // rows[0].bits)
    size, sorted_rows = len(rows) // rows[0].lanes, []
    for start in range(group):
        strided = rows[start::group]
        vectors = [_concat_vectors(strided[i : i + size]) for i in range(0, len(strided), size)]
        sorted_rows.append(_unzip_vectors(vectors, _unzip_groups))
    parts = zip(*sorted_rows, strict=True)
    return [column for part in parts for column in _unzip_vectors([*part], _unzip_lanes)]


def _unzip_vectors(
    vectors: list[Value], select: Callable[[Value, Value, int], Value]
) -> list[Value]:
    for _ in range(len(vectors).bit_length() - 1):
        vectors = [select(a, b, parity) for parity in (0, 1) for a, b in _group_pairs(vectors)]
    return vectors


def _unzip_groups(a: Value, b: Value, parity: int) -> Value:
    """Return the even (`parity` 0) or odd 128-bit groups of `a`, followed by those of `b`."""
    return a.shufflevector([i for i in range(2 * a.lanes) if i * a.bits // 128 % 2 == parity], b)


def _unzip_lanes(a: Value, b: Value, parity: int) -> Value:
    """Return the even (`parity` 0) or odd lanes of `a`, then of `b`, within each 128-bit group.

    Shuffles that do not cross a 128-bit group are cheap.
    """
    group = 128 // a.bits
    starts = [start + side for start in range(0, a.lanes, group) for side in (0, a.lanes)]
    return a.shufflevector([start + i for start in starts for i in range(parity, group, 2)], b)


def _concat_vectors(vectors: list[Value]) -> Value:
    """Concatenate `vectors` into one vector."""
    while len(vectors) > 1:
        vectors = [a.shufflevector(range(2 * a.lanes), b) for a, b in _group_pairs(vectors)]
    return vectors[0]


def _group_pairs(vectors: list[Value]) -> list[tuple[Value, Value]]:
    return list(pairwise(vectors))[::2]
