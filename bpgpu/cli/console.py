"""Standard streams, log output, signal handlers and error exits for the command line."""

import errno
import io
import json
import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import IO, Any, BinaryIO, TextIO

from bpgpu.errors import BpgpuError, InputError, require
from bpgpu.storage.table_writer import escape_controls

log = logging.getLogger("bpgpu")
_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"
TERMINATION_SIGNALS = [signum for signum in signal.Signals if signum.name in _SIGNAL_NAMES]
"""The signals that terminate the process. SIGHUP is POSIX-only; SIGBREAK is Windows' Ctrl-Break."""


class _SafeStderr:
    """A wrapper of standard error that discards output once its pipe or terminal has closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            _discard_output(self._stream)
        return len(text)


class _CheckedOutput(io.RawIOBase):
    """The raw stream of standard output. The first failed write raises `InputError`."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream.isatty()

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, data: Any) -> int:
        try:
            if (byte_count := self._stream.write(data)) is None:
                raise BlockingIOError(errno.EAGAIN, "the non-blocking pipe is full (EAGAIN)")
        except OSError as error:
            _discard_output(self._stream)
            if isinstance(error, BrokenPipeError):
                raise  # Typer exits with status 1 and no message, as `| head` expects.
            raise InputError(f"Cannot write standard output: {error.strerror}.") from error
        return byte_count


def _discard_output(stream: IO[Any]) -> None:
    """Redirect a failed stream to the null device, so that flushing it at exit cannot fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _wrap_stdout() -> TextIO:
    """Return standard output wrapped in a `BufferedWriter`, which retries short writes.

    Under `python -u`, the original stream is unbuffered and does not retry them.
    """
    stream = sys.stdout
    if sys.stdout is not sys.__stdout__:
        return stream
    stream.flush()
    buffer = io.BufferedWriter(_CheckedOutput(getattr(stream.buffer, "raw", stream.buffer)))
    return io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True)


class _DeduplicatingHandler(logging.Handler):
    """A logging handler that prints each distinct message once, to standard error."""

    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text not in self._printed:
            self._printed.add(text)
            print(escape_controls(text), file=sys.stderr, flush=True)


@contextmanager
def report_logs_and_errors() -> Iterator[None]:
    """Print log records to standard error inside the context, and handle expected exceptions.

    A `BpgpuError`, `MemoryError` or `OSError` prints one message and exits with status 1.
    """
    _prepare_streams()
    handler, level = _DeduplicatingHandler(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    stdout, stderr = _wrap_stdout(), _SafeStderr(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr), handle_signals(_exit_on_signal):
        try:
            yield
        except (BpgpuError, MemoryError, OSError) as error:
            _print_error(error)
            sys.exit(1)
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@contextmanager
def handle_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install `handler` for the termination signals inside the context.

    Signals that are set to `SIG_IGN`, as by nohup, stay ignored.
    """
    handled = [s for s in TERMINATION_SIGNALS if signal.getsignal(s) != signal.SIG_IGN]
    previous_handlers = {signum: signal.signal(signum, handler) for signum in handled}
    try:
        yield
    finally:
        for signum, previous_handler in previous_handlers.items():
            signal.signal(signum, previous_handler)


def get_binary_stdout() -> BinaryIO:
    """Return binary standard output, or raise `InputError` if it is closed."""
    message = "Cannot write the result: standard output is closed. Redirect it to a file or pipe."
    require(sys.__stdout__ is not None, message)
    return sys.stdout.buffer


@contextmanager
def open_mpi_job(is_enabled: bool) -> Iterator[Any]:
    """Yield the MPI world communicator if `is_enabled`, otherwise None.

    Ranks other than 0 log only errors, and an exception on any rank aborts the whole job.
    """
    if not is_enabled:
        yield None
        return
    from bpgpu.backends.mpi import get_world_communicator

    communicator = get_world_communicator()
    if communicator.rank:
        log.setLevel(logging.ERROR)
    try:
        yield communicator
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        # Most errors are raised on every rank, so wait: rank 0 aborts before the others print.
        time.sleep(2 if communicator.rank else 0)
        if isinstance(error, BpgpuError | MemoryError | OSError):
            _print_error(error)
        elif isinstance(error, Exception):
            traceback.print_exc()
        time.sleep(0.2)  # On abort, the MPI launcher drops output that it has not forwarded.
        communicator.Abort(1)
        os._exit(1)  # MPICH's Abort can return before the launcher has killed this process.


def print_json(values: Any) -> None:
    """Print `values` to standard output as JSON."""
    print(json.dumps(values, indent=2, allow_nan=False))


def print_lines(*lines: str) -> None:
    """Print `lines` to standard output, with control characters escaped."""
    print(*map(escape_controls, lines), sep="\n", flush=True)


def print_table(index_name: str, headers: Any, rows: dict[Any, Any]) -> None:
    """Print `rows`, keyed by row label, in aligned columns under `index_name` and `headers`."""
    table = [(index_name, headers), *rows.items()]
    cells = [[*map(escape_controls, (name, *row))] for name, row in table]
    label_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    print()
    for name, *row in cells:
        print(name.ljust(label_width), *map(str.rjust, row, widths), sep="  ")


def _prepare_streams() -> None:
    """Replace closed standard streams with the null device, and escape unencodable output."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _exit_on_signal(signum: int, frame: Any) -> None:
    """Exit with status 128 + `signum`, by `SystemExit` so that partial files are removed."""
    sys.exit(128 + signum)


def _print_error(error: BaseException) -> None:
    text = f"Out of memory. {error}" if isinstance(error, MemoryError) else error
    print(f"Error: {escape_controls(text)}", file=sys.stderr, flush=True)
