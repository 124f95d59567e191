"""The stored names of optimizers, schedules and training state. No literal here may change."""

from bpgpu.optim import optimizers, schedules
from bpgpu.optim.rate_control import LearnRateControl
from bpgpu.storage.schema import register_schema
from bpgpu.training.results import History, StopReason

STATE_ARRAYS = "weights", "best", "good", "first", "second", "updates"
"""The checkpoint's array for each field of the backend's state, in order."""
HISTORY_KEYS = "rms loss validation_rms validation_loss learn_rate momentum"

register_schema(History, "training.results.History", HISTORY_KEYS)
register_schema(StopReason, "training.results.StopReason", "value")
for _cls, _name, _keys in (
    (optimizers.Momentum, "Momentum", "alpha"),
    (optimizers.FastProp, "FastProp", "fp alpha"),
    (optimizers.Rprop, "Rprop", "increase decrease min_step max_step"),
    (optimizers.Adam, "Adam", "beta1 beta2 epsilon"),
    (optimizers.LevenbergMarquardt, "LevenbergMarquardt", "damping corrections bayesian"),
):
    register_schema(_cls, f"learning.rules.{_name}", f"weight_decay {_keys}")
for _schedule, _name, _keys in (
    (schedules.Constant, "schedules.Constant", ""),
    (schedules.Accelerating, "schedules.Accelerating", "omega maximum tolerance"),
    (schedules.Cosine, "schedules.Cosine", "final epochs"),
    (LearnRateControl, "rate_control.LearnRateControl", "minimum maximum warm_up"),
):
    register_schema(_schedule, f"learning.{_name}", f"learn_rate {_keys}")
