"""Compiled kernels, and type-checked launches.

CuPy does not validate kernel arguments, so a mismatch silently corrupts the result. Arguments are
therefore passed by name and checked against the kernel's declaration.
"""

import re
from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends.cuda import driver

THREADS = 256
"""The block size of elementwise kernels."""

_POINTEE_DTYPES = {
    "float": np.float32,
    "double": np.float64,
    "Index": np.int64,
    "Key": np.uint64,
    "bool": np.bool_,
    "char": np.uint8,
}

Arguments = dict[str, Any]
"""Kernel arguments by parameter name."""

_compiled: dict[tuple[Any, ...], "Kernel"] = {}


def parse_signature(code: str, name: str) -> dict[str, np.dtype[Any] | None]:
    """Map each parameter of kernel `name` in `code` to its pointee dtype (None for a scalar)."""
    declaration = re.search(rf"(?m)^KERNEL (?:__launch_bounds__\(.*\))?\s*{name}\(([^)]*)\)", code)
    real = re.search(r"#define REAL (\w+)", code)
    if not (declaration and real):
        raise LookupError(f"Kernel {name} is not declared in the source.")
    dtypes: dict[str, np.dtype[Any] | None] = {}
    for parameter in declaration[1].split(","):
        kind, *_, identifier = re.findall(r"\w+", parameter.replace("const ", ""))
        pointee = np.dtype(_POINTEE_DTYPES[real[1] if kind == "Real" else kind])
        assert "*" in parameter or kind == "Index", f"{name}: unsupported scalar type {kind}."
        dtypes[identifier] = pointee if "*" in parameter else None
    return dtypes


class Kernel:
    """A kernel compiled for one device, with up to `shared_bytes` of dynamic shared memory."""

    def __init__(self, gpu: driver.Gpu, code: str, name: str, shared_bytes: int) -> None:
        self.name, self.shared_bytes = name, shared_bytes
        self.parameters = parse_signature(code, name)
        self.function = gpu.compile_kernel(code, name, shared_bytes)

    def bind(self, grid: tuple[int, ...], threads: int, **args: Any) -> "Launch":
        """Return a launch with `grid`, `threads` and `args` bound. `args` are validated once."""
        return Launch(self, grid, threads, self.validate_args(args))

    def bind_elementwise(self, elements: int, members: int, /, **args: Any) -> "Launch":
        """Return a launch with one thread for each of `elements` × `members` elements."""
        return self.bind((-(-elements // THREADS), members), THREADS, **args)

    def filter_args(self, available: Arguments) -> Arguments:
        """Return the entries of `available` that this kernel declares as parameters."""
        return {name: available[name] for name in self.parameters if name in available}

    def validate_args(self, args: Arguments) -> Arguments:
        for name, value in args.items():
            if name not in self.parameters:
                raise TypeError(f"{self.name} has no parameter {name}.")
            pointee = self.parameters[name]
            if pointee is None and isinstance(value, int | np.integer):
                args[name] = int(value)
            elif pointee is None or not (value is None or _is_device_array(value, pointee)):
                expected = "an integer" if pointee is None else f"a contiguous {pointee} GPU array"
                actual = f"{type(value).__name__} (dtype {getattr(value, 'dtype', None)})"
                raise TypeError(
                    f"Parameter {name} of {self.name} must be {expected}, got {actual}."
                )
        return args


class Launch(NamedTuple):
    """A kernel with its launch configuration and bound arguments."""

    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    bound_args: Arguments

    def __call__(self, **args: Any) -> None:
        """Validate `args`, and launch the kernel with them and the bound arguments."""
        kernel = self.kernel
        merged = self.bound_args | kernel.validate_args(args)
        if len(merged) < len(kernel.parameters):
            missing = sorted(kernel.parameters.keys() - merged)
            raise TypeError(f"{kernel.name} is missing the arguments {missing}.")
        ordered = tuple([merged[name] for name in kernel.parameters])
        kernel.function(self.grid, self.threads, kernel.shared_bytes, ordered)

    def launch_unchecked(self, args: Arguments) -> None:
        """Launch with the declared `args`, without validation. Absent arguments are null or 0."""
        kernel, merged = self.kernel, args | self.bound_args
        ordered = [merged.get(name, 0) for name in kernel.parameters]
        kernel.function(self.grid, self.threads, kernel.shared_bytes, tuple(ordered))

    def bind_positional(self, *names: str) -> Callable[..., None]:
        """Return a function that launches the kernel and takes the arguments `names` by position.

        Names that the kernel does not declare are ignored. The values are not validated, so the
        caller must ensure their dtypes and contiguity.
        """
        kernel, grid, threads, bound = self
        all_names, bound_values = [*bound, *names], tuple(bound.values())
        if sorted(filter(kernel.parameters.__contains__, all_names)) != sorted(kernel.parameters):
            raise TypeError(f"{kernel.name} expects {list(kernel.parameters)}, got {all_names}.")
        reorder = itemgetter(*map(all_names.index, kernel.parameters))
        function = partial(kernel.function, grid, threads, kernel.shared_bytes)
        return lambda *values: function(reorder(bound_values + values))


def get_kernel(gpu: driver.Gpu, code: str, name: str, shared_bytes: int = 0) -> Kernel:
    """Return kernel `name` of `code`, compiling it once per device."""
    key = type(gpu), gpu.index, gpu.spec, code, name
    if key not in _compiled:
        _compiled[key] = Kernel(gpu, code, name, shared_bytes)
    return _compiled[key]


def _is_device_array(value: Any, dtype: np.dtype[Any]) -> bool:
    on_device = hasattr(value, "get") and hasattr(value, "dtype")
    return bool(on_device and value.dtype == dtype and value.flags.c_contiguous)
