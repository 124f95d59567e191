"""The context of a file read, and access to the file's decompressed bytes."""

import bz2
import gzip
import io
import lzma
import mmap
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bpgpu.config import limits
from bpgpu.data.encoding import Encoding
from bpgpu.data.encoding.columns import Column
from bpgpu.data.names import ColumnIndex
from bpgpu.data.options import ReadOptions, Selector, SharedOptions
from bpgpu.errors import InputError, format_names, format_option, require
from bpgpu.storage.files import PathLike

Bytes = bytes | mmap.mmap

LAYOUT_OPTIONS = ("separator", "decimal", "header", "sheet", "skip_lines")
_MIN_MMAP_BYTES = 1 << 22
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9]1AY", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
    "Zstandard": (rb"\x28\xb5\x2f\xfd", lambda file: pa.CompressedInputStream(file, "zstd")),
    "LZ4": (rb"\x04\x22\x4d\x18", lambda file: pa.CompressedInputStream(file, "lz4")),
}


@dataclass(frozen=True)
class ReadContext:
    """A file's name for messages, the read options and, at inference, the model's encoding."""

    origin: str
    options: ReadOptions
    model: Encoding | None = None
    as_text: tuple[Selector, ...] = ()

    @property
    def columns(self) -> tuple[Column, ...]:
        """The model's input and target columns; empty in training."""
        return (*self.model.inputs, *self.model.targets) if self.model else ()

    def get_labels(self, column: str | None = None) -> set[str]:
        """Return the model's categories and classes for `column`, or for all columns if None."""
        selected = [c for c in self.columns if column in (None, c.name)]
        labels = {str(label) for c in selected if c.kind == "class" for label in c.classes}
        return labels.union(*(c.categories for c in selected if c.kind == "category"))

    def get_text_columns(self, names: Sequence[str], has_names: bool) -> set[str]:
        """Return the `names` to keep as strings: `as_text` and the model's categorical columns."""
        index = ColumnIndex(names, self.origin)
        text_names = set(index.select_columns(self.as_text))
        if (model := self.model) is None:
            return text_names
        labels = [column.name for column in self.columns if column.kind in ("category", "class")]
        if has_names and model.has_names:
            return text_names | {name for name in map(index.find_column, labels) if name}
        positions = model.positions_by_width.get(len(names), {})
        return text_names | {names[positions[name]] for name in labels if name in positions}

    def require_rows(self, rows: object) -> None:
        """Raise InputError if `rows`, a count or a collection, is zero or empty."""
        require(rows, f"There are no rows of data in {self.origin}; at least 1 is required.")

    def reject_options(self, file_format: str, *names: str) -> None:
        """Raise InputError if any option in `names` is set. The default is all text options."""
        is_shared = isinstance(self.options, SharedOptions)
        for name in () if is_shared else names or ("encoding", *LAYOUT_OPTIONS):
            if (value := getattr(self.options, name)) != getattr(ReadOptions, name):
                problem = f"{format_option(name, value)} does not apply to {self.origin}"
                raise InputError(f"{problem}, which is {file_format}. Remove the option.")


@contextmanager
def wrap_read_errors(file_format: str, origin: str, advice: str = "") -> Iterator[None]:
    """Convert any exception that a library raises on a corrupt file to InputError."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).rstrip(".") or "it is corrupt"
        message = f"Cannot read {origin} as {file_format}: {reason}. {advice}"
        raise InputError(message.rstrip()) from error


def format_origin(path: PathLike) -> str:
    """Return the name of `path` for use in messages."""
    return "standard input" if path == "-" else os.fspath(path)


def read_magic_bytes(path: PathLike) -> bytes:
    """Read the first 8 bytes of a regular file. Return b"" for a pipe, which cannot be reread."""
    if path == "-" or not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        return file.read(8)


def read_bytes(path: PathLike) -> Bytes:
    """Read a file, or standard input for "-", and decompress it if necessary."""
    origin = format_origin(path)
    with wrap_read_errors("a file", origin):
        if path != "-" and os.path.getsize(path) >= _MIN_MMAP_BYTES:
            with open(path, "rb") as file:
                data: Bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        else:
            data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    for file_format, (magic, open_stream) in _COMPRESSIONS.items():
        if re.match(magic, data):
            with wrap_read_errors(file_format, origin), open_stream(io.BytesIO(data)) as file:
                buffer = io.BytesIO()
                while block := file.read(1 << 22):
                    buffer.write(block)
                    limits.require_decompressed_size(origin, len(data), buffer.tell())
            data = buffer.getvalue()
    return _extract_zip_member(data, origin) if data[:4] == b"PK\x03\x04" else data


def to_utf8(data: Bytes, context: ReadContext) -> Bytes:
    """Transcode `data` to UTF-8 without a byte order mark.

    Unless the `encoding` option is set, `data` must be UTF-8 or UTF-16.
    """
    charset = context.options.encoding
    advice = f"Specify its character encoding with {format_option('encoding')} (e.g. cp1252)."
    if charset or np.frombuffer(data, np.uint8).max(initial=0) > 127:  # ASCII is not copied
        charset = charset or ("UTF-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "UTF-8")
        with wrap_read_errors(charset, context.origin, advice):
            data = str(data, charset).removeprefix("\ufeff").encode()
    is_text = 4 * data[:4096].count(0) <= min(len(data), 4096)
    problem = f"Cannot read {context.origin} as text: over 25% of its first 4 KiB is NUL bytes"
    require(is_text, f"{problem}. {advice}")
    return data


def _extract_zip_member(data: Bytes, origin: str) -> Bytes:
    """Extract the only file of a zip archive. A workbook, also a zip, is returned unchanged."""
    file_format = "a workbook or zip archive"
    with wrap_read_errors(file_format, origin), zipfile.ZipFile(io.BytesIO(data)) as file:
        decompressed_size = sum(info.file_size for info in file.filelist)
        limits.require_decompressed_size(origin, len(data), decompressed_size)
        names = [name for name in file.namelist() if not re.search(r"/$|(^|/)\.[^./]", name)]
        if _WORKBOOK_PARTS.intersection(names):
            return data
        problem = f"The zip archive {origin} must contain 1 file, got {format_names(names) or 0}"
        require(len(names) == 1, f"{problem}. Extract it, and pass one table file.")
        with file.open(names[0]) as member:
            return member.read(file.getinfo(names[0]).file_size)
