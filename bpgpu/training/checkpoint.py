"""Checkpoints: a run's complete state in one file, from which it resumes bit for bit."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bpgpu.backends.protocol import State
from bpgpu.config.checks import require_count, require_positive
from bpgpu.errors import InputError, format_option, require
from bpgpu.storage.archive import (
    Archive,
    open_archive,
    require_replaceable,
    wrap_file_errors,
    write_archive,
)
from bpgpu.storage.files import PathLike, require_writable
from bpgpu.training.loop import TrainingRun
from bpgpu.training.schema import STATE_ARRAYS
from bpgpu.training.stopping import STOP_REASONS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """Where and how often to save a run's state, so that `resume=` can continue it.

    The state is also saved when a callback returns `StopReason.INTERRUPTED`.

    Parameters
    ----------
    path : str or path-like
        The .npz file, which each save replaces atomically.
    every_epochs : int, optional
        The interval in epochs.
    every_seconds : float, optional
        The interval in seconds. If neither interval is set, it is 60.
    at_end : bool, default True
        Whether to save also when the run stops for any other reason.

    Examples
    --------
    >>> import tempfile
    >>> import bpgpu
    >>> network, data = bpgpu.Network([1, 1], seed=0), ([[0.0], [1.0]], [0.2, 0.8])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     checkpoint = bpgpu.Checkpoint(f"{directory}/run.npz", every_epochs=2)
    ...     _ = bpgpu.train(network, *data, 4, checkpoint=checkpoint, backend="reference")
    ...     bpgpu.train(network, *data, 6, resume=checkpoint.path, backend="reference").epochs
    6
    """

    path: PathLike
    every_epochs: int | None = None
    every_seconds: float | None = None
    at_end: bool = True
    metadata: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The caller's JSON values to store in the header."""
    arrays: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The caller's arrays to store in the file."""
    start_time: float | None = field(default=None, repr=False)
    """The `time.perf_counter` value from which `every_seconds` is first counted.

    It is set if the interval starts before this run.
    """

    def __post_init__(self) -> None:
        if self.every_epochs is not None:
            require_count("every_epochs", self.every_epochs)
        if self.every_seconds is not None:
            require_positive("every_seconds", self.every_seconds)


class Autosave:
    """A checkpoint for a run whose final model is written to a file.

    By default it is a temporary file in the model file's directory, deleted once the model is
    saved.
    """

    def __init__(
        self, model_path: Path, requested: Path | None, resume: str | None, *intervals: Any
    ) -> None:
        base = Path("model") if model_path.exists() and not model_path.is_file() else model_path
        default_path = base.with_name(f"{base.stem}.checkpoint.npz")
        self.path = Path(requested or resume or default_path)
        is_persistent = bool(requested or self.path != default_path)
        self.checkpoint = replace(Checkpoint(self.path, *intervals), at_end=is_persistent)
        self._initial_mtime = None if resume else self._get_mtime()

    def discard(self) -> None:
        """Delete a temporary checkpoint, unless it is an unmodified file from another run."""
        if not self.checkpoint.at_end and self._get_mtime() != self._initial_mtime:
            self.path.unlink(missing_ok=True)

    def _get_mtime(self) -> int | None:
        return self.path.stat().st_mtime_ns if self.path.exists() else None


def resolve_checkpoint(value: Checkpoint | PathLike | None, is_writer: bool) -> Checkpoint | None:
    """Return `value`, a path or a `Checkpoint`, as a `Checkpoint`. None is returned unchanged.

    If `is_writer` is true, raise `InputError` unless the checkpoint's path can be written.
    """
    if value is None:
        return None
    checkpoint = value if isinstance(value, Checkpoint) else Checkpoint(value)
    if is_writer:
        require_writable(checkpoint.path)
        require_replaceable(checkpoint.path)
    return checkpoint


class CheckpointWriter:
    """Writes the checkpoints of one run at the configured intervals."""

    def __init__(
        self, checkpoint: Checkpoint, get_fingerprint: Callable[[], dict[str, str]]
    ) -> None:
        self.checkpoint, self._get_fingerprint = checkpoint, get_fingerprint
        self._interval = checkpoint.every_seconds or (np.inf if checkpoint.every_epochs else 60.0)
        now = time.perf_counter()
        self._last_save_time = now - (now - (checkpoint.start_time or now)) % self._interval

    def is_due(self, epoch: int) -> bool:
        """Return whether the epoch interval or the time interval has elapsed."""
        interval = self.checkpoint.every_epochs
        has_elapsed = time.perf_counter() - self._last_save_time >= self._interval
        return bool(interval and epoch % interval == 0) or has_elapsed

    def save(self, run: TrainingRun) -> None:
        """Write the state of `run` between two epochs. A write error is logged, not raised."""
        job = run.backend.job
        header = {
            "epoch": run.epoch,
            "epochs": run.epochs,
            "layers": job.architecture.sizes,
            "transfers": job.architecture.activations,
            "identity": self._get_fingerprint(),
            "backend": run.backend.name,
            "notes": dict(self.checkpoint.metadata),
        }
        state = dict(zip(STATE_ARRAYS, run.backend.get_state(), strict=True))
        arrays = {**self.checkpoint.arrays, **state, **run.get_state_arrays()}
        history = run.recorder.rows[:, : run.epoch].swapaxes(0, 1).copy()
        arrays |= {"masks": job.masks, "history": history}
        try:
            write_archive(self.checkpoint.path, Archive("checkpoint", header, arrays))
        except InputError as error:
            log.warning("The checkpoint was not saved, and any earlier one is kept. %s", error)
        self._last_save_time = time.perf_counter()


