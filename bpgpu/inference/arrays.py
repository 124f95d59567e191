"""Validation of user arrays, and their conversion to the arrays that backends accept."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends import cuda
from bpgpu.backends.cuda.transfers import to_device
from bpgpu.backends.protocol import Array, Dataset
from bpgpu.errors import InputError
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss
from bpgpu.runtime.conversion import convert_to_host, describe_type, detach_tensor
from bpgpu.runtime.memory import allocate_array, fits_in_memory

_ARRAY_NAMES = "inputs", "targets", "pattern_weights", "target_jacobian"
"""The user's argument for each field of `Dataset`."""
_HOST_CHUNK_SIZE = 1 << 17
_DEVICE_CHUNK_SIZE = 1 << 26
_REDUCTION_WIDTH = 1 << 13


def is_on_gpu(array: object) -> bool:
    """Return whether `array` is a CuPy, PyTorch or JAX array in the memory of an NVIDIA GPU."""
    return cuda.get_device_index(array) is not None


def to_host(array: Array) -> NDArray[Any]:
    """Return `array` as a NumPy array, copying it only if it is on a GPU."""
    return array.get() if is_on_gpu(array) and hasattr(array, "get") else np.asarray(array)


def copy_like(values: NDArray[Any], like: Any) -> Array:
    """Copy `values` to the GPU and the library of `like`. Return them if `like` is on the host."""
    if not is_on_gpu(like):
        return values
    gpu = cuda.open_gpu("float32", None, like)
    with gpu.make_current():
        return cuda.export_array(to_device(gpu, values), like)


def use_device_of(array: object) -> AbstractContextManager[Any]:
    """Return a context that makes the GPU of `array`, if any, current, as CuPy requires."""
    if not is_on_gpu(array):
        return nullcontext()
    return cuda.open_gpu("float32", None, array).make_current()


def to_finite_matrix(
    name: str, values: Any, columns: int, dtype: type[np.floating], budget: int | None = None
) -> Array:
    """Convert `values` as `to_matrix` does, and raise InputError unless all are finite."""
    array = to_matrix(name, values, columns, dtype, budget)
    require_finite(name, array)
    return array


def to_matrix(name: str, values: Any, columns: int, dtype: Any, budget: int | None) -> Array:
    """Convert `values` to an (n, `columns`) array of `dtype` with contiguous rows.

    An array that already has that form is not copied. A copy larger than `budget` bytes is
    memory-mapped. `name` identifies the array in error messages.
    """
    array = _to_numeric_array(name, values, dtype)
    if array.ndim == 1 and columns == 1:
        array = array.reshape(-1, 1)
    if array.ndim != 2 or array.shape[1] != columns:
        hint = " Pass a single sample as a list of one row." if array.shape == (columns,) else ""
        shapes = f"(samples, {columns}), got {tuple(array.shape)}"
        raise InputError(f"The {name} must have shape {shapes}.{hint}")
    if isinstance(array, np.ndarray) and not (array.dtype == dtype and _has_contiguous_rows(array)):
        array = _concatenate_on_host([array], dtype, budget)
    return array


def require_finite(name: str, array: Array) -> None:
    """Raise InputError with the index of the first NaN or infinite element of `array`, if any."""
    if type(array) is np.ndarray and array.size <= _HOST_CHUNK_SIZE and np.isfinite(array).all():
        return
    for start, chunk in iter_row_chunks(array):
        if math.isfinite(chunk.min().tolist()) and math.isfinite(chunk.max().tolist()):
            continue
        values = to_host(chunk)
        row, column = np.argwhere(~np.isfinite(values))[0]
        kind = "NaN" if np.isnan(values[row, column]) else f"inf, or too large for {array.dtype}"
        problem = f"[{start + row}, {column}] is {kind}"
        raise InputError(f"The {name} must be finite, but {problem}. Remove or impute that value.")


