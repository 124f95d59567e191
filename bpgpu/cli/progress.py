"""Progress display, and graceful shutdown of training on a termination signal."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from bpgpu.cli.console import handle_signals, log
from bpgpu.training.progress_bar import ProgressBar
from bpgpu.training.results import StopReason

if TYPE_CHECKING:
    from bpgpu.training.progress import Progress


class ProgressMonitor:
    """A training callback that draws a progress bar on a terminal, and otherwise logs periodically.

    After the first epoch, SIGINT, SIGTERM or SIGHUP stops training at the next epoch boundary, so
    that the best weights can be saved. A signal before the first epoch ends, or a second signal,
    exits immediately.
    """

    def __init__(self) -> None:
        self.pending_signal: int | None = None
        self._has_started = False
        is_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = ProgressBar(sys.stderr if is_terminal else None, log.info)

    def __call__(self, progress: "Progress") -> StopReason | None:
        self._has_started = True
        self._bar(progress)
        return StopReason.INTERRUPTED if self.pending_signal else None

    def clear(self) -> None:
        """Erase the progress bar."""
        self._bar.clear()

    def exit_if_signaled(self) -> None:
        """Exit with status 128 + `pending_signal` if it is set. Call after saving the model."""
        if self.pending_signal:
            sys.exit(128 + self.pending_signal)

    def handle_signal(self, signum: int, frame: FrameType | None) -> None:
        """Record `signum` in `pending_signal`, so that training stops after the current epoch.

        Exit immediately if no epoch has ended, or if a signal is already pending. A second signal
        is deferred too if it is SIGHUP, which a closing terminal may send twice.
        """
        is_repeated = self.pending_signal and signal.Signals(signum).name != "SIGHUP"
        if is_repeated or not self._has_started:
            sys.exit(128 + signum)
        self.pending_signal = signum


@contextmanager
def monitor_progress() -> Iterator[ProgressMonitor]:
    """Yield a `ProgressMonitor` that handles the termination signals inside the context."""
    monitor = ProgressMonitor()
    with handle_signals(monitor.handle_signal):
        try:
            yield monitor
        finally:
            monitor.clear()