class LoadedCheckpoint(NamedTuple):
    """A verified checkpoint archive and its path."""

    path: PathLike
    archive: Archive

    @property
    def seeds(self) -> list[int]:
        return self.archive.arrays["seeds"].tolist()

    @property
    def backend(self) -> str:
        """The name of the backend that wrote it, or "" if that was not recorded."""
        return str(self.archive.header.get("backend", ""))


def load_checkpoint(source: LoadedCheckpoint | PathLike | None) -> LoadedCheckpoint | None:
    """Load and validate the checkpoint at the path `source`.

    If `source` is a `LoadedCheckpoint` or None, it is returned unchanged.
    """
    if source is None or isinstance(source, LoadedCheckpoint):
        return source
    with open_archive(source) as archive:
        if archive.kind == "checkpoint":
            _validate_checkpoint(archive)
    require(
        archive.kind == "checkpoint",
        f"{source} is a {archive.kind}, not a checkpoint, so it cannot be resumed. To train it "
        f"further, use {format_option('start_from')}.",
    )
    return LoadedCheckpoint(source, archive)


def _validate_checkpoint(archive: Archive) -> None:
    header, shape = archive.header, (len(archive.arrays["masks"]),)
    archive.get_array("seeds", shape, "u")
    require_count("header field 'epoch'", header["epoch"], minimum=0)
    require_count("header field 'epochs'", header["epochs"], minimum=header["epoch"])
    for name in ("identity", "notes"):
        message = f"header field {name!r} must be a JSON object, got {type(header[name]).__name__}"
        require(isinstance(header[name], dict), message)
    epoch_limits = dict.fromkeys(["best_epoch", "last_epoch"], header["epoch"])
    for name, limit in ({"reason": len(STOP_REASONS) - 1} | epoch_limits).items():
        values = archive.get_array(f"stopping.{name}", shape, "i")
        low, high = values.min(), values.max()
        message = f"array 'stopping.{name}' must be from 0 to {limit}, got {low} to {high}"
        require(low >= 0 and high <= limit, message)


def restore_run(
    run: TrainingRun, checkpoint: LoadedCheckpoint, fingerprint: dict[str, str]
) -> None:
    """Restore `checkpoint` into a new `run`, which must have the same `fingerprint`."""
    path, archive = checkpoint
    for name, value in fingerprint.items():
        require(
            archive.header["identity"].get(name) == value,
            f"Cannot resume from {path}: the checkpoint was made with different {name}. Use "
            "the original data and settings, or start a new run.",
        )
    epoch = archive.header["epoch"]
    require(
        epoch <= run.epochs,
        f"The checkpoint is at epoch {epoch:,}, which exceeds epochs={run.epochs}. Epochs are "
        "counted from the start of the first run.",
    )
    if run.scheduler.depends_on_epoch_count and (span := archive.header["epochs"]) != run.epochs:
        log.warning(
            f"The cosine schedule spanned {span} epochs and now spans {run.epochs}, so the result "
            "will differ from an uninterrupted run. To avoid that, set Cosine(epochs=...)."
        )
    with wrap_file_errors(path):
        state = _restore_state(run, archive)
    run.backend.load_state(state)


def _restore_state(run: TrainingRun, archive: Archive) -> State:
    """Restore the host state of `run` from `archive`, and return the backend state."""
    epoch, shape = archive.header["epoch"], run.backend.job.masks.shape
    for name, array in run.get_state_arrays().items():
        array[...] = archive.get_array(name, array.shape, array.dtype.kind)
    history = archive.get_array("history", (epoch, shape[0], 3, 2))
    run.recorder.ensure_capacity(0, epoch)[:, :epoch] = history.swapaxes(0, 1)
    run.epoch = epoch
    run.stopping.update_active_count()
    floats = [archive.get_array(name, shape) for name in STATE_ARRAYS[:-1]]
    return State._make([*floats, archive.get_array(STATE_ARRAYS[-1], shape[:1], "i")])
