"""Loss functions in NumPy. Each computes its value and the output delta, -∂loss/∂y."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import astuple, dataclass, fields
from typing import Any, ClassVar

import numpy as np

from bpgpu.config.checks import require_number, require_positive
from bpgpu.errors import InputError, require, require_choice
from bpgpu.network.activations import ACTIVATIONS, ELEMENTWISE, Floats, softplus
from bpgpu.network.architecture import Architecture

ROW_SUM_TOLERANCE = 1e-4
"""The maximum difference between 1 and the sum of a row of class probabilities."""
LOG_EPSILON = 1e-20
"""Added to a rate or a probability to keep its logarithm finite."""


@dataclass(frozen=True)
class Loss(ABC):
    """The training objective. It has at most one field, a float that is passed to the kernels.

    It is never negative, because learning rate control and divergence detection use loss ratios.
    """

    name: ClassVar[str]
    output_activations: ClassVar[tuple[str, ...]] = ELEMENTWISE
    """The compatible output activations."""
    has_classes: ClassVar[bool] = False
    """Whether a sample has one class and so one loss term, instead of one term per output."""
    saturates: ClassVar[bool] = True
    """Whether the delta is proportional to the derivative, so that it vanishes at saturation."""
    has_curvature: ClassVar[bool] = True
    """Whether the loss has a Gauss-Newton matrix, which Levenberg-Marquardt requires."""
    target_scaling: ClassVar[str | None] = None
    """The `target_scaling` that this loss requires for a table, if any.

    A loss that sets it also selects `output_activations[0]` as the output activation.
    """

    @property
    def parameter(self) -> float:
        return float(sum(astuple(self)))

    @property
    def code(self) -> int:
        return KERNEL_LOSSES.index(type(self))

    @abstractmethod
    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        """Return the loss and delta from target `t`, output `x` and pre-activation `y`.

        `dx_dy` is the activation's derivative. For softmax, `y` is log x.
        """

    def compute_value(self, t: Floats, x: Floats) -> Floats:
        """Compute the loss of outputs `x` that have no pre-activations, such as an ensemble's."""
        return self.evaluate(t, x, x, x)[0]

    def iter_curvature_factors(self, t: Any, x: Any, dx_dy: Any) -> Iterator[Any]:
        """Yield vectors r whose Σ r rᵀ is the Gauss-Newton matrix of the output pre-activations.

        Every array has shape (outputs, samples).
        """
        for output in range(len(x)):
            factor = 0 * dx_dy
            factor[output] = dx_dy[output]
            yield factor

    def get_target_bounds(self, arch: Architecture, target_width: int) -> tuple[float, float]:
        """Return the lowest and highest valid target, for `target_width` columns of targets."""
        if self.has_classes and target_width == 1:
            return 0, arch.sizes[-1] - 1
        activation, margin = ACTIVATIONS[arch.activations[-1]], 0 if self.target_scaling else 1e-6
        return activation.low - margin, activation.high + margin

    def require_targets(self, arch: Architecture, targets: Any) -> None:
        """Raise `InputError` if a chunk of `targets`, on the host or a GPU, is out of range."""
        name, low, high = arch.activations[-1], targets.min().tolist(), targets.max().tolist()
        activation = ACTIVATIONS[name]
        require(
            activation.low - 1e-6 <= low and high <= activation.high + 1e-6,
            f"The targets range from {low:g} to {high:g}, but a {name} output is limited to "
            f"{activation.low:g}..{activation.high:g}. Scale them, or use a linear output.",
        )


class SquaredError(Loss):
    """The squared error (t - x)². The delta is the negative derivative of (t - x)² / 2.

    Every pass already accumulates the squared error, so `evaluate` returns a loss of 0.
    """

    name = "squared_error"

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        return 0 * t, (t - x) * dx_dy

    def compute_value(self, t: Floats, x: Floats) -> Floats:
        return (t - x) ** 2


class CrossEntropy(Loss):
    """-Σ t log x, for target rows that sum to 1, or for one column of class indices."""

    name, output_activations, has_classes, saturates = "cross_entropy", ("softmax",), True, False

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        return -t * y, t - x

    def compute_value(self, t: Floats, x: Floats) -> Floats:
        return -t * np.log(x + LOG_EPSILON)

    def iter_curvature_factors(self, t: Any, x: Any, dx_dy: Any) -> Iterator[Any]:
        """Yield the columns of the Cholesky factor of diag(x) - x xᵀ, except the last (zero)."""
        tail_sums = x[::-1].cumsum(axis=0)[::-1] + 1e-30
        for i in range(len(x) - 1):
            diagonal = (x[i] * tail_sums[i + 1] / tail_sums[i]) ** 0.5
            factor = x / tail_sums[i + 1] * -diagonal
            factor[:i], factor[i] = 0, diagonal
            yield factor

    def require_targets(self, arch: Architecture, targets: Any) -> None:
        if targets.shape[1] == 1:
            last = arch.sizes[-1] - 1
            if not (is_valid := targets.round().clip(0, last) == targets).all():
                actual = targets[~is_valid][0].tolist()
                requirement = f"Class indices in targets must be integers from 0 to {last}"
                raise InputError(f"{requirement}, got {actual:.9g}.")
            return
        super().require_targets(arch, targets)
        sums = targets.sum(axis=1, dtype=float)
        low, high = sums.min().tolist(), sums.max().tolist()
        require(
            low >= 1 - 1e-4 and high <= 1 + 1e-4,
            "With softmax outputs, each row of targets must sum to 1, as one-hot rows do, got sums "
            f"from {low:g} to {high:g}.",
        )


