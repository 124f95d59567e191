"""Products with a network's Jacobian J at fixed weights, computed tile by tile to bound memory.

The symmetric product JᵀJ dominates the cost, so this module is array code around BLAS. The
(samples, units) arrays are in Fortran order, so that the samples of a unit are contiguous.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from bpgpu.backends.propagation import ForwardCache, propagate_backward, propagate_forward
from bpgpu.backends.protocol import Array, Job, Linearization
from bpgpu.network.activations import Floats, log_softmax
from bpgpu.network.loss import SquaredError

Chunk = tuple[ForwardCache, Array, Array]
"""The forward pass, the (n, outputs) targets and the (n, 1) sample weights of n rows."""


class ArrayLinearization(Linearization):
    """The host implementation of `Linearization`, in the dtype of `params`."""

    activations_per_chunk, tile_rows = 1 << 18, 512
    """The number of activations per forward pass, and the number of samples per tile of J."""
    max_cached_chunks = 2
    """The number of chunks whose forward pass is cached instead of recomputed for each trial."""

    def __init__(self, job: Job, member: int, params: Array) -> None:
        self._job, self._params, self._cached_chunks = job, params, list[Chunk]()
        self._rows = job.splits[job.split_indices[member]].training
        row_count = max(self.activations_per_chunk // sum(job.architecture.sizes), 256)
        self.chunk_rows = min(row_count, 16 * self.tile_rows)

    def compute_matrix(self) -> Floats:
        size, dtype = len(self._params), self._params.dtype
        buffer, total = np.empty(size * self.tile_rows, dtype), np.zeros((size, size), order="F")
        syrk = _get_blas_function("syrk", dtype)
        for chunk in self._iter_chunks():
            partial: Any = None
            for tile in self._iter_tiles(chunk, buffer):
                partial = syrk(1.0, tile.T, 1.0, partial, trans=1, lower=1, overwrite_c=1)
            total += partial
        return total

    def evaluate_trial(self, weights: Floats) -> Array:
        arch, loss = self._job.architecture, self._job.loss
        params, sums = np.asarray(weights, self._params.dtype), np.zeros(len(weights) + 2)
        layers, matrices = arch.list_layers(params), arch.view_weights(self._params)
        first = len(layers) - 1 if np.array_equal(params, self._params) else 0
        for forward, t, sample_weight in self._iter_chunks():
            inputs = forward.activations[first]
            (*_, x), _, y = propagate_forward(layers[first:], inputs, _matmul, False)
            y = log_softmax(y) if arch.has_softmax else y
            losses, output_deltas = loss.evaluate(t, x, forward.derivatives[-1], y)
            losses = (t - x) ** 2 / 2 if isinstance(loss, SquaredError) else losses
            deltas = propagate_backward(matrices, forward, output_deltas * sample_weight, _matmul)
            for layer, (w, b, _) in enumerate(arch.list_layers(sums)):
                w += _matmul(forward.activations[layer].T, deltas[layer]).T
                b += deltas[layer].sum(axis=0, dtype=np.float64)
            sums[-2] += (losses * sample_weight).sum(dtype=np.float64)
            sums[-1] += sample_weight.sum(dtype=np.float64)
        return sums

    def _iter_chunks(self) -> Iterator[Chunk]:
        yield from self._cached_chunks
        step = self.chunk_rows
        for start in range(len(self._cached_chunks) * step, len(self._rows), step):
            rows = self._rows[start : start + step]
            chunk = self._load_chunk(slice(rows[0], rows.stop) if isinstance(rows, range) else rows)
            if len(self._cached_chunks) < self.max_cached_chunks:
                self._cached_chunks.append(chunk)
            yield chunk

    def _load_chunk(self, rows: Any) -> Chunk:
        arch, dtype = self._job.architecture, self._params.dtype
        x, t, *weights = (part[rows].astype(dtype, order="F") for part in self._job.dataset.arrays)
        if t.shape[1] != arch.sizes[-1]:
            t = (np.arange(arch.sizes[-1])[:, None] == t.T).T.astype(dtype)
        forward = propagate_forward(arch.list_layers(self._params), x, _matmul)
        return forward, t, (weights[0] if weights else np.ones(len(x), dtype))[:, None]

    def _iter_tiles(self, chunk: Chunk, buffer: Array) -> Iterator[Array]:
        """Yield (parameters, samples) tiles of Jᵀ. Each overwrites the previous one in `buffer`."""
        (forward, t, sample_weight), arch = chunk, self._job.architecture
        matrices, x = arch.view_weights(self._params), forward.activations
        for root in self._job.loss.iter_curvature_factors(t.T, x[-1].T, forward.derivatives[-1].T):
            deltas = propagate_backward(matrices, forward, root.T * sample_weight**0.5, _matmul)
            for first in range(0, len(t), self.tile_rows):
                rows = slice(first, min(first + self.tile_rows, len(t)))
                row_count = rows.stop - first
                tile = buffer[: arch.parameter_count * row_count].reshape(-1, row_count)
                for layer, (fan_out, fan_in) in enumerate(arch.shapes):
                    start, end = arch.offsets[layer], arch.offsets[layer + 1] - fan_out
                    products, e = tile[start:end].reshape(fan_out, fan_in, -1), deltas[layer].T
                    np.multiply(e[:, None, rows], x[layer].T[:, rows], out=products)
                    tile[end : end + fan_out] = e[:, rows]
                yield tile


def _matmul(a: Array, b: Array) -> Array:
    """Compute `a @ b` in Fortran order with SciPy's BLAS, which also computes JᵀJ.

    NumPy links a second BLAS, and the idle threads of the two would contend for the cores.
    """
    flags = {"trans_a": not a.flags.f_contiguous, "trans_b": not b.flags.f_contiguous}
    operands = (matrix if matrix.flags.f_contiguous else matrix.T for matrix in (a, b))
    return _get_blas_function("gemm", a.dtype)(1.0, *operands, **flags)


@cache
def _get_blas_function(name: str, dtype: Any) -> Any:
    from scipy.linalg import get_blas_funcs

    return get_blas_funcs(name, dtype=dtype)
