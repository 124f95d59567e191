"""The container of model files and checkpoints: an .npz of plain arrays with a JSON header."""

import hashlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpgpu.config import limits
from bpgpu.errors import InputError, ModelFileError, require
from bpgpu.storage.files import PathLike, is_nonempty_file, write_atomically

VERSION = 2
MAX_HEADER_BYTES = 256 << 20


class Archive(NamedTuple):
    """The JSON header and the arrays of a file. `kind` is "model", "network" or "checkpoint"."""

    kind: str
    header: dict[str, Any]
    arrays: Mapping[str, NDArray[Any]]

    def get_array(self, name: str, shape: tuple[int, ...], kind: str = "f") -> NDArray[Any]:
        """Return the array `name`, which must have this `shape` and the NumPy dtype `kind`."""
        array = self.arrays[name]
        require(
            array.shape == shape and array.dtype.kind == kind,
            f"array {name!r} must have shape {shape} and dtype kind {kind!r}, got shape "
            f"{array.shape} and dtype {array.dtype}",
        )
        return array


def require_replaceable(path: PathLike) -> None:
    """Raise `InputError` if `path` is a nonempty file that is not a bpgpu archive.

    A truncated archive may be overwritten.
    """
    if is_nonempty_file(path):
        with open(path, "rb") as file:
            prefix = file.read(40)
        require(
            b"PK\3\4".startswith(prefix[:4]) and b"header.npy".startswith(prefix[30:]),
            f"Cannot overwrite {path}: it is not a bpgpu model or checkpoint. Use another path.",
        )


def write_archive(path: PathLike, archive: Archive) -> None:
    """Write `archive` to `path` atomically. Equal contents produce identical bytes."""
    require_replaceable(path)
    byte_count = sum(array.nbytes for array in archive.arrays.values())
    limits.require_limit("bytes for one file", byte_count, limits.MAX_MODEL_BYTES)
    header = {"format": f"bpgpu {archive.kind}", "version": VERSION, **archive.header}
    header["sha256"] = _compute_digest(header, archive.arrays)
    header_bytes = np.frombuffer(json.dumps(header, allow_nan=False).encode(), np.uint8)
    limits.require_limit("bytes for a file's header", header_bytes.nbytes, MAX_HEADER_BYTES)
    with write_atomically(path) as file:
        np.savez(file, header=header_bytes, allow_pickle=False, **archive.arrays)


@contextmanager
def open_archive(path: PathLike) -> Iterator[Archive]:
    """Read and verify the file at `path`, and yield its `Archive`.

    An exception inside the `with` block is re-raised as a `ModelFileError`.
    """
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    with wrap_file_errors(path):
        with file, zipfile.ZipFile(file) as container:
            archive = _read_archive(container, path)
        yield archive


@contextmanager
def wrap_file_errors(path: PathLike) -> Iterator[None]:
    """Re-raise any exception inside the `with` block as a `ModelFileError` that names `path`."""
    try:
        yield
    except ModelFileError:
        raise
    except Exception as error:  # zipfile, NumPy and json each raise several exception types.
        is_missing = isinstance(error, KeyError)
        reason = f"header field or array {error} is missing" if is_missing else str(error)
        problem = f"{path} is corrupt, or not a bpgpu file"
        raise ModelFileError(f"{problem}: {reason.rstrip('.')}.") from error


def _read_archive(container: zipfile.ZipFile, path: PathLike) -> Archive:
    byte_count = sum(entry.file_size for entry in container.infolist())
    limits.require_limit("bytes", byte_count, limits.MAX_MODEL_BYTES + 2 * MAX_HEADER_BYTES)
    names = [name.removesuffix(".npy") for name in container.namelist()]
    require("header" in names, "the archive entry 'header.npy' is missing")
    header_size = container.getinfo("header.npy").file_size
    limits.require_limit("header bytes", header_size, MAX_HEADER_BYTES)
    header = json.loads(_read_array(container, "header").tobytes())
    producer, _, kind = header["format"].partition(" ")
    message = f"header field 'format' must start with 'bpgpu', got {header['format']!r}"
    require(producer == "bpgpu", message)
    if header["version"] > VERSION:
        raise ModelFileError(
            f"{path} has format version {header['version']}, and this bpgpu reads up to "
            f"{VERSION}. Upgrade bpgpu."
        )
    arrays = {name: _read_array(container, name) for name in names if name != "header"}
    stored, actual = header.pop("sha256"), _compute_digest(header, arrays)
    require(
        stored == actual, f"header field 'sha256' is {stored!r}, but the checksum is {actual!r}"
    )
    return Archive(kind, header, arrays)


def _read_array(container: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with container.open(f"{name}.npy") as entry:
        return np.lib.format.read_array(entry, allow_pickle=False)


def _compute_digest(header: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> str:
    digest = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.str} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
