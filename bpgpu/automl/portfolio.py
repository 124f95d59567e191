"""The portfolio of presets that the default fit compares. docs/training.md lists them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from bpgpu.automl.defaults import ResolvedConfig, get_defaults, parse_optimizer, resolve_config
from bpgpu.automl.feature_builder import FeatureBuilder
from bpgpu.config.settings import Recipe
from bpgpu.data.encoding import Encoding
from bpgpu.model.member_spec import PiecewiseLinearEncoding
from bpgpu.optim.optimizers import Adam

TUNED_ROWS = 16_000
"""The row count up to which the weight decays are tuned.

A larger table takes more optimizer steps, so its weight decay is scaled down.
"""


class Preset(NamedTuple):
    """A portfolio entry: an input encoding builder and overrides of the default hyperparameters."""

    name: str
    build_features: Callable[[FeatureBuilder], PiecewiseLinearEncoding]
    epoch_factor: float = 1.0
    weight_decay: float | None = None
    is_wide: bool = False

    def resolve_config(
        self, recipe: Recipe, encoding: Encoding, row_count: int, factor: float
    ) -> ResolvedConfig:
        """Return the preset's config, with its epoch count multiplied by `factor`.

        Settings that are not None in `recipe` take precedence over the preset's.
        """
        defaults, values = get_defaults(row_count), dict[str, Any]()
        if self is LM:
            values = {"rule": "lm", "epochs": round(40 * factor)}
        elif recipe.rule is None and parse_optimizer(recipe)[0] is Adam:
            values["epochs"] = max(2, round(defaults.epochs * self.epoch_factor * factor))
            scale = min(1, TUNED_ROWS / row_count) ** 0.5
            values["weight_decay"] = self.weight_decay and self.weight_decay * scale
            if self.is_wide and isinstance(recipe.transfer, str | None):
                values |= {"hidden": (128, 64), "learn_rate": defaults.learning_rate / 2}
        if encoding.classes:
            # One network's log loss rises early, from overconfidence that an ensemble averages out.
            values["monitor"] = "rms"
        if recipe.schedule is not None:
            values.pop("learn_rate", None)
        unset = {name: value for name, value in values.items() if getattr(recipe, name) is None}
        return resolve_config(replace(recipe, **unset), encoding, row_count)


def _build_wide_features(builder: FeatureBuilder) -> PiecewiseLinearEncoding:
    return builder.build_bins(min(max(400 // builder.numeric_count, 24), 56), 0.0, 0.0)


COARSE = Preset("coarse linear bins", lambda b: b.build_bins(6, 0.0, 0.5), 1.0, 0.1)
STEPS = Preset("steps at thresholds", lambda b: b.build_steps(32, 0.5, 0.4), 0.5, 0.02)
WIDE = Preset("many bins and wide layers", _build_wide_features, 0.45, 0.45, True)
RAW = Preset("raw columns", FeatureBuilder.build_raw_inputs)
WEIGHTED = Preset("importance-weighted columns", lambda b: b.build_raw_inputs(0.35), 1.0, 0.1)
FINE = Preset("fine linear bins", lambda b: b.build_bins(64, 0.0, 0.0), 0.5, 0.2)
WEIGHTED_BINS = Preset("importance-weighted bins", lambda b: b.build_bins(32, 0.2, 0.0), 0.5, 0.2)
MANY_STEPS = Preset("many steps", lambda b: b.build_steps(128, 0.15, 0.5), 0.5, 0.2)
QUICK = Preset(COARSE.name, lambda b: b.build_bins(10, 0.0, 0.5), 0.6, 0.1)
LINEAR = Preset("the linear model", FeatureBuilder.build_raw_inputs)
LM = Preset("Levenberg-Marquardt", FeatureBuilder.build_raw_inputs)


class Round(NamedTuple):
    """The size of one search round.

    `fold_count` is its number of validation folds. `member_count` is the number of members per
    preset, summed over those folds.
    """

    fold_count: int
    member_count: int


class Effort(NamedTuple):
    """The presets, rounds and epoch multiplier of one effort level."""

    presets: tuple[Preset, ...]
    rounds: tuple[Round, ...]
    epoch_factor: float
    lm_threshold: float
    """The validation 1 - R² below which the Levenberg-Marquardt preset is also trained."""


_ALL_PRESETS = COARSE, STEPS, RAW, WIDE, WEIGHTED, FINE, WEIGHTED_BINS, MANY_STEPS
EFFORTS = {
    "quick": Effort((QUICK, STEPS), (Round(2, 2),), 1.0, 0.0),
    "normal": Effort((COARSE, STEPS, WEIGHTED, WIDE), (Round(2, 2),) * 2, 1.0, 0.01),
    "thorough": Effort(_ALL_PRESETS, (Round(2, 4),) * 2 + (Round(2, 12),) * 3, 1.5, 0.2),
}
