"""The setup that `train` and `Trainer` share: a backend's job, and its step parameters."""

from collections.abc import Sequence

import numpy as np

from bpgpu.backends.protocol import Dataset, Job, Split
from bpgpu.config.checks import require_number
from bpgpu.config.settings import TrainingOptions
from bpgpu.errors import InputError
from bpgpu.network.bulk import tabulate_members
from bpgpu.network.loss import Loss
from bpgpu.network.stack import NetworkStack
from bpgpu.optim.optimizers import LevenbergMarquardt, OptimizerConfig
from bpgpu.optim.schedules import Schedule
from bpgpu.optim.step_parameters import StepParameters, build_optimizer_table


def create_job(
    stacked: NetworkStack,
    loss: Loss,
    rules: Sequence[OptimizerConfig],
    schedules: Sequence[Schedule],
    config: TrainingOptions,
    jacobian_weight: float,
) -> tuple[Job, StepParameters]:
    """Return a job whose dataset and splits the caller must replace, and its step parameters."""
    require_number("jacobian_weight", jacobian_weight, 0)
    rates = tabulate_members(lambda opt, schedule: schedule.get_initial_rate(opt), rules, schedules)
    step_params = StepParameters(rules, rates)
    job = Job(
        stacked.layout,
        loss,
        Dataset(None, None),
        stacked.masks,
        build_optimizer_table(rules),
        (Split(range(0)),),
        np.zeros(len(rules), np.int64),
        fast_prop=bool(step_params.fast_prop.any()),
        mean_reduction=config.reduction == "mean",
        batch_size=config.batch_size or 0,
        precision=config.precision,
        second_order=isinstance(rules[0], LevenbergMarquardt),
        jacobian_weight=float(jacobian_weight),
    )
    return job, step_params


def require_jacobian_support(job: Job) -> None:
    """Raise `InputError` if `job` cannot be trained on a target Jacobian."""
    if job.architecture.has_softmax:
        raise InputError("target_jacobian requires an elementwise output activation, got softmax.")
    if job.fast_prop or job.second_order:
        rule = "FastProp" if job.fast_prop else "LevenbergMarquardt"
        raise InputError(f"target_jacobian requires rule Adam, Momentum or Rprop, got {rule}.")
