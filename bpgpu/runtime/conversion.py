"""Convert tensors, masked arrays and Arrow data to NumPy or pandas objects with the same values.

pandas and pyarrow are imported lazily, since training on arrays needs neither.
"""

from typing import Any

import numpy as np

from bpgpu.errors import InputError

EXACT_INTEGER_LIMIT = 2.0**53
"""float64 rounds integers above this magnitude."""


def describe_type(value: object) -> str:
    """Return the type name of `value` for an error message, such as "list" or "torch.Tensor"."""
    package = type(value).__module__.partition(".")[0]
    return f"{package}.{type(value).__name__}".removeprefix("builtins.")


def detach_tensor(value: Any) -> Any:
    """Detach a PyTorch tensor and cast it to a dtype that NumPy supports.

    Any other `value` is returned unchanged.
    """
    if not _is_tensor_type(type(value)):
        return value
    is_narrow = value.is_floating_point() and value.element_size() < 4
    return value.detach().float() if is_narrow else value.detach()


def convert_to_host(name: str, value: Any) -> Any:
    """Convert a tensor or an Arrow, Polars or masked array to a NumPy or pandas object on the host.

    Masked and null elements become missing values, and integers stay exact. Any other `value` is
    returned unchanged. `name` is the argument name for error messages.
    """
    if type(value) is np.ndarray and value.dtype.kind != "V":
        return value
    if isinstance(value, list | tuple):
        types = set(map(type, value))
        if any(_is_tensor_type(cls) or issubclass(cls, np.ma.MaskedArray) for cls in types):
            return [_unwrap_scalar(convert_to_host(name, item)) for item in value]
        return value
    try:
        return _convert_container(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise create_conversion_error(name, value, error) from error


def convert_to_array(name: str, value: Any) -> np.ndarray:
    """Return `np.asarray(value)` in native byte order, preserving the values in nested lists."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} is ragged: all its rows must have the same length.") from error
    except (TypeError, RuntimeError) as error:
        raise create_conversion_error(name, value, error) from error
    kind = array.dtype.kind
    is_list = isinstance(value, list | tuple)
    if is_list and (kind in "US" or (kind == "f" and (abs(array) >= EXACT_INTEGER_LIMIT).any())):
        return np.asarray(value, dtype=object)  # NumPy would format numbers, or round integers.
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def create_series(values: Any) -> Any:
    """Return `pandas.Series(values)`, with object dtype if float64 would round large integers."""
    import pandas as pd

    series = pd.Series(values)
    may_be_rounded = series.dtype.kind == "f" and (series.abs() >= EXACT_INTEGER_LIMIT).any()
    return pd.Series(values, dtype=object) if may_be_rounded else series


def create_conversion_error(name: str, value: Any, cause: Exception) -> InputError:
    """Return an `InputError` with the argument `name`, the type of `value`, and the `cause`."""
    return InputError(f"Cannot read {name}, of type {describe_type(value)}: {cause}")


def _is_tensor_type(value_type: type) -> bool:
    return hasattr(value_type, "detach") and hasattr(value_type, "is_floating_point")


def _unwrap_scalar(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _convert_container(value: Any) -> Any:
    value_type = type(value)  # pandas would resolve a missing attribute as a column's name.
    package = value_type.__module__.partition(".")[0]
    if _is_tensor_type(value_type):
        return detach_tensor(value).numpy(force=True)
    if isinstance(value, np.ma.MaskedArray):
        return _fill_masked(value)
    if package == "cupy":
        return value.get()
    if hasattr(value_type, "to_pandas"):
        is_arrow = package == "pyarrow" or hasattr(value_type, "to_arrow")
        return _convert_arrow(value) if is_arrow else value.to_pandas()
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "V" and np.can_cast(dtype, np.float32):
        return np.asarray(value, np.float32)  # JAX's bfloat16 and float8.
    return value


def _fill_masked(array: np.ma.MaskedArray) -> Any:
    import pandas as pd

    if array.dtype.names and array.ndim == 1:
        return pd.DataFrame({name: _fill_masked(array[name]) for name in array.dtype.names})
    values, mask, kind = np.asarray(array.data), np.ma.getmaskarray(array), array.dtype.kind
    if not mask.any():
        return values
    if kind in "mM":
        return np.where(mask, np.array("NaT", values.dtype), values)
    # A single column may hold class labels, which must keep their type.
    is_integer_matrix = kind in "iu" and values.size > len(np.atleast_1d(values))
    if kind == "f" or (is_integer_matrix and abs(values * 1.0).max() < EXACT_INTEGER_LIMIT):
        return np.where(mask, np.nan, values)
    return np.where(mask, np.array(None), values.astype(object))


def _convert_arrow(value: Any) -> Any:
    import pandas as pd
    import pyarrow as pa

    def get_nullable_dtype(arrow_type: Any) -> Any:
        if pa.types.is_uint64(arrow_type):
            return pd.UInt64Dtype()
        return pd.Int64Dtype() if pa.types.is_integer(arrow_type) else None

    arrow = value.to_arrow() if hasattr(value, "to_arrow") else value
    converted = arrow.to_pandas(types_mapper=get_nullable_dtype)
    if converted.ndim == 1 and arrow is not value:
        converted.name = value.name or None
    return converted
