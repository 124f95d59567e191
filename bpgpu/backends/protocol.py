"""The `Backend` interface and its input types.

G denotes the negative gradient, summed over samples.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bpgpu.backends.curvature import Curvature, HostCurvature
from bpgpu.backends.snapshots import SnapshotBuffer
from bpgpu.network.activations import Floats
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss, SquaredError
from bpgpu.optim.shuffle import Keys, get_mask_and_shift, permute_indices
from bpgpu.optim.step_parameters import StepParameters

Array = Any
"""A NumPy array, perhaps memory-mapped or read-only; for the CUDA backend, also a CuPy array."""

Rows = range | NDArray[np.int64]
"""Row indices: a range with step 1, or a contiguous array."""

PRECISIONS: dict[str, Any] = {"float32": np.float32, "float64": np.float64, "mixed": np.float32}
"""The dtype of samples and weights for each precision."""

FLUSH_INTERVAL = 1024
"""Maximum number of samples in a float32 partial sum before it is added to a float64 sum."""

SATURATION_THRESHOLD = 1e-5
"""An output unit is saturated if the absolute value of its derivative is below this threshold."""

TRAINING, VALIDATION = range(2)
WEIGHT, SQUARED_ERROR, LOSS, SATURATED_ERROR, METRIC_COUNT = range(5)
METRIC_SUM_COUNT = 2 * METRIC_COUNT
"""Size of the last two axes of `Backend.get_metric_sums`. Each metric is a sum over samples, with
sample weight w, targets t and outputs x:

    WEIGHT            w
    SQUARED_ERROR     w Σ_k (t - x)²
    LOSS              w Σ_k loss, from `Loss.evaluate`; with a target Jacobian, the whole loss
    SATURATED_ERROR   the part of SQUARED_ERROR from saturated outputs
"""

START, COUNT, IS_INDEXED, SPAN_LENGTH = range(4)
RANK_OFFSET, GLOBAL_COUNT, MASK, SHIFT, SPLIT_LENGTH = range(2 * SPAN_LENGTH, 2 * SPAN_LENGTH + 5)
"""Field indices of a packed split, as in kernels/rows.cuh: a span for each subset (training and
validation), followed by the shuffle parameters."""


@dataclass(frozen=True)
class Dataset:
    """Finite (n, input_count) inputs, (n, target_width) targets and optional sample weights.

    `sample_weights` is a contiguous, non-negative (n,) array. All arrays have the dtype of the
    precision. Each row is contiguous, but the row stride is arbitrary, as in a column slice. With
    MPI, n can be 0. A single target column for several outputs holds class indices.
    `target_jacobian` is (n, output_count × input_count), and is read only for training rows.
    """

    inputs: Array
    targets: Array
    sample_weights: Array | None = None
    target_jacobian: Array | None = None

    @property
    def arrays(self) -> list[Array]:
        return [array for array in vars(self).values() if array is not None]

    def replace_arrays(self, arrays: Iterable[Array]) -> "Dataset":
        """Return a dataset that has `arrays` in place of `self.arrays`."""
        values = iter(arrays)
        return Dataset(*[None if old is None else next(values) for old in vars(self).values()])


@dataclass(frozen=True, eq=False)
class Split:
    """Explicit training and validation rows, for the `validation` argument of `train`.

    Parameters
    ----------
    training : range or array of int
        Indices of the rows that contribute to the gradient.
    validation : range or array of int, default=range(0)
        Indices of the rows that are only evaluated.
    before, after : int, default=0
        Number of training rows on lower and on higher MPI ranks. Set internally; the indices
        refer to the rows of the local rank.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [0.3], [0.7], [1.0]], [0.2, 0.4, 0.6, 0.8]
    >>> split = bpgpu.Split([0, 1, 3], [2])
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, validation=split).epochs
    20
    """

    training: Rows
    validation: Rows = range(0)
    before: int = 0
    after: int = 0

    @property
    def global_row_count(self) -> int:
        """The number of training rows on all ranks."""
        return self.before + len(self.training) + self.after

    def pack_fields(self, get_address: Callable[[NDArray[np.int64]], int]) -> list[int]:
        """Return the `SPLIT_LENGTH` integers that a kernel reads.

        `get_address` maps an array of row indices to its address or offset in the kernel's memory.
        """
        spans: list[int] = []
        for rows in self.training, self.validation:
            start = rows.start if isinstance(rows, range) else get_address(rows)
            spans += [start, len(rows), not isinstance(rows, range)]
        mask, shift = get_mask_and_shift(self.global_row_count)
        return [*spans, self.before, self.global_row_count, int(mask), int(shift)]

    def get_batch_rows(self, key: np.uint64, index: int, size: int) -> NDArray[np.int64]:
        """Return this rank's row indices in mini-batch `index` of `size` rows, shuffled by `key`.

        The result is empty if `index * size >= global_row_count`.
        """
        positions = np.arange(index * size, min((index + 1) * size, self.global_row_count))
        indices = permute_indices(positions, self.global_row_count, key) - self.before
        indices = indices[(indices >= 0) & (indices < len(self.training))]
        if isinstance(self.training, range):
            return indices + self.training.start
        return self.training[indices]


@dataclass(frozen=True)
class Resources:
    """Resource limits of a backend. None selects the backend's default."""

    device: int | None = None
    threads: int | None = None
    memory: int | None = None
    """Memory budget for samples, in bytes. Samples that exceed it are streamed."""
    pass_count: int | None = None
    """Number of passes that amortize compilation, or None if the architecture will be reused."""


