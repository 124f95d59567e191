"""Defaults and compatibility checks for each member's optimizer and learning-rate schedule."""

from typing import Any

from bpgpu.config.settings import TrainingOptions
from bpgpu.errors import InputError, format_option, require
from bpgpu.network.bulk import is_shared
from bpgpu.optim.optimizers import Adam, LevenbergMarquardt, Momentum, OptimizerConfig, Rprop
from bpgpu.optim.rate_control import LearnRateControl
from bpgpu.optim.schedules import Constant, Cosine, Schedule


def broadcast_setting(name: str, value: Any, count: int) -> list[Any]:
    """Return the setting `name` as a list for `count` members, repeating a single `value`."""
    if not isinstance(value, list | tuple):
        return [value] * count
    message = f"{name} must have one value per network ({count}), got {len(value)}."
    require(len(value) == count, message)
    return list(value)


def get_default_schedule(rule: OptimizerConfig, batch_size: int | None) -> type[Schedule]:
    """Return the default schedule class for the optimizer `rule` and `batch_size`."""
    if isinstance(rule, Rprop | LevenbergMarquardt):
        return Constant
    return Cosine if isinstance(rule, Adam) or batch_size else LearnRateControl


def resolve_optimizers(
    config: TrainingOptions, member_count: int
) -> tuple[list[OptimizerConfig], list[Schedule]]:
    """Return a validated optimizer and schedule for each of `member_count` networks.

    Rprop uses the sign of the full-batch gradient, and Levenberg-Marquardt computes its steps from
    all rows, so neither accepts mini-batches or a varying learning rate.
    """
    rule, schedule, batch_size = config.rule, config.schedule, config.batch_size
    rules = broadcast_setting("rule", Momentum() if rule is None else rule, member_count)
    distinct_rules = _list_distinct(rules)
    for item in distinct_rules:
        if not isinstance(item, OptimizerConfig):
            raise InputError(f"rule must be an object like bpgpu.Adam(), got {item!r}.")
    rule_names = " and ".join(sorted({type(item).__name__ for item in distinct_rules}))
    if schedule is None:
        defaults = {get_default_schedule(item, batch_size) for item in distinct_rules}
        message = f"schedule is required: the default schedules of {rule_names} differ."
        require(len(defaults) == 1, message)
        schedule = defaults.pop()()
    schedules = broadcast_setting("schedule", schedule, member_count)
    distinct_schedules = _list_distinct(schedules)
    for item in distinct_schedules:
        if not isinstance(item, Schedule):
            raise InputError(f"schedule must be an object like bpgpu.Constant(0.1), got {item!r}.")
    names = sorted({type(item).__name__ for item in distinct_schedules})
    require(len(names) == 1, f"schedule must be of one type, got {' and '.join(names)}.")
    if any(isinstance(item, Rprop) for item in distinct_rules):
        if not isinstance(schedules[0], Constant):
            problem = f"Rprop adapts its step sizes, so schedule must be Constant, got {names[0]}"
            raise InputError(f"{problem}. Omit it, or set the initial step size with Constant.")
        if batch_size:
            option = format_option("batch_size", batch_size)
            raise InputError(f"Rprop cannot use mini-batches. Omit {option}, or use Adam.")
    if any(second_order := [isinstance(item, LevenbergMarquardt) for item in distinct_rules]):
        message = f"rule cannot mix Levenberg-Marquardt with other optimizers, got {rule_names}."
        require(all(second_order), message)
        invalid = [item for item in distinct_schedules if item not in (Constant(), Constant(1))]
        if batch_size or invalid:
            actual = format_option("batch_size", batch_size) if batch_size else repr(invalid[0])
            problem = "Levenberg-Marquardt takes no learning rate, schedule or batch size"
            raise InputError(f"{problem}, got {actual}.")
    return rules, schedules


def _list_distinct(values: list[Any]) -> list[Any]:
    """Deduplicate `values` by identity. They need not be hashable, and are usually one object."""
    if is_shared(values):
        return values[:1]
    return list(dict(zip(map(id, values), values, strict=True)).values())
