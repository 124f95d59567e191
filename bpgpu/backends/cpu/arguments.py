"""Kernel arguments, packed as one int64 array of integers and addresses.

Passing Numba one array is much cheaper than passing thirty, and run-time layer sizes avoid
recompiling for each architecture.
"""

from functools import lru_cache
from typing import Annotated, Any, NamedTuple, get_type_hints

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from bpgpu.backends.cpu.activation import DERIVATIVE_FROM_OUTPUT
from bpgpu.network.activations import ACTIVATION_CODES
from bpgpu.network.architecture import Architecture

Reals = Annotated[Any, None]
"""Pointer to floats of the job's precision."""
Doubles = Annotated[Any, types.float64]
Integers = Annotated[Any, types.int64]
Keys = Annotated[Any, types.uint64]
Flags = Annotated[Any, types.uint8]

OUT_WIDTH, IN_WIDTH, ACTIVATION, DERIVATIVE, OFFSET, ROW, DELTA_ROW, LAYER_FIELDS = range(8)
"""Column indices of `Arguments.layers`. ROW is the first tile row of the layer's activations, which
directly follow its inputs. DERIVATIVE equals ACTIVATION if the derivatives are computed from the
activations, and is -1 if they are stored."""


class Arguments(NamedTuple):
    """Fields of the packed argument array. Unused fields are 0."""

    member_count: int
    param_count: int
    layer_count: int
    unit_count: int
    """Number of units in all layers, including the input layer."""
    layers: Integers
    inputs: Reals
    input_stride: int
    column_count: int
    """Number of raw input columns, for inference with feature expansion. Each feature has a column
    index in `feature_columns`, and a (low, high, shift, scale) row in `features`."""
    feature_columns: Integers
    features: Reals
    targets: Reals
    target_stride: int
    target_width: int
    loss: int
    loss_parameter: Reals
    """`Job.loss_parameters`."""
    sample_weights: Reals
    seed_count: int
    """With the next seven, the arguments of `derivative_pass.run_pass`."""
    seeds: Reals
    directions: Reals
    target_jacobian: Reals
    jacobian_stride: int
    jacobians: Reals
    output_tangents: Reals
    input_gradients: Reals
    outputs: Reals
    sample_count: int
    splits: Integers
    split_indices: Integers
    batch_size: int
    keys: Keys
    weights: Reals
    best_weights: Reals
    rollback_weights: Reals
    moment1: Reals
    moment2: Reals
    update_counts: Integers
    masks: Flags
    is_weight: Flags
    optimizers: Doubles
    step_params: Doubles
    mean_reduction: int
    slots: int
    """Number of partial sums (slots) per member's gradient, independent of the thread count."""
    forward_slots: int
    subset_count: int
    """2 if any member has validation rows, otherwise 1."""
    gradients: Doubles
    """(member_count, slots, pitch): G, then the sample weight sum. The update reduces the slots."""
    pitch: int
    slot_metrics: Doubles
    """(member_count, 2, forward_slots, METRIC_COUNT) partial sums of `metrics`."""
    metrics: Doubles
    epoch_rates: Doubles
    """The learning rates of a `HostSnapshotBuffer`.

    The next two fields are its metric sums and weights. Only the calling thread uses these three.
    """
    epoch_metrics: Doubles
    epoch_weights: Reals
    thread_count: int
    queue: Integers


FIELD_INDICES = {name: index for index, name in enumerate(Arguments._fields)}
_HINTS = get_type_hints(Arguments, include_extras=True)


@lru_cache(64)
def build_layer_table(architecture: Architecture) -> NDArray[np.int64]:
    """Return the (layer_count, LAYER_FIELDS) table of all layers except the input layer."""
    sizes, names = architecture.sizes, architecture.activations
    df_codes = [ACTIVATION_CODES[name] if name in DERIVATIVE_FROM_OUTPUT else -1 for name in names]
    df_codes[-1] = -1
    rows = np.cumsum(sizes[:-1])
    delta_rows = (rows - sizes[0]).tolist()
    for i in range(2, len(names)):
        # A layer's deltas are dead after its dgrad, so their rows can be reused.
        if df_codes[i - 2] >= 0 and df_codes[i] >= 0 and sizes[i + 1] <= sizes[i - 1]:
            delta_rows[i] = delta_rows[i - 2]
    codes, offsets = [ACTIVATION_CODES[name] for name in names], architecture.offsets[:-1]
    columns = [sizes[1:], sizes[:-1], codes, df_codes, offsets, rows, delta_rows]
    return np.array(columns, np.int64).T.copy()


@intrinsic
def unpack_arguments(context: Any, table: Any, reals: Any) -> Any:
    """Reinterpret the int64 array `table` as `Arguments`, with `Reals` of the dtype of `reals`."""
    field_types = [
        types.int64 if hint is int else types.CPointer(hint.__metadata__[0] or reals.dtype)
        for hint in _HINTS.values()
    ]
    tuple_type = types.NamedTuple(field_types, Arguments)

    def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        data = context.make_array(table)(context, builder, arguments[0]).data
        struct = context.get_value_type(tuple_type)
        return builder.load(builder.bitcast(data, struct.as_pointer()), typ=struct)

    return tuple_type(table, reals), generate_code