@dataclass(frozen=True)
class Huber(Loss):
    """(t - x)² / 2 for a residual within `delta`, and linear beyond it."""

    name = "huber"
    delta: float = 1.0

    def __post_init__(self) -> None:
        require_positive("Huber's delta", self.delta)

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        clipped = np.minimum(np.maximum(t - x, -self.delta), self.delta)
        return clipped * (t - x - clipped / 2), clipped * dx_dy

    def iter_curvature_factors(self, t: Any, x: Any, dx_dy: Any) -> Iterator[Any]:
        """Yield the factors of the quadratic majorizer, as in reweighted least squares."""
        weight = self.delta / np.maximum(np.abs(t - x), self.delta)
        return super().iter_curvature_factors(t, x, dx_dy * weight**0.5)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, which is minimal where the fraction `level` of the targets is below x."""

    name, has_curvature = "quantile", False
    level: float = 0.5

    def __post_init__(self) -> None:
        require_number("The level of a quantile loss", self.level, 0, 1, "()")

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        gradient = self.level - (t < x)
        return gradient * (t - x), gradient * dx_dy


class Poisson(Loss):
    """t log(t / x) - t + x, which is half the deviance of a count t at the rate x."""

    name, output_activations, saturates, target_scaling = "poisson", ("softplus",), False, "mean"

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        rate = x + LOG_EPSILON
        value = t * np.log((t + LOG_EPSILON) / rate) - (t - x)  # Rounding can take it below 0.
        return np.abs(value), (t - x) * ((dx_dy + LOG_EPSILON) / rate)

    def iter_curvature_factors(self, t: Any, x: Any, dx_dy: Any) -> Iterator[Any]:
        return super().iter_curvature_factors(t, x, dx_dy / (x + LOG_EPSILON) ** 0.5)

    def require_targets(self, arch: Architecture, targets: Any) -> None:
        low = targets.min().tolist()
        require(low >= 0, f"loss='poisson' requires targets of at least 0, got {low:g}.")


class BinaryCrossEntropy(Loss):
    """-t log x - (1 - t) log(1 - x), independently for each output."""

    name, output_activations = "binary_cross_entropy", ("sigmoid",)
    saturates, target_scaling = False, "unit"

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        return softplus(-np.abs(y))[0] + ((y > 0) - t) * y, t - x

    def compute_value(self, t: Floats, x: Floats) -> Floats:
        return -t * np.log(x + LOG_EPSILON) - (1 - t) * np.log((1 - x).clip(LOG_EPSILON))

    def iter_curvature_factors(self, t: Any, x: Any, dx_dy: Any) -> Iterator[Any]:
        return super().iter_curvature_factors(t, x, dx_dy**0.5)

    def require_targets(self, arch: Architecture, targets: Any) -> None:
        low, high = targets.min().tolist(), targets.max().tolist()
        requirement = "loss='binary_cross_entropy' requires targets from 0 to 1"
        require(low >= 0 and high <= 1, f"{requirement}, got {low:.9g} to {high:.9g}.")


class UpstreamGradient(Loss):
    """The pseudo-loss -t x, whose G is the gradient of a caller's loss if t is its ∂loss/∂x."""

    name = "upstream_gradient"

    def evaluate(self, t: Floats, x: Floats, dx_dy: Floats, y: Floats) -> tuple[Floats, Floats]:
        return 0 * t, t * dx_dy


LOSSES: list[type[Loss]] = [
    SquaredError,
    CrossEntropy,
    Huber,
    Quantile,
    Poisson,
    BinaryCrossEntropy,
]
KERNEL_LOSSES: list[type[Loss]] = [*LOSSES, UpstreamGradient]
"""The losses that the kernels implement. Users can select only `LOSSES`."""
_ALIASES = {"squared": SquaredError, "mse": SquaredError, "bce": BinaryCrossEntropy}


def parse_loss(text: str) -> Loss:
    """Parse a loss name with an optional parameter, such as "quantile:0.9"."""
    require(isinstance(text, str), f"loss must be a name such as 'huber', got {text!r}.")
    name, _, number = text.lower().replace(" ", "").partition(":")
    name, types = name.replace("-", "_"), {cls.name: cls for cls in LOSSES} | _ALIASES
    is_absolute = name in ("mae", "l1", "absolute", "absolute_error")
    require(not is_absolute, f"Unknown loss {text!r}. For the absolute error, use quantile:0.5.")
    require_choice("loss", name, types)
    require(not number or fields(types[name]), f"loss={name!r} takes no parameter, got {number!r}.")
    try:
        parameters = [float(number)] if number else []
    except ValueError as error:
        raise InputError(f"loss={text!r} needs a numeric parameter, as in {name}:0.9.") from error
    return types[name](*parameters)


def resolve_loss(text: str | None, output_activation: str) -> Loss:
    """Parse the loss `text`, and require it to be compatible with `output_activation`.

    If `text` is None, return the default loss for `output_activation`.
    """
    loss = get_default_loss(output_activation) if text is None else parse_loss(text)
    require(
        output_activation in loss.output_activations,
        f"loss={loss.name!r} is incompatible with the output activation {output_activation!r}."
        + f" It requires {loss.output_activations[0]!r}." * (len(loss.output_activations) == 1),
    )
    return loss


def get_default_loss(output_activation: str) -> Loss:
    """Return cross-entropy for softmax outputs, and the squared error otherwise."""
    return CrossEntropy() if output_activation == "softmax" else SquaredError()
