"""The configuration, histories and scores of a model's training."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np

from bpgpu.config.settings import Recipe
from bpgpu.metrics import Scores
from bpgpu.network.activations import Floats
from bpgpu.storage.archive import Archive
from bpgpu.storage.schema import get_fields
from bpgpu.training.results import History, StopReason
from bpgpu.training.schema import HISTORY_KEYS

_SERIES_COUNT = len(HISTORY_KEYS.split())
_REFIT_REASON = "that epoch count had the lowest validation loss"


@dataclass(frozen=True, eq=False)
class MemberLog:
    """The history, stop reason and epoch counts of one member's training run.

    The errors in `history` are in scaled target units.
    """

    history: History
    stop_reason: StopReason
    epochs: int
    kept_epoch: int


@dataclass(frozen=True, eq=False)
class TrainingLog:
    """The settings that reproduce a fit, with its histories and scores.

    A model loaded from a checkpoint has only the settings.
    """

    recipe: Recipe
    options: dict[str, object] = field(default_factory=dict)
    """The column options that differ from their defaults."""
    backend: str | None = None
    members: tuple[MemberLog, ...] = ()
    fitted: Scores | None = None
    """The scores on all input rows, training and validation."""
    stopping: Scores | None = None
    """The validation scores, with each row predicted by the members that held it out.

    Those rows selected the best epoch, which biases their scores, so on a small table they are
    predicted by networks retrained for a fixed number of epochs instead.
    """
    origin: str | None = None
    """The source of the initial weights, such as "continued" or "edited"; None if random."""
    weight_column: str | int | None = None
    """The column of sample weights, if any."""
    class_factors: tuple[float, ...] = ()
    """The factor applied to the sample weights of each class; empty without class weights."""
    choices: tuple[str, ...] = ()
    """Summary lines that describe the validation split, and the selected presets and features."""
    linear: Scores | None = None
    """The validation scores of a linear or logistic regression on the same splits."""
    best_epoch_scores: Scores | None = None
    """The members' validation scores at their best epochs.

    It is set only if `stopping` was computed from retrained networks.
    """
    unseen_labels: dict[str, Scores] = field(default_factory=dict)
    """The scores on unseen categories, by column name.

    A column is included only if its scores are much worse than `stopping`.
    """
    last_time: float | None = None
    """The maximum of the time column over all training rows, if known."""
    initial_recipe: Recipe | None = None
    """The configuration of the first fit, if this is a warm start and any fit used a time split."""
    validation_digest: str | None = None
    """A hash of the validation rows, or "" if the networks may have been trained on any of them."""

    @property
    def is_time_split_refit(self) -> bool:
        """Whether validation used the latest rows, and the networks were refitted on all rows."""
        is_refit = any(log.history.validation_rms is None for log in self.members)
        return is_refit and self.stopping is not None and self.recipe.split == "time"

    def format_stop_reasons(self, subject: str = "Stopped") -> list[str]:
        """Return one sentence for each distinct stop reason of the members.

        `subject` starts the sentence if all members have the same reason.
        """
        lines = []
        for reason, count in Counter(log.stop_reason for log in self.members).items():
            epochs = max(log.epochs for log in self.members if log.stop_reason == reason)
            prefix = subject if count == len(self.members) else f"{count} of the networks stopped"
            is_refit = self.is_time_split_refit and reason == StopReason.EPOCHS
            cause = _REFIT_REASON if is_refit else reason.description
            lines.append(f"{prefix} by epoch {epochs:,}, because {cause}.")
        return lines


def pack_logs(members: Sequence[Any]) -> tuple[list[dict[str, Any]], Floats]:
    """Return a JSON entry for each of `members`, and their histories stacked in one array.

    Each member is a `MemberLog` or a `Result`.
    """
    entries, rows = [], [np.zeros((0, _SERIES_COUNT))]
    for member in members:
        history, series = member.history, get_fields(member.history).values()
        rows.append(np.column_stack([np.zeros(len(history)) if s is None else s for s in series]))
        entry = {"stop_reason": str(member.stop_reason), "epochs": member.epochs}
        entry |= {"kept_epoch": member.kept_epoch, "entries": len(history)}
        entries.append(entry | {"validated": history.validation_rms is not None})
    return entries, np.concatenate(rows)


def unpack_logs(entries: list[Any], archive: Archive, name: str) -> tuple[MemberLog, ...]:
    """Invert `pack_logs`, reading the histories from the array `name` of `archive`."""
    starts = np.cumsum([0, *(entry["entries"] for entry in entries)]).tolist()
    rows = archive.get_array(name, (starts[-1], _SERIES_COUNT))
    members = []
    for entry, (start, stop) in zip(entries, pairwise(starts), strict=True):
        history = History(*rows[start:stop].T)
        if not entry["validated"]:
            history = replace(history, validation_rms=None, validation_loss=None)
        epochs = int(entry["epochs"]), int(entry["kept_epoch"])
        members.append(MemberLog(history, StopReason(entry["stop_reason"]), *epochs))
    return tuple(members)
