"""Atomic file writes: an error or a killed process never corrupts the existing file."""

import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from bpgpu.errors import InputError, require

PathLike = str | os.PathLike[str]

_FD_DIRECTORY = "/proc/self/fd"


def require_writable(path: PathLike) -> None:
    """Raise `InputError` if `path` is not writable. Call this before any long computation."""
    target = Path(path)
    try:
        require(not target.is_dir(), f"Cannot write {target}: it is a directory.")
        if target.exists():
            require(os.access(target, os.W_OK), f"Cannot write {target}: it is read-only.")
        if target.is_file():  # On Windows this fails while a spreadsheet has the file open.
            os.close(os.open(target, os.O_WRONLY))
        if not _is_stream(target):
            # On Windows, tempfile retries indefinitely in a directory without write permission.
            temporary = _make_temporary_path(target.resolve())
            temporary.touch(exist_ok=False)
            temporary.unlink()
    except OSError as error:
        raise _create_write_error(target, error) from error


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is complete and synced to disk."""
    if _is_stream(Path(path)):
        descriptor = _find_descriptor(Path(path))
        try:
            raw = io.FileIO(path if descriptor is None else os.dup(descriptor), "wb")
            with _UnseekableWriter(raw) as stream:
                yield stream
        except BrokenPipeError:
            raise
        except OSError as error:
            raise _create_write_error(path, error) from error
        return
    target = Path(path).resolve()
    temporary = _make_temporary_path(target)
    try:
        with _open_temporary_file(temporary) as file:
            if target.exists() and os.name == "posix":
                os.chmod(temporary if temporary.exists() else file.fileno(), target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise _create_write_error(path, error) from error
    finally:
        temporary.unlink(missing_ok=True)


def _create_write_error(path: PathLike, error: OSError) -> InputError:
    may_be_open = isinstance(error, PermissionError) and os.path.isfile(path)
    hint = " Close any program that has the file open." * may_be_open
    return InputError(f"Cannot write {path}: {error.strerror or error}.{hint}")


def _make_temporary_path(target: Path) -> Path:
    """Return a random temporary path in the directory of `target`.

    If the file name of `target` is long, the temporary name has the same length, so the file
    system's name length limit applies equally to both.
    """
    prefix = target.name[: max(50, len(target.name) - 14)]
    return target.with_name(f".{prefix}.{secrets.token_hex(4)}.tmp")


@contextmanager
def _open_temporary_file(temporary: Path) -> Iterator[BinaryIO]:
    """Yield a binary file, open for writing, that has the path `temporary` when the block exits.

    On Linux the file is created without a name (O_TMPFILE) and hard-linked to `temporary` after the
    block, so a process that is killed while writing leaves no temporary file.
    """
    descriptor = None
    if os.path.isdir(_FD_DIRECTORY):
        with suppress(AttributeError, OSError):
            descriptor = os.open(temporary.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with open(temporary, "xb") if descriptor is None else open(descriptor, "wb") as file:
        yield file
        if descriptor is not None:
            # os.link follows the symbolic link only if it is passed a directory descriptor.
            os.link(f"{_FD_DIRECTORY}/{descriptor}", temporary, src_dir_fd=descriptor)


class _UnseekableWriter(io.BufferedWriter):
    """A writer without `tell`: /dev/null always reports offset 0, which breaks zipfile."""

    def tell(self) -> int:
        raise io.UnsupportedOperation("tell() is not supported on an unseekable stream.")


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a device, a pipe or a descriptor, which is written in place."""
    return path.is_char_device() or path.is_fifo() or _find_descriptor(path) is not None


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that a `path` such as /dev/stdout or /dev/fd/3 refers to.

    Return None if `path` does not refer to a file descriptor.
    """
    if not path.exists():
        return None
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _find_descriptor(path.parent / path.readlink()) if path.is_symlink() else None


def is_nonempty_file(path: PathLike) -> bool:
    """Return whether `path` is a nonempty regular file, which a write would replace."""
    return os.path.isfile(path) and os.path.getsize(path) > 0 and not _is_stream(Path(path))
