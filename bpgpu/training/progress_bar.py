"""The progress bar of the command line and the estimators."""

import shutil
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from bpgpu.training.progress import Progress

REDRAW_SECONDS, LOG_SECONDS = 0.2, 10.0
_BAR_WIDTH = 16


class ProgressBar:
    """A training callback that displays progress.

    It redraws one line of `stream` using only a carriage return, which notebooks also support. If
    `stream` is None, it passes a line to `log` every 10 seconds.
    """

    def __init__(self, stream: TextIO | None, log: Callable[[str], object]) -> None:
        self._stream, self._log = stream, log
        self._interval = REDRAW_SECONDS if stream else LOG_SECONDS
        self._next_update = time.perf_counter() + self._interval
        self._run_number = self._epoch = self._width = 0
        self._start = 0.0, 0

    def __call__(self, progress: "Progress") -> None:
        now = time.perf_counter()
        if progress.epoch <= self._epoch or not self._run_number:
            self._run_number, self._start = self._run_number + 1, (now, progress.epoch)
        self._epoch = progress.epoch
        if now >= self._next_update:
            self._next_update = now + self._interval
            self._draw_progress(progress, now)

    def clear(self) -> None:
        """Erase the progress line from the stream."""
        if self._width:
            print("\r" + " " * self._width, end="\r", file=self._stream, flush=True)
            self._width = 0

    def _draw_progress(self, progress: "Progress", now: float) -> None:
        epoch, epochs, rmse = progress.epoch, progress.epochs, progress.validation_rms
        text = f"RMS {progress.rms:.4g}" + ("" if rmse is None else f", validation {rmse:.4g}")
        text += f" (run {self._run_number})" * (self._run_number > 1)
        if not self._stream:
            self._log(f"Epoch {epoch} of {epochs}: {text}")
            return
        (start, first), bar = self._start, "#" * (_BAR_WIDTH * epoch // epochs)
        eta = timedelta(seconds=round((now - start) / max(epoch - first, 1) * (epochs - epoch)))
        line = f"Epoch {epoch}/{epochs} [{bar:{_BAR_WIDTH}}] {eta} {text}"
        line = line.ljust(self._width)[: shutil.get_terminal_size().columns - 1]
        self._width = len(line)
        print("\r" + line, end="", file=self._stream, flush=True)
