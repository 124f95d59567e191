"""Target heads: target encoding, output decoding and metrics for each task.

`y_true` is a (rows, targets) array of values, or a (rows,) array of class indices with -1 for an
unknown class. Decoded outputs are a (rows, outputs) array of values or probabilities.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bpgpu.data.cell_parsing import Cells
from bpgpu.data.encoding.columns import MAX_SCALED_VALUE, ClassColumn
from bpgpu.data.encoding.targets import NumberTarget
from bpgpu.data.names import Lookup, format_label
from bpgpu.data.options import Task
from bpgpu.errors import require
from bpgpu.metrics import ClassificationMetrics, RegressionMetrics, select_classes

MIN_CLASS_SCORE = 1e-6
"""The lower bound of a non-softmax output before the class scores are normalized."""

MAX_EXPONENT = 700.0
"""The upper bound of a log-scale value, which keeps its exponential finite."""


class Head(ABC):
    """The base class of target heads. `names` and `scale` have one entry per output."""

    task: ClassVar[Task]
    default_activation: ClassVar[str]
    """The output activation of a linear model, which also determines the default loss."""
    names: tuple[str, ...]
    scale: np.ndarray
    is_bounded = False
    """Whether the targets are encoded for sigmoid outputs."""

    @abstractmethod
    def read_targets(self, cells: Sequence[Cells], verbatim: bool) -> np.ndarray:
        """Parse `y_true` from the target columns `cells`. `verbatim` keeps labels untrimmed."""

    @abstractmethod
    def encode(self, y_true: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        """Encode `y_true` as training targets of type `dtype`."""

    @abstractmethod
    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        """Convert encoded `targets` back to `y_true`, the inverse of `encode`."""

    def normalize_outputs(self, outputs: np.ndarray, activation: str) -> np.ndarray:
        """Convert members' `outputs` of the given `activation` to the values to be averaged."""
        return outputs

    def normalize_jacobian(self, outputs: NDArray, jacobian: NDArray, activation: str) -> NDArray:
        """Propagate the (rows, outputs, features) `jacobian` through `normalize_outputs`."""
        return jacobian

    @abstractmethod
    def decode(self, mean: np.ndarray) -> np.ndarray:
        """Decode the `mean` of normalized outputs to target values or class probabilities."""

    def decode_jacobian(self, mean: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        """Propagate the (rows, outputs, features) `jacobian` of `mean` through `decode`."""
        return jacobian * self.scale[:, None]

    def get_output_scale(self, mean: np.ndarray) -> np.ndarray:
        """Return the derivative of each decoded output at `mean`, ignoring clipping."""
        return self.scale

    def to_predictions(self, decoded: np.ndarray) -> np.ndarray:
        """Convert `decoded` outputs to a (rows, targets) array of values or labels."""
        return decoded

    @abstractmethod
    def create_metrics(self, tolerance: Any = None) -> Any:
        """Create an empty metrics accumulator for `y_true` and decoded outputs."""


class RegressionHead(Head):
    """A head with one output per numeric target column."""

    task, default_activation = "regression", "linear"

    def __init__(self, columns: Sequence[NumberTarget]) -> None:
        self.columns, self.names = columns, tuple(column.name for column in columns)
        self.offset = np.array([column.offset for column in columns])
        self.scale = np.array([column.scale for column in columns])
        bounds = [(c.min, c.max) if c.is_constant else (c.floor, c.ceiling) for c in columns]
        self.floor = np.array([-np.inf if low is None else low for low, _ in bounds])
        self.ceiling = np.array([np.inf if high is None else high for _, high in bounds])
        self.shift = np.array([column.shift or 0.0 for column in columns])
        self.is_log = columns[0].shift is not None

    def read_targets(self, cells: Sequence[Cells], verbatim: bool) -> np.ndarray:
        return np.column_stack([column.to_finite_numbers() for column in cells])

    @np.errstate(over="ignore")
    def encode(self, y_true: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        if self.is_log:
            minimum = (np.array([column.min for column in self.columns]) + self.shift) / 1000
            y_true = np.log(np.maximum(y_true + self.shift, minimum))
        scaled = (y_true - self.offset) / self.scale
        scaled.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled)
        return scaled.astype(dtype, copy=False)

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        values = targets * self.scale + self.offset
        return np.exp(np.minimum(values, MAX_EXPONENT)) - self.shift if self.is_log else values

    def clip_values(self, values: np.ndarray) -> np.ndarray:
        """Clip `values` to the targets' `floor` and `ceiling`."""
        return np.minimum(np.maximum(values, self.floor), self.ceiling)

    def decode(self, mean: np.ndarray) -> np.ndarray:
        return self.clip_values(self.decode_targets(mean))

    def decode_jacobian(self, mean: np.ndarray, jacobian: np.ndarray) -> np.ndarray:
        is_unclipped = self.decode(mean) == self.decode_targets(mean)
        return jacobian * (self.get_output_scale(mean) * is_unclipped)[:, :, None]

    def get_output_scale(self, mean: np.ndarray) -> np.ndarray:
        scale = self.scale * (self.floor < self.ceiling)
        return scale * (self.decode(mean) + self.shift) if self.is_log else scale

    def create_metrics(self, tolerance: Any = None) -> RegressionMetrics:
        centers, ranges = np.array([(c.fill_value, np.ptp(c.inlier_range)) for c in self.columns]).T
        return RegressionMetrics(self.names, centers, np.where(ranges > 0, ranges, 1.0), tolerance)


class ClassificationHead(Head):
    """A head with one output per class of a single target column."""

    task, default_activation = "classification", "softmax"

    def __init__(self, column: ClassColumn) -> None:
        self.column, self.names = column, tuple(map(format_label, column.classes))
        self.scale, self.is_bounded = np.ones(column.width), column.on != 1
        self.labels = np.array(column.classes)
        if tuple(self.labels.tolist()) != column.classes:
            self.labels = np.array(column.classes, object)

    def read_targets(self, cells: Sequence[Cells], verbatim: bool) -> np.ndarray:
        (column,), lookup = cells, Lookup(self.column.classes)
        is_missing = column.get_row_mask(column.is_missing(verbatim=True))
        column.reject_rows(is_missing, "but a class is required. Correct it")
        indices = [lookup.find_index(label) for label in column.get_labels(verbatim)]
        return np.array(indices, np.intp)[column.codes]

    def encode(self, y_true: np.ndarray, dtype: DTypeLike) -> np.ndarray:
        one_hot = np.full((len(y_true), self.column.width), self.column.off, dtype)
        indices = np.arange(0, one_hot.size, self.column.width) + y_true
        one_hot.reshape(-1)[indices[y_true >= 0]] = self.column.on
        return one_hot

    def decode_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.argmax(axis=1)

    def normalize_outputs(self, outputs: np.ndarray, activation: str) -> np.ndarray:
        if activation == "softmax":
            return outputs
        scores = self._compute_scores(outputs)
        return scores / scores.sum(axis=-1, keepdims=True)

    def normalize_jacobian(self, outputs: NDArray, jacobian: NDArray, activation: str) -> NDArray:
        if activation == "softmax":
            return jacobian
        scores = self._compute_scores(outputs)[:, :, None]
        derivatives = jacobian * (scores > MIN_CLASS_SCORE) / (self.column.on - self.column.off)
        total = scores.sum(axis=1, keepdims=True)
        return (derivatives - scores / total * derivatives.sum(axis=1, keepdims=True)) / total

    def _compute_scores(self, outputs: np.ndarray) -> np.ndarray:
        off, on = self.column.off, self.column.on
        return np.maximum((outputs - off) / (on - off), MIN_CLASS_SCORE)

    def decode(self, mean: np.ndarray) -> np.ndarray:
        """Renormalize the class probabilities `mean` so that each row sums to 1.

        A float32 softmax sums to 1 only within 1e-7, and scikit-learn's log loss has a tighter
        tolerance.
        """
        return mean / np.einsum("ij->i", mean)[:, None]

    def to_predictions(self, decoded: np.ndarray) -> np.ndarray:
        return self.labels[select_classes(decoded, self.column.threshold)[:, None]]

    def create_metrics(self, tolerance: Any = None) -> ClassificationMetrics:
        require(tolerance is None, f"tolerance={tolerance!r} applies only to regression targets.")
        return ClassificationMetrics(self.column.classes, self.names, self.column.threshold)
