"""Host memory checks, and memory-mapped allocation of arrays that exceed the memory budget."""

import math
import mmap
import os
import tempfile
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from bpgpu.errors import InputError

_ASSUMED_FREE_BYTES = 1 << 27
_WRITE_BYTES = 1 << 20
MAX_SECOND_ORDER_PARAMETERS = 10_000


def require_training_memory(members: int, size: int) -> None:
    """Raise InputError if the training state of `members` networks exceeds the free memory.

    Each of the `size` parameters of a member takes 104 bytes, for the input and output networks,
    two copies of the backend state, and the gradient sums.
    """
    required = members * size * 104
    if required >= _ASSUMED_FREE_BYTES and required > (free := _get_free_bytes()):
        raise InputError(
            f"Training {members:,} network{'s' * (members > 1)} of {size:,} parameters needs "
            f"{required / 2**30:,.1f} GiB of memory, but {free / 2**30:,.1f} GiB is free. Use "
            "fewer members or smaller layers."
        )


def require_curvature_memory(size: int) -> None:
    """Raise InputError if (`size`, `size`) matrices are too large to store or to factorize."""
    required = 3 * 8 * size**2
    if size > MAX_SECOND_ORDER_PARAMETERS or not fits_in_memory(required, None):
        raise InputError(
            f"Levenberg-Marquardt needs {required / 2**30:,.1f} GiB for {size:,} parameters, but "
            f"is limited to {MAX_SECOND_ORDER_PARAMETERS:,} parameters and half of the free "
            "memory. Use Adam, or smaller layers."
        )


def fits_in_memory(size: int, budget: int | None) -> bool:
    """Return whether `size` bytes fit in `budget`, which defaults to half of the free memory."""
    if budget is not None:
        return size <= budget
    return size < _ASSUMED_FREE_BYTES or size <= _get_free_bytes() // 2


def allocate_array(shape: tuple[int, ...], dtype: Any, in_memory: bool) -> NDArray[Any]:
    """Allocate an uninitialized array, in memory or else mapped to an anonymous temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if in_memory or size == 0:
        return np.empty(shape, dtype)
    try:
        with tempfile.TemporaryFile() as file:
            _preallocate_file(file, size)
            return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)
    except OSError as error:
        raise InputError(
            f"The data exceed the memory budget, and {size / 2**30:,.1f} GiB cannot be written "
            f"to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a larger disk."
        ) from error


def _preallocate_file(file: IO[bytes], size: int) -> None:
    """Reserve `size` bytes on disk for `file`.

    Writing to a memory map of a sparse file on a full disk would kill the process with SIGBUS.
    """
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.writelines(bytes(min(_WRITE_BYTES, rest)) for rest in range(size, 0, -_WRITE_BYTES))
        file.flush()


def _get_free_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().available)
