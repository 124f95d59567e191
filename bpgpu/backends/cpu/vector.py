"""An embedded DSL for explicit SIMD code in Numba.

A function decorated with `@to_intrinsic` runs once, while Numba compiles its caller, and each
operation on a `Value` emits one LLVM instruction. A Python list of values is therefore a set of
registers, and a Python loop is unrolled. The `emit_*` functions generate run-time loops and
branches.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
IS_X86 = _TRIPLE.startswith("x86")
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32 if IS_X86 else 16
REGISTERS = 16 if VECTOR_BYTES == 32 else 32
TILE_SIZE = 256
PITCH = TILE_SIZE + 16
"""Samples per tile, and its row stride. The stride is not a power of two, so that rows map to
different cache sets."""

INT64, INT32 = ir.IntType(64), ir.IntType(32)
_builder: ContextVar[ir.IRBuilder] = ContextVar("builder")
get_builder = _builder.get


def _make_operator(float_op: str, integer_op: str, swap: bool = False) -> Callable[..., "Value"]:
    def emit_operation(self: "Value", other: "Value | float") -> "Value":
        operands = [self.raw, self.full_like(other).raw]
        emit = getattr(get_builder(), float_op if self.is_float else integer_op)
        return Value(emit(*(operands[::-1] if swap else operands)))

    return emit_operation


def _make_comparison(predicate: str) -> Callable[..., "Value"]:
    def emit_operation(self: "Value", other: "Value | float") -> "Value":
        emit = get_builder().fcmp_ordered if self.is_float else get_builder().icmp_signed
        return Value(emit(predicate, self.raw, self.full_like(other).raw))

    return emit_operation


class Value:
    """An LLVM scalar or vector value. Comparisons are ordered: they are false for NaN."""

    def __init__(self, raw: ir.Value) -> None:
        self.raw = raw
        self.lanes = getattr(raw.type, "count", 0)
        self.scalar = raw.type.element if self.lanes else raw.type
        self.is_float = not isinstance(self.scalar, ir.IntType)
        self.bits = _get_bit_width(self.scalar)

    __add__ = __radd__ = _make_operator("fadd", "add")
    __mul__ = __rmul__ = _make_operator("fmul", "mul")
    __sub__, __rsub__ = _make_operator("fsub", "sub"), _make_operator("fsub", "sub", swap=True)
    __rtruediv__ = _make_operator("fdiv", "", swap=True)
    __floordiv__, __lshift__ = _make_operator("", "udiv"), _make_operator("", "shl")
    __lt__, __gt__, equals = _make_comparison("<"), _make_comparison(">"), _make_comparison("==")

    def __neg__(self) -> "Value":
        return Value(get_builder().fneg(self.raw))

    def __abs__(self) -> "Value":
        return self.call_intrinsic("fabs")

    def full_like(self, other: "Value | float") -> "Value":
        """Return `other` as a constant of this type. A `Value` is returned unchanged."""
        if isinstance(other, Value):
            return other
        constant = ir.Constant(self.scalar, float(other) if self.is_float else other)
        raw = ir.Constant(self.raw.type, [constant] * self.lanes) if self.lanes else constant
        return Value(raw)

    def call_intrinsic(self, name: str, *others: "Value | float") -> "Value":
        """Call the LLVM intrinsic `name`, whose operands and result all have this type."""
        operands = [self.raw, *(self.full_like(other).raw for other in others)]
        ftype = ir.FunctionType(self.raw.type, [self.raw.type] * len(operands))
        suffix = f"v{self.lanes}" * bool(self.lanes) + f"f{self.bits}"
        func = cgutils.get_or_insert_function(get_builder().module, ftype, f"llvm.{name}.{suffix}")
        return Value(get_builder().call(func, operands))

    def fmuladd(self, factor: "Value | float", term: "Value | float") -> "Value":
        """Return self × factor + term, as a fused multiply-add if the CPU has one."""
        return self.call_intrinsic("fmuladd", factor, term)

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        """Select this value in lanes where `condition` is true, and `otherwise` elsewhere."""
        return Value(get_builder().select(condition.raw, self.raw, self.full_like(otherwise).raw))

    def shufflevector(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """Select the indices `lanes` from the concatenation of this vector and `other`."""
        order = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        return Value(get_builder().shuffle_vector(self.raw, (other or self).raw, order))

    def to_float64(self) -> "Value":
        """Convert this vector to float64."""
        double_type = ir.VectorType(ir.DoubleType(), self.lanes)
        return Value(get_builder().fpext(self.raw, double_type)) if self.bits == 32 else self

    def to_exponent(self) -> "Value":
        """Return floats whose exponent fields are the low mantissa bits of this vector."""
        integers = get_builder().bitcast(self.raw, ir.VectorType(ir.IntType(self.bits), self.lanes))
        shifted = Value(integers) << (23 if self.bits == 32 else 52)
        return Value(get_builder().bitcast(shifted.raw, self.raw.type))


class Pointer:
    """A typed LLVM pointer. Vector loads and stores require only element alignment."""

    def __init__(self, raw: ir.Value, scalar: ir.Type) -> None:
        self.raw, self.scalar = raw, scalar
        self.size = _get_bit_width(scalar) // 8
        self.lanes = VECTOR_BYTES // self.size

    def __add__(self, offset: Value | int) -> "Pointer":
        index = offset.raw if isinstance(offset, Value) else INT64(offset)
        address = get_builder().gep(self.raw, [index], inbounds=True, source_etype=self.scalar)
        return Pointer(address, self.scalar)

    def load_scalar(self) -> Value:
        """Load the element at this address."""
        return Value(get_builder().load(self.raw, typ=self.scalar))

    def load(self, lanes: int | None = None) -> Value:
        """Load a vector of `lanes` elements, by default the full SIMD width."""
        ir_type = ir.VectorType(self.scalar, lanes or self.lanes)
        address = get_builder().bitcast(self.raw, ir_type.as_pointer())
        return Value(get_builder().load(address, typ=ir_type, align=self.size))

    def broadcast(self) -> Value:
        """Load the element at this address into every lane of a vector."""
        return self.load(1).shufflevector([0] * self.lanes)

    def make_constant(self, number: float) -> Value:
        """Return a constant vector of the type that `load` returns, with `number` in every lane."""
        return Value(ir.Constant(ir.VectorType(self.scalar, self.lanes), None)).full_like(number)

    def store(self, value: Value) -> None:
        """Store the vector `value` at this address."""
        address = get_builder().bitcast(self.raw, value.raw.type.as_pointer())
        get_builder().store(value.raw, address, align=self.size)


class Variable:
    """A mutable stack variable, for values carried across iterations of a run-time loop."""

    def __init__(self, initial: Value) -> None:
        self._type = initial.raw.type
        self._address = cgutils.alloca_once(get_builder(), self._type)
        self.set(initial)

    def get(self) -> Value:
        return Value(get_builder().load(self._address, typ=self._type))

    def set(self, value: Value) -> None:
        get_builder().store(value.raw, self._address)

    def add_product(self, a: Value, b: Value) -> None:
        self.set(a.fmuladd(b, self.get()))


def emit_loop(count: Value) -> Iterator[Value]:
    """Emit a run-time loop over [0, count), and yield its index."""
    with cgutils.for_range(get_builder(), count.raw) as loop:
        yield Value(loop.index)


def emit_block_loop(count: Value, sizes: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Emit run-time loops that cover [0, count) with blocks, and yield (start, size).

    For each of `sizes` in order, one loop covers as many blocks as fit in the remainder.
    """
    start = count.full_like(0)
    for size in sizes:
        block_count = (count - start) // size
        for index in emit_loop(block_count):
            yield start + index * size, size
        start = start + block_count * size


