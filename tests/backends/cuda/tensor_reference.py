"""Reference layouts (from CUTLASS) and arithmetic for the emulated tensor-core instructions."""

import re
from importlib.metadata import PackageNotFoundError, distribution

import numpy as np

from tests.emulator import require_tool


def read_cutlass_layout(header, *markers, threads=32, column_count=8):
    """Return the (threads, values) offsets of the CuTe layout after `markers` in `header`.

    `column_count` is the value of the layout's template parameter N, if it has one.
    """
    try:
        directory = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    except PackageNotFoundError:
        directory = None
    require_tool(directory, "CUTLASS's headers, from the dev extra")
    text = (directory / "cute" / "atom" / header).read_text()
    for marker in markers:
        text = text[text.index(marker) + len(marker) :]
    parts = text[: text.index(";")].replace("Int<N/8>", f"_{column_count // 8}").split("Stride", 1)
    shape, strides = ([*map(int, re.findall(r"_(\d+)", part))] for part in parts)
    indices = np.unravel_index(np.arange(np.prod(shape)), shape, order="F")
    return np.dot(strides, indices).reshape(-1, threads).T


@np.errstate(all="ignore")
def multiply_truncating(a, b, c):
    """Compute c + a bᵀ for K = 16, truncating terms to 25 fraction bits and sums to 23."""
    terms = np.dstack([a.astype(float)[:, None] * b.astype(float), c])
    unit = 2.0 ** (np.frexp(np.abs(terms).max(axis=2, keepdims=True))[1] - 26)
    sums = (np.trunc(terms / unit) * unit).sum(axis=2) + 0.0
    result = (sums.view(np.uint64) >> 29 << 29).view(float).astype(np.float32)
    result.view(np.uint32)[np.isnan(result)] = 0x7FFFFFFF
    return result
