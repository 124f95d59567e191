"""Intrinsics that Numba lacks: raw pointers, atomics and the floating-point control register."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from bpgpu.backends.cpu.vector import INT32, INT64, IS_X86
from bpgpu.runtime.jit import JIT_OPTIONS

njit_internal = numba.njit(no_cpython_wrapper=True, **JIT_OPTIONS)
"""Decorator for functions that are called only from compiled code."""
njit_inline = numba.njit(inline="always", **JIT_OPTIONS)
"""Decorator for callers of the tile pass, since Numba re-optimizes a callee in each caller."""

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
yield_processor = types.ExternalFunction(_YIELD, types.int32())
FLUSH_SUBNORMALS = 0x8040


def _make_intrinsic(signature: Any, emit: Callable[..., Any]) -> Any:
    """Return Numba's (signature, codegen) pair, where codegen calls `emit(builder, *arguments)`."""
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


@intrinsic
def gep(context: Any, pointer: Any, offset: Any) -> Any:
    """Return `pointer` advanced by `offset` elements (LLVM's getelementptr)."""
    element = cpu_target.target_context.get_data_type(pointer.dtype)
    signature = pointer(pointer, types.int64)
    return _make_intrinsic(signature, lambda b, p, n: b.gep(p, [n], True, source_etype=element))


@intrinsic
def to_pointer(context: Any, address: Any, template: Any) -> Any:
    """Cast the integer `address` to the pointer type of `template`."""
    return _make_intrinsic(template(types.int64, template), lambda b, n, p: b.inttoptr(n, p.type))


@intrinsic
def is_null(context: Any, pointer: Any) -> Any:
    """Return whether `pointer` is null."""
    return _make_intrinsic(types.boolean(pointer), cgutils.is_null)


@intrinsic
def sizeof(context: Any, pointer: Any) -> Any:
    """Return the size in bytes of the element type of `pointer`."""
    return _make_intrinsic(types.int64(pointer), lambda *_: INT64(pointer.dtype.bitwidth // 8))


@intrinsic
def atomic_load(context: Any, counter: Any) -> Any:
    """Load `counter` atomically, with acquire ordering."""
    signature = types.int64(counter)
    return _make_intrinsic(signature, lambda b, p: b.load_atomic(p, "acquire", 8, typ=INT64))


@intrinsic
def atomic_add(context: Any, counter: Any, increment: Any) -> Any:
    """Add `increment` to `counter` atomically, and return its previous value."""
    signature = types.int64(counter, types.int64)
    return _make_intrinsic(signature, lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel"))


@intrinsic
def atomic_cas(context: Any, counter: Any, expected: Any, desired: Any) -> Any:
    """Set `counter` to `desired` if it equals `expected`, and return whether it was set."""
    return _make_intrinsic(
        types.boolean(counter, types.int64, types.int64),
        lambda b, *args: b.extract_value(b.cmpxchg(*args, "acq_rel", "acquire"), 1),
    )


@intrinsic
def update_float_mode(context: Any, and_mask: Any, or_mask: Any) -> Any:
    """Set this thread's MXCSR to (MXCSR & and_mask) | or_mask, and return its previous value.

    Saturated networks produce many subnormal numbers. These are slow only on x86, so this is a
    no-op on other architectures.
    """

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        if not IS_X86:
            return INT32(0)
        mode = cgutils.alloca_once(builder, INT32)
        function_type = ir.FunctionType(ir.VoidType(), [mode.type])
        declare = partial(cgutils.get_or_insert_function, builder.module, function_type)
        builder.call(declare("llvm.x86.sse.stmxcsr"), [mode])
        old = builder.load(mode, typ=INT32)
        builder.store(builder.or_(builder.and_(old, arguments[0]), arguments[1]), mode)
        builder.call(declare("llvm.x86.sse.ldmxcsr"), [mode])
        return old

    return types.int32(types.int32, types.int32), generate_code
