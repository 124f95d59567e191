"""Optimizer configurations. The update equations are implemented in `updates`.

In the equations, ΔW is the weight update, eta is the learning rate and G is the negative gradient.
"""

from dataclasses import KW_ONLY, dataclass, fields
from numbers import Real
from typing import Any, ClassVar, Self

from bpgpu.config.checks import require_count, require_number, require_positive
from bpgpu.config.declaration import resolve_synonym
from bpgpu.errors import InputError, require, require_choice
from bpgpu.optim.updates import UpdateKind

LEARNING_RATE_HINT = (
    "The learning rate is not an optimizer setting: pass learn_rate=0.001 to fit or an estimator, "
    "and schedule=bpgpu.Cosine(0.001) or bpgpu.Constant(0.001) to train."
)


def require_optimizer_setting(optimizer: str, name: str, choices: list[str]) -> None:
    """Raise `InputError` unless `name` is in `choices`, with a hint for learning-rate aliases."""
    is_learning_rate = name == "learn_rate" or resolve_synonym(name, ["learn_rate"])
    require(not is_learning_rate, f"Unknown setting of {optimizer} {name!r}. {LEARNING_RATE_HINT}")
    require_choice(f"setting of {optimizer}", name, choices)


@dataclass(frozen=True)
class OptimizerConfig:
    """Base class of optimizer configurations. `weight_decay` applies to weights, not biases."""

    _: KW_ONLY
    weight_decay: float = 0.0

    kind: ClassVar[UpdateKind]
    default_learning_rate: ClassVar[float]
    """Learning rate used when the schedule has `learn_rate=None`."""
    positional_minimum: ClassVar[float] = 0.0
    """A first positional argument in (0, positional_minimum) is rejected as a learning rate."""

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        for name in settings:
            require_optimizer_setting(cls.__name__, name, [field.name for field in fields(cls)])
        first_arg = args[0] if args else None
        if isinstance(first_arg, Real) and 0 < float(first_arg) < cls.positional_minimum:
            name = next(field.name for field in fields(cls) if not field.kw_only)
            advice = f"{LEARNING_RATE_HINT} To set {name}, pass it by keyword."
            problem = f"would set {name}={first_arg}, which is probably a learning rate"
            raise InputError(f"{cls.__name__}({first_arg}) {problem}. {advice}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        require_number("weight_decay", self.weight_decay, 0)

    @property
    def momentum(self) -> float:
        """Initial momentum coefficient: the `alpha` field, or 0 if there is none."""
        return getattr(self, "alpha", 0.0)

    @property
    def fast_prop(self) -> float:
        """Initial FAST-Prop coefficient: the `fp` field, or 0 if there is none."""
        return getattr(self, "fp", 0.0)

    @property
    def constants(self) -> tuple[float, float, float, float]:
        """The four hyperparameters that the update function reads from `StepConfig.constants`."""
        return (0.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Momentum(OptimizerConfig):
    """Gradient descent with momentum (classic backpropagation).

    With G the negative gradient and eta the learning rate::

        ΔW = eta (G - weight_decay W) + alpha ΔW_previous

    The schedule sets eta, which defaults to 0.1.

    Parameters
    ----------
    alpha : float, default=0.8
        Momentum coefficient, in [0, 1). 0.8 to 0.9 suits most problems; 0 is plain gradient
        descent. Pass a value in (0, 0.1) by keyword: as a positional argument it is rejected as a
        probable learning rate.
    weight_decay : float, default=0.0
        L2 penalty on the weights, but not the biases. Keyword-only.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> optimizer = bpgpu.Momentum(alpha=0.9)
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, rule=optimizer).epochs
    20
    """

    alpha: float = 0.8

    kind = UpdateKind.MOMENTUM
    default_learning_rate = 0.1
    positional_minimum = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("alpha", self.alpha, 0, 1)


@dataclass(frozen=True)
class FastProp(OptimizerConfig):
    """FAST-Prop: gradient descent with momentum along a look-ahead direction.

    With x[l] the activations and e[l] the deltas of layer l, and eta the learning rate::

        G  = Σ e[l] (x[l-1] + fp e[l-1])ᵀ
        ΔW = eta (G - weight_decay W) + alpha ΔW_previous

    Each input activation is replaced by an estimate of its value after the update. This can shorten
    the initial plateau, but G is then not the negative gradient, and on noisy data it is nonzero at
    the minimum. Use it with `LearnRateControl`, which disables it after repeated loss increases.
    The schedule sets eta, which defaults to 0.1.

    Parameters
    ----------
    fp : float, default=0.5
        Look-ahead coefficient, in [0, 3]. 0 is equivalent to `Momentum`. Pass a value in (0, 0.1)
        by keyword: as a positional argument it is rejected as a probable learning rate.
    alpha : float, default=0.8
        Momentum coefficient, in [0, 1).
    weight_decay : float, default=0.0
        L2 penalty on the weights, but not the biases. Keyword-only.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> settings = {"rule": bpgpu.FastProp(fp=1.0), "schedule": bpgpu.LearnRateControl()}
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, **settings).epochs
    20
    """

    fp: float = 0.5
    alpha: float = 0.8

    kind = UpdateKind.MOMENTUM
    default_learning_rate = 0.1
    positional_minimum = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("fp", self.fp, 0, 3, "[]")
        require_number("alpha", self.alpha, 0, 1)


@dataclass(frozen=True)
class Rprop(OptimizerConfig):
    """iRprop− (Igel and Hüsken, 2000): sign-based updates with a step size per weight.

    With G the negative gradient::

        ΔW = sign(G - weight_decay W) step

    The step size is multiplied by `increase` while the sign is unchanged. When the sign changes, it
    is multiplied by `decrease` and the weight is not updated in that epoch. The learning rate, by
    default 0.01, is only the initial step size. The defaults rarely need tuning. Requires
    full-batch training.

    Parameters
    ----------
    increase : float, default=1.2
        Step size growth factor, >= 1.
    decrease : float, default=0.5
        Step size reduction factor, in (0, 1).
    min_step : float, default=1e-6
        Minimum step size, >= 1e-30.
    max_step : float, default=50.0
        Maximum step size, >= `min_step`.
    weight_decay : float, default=0.0
        L2 penalty on the weights, but not the biases. Keyword-only.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> optimizer = bpgpu.Rprop(max_step=1.0)
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, rule=optimizer).epochs
    20
    """

    increase: float = 1.2
    decrease: float = 0.5
    min_step: float = 1e-6
    max_step: float = 50.0

    kind = UpdateKind.RPROP
    default_learning_rate = 0.01
    positional_minimum = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("increase", self.increase, 1)
        require_number("decrease", self.decrease, 0, 1, "()")
        require_number("min_step", self.min_step, 1e-30)
        require_number("max_step", self.max_step, self.min_step)

    @property
    def constants(self) -> tuple[float, float, float, float]:
        return (self.increase, self.decrease, self.min_step, self.max_step)


@dataclass(frozen=True)
class Adam(OptimizerConfig):
    """Adam (Kingma and Ba, 2015), with decoupled weight decay as in AdamW.

    With G the negative gradient, eta the learning rate and t the 1-based update count::

        m  = beta1 m + (1 - beta1) G
        v  = beta2 v + (1 - beta2) G²
        ΔW = eta (m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + epsilon) - weight_decay W)

    The schedule sets eta, which defaults to 0.01. A `Cosine` schedule from 0.001 to 0.03 suits
    most problems.

    Parameters
    ----------
    beta1 : float, default=0.9
        Decay rate of the first moment m, in [0, 1). Pass a value in (0, 0.5) by keyword: as a
        positional argument it is rejected as a probable learning rate.
    beta2 : float, default=0.999
        Decay rate of the second moment v, in [0, 1).
    epsilon : float, default=1e-8
        Positive constant added to the denominator.
    weight_decay : float, default=0.0
        Decay coefficient of the weights, but not the biases. Keyword-only.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> settings = {"rule": bpgpu.Adam(weight_decay=1e-4), "schedule": bpgpu.Cosine(0.03)}
    >>> bpgpu.train(bpgpu.Network([1, 3, 1], seed=0), x, y, 20, **settings).epochs
    20
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    kind = UpdateKind.ADAM
    default_learning_rate = 0.01
    positional_minimum = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("beta1", self.beta1, 0, 1)
        require_number("beta2", self.beta2, 0, 1)
        require_positive("epsilon", self.epsilon)

    @property
    def constants(self) -> tuple[float, float, float, float]:
        return (self.beta1, self.beta2, self.epsilon, 0.0)


@dataclass(frozen=True)
class LevenbergMarquardt(OptimizerConfig):
    """Levenberg-Marquardt optimizer, for smooth fits with up to a few thousand weights.

    With J the Jacobian of the outputs with respect to the weights and G the negative gradient::

        ΔW = (JᵀJ + damping I)⁻¹ G

    Requires full-batch training, accepts no schedule, and supports at most 10,000 weights.

    Parameters
    ----------
    damping : float, default=0.01
        Initial damping factor, > 0, on the scale of the mean error.
    corrections : int, default=4
        Maximum number of curvature corrections (geodesic acceleration) per step.
    bayesian : bool or None, default=None
        Whether to estimate the weight decay from the data by Bayesian regularization (MacKay,
        1992). None enables it for tables (`fit`) and disables it for arrays (`train`).
    weight_decay : float, default=0.0
        L2 penalty on the weights, but not the biases. Keyword-only.

    Examples
    --------
    >>> import bpgpu
    >>> x, y = [[0.0], [1.0]], [0.2, 0.8]
    >>> network = bpgpu.Network([1, 3, 1], seed=0)
    >>> result = bpgpu.train(network, x, y, 20, rule=bpgpu.LevenbergMarquardt())
    >>> [round(float(output), 2) for output in bpgpu.recall(result.network, x).ravel()]
    [0.2, 0.8]
    """

    damping: float = 1e-2
    corrections: int = 4
    bayesian: bool | None = None

    kind = UpdateKind.MOMENTUM  # Unused: the backend stores the weights but does not update them.
    default_learning_rate = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("damping", self.damping)
        require_count("corrections", self.corrections, minimum=0)
        is_valid = self.bayesian in (None, 0, 1)
        require(is_valid, f"bayesian must be a bool (1 or 0 in a string), got {self.bayesian!r}.")