@dataclass(frozen=True, eq=False)
class Job:
    """The data and configuration of a training run, which are constant across epochs."""

    architecture: Architecture
    loss: Loss
    dataset: Dataset
    masks: NDArray[np.bool_]
    """The (member_count, parameter_count) masks. They cover biases, so a whole unit can be masked.
    """
    optimizer_table: Floats
    """The (member_count, 6) optimizer settings from `build_optimizer_table`."""
    splits: tuple[Split, ...]
    """The distinct training/validation splits, which `split_indices` assigns to the members."""
    split_indices: NDArray[np.int64]
    """(member_count,) indices into `splits`."""
    fast_prop: bool = False
    """Whether any member's FAST-Prop coefficient is ever above 0."""
    mean_reduction: bool = True
    """Whether G is divided by the sum of the sample weights."""
    batch_size: int = 0
    """The number of samples per mini-batch. 0 selects full-batch training."""
    precision: str = "float32"
    resources: Resources = Resources()
    second_order: bool = False
    """Whether to reserve memory for `Backend.linearize`."""
    jacobian_weight: float = 1.0
    """The factor λ of the loss on `dataset.target_jacobian`."""

    @property
    def loss_parameters(self) -> list[float]:
        """The loss's parameter, λ, and the factor of the Jacobian term in the `LOSS` metric.

        G has the gradient of λ Σ (target_jacobian - J)² / 2. The squared error is reported
        without its factor 1/2, so that term is too.
        """
        factor = 1.0 if isinstance(self.loss, SquaredError) else 0.5
        return [self.loss.parameter, self.jacobian_weight, factor]

    @property
    def member_count(self) -> int:
        return len(self.masks)

    @property
    def batch_count(self) -> int:
        """The number of updates in an epoch, for the member with the most training rows."""
        row_count = max(split.global_row_count for split in self.splits)
        return -(-row_count // (self.batch_size or row_count))


class Batch(NamedTuple):
    """One mini-batch of an epoch. `Split.get_batch_rows` defines its rows."""

    keys: Keys
    batch_index: int


class StepStatus(IntEnum):
    """The outcome of one member's training step on a batch."""

    APPLIED = 0
    INVALID = 1
    """The batch was invalid, and the step was skipped."""
    DIVERGED = 2
    """The loss or the gradient was not finite, and the member was rolled back."""


class State(NamedTuple):
    """Training state of a backend. All but `update_counts` are (member_count, parameter_count)."""

    weights: NDArray[Any]
    best_weights: NDArray[Any]
    rollback_weights: NDArray[Any]
    moment1: NDArray[Any]
    """The first of the two optimizer state values of each weight. `moment2` is the second."""
    moment2: NDArray[Any]
    update_counts: NDArray[Any]
    """(member_count,) int64: number of updates since the start or the last restore."""

    @classmethod
    def from_weights(cls, weights: NDArray[Any]) -> Self:
        """Return the initial state. Its arrays are aliased, since `Backend.load_state` copies."""
        zeros = np.zeros_like(weights)
        return cls(weights, weights, weights, zeros, zeros, np.zeros(len(weights), np.int64))

    def copy(self, dtype: type[np.floating]) -> "State":
        """Return a C-contiguous copy whose floating-point arrays have `dtype`."""
        *floats, update_counts = self
        copies = [np.array(array, dtype, order="C") for array in floats]
        return State._make([*copies, np.array(update_counts, np.int64)])


def get_loss_column(loss: Loss, has_target_jacobian: bool) -> int:
    """Return the index of the metric that holds the training objective."""
    return SQUARED_ERROR if isinstance(loss, SquaredError) and not has_target_jacobian else LOSS


def count_loss_terms(loss: Loss, architecture: Architecture) -> int:
    """Return the number of terms per sample, by which a mean loss is divided."""
    return 1 if loss.has_classes else architecture.sizes[-1]


class Linearization(ABC):
    """One member's Jacobian J on its training rows, at its weights when this object was created.

    `compute_matrix` and `evaluate_trial` return host arrays, summed over samples and not masked.
    """

    @abstractmethod
    def compute_matrix(self) -> Floats:
        """Return the square Gauss-Newton matrix JᵀJ in Fortran order, with 0 above the diagonal."""

    @abstractmethod
    def evaluate_trial(self, weights: Floats) -> Floats:
        """Evaluate the trial point `weights`, and return a (parameter_count + 2,) array.

        It holds Jᵀe for the output deltas e at `weights`, then the loss (halved if it is the
        squared error), then the sum of the sample weights.
        """

    def compute_curvature(self, weight_sum: float, mask: NDArray[np.bool_]) -> Curvature:
        """Return JᵀJ / weight_sum, with zeros in the rows and columns where `mask` is False."""
        matrix = self.compute_matrix()
        matrix /= weight_sum
        masked = np.flatnonzero(~mask)
        matrix[masked] = matrix[:, masked] = 0
        return HostCurvature(matrix)


class Backend(ABC):
    """Stores the dataset and the members' state on one device, and runs passes over the data.

    `load_state` must be called first. The host modifies `step_params` in place between calls; a
    backend need only read them in `load_state`, `apply_gradients` and `run_epoch`. Results are
    bitwise reproducible for a given job and device.
    """

    name: ClassVar[str]
    propagates_nan: ClassVar[bool] = False
    """Whether `predict` accepts non-finite inputs, and returns NaN for those rows."""

    def __init__(self, job: Job, step_params: StepParameters) -> None:
        self.job = job
        self.step_params = step_params

    @abstractmethod
    def load_state(self, state: State) -> None:
        """Copy `state` into the backend."""

    @abstractmethod
    def get_state(self) -> State:
        """Return a host copy of the state, from which a run resumes bitwise identically."""

    def load_batch(self, batch: Dataset) -> None:
        """Replace the dataset by `batch`, all of whose rows are training rows of every member.

        The job must have one split and no mini-batches. The state is unchanged.
        """
        self.job = replace(self.job, dataset=batch, splits=(Split(range(len(batch.inputs))),))

    def get_weights(self) -> NDArray[Any]:
        """Return the current weights on the host, as an array that the caller must not keep."""
        return self.get_state().weights

    def predict_current(self, inputs: Array) -> tuple[Array, bool]:
        """Return `predict` at the current weights, and whether an input may be non-finite."""
        job, weights = self.job, self.get_weights()
        return self.predict(job.architecture, weights, inputs, job.precision, job.resources), True

    @abstractmethod
    def compute_gradients(self, batch: Batch | None = None) -> None:
        """Compute G and the metric sums of each active member.

        With `batch=None` this is a full-batch pass, which also evaluates the validation rows. A
        mini-batch pass does not. If `batch_index > 0`, it adds to the metric sums instead of
        replacing them.
        """

    @abstractmethod
    def evaluate(self, training: bool = True) -> None:
        """Compute the metric sums of the validation rows, and of the training rows if `training`.

        This runs only the forward pass.
        """

    @abstractmethod
    def get_metric_sums(self) -> Floats:
        """Synchronize, and return the (member_count, 2, METRIC_COUNT) metric sums on the host.

        The array is valid until the next pass. Entries of inactive members are finite but
        unspecified.
        """

    @abstractmethod
    def get_gradient_sums(self) -> Floats:
        """Return the (member_count, parameter_count + 1) gradient sums on the host.

        Each row is the masked, unnormalized G of the last `compute_gradients`, followed by the sum
        of its sample weights.
        """

    @abstractmethod
    def set_gradient_sums(self, sums: Floats) -> None:
        """Replace the array that `get_gradient_sums` returns and `apply_gradients` uses."""

    @abstractmethod
    def apply_gradients(self, update: bool = True) -> None:
        """Perform the copies and restores flagged in `step_params`, then the optimizer step.

        The step applies to each active member that was not restored and has a positive sample
        weight sum. `update=False` omits it.
        """

    @abstractmethod
    def linearize(self, member: int) -> Linearization:
        """Return the linearization of `member` at its current weights, for Levenberg-Marquardt."""

    def run_epoch(self, keys: Keys) -> None:
        """Run one epoch of mini-batches, shuffled by `keys`. No copy or restore flag may be set."""
        for batch_index in range(self.job.batch_count):
            self.compute_gradients(Batch(keys, batch_index))
            self.apply_gradients()

    def create_snapshot_buffer(self) -> SnapshotBuffer | None:
        """Return a buffer that runs several full-batch epochs per call, or None if unsupported."""
        return None

    @staticmethod
    @abstractmethod
    def predict(
        arch: Architecture, weights: Floats, inputs: Array, precision: str, resources: Resources
    ) -> Array:
        """Return the (member_count, n, output_count) outputs, on the same device as `inputs`.

        `weights` is (member_count, parameter_count). `inputs` has the memory layout of
        `Dataset.inputs`.
        """