def to_dataset(
    arch: Architecture,
    loss: Loss,
    data: Dataset,
    dtype: type[np.floating],
    budget: int | None,
    checks_values: bool = True,
) -> Dataset:
    """Validate and convert the user's arrays in `data` for an architecture and a `loss`.

    Without `checks_values`, only shapes, dtypes and devices are validated.
    """
    device = cuda.get_device_index(data.inputs)
    for name, array in zip(_ARRAY_NAMES, vars(data).values(), strict=True):
        if array is not None and (other := cuda.get_device_index(array)) != device:
            first, second = ("the host" if i is None else f"GPU {i}" for i in (device, other))
            raise InputError(f"{name} is on {second}, but inputs is on {first}. Use one device.")
    inputs = to_matrix("inputs", data.inputs, arch.sizes[0], dtype, budget)
    targets = _to_numeric_array("targets", data.targets, dtype)
    width = 1 if loss.has_classes and targets.shape[1:] in ((), (1,)) else arch.sizes[-1]
    targets = to_matrix("targets", targets, width, dtype, budget)
    if len(inputs) != len(targets):
        shapes = f"{inputs.shape} and {targets.shape}"
        raise InputError(f"inputs and targets need the same number of rows, got shapes {shapes}.")
    weights, jacobian = data.sample_weights, data.target_jacobian
    if weights is not None:
        weights = _to_sample_weights(weights, len(inputs), dtype)
    if jacobian is not None:
        jacobian = _to_jacobian_rows(
            jacobian, (len(inputs), arch.sizes[-1], arch.sizes[0]), dtype, budget
        )
    dataset = Dataset(inputs, targets, weights, jacobian)
    if checks_values:
        _require_valid_values(arch, loss, dataset)
    return dataset


def _require_valid_values(arch: Architecture, loss: Loss, dataset: Dataset) -> None:
    for name, array in zip(_ARRAY_NAMES, vars(dataset).values(), strict=True):
        if array is not None:
            require_finite(name, array if array.ndim == 2 else array.reshape(-1, 1))
    if math.isfinite(loss.get_target_bounds(arch, dataset.targets.shape[1])[0]):
        for _, chunk in iter_row_chunks(dataset.targets):
            loss.require_targets(arch, chunk)
    weights = dataset.sample_weights
    if weights is not None and len(weights) and (minimum := weights.min().tolist()) < 0:
        raise InputError(f"pattern_weights must not be negative, got {minimum:g}.")


def join_datasets(first: Dataset, second: Dataset, budget: int | None) -> Dataset:
    """Concatenate two datasets. If `first` has sample weights, those of `second` are all 1."""
    if is_on_gpu(first.inputs) != is_on_gpu(second.inputs):
        requirement = "Training and validation data must both be on the GPU or on the host"
        raise InputError(f"{requirement}, got {_format_locations(first.inputs, second.inputs)}.")
    if first.targets.shape[1] != second.targets.shape[1]:
        requirement = "Training and validation targets must both be class indices or one-hot"
        shapes = f"{first.targets.shape} and {second.targets.shape}"
        raise InputError(f"{requirement}, got shapes {shapes}.")
    on_cpu = partial(_concatenate_on_host, dtype=first.inputs.dtype, budget=budget)
    concatenate: Any = cuda.driver.Gpu.concatenate if is_on_gpu(first.inputs) else on_cpu
    weights = first.sample_weights
    if weights is not None:
        weights = concatenate([weights, second.targets[:, 0] * 0 + 1])
    inputs = concatenate([first.inputs, second.inputs])
    if (jacobian := first.target_jacobian) is not None:
        padding = np.zeros((len(second.inputs), jacobian.shape[1]), jacobian.dtype)
        jacobian = concatenate([jacobian, copy_like(padding, jacobian)])
    return Dataset(inputs, concatenate([first.targets, second.targets]), weights, jacobian)


def sum_targets(targets: Array) -> Floats:
    """Return the (3, columns) float64 row count, sum and sum of squares of each column."""
    total, squares = np.zeros((2, targets.shape[1]))
    for _, chunk in iter_row_chunks(targets):
        total += _sum_columns(chunk)
        squares += _sum_columns(chunk * chunk)
    return np.array([np.full_like(total, len(targets)), total, squares])