def emit_row_loop(row_count: Value) -> Iterator[Value]:
    """Emit a run-time loop over `row_count` tile rows, and yield each row's offset."""
    return (row * PITCH for row in emit_loop(row_count))


def emit_if(condition: Value) -> AbstractContextManager[Any]:
    """Emit a run-time branch that executes the body if `condition` is true."""
    return get_builder().if_then(condition.raw)


def to_intrinsic(emit: Callable[..., None]) -> Any:
    """Wrap the code generator `emit` as a Numba intrinsic with pointer and integer arguments."""

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        token = _builder.set(builder)
        operands = [
            Pointer(raw, context.get_data_type(arg_type.dtype))
            if isinstance(arg_type, types.CPointer)
            else Value(context.cast(builder, raw, arg_type, types.int64))
            for raw, arg_type in zip(arguments, signature.args, strict=True)
        ]
        emit(*operands)
        _builder.reset(token)
        return context.get_dummy_value()

    @functools.wraps(emit)
    def infer_types(context: Any, *arg_types: Any) -> Any:
        return types.void(*map(types.unliteral, arg_types)), generate_code

    names = ["context", *inspect.signature(emit).parameters]
    infer_types.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    )
    return intrinsic(infer_types)


def _get_bit_width(scalar: ir.Type) -> int:
    return getattr(scalar, "width", 32 if isinstance(scalar, ir.FloatType) else 64)
