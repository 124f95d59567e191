"""The ordered training runs of one fit, which share its time limit, callback and checkpoint.

A fit is deterministic, so a checkpoint stores the results of the finished runs with the state of
the current run. A resumed fit replays those results instead of training again.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from bpgpu.backends.protocol import Dataset, Split
from bpgpu.config.settings import ExecutionOptions, TrainingOptions
from bpgpu.errors import require
from bpgpu.model.serialization import FALLBACK_PREFIX, merge_updated_networks
from bpgpu.model.training_log import pack_logs, unpack_logs
from bpgpu.network.network import Network
from bpgpu.network.serialization import pack_networks
from bpgpu.network.stack import get_common_architecture, stack_networks, unstack_networks
from bpgpu.storage.archive import wrap_file_errors
from bpgpu.training.results import Result, StopReason
from bpgpu.training.train import run_training

_TERMINAL = StopReason.INTERRUPTED, StopReason.CALLBACK, StopReason.TIME_LIMIT
_METRICS = "rms", "loss", "validation_rms", "validation_loss", "effective_weights"


class FitRuns:
    """The training runs of one fit. No run may start once `stop_reason` is set."""

    def __init__(self, execution: ExecutionOptions, time_limit: float | None) -> None:
        """Start the fit's deadline, `time_limit` seconds from now.

        `execution.checkpoint` must be a `Checkpoint` or None, and `execution.resume` a `SavedRun`
        or None.
        """
        self.execution = execution
        self.stop_reason: StopReason | None = None
        self._start_time = time.perf_counter()
        self._deadline = time_limit and self._start_time + time_limit
        self._finished: list[dict[str, Any]] = []
        self._arrays: dict[str, Any] = {}
        self._fallback: Sequence[Network] = ()
        self._specs: dict[str, Any] = {}
        self._best_loss = np.inf
        self.run_count = 1
        """The estimated number of runs in the fit. All use the backend of the first run."""
        saved = execution.resume
        if saved:
            self.execution = execution.with_previous_backend(saved.backend)
        self._saved_runs = saved.archive.header["notes"].get("finished", []) if saved else []

    def run(
        self,
        networks: Sequence[Network],
        get_samples: Callable[[], Dataset],
        splits: Sequence[Split],
        training: TrainingOptions,
        arrays: dict[str, Any],
        **metadata: Any,
    ) -> list[Result]:
        """Train `networks`, or replay their saved run, and return results with the best weights.

        `arrays` and `metadata` are stored in the checkpoint.
        """
        index, execution = len(self._finished), self.execution
        if index < len(self._saved_runs):
            results = self._replay_run(index, networks)
        else:
            checkpoint = execution.checkpoint and self._create_checkpoint(arrays, metadata)
            resume = execution.resume if index == len(self._saved_runs) else None
            execution = replace(execution, checkpoint=checkpoint, resume=resume)
            remaining = self._deadline and self._deadline - time.perf_counter()
            time_limit = None if remaining is None else max(remaining, 1e-9)
            training = replace(training, time_limit=time_limit)
            results = run_training(
                networks, get_samples(), list(splits), training, execution, "best", self.run_count
            )
            self.execution = self.execution.with_previous_backend(results[0].backend)
            reasons = (result.stop_reason for result in results)
            self.stop_reason = next((reason for reason in reasons if reason in _TERMINAL), None)
        self._finished.append({"backend": results[0].backend})
        if execution.checkpoint:
            self._record_run(f"finished.{index}", results, arrays)
        return results

    def set_fallback(
        self, networks: Sequence[Network], specs: dict[str, Any], loss: float = -np.inf
    ) -> None:
        """Set `networks` as the ensemble that `load` returns for later checkpoints.

        A later run replaces them if its mean validation loss is below `loss`. `specs` are the
        arrays from `pack_member_specs`.
        """
        self._fallback, self._specs, self._best_loss = networks, specs, loss

    def fork(self, **changes: Any) -> "FitRuns":
        """Return a `FitRuns` for scoring runs, with `changes` applied to its execution options.

        It shares the deadline but has no checkpoint, so a resumed fit repeats its runs.
        """
        execution = replace(self.execution, checkpoint=None, resume=None, **changes)
        forked = FitRuns(execution, None)
        forked._deadline, forked.run_count = self._deadline, self.run_count
        return forked

    @contextmanager
    def allow_run_after_stop(self) -> Iterator[None]:
        """Allow runs in this context even if `stop_reason` is set.

        If it is set, those runs neither overwrite the checkpoint nor call the callback.
        """
        stopped, execution, self.stop_reason = self.stop_reason, self.execution, None
        if stopped:
            self.execution = replace(execution, checkpoint=None, callback=None)
        yield
        self.stop_reason = stopped or self.stop_reason
        self.execution = execution.with_previous_backend(self.execution.previous_backend)

    def _create_checkpoint(self, arrays: dict[str, Any], metadata: dict[str, Any]) -> Any:
        checkpoint, arrays = self.execution.checkpoint, self._arrays | arrays
        metadata = {**checkpoint.metadata, **metadata, "finished": self._finished}
        if self._fallback:
            metadata["fallback"], values = pack_networks(self._fallback)
            values |= self._specs
            arrays |= {FALLBACK_PREFIX + name: array for name, array in values.items()}
        return replace(checkpoint, metadata=metadata, arrays=arrays, start_time=self._start_time)

    def _record_run(self, name: str, results: list[Result], specs: dict[str, Any]) -> None:
        """Store `results` under `name` for later checkpoints, and update the fallback model."""
        networks = [result.network for result in results]
        self._finished[-1]["members"], self._arrays[f"{name}.history"] = pack_logs(results)
        self._arrays[f"{name}.weights"] = stack_networks(networks).weights
        metrics = [[getattr(result, metric) or 0.0 for metric in _METRICS] for result in results]
        self._arrays[f"{name}.figures"] = np.array(metrics)
        self._fallback = merge_updated_networks(self._fallback, networks)
        losses = np.array([result.validation_loss for result in results], float)
        if specs and losses.mean() < self._best_loss:
            self.set_fallback(networks, specs, losses.mean())

    def _replay_run(self, index: int, networks: Sequence[Network]) -> list[Result]:
        (path, archive), name = self.execution.resume, f"finished.{index}"
        layout, entry = get_common_architecture(networks), self._saved_runs[index]
        with wrap_file_errors(path):
            logs = unpack_logs(entry["members"], archive, f"{name}.history")
            metrics = archive.get_array(f"{name}.figures", (len(logs), len(_METRICS))).tolist()
            weights, backend = archive.arrays[f"{name}.weights"], str(entry["backend"])
        expected = len(networks), layout.parameter_count
        problem = f"its array '{name}.weights' must have the shape {expected}, got {weights.shape}"
        message = f"The checkpoint has different data or settings: {problem}. Omit resume."
        require(weights.shape == expected, message)
        results, trained = [], unstack_networks(layout, weights, networks)
        for network, log, values in zip(trained, logs, metrics, strict=True):
            if log.history.validation_rms is None:
                values = [*values[:2], None, None, values[4]]
            named = dict(zip(_METRICS, values, strict=True))
            results.append(Result(network, **vars(log), **named, backend=backend))
        return results