def iter_row_chunks(array: Array) -> Iterator[tuple[int, Array]]:
    """Yield (start row, chunk) pairs that cover `array`, small enough to bound temporary memory."""
    size = _HOST_CHUNK_SIZE if isinstance(array, np.ndarray) else _DEVICE_CHUNK_SIZE
    step = max(1, size // array.shape[1])
    for start in range(0, len(array), step):
        yield start, array[start : start + step]


def _format_locations(*arrays: Array) -> str:
    return " and ".join("a GPU array" if is_on_gpu(array) else "a host array" for array in arrays)


def _to_numeric_array(name: str, values: Any, dtype: type[np.floating]) -> Array:
    if type(values) is np.ndarray and values.dtype == dtype:
        return values
    if is_on_gpu(values):
        is_tensor = hasattr(values, "requires_grad")  # Saves two calls in small-batch inference.
        return cuda.import_array(detach_tensor(values) if is_tensor else values, dtype)
    converted = convert_to_host(f"the {name}", values)
    try:
        if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
            raise ValueError("some elements are masked")
        if hasattr(values, "tocsr"):
            raise TypeError("got a sparse matrix, so call its toarray()")
        array = np.asarray(converted)
        if array.ndim == 0 and array.dtype == object:
            raise TypeError(f"expected an array or a sequence, got {describe_type(values)}")
        if array.dtype.kind not in "biufO":
            raise TypeError(f"got dtype {array.dtype}")
        return array.astype(np.float64) if array.dtype.kind == "O" else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"The {name} must be a rectangular array of numbers: {str(error).rstrip('.')}. Their "
            f"type is {describe_type(values)}. For a table with text or missing values, use "
            "bpgpu.Regressor or bpgpu.Classifier."
        ) from error


@np.errstate(over="ignore")
def _concatenate_on_host(arrays: list[Array], dtype: Any, budget: int | None) -> Array:
    size = sum(array.size for array in arrays) * np.dtype(dtype).itemsize
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    return np.concatenate(arrays, out=allocate_array(shape, dtype, fits_in_memory(size, budget)))


def _has_contiguous_rows(array: Array) -> bool:
    rows, columns = array.strides
    is_strided = columns == array.itemsize and rows >= array.shape[1] * array.itemsize
    return bool(array.flags.aligned and (array.flags.c_contiguous or is_strided))


def _sum_columns(chunk: Array) -> Floats:
    """Sum the columns of `chunk` in float64.

    Consecutive rows are first reshaped into fewer, wider rows, since a reduction over few columns
    underutilizes a GPU.
    """
    columns = chunk.shape[1]
    rows_per_group = max(1, _REDUCTION_WIDTH // columns)
    aligned_rows = len(chunk) // rows_per_group * rows_per_group
    parts = chunk[:aligned_rows].reshape(-1, rows_per_group * columns), chunk[aligned_rows:]
    sums = [to_host(part.sum(axis=0, dtype=np.float64)) for part in parts if len(part)]
    return np.concatenate(sums).reshape(-1, columns).sum(axis=0)


def _to_sample_weights(values: Any, row_count: int, dtype: type[np.floating]) -> Array:
    weights = to_matrix("pattern_weights", values, 1, dtype, None).reshape(-1)
    if len(weights) != row_count:
        expected = f"one value per row of inputs ({row_count:,})"
        raise InputError(f"pattern_weights must have {expected}, got {len(weights):,}.")
    return np.ascontiguousarray(weights) if isinstance(weights, np.ndarray) else weights


def _to_jacobian_rows(
    values: Any, shape: tuple[int, int, int], dtype: Any, budget: int | None
) -> Array:
    """Convert the target Jacobian `values` of `shape` to a matrix with one row per sample.

    The axis of outputs may be absent if there is only one.
    """
    array, (row_count, outputs, inputs) = _to_numeric_array("target_jacobian", values, dtype), shape
    if array.shape != shape and (outputs > 1 or array.shape != (row_count, inputs)):
        expected = f"(samples, outputs, inputs) = {shape}"
        raise InputError(f"target_jacobian must have shape {expected}, got {array.shape}.")
    columns = outputs * inputs
    return to_matrix("target_jacobian", array.reshape(row_count, columns), columns, dtype, budget)
