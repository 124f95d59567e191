"""File format detection, and readers for formats that store column names and types."""

import base64
import io
import json
import logging
import re
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bpgpu.config import limits
from bpgpu.data.names import normalize_column_name
from bpgpu.data.numerals import parse_numbers
from bpgpu.data.reading.source import LAYOUT_OPTIONS, Bytes, ReadContext, wrap_read_errors
from bpgpu.data.table import Table, join_targets, relabel_frame, to_table
from bpgpu.errors import InputError, format_names, format_option, quote_value
from bpgpu.storage.files import PathLike

log = logging.getLogger(__name__)

ARFF, JSON, NUMPY, PARQUET, WORKBOOK = "ARFF", "JSON", "a NumPy array", "Parquet", "a workbook"

_NULLABLE_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
"""The nullable pandas dtype of each 64-bit Arrow integer type.

The default conversion casts integer columns with nulls to float64, which rounds long IDs.
"""
_LIBSVM = (
    rb"(?m)(#.*\n)*+([-+.,\d: \t\r]*\n){0,9}?(?=.*[ \t]\d+:(?![0-5]\d(\s|$)))"
    rb"[-+.,\de]++([ \t]++(qid|\d++):[-+.\deE]++)++[ \t]*+([#\r]|$)"
)
"""The pattern of the first lines of a LIBSVM file: a label followed by index:value pairs.

At least one pair must not be a valid time of day.
"""
_ARFF_ATTRIBUTE = r"""(?im)^( *@attribute +('.*?'|".*?"|\S+)) +%s\b(.*)"""
_DATE_CODES = {"yyyy": "%Y", "yy": "%y", "MMM": "%b", "MM": "%m", "dd": "%d", "'": ""}
_DATE_CODES |= {"HH": "%H", "mm": "%M", "ss": "%S", "SSS": "%f", "Z": "%z", "XXX": "%z"}
_FANN_HEADER = re.compile(rb"\s*([0-9]{1,18})[ \t]+([0-9]{1,18})[ \t]+([0-9]{1,18})[ \t]*[\r\n]")
_FANN_SUFFIXES = re.compile(r"(?i)\.(train|test)(\.gz)?$")


def detect_format(data: Bytes) -> str | None:
    """Return the format that the first bytes of `data` identify, or None if no pattern matches."""
    start = data[: 1 << 16]
    return next((name for name, (magic, _) in _FORMATS.items() if re.match(magic, start)), None)


def read_typed_format(file_format: str, data: Bytes | PathLike, context: ReadContext) -> Table:
    """Read an entire file in `file_format` with the library that supports it."""
    if not (read := _FORMATS[file_format][1]):
        raise InputError(f"{context.origin} is {file_format}, which is unsupported. Use CSV.")
    text_options = LAYOUT_OPTIONS if file_format in (ARFF, JSON, "SAS") else ()
    context.reject_options(file_format, *text_options)
    with wrap_read_errors(file_format, context.origin):
        if file_format != PARQUET:
            return _build_typed_table(read(data, context), 0, context)
        with open_parquet(pa.py_buffer(data)) as file:
            return build_parquet_table(file.read(), file, 0, context)


def _build_typed_table(rows: Any, start: int, context: ReadContext) -> Table:
    """Build a Table of the file's `rows` from index `start`, dropping pandas' unnamed index."""
    index, raw_frame = pd.RangeIndex(start + 1, start + 1 + len(rows)), None
    if isinstance(rows, pa.Table):
        indices = [i for i, name in enumerate(rows.column_names) if "__index_level_" not in name]
        rows = rows.replace_schema_metadata().select(indices)
        if context.model:  # Carried columns come from `raw_frame`; skip unused nested ones.
            raw_frame = rows.to_pandas(types_mapper=pd.ArrowDtype)
            used_names = {normalize_column_name(column.name) for column in context.columns}
            for i, field in enumerate(rows.schema):
                is_nested = pa.types.is_nested(field.type)
                if is_nested and normalize_column_name(field.name) not in used_names:
                    rows = rows.set_column(i, field.name, pa.nulls(len(rows)))
        get_dtype = _NULLABLE_INTEGERS.get
        rows = rows.to_pandas(date_as_object=False, split_blocks=True, types_mapper=get_dtype)
    table = to_table(rows, context.origin)
    frame = table.frame.set_axis(index)
    raw_frame = None if raw_frame is None else relabel_frame(raw_frame, table.names, index)
    return replace(table, frame=frame, date_order=context.options.date_order, raw_frame=raw_frame)


def open_parquet(file: Any) -> Any:
    """Open `file` as a ParquetFile with minimal read-ahead."""
    return import_module("pyarrow.parquet").ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def build_parquet_table(rows: pa.Table, file: Any, start: int, context: ReadContext) -> Table:
    """Build a Table from `rows` of a ParquetFile, restoring its declared categorical types.

    Arrow itself restores only the categorical types of string columns.
    """
    encoded = (file.metadata.metadata or {}).get(b"ARROW:schema")
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded))) if encoded else ()
    for index, field in enumerate(schema):
        if pa.types.is_dictionary(field.type):
            rows = rows.set_column(index, field.name, rows[index].dictionary_encode())
    return _build_typed_table(rows, start, context)


def _read_numpy(data: Bytes | PathLike, context: ReadContext) -> np.ndarray:
    """Read a 2-D, structured or 1-D array. A file on disk is memory-mapped."""
    array = np.load(io.BytesIO(data)) if isinstance(data, Bytes) else np.load(data, mmap_mode="r")
    return array[:, None] if array.ndim == 1 and not array.dtype.names else array


def _read_json(data: Bytes, context: ReadContext) -> pd.DataFrame:
    """Read JSON Lines or an array of records.

    Splitting at line breaks is safe, because a JSON string cannot contain a raw line break.
    """
    text = re.sub(rb"}(\s*\n\s*){", rb"},\1{", data)
    records = json.loads(text if re.match(rb"\s*\[", text) else b"[%b]" % text)
    frame = pd.DataFrame(records, dtype=object)
    if nested := [name for name in frame if {list, dict} & set(map(type, frame[name]))]:
        raise ValueError(f"fields must be scalars, got nested values in {format_names(nested)}")
    return frame


def _read_arff(data: Bytes, context: ReadContext) -> pd.DataFrame:
    """Read an ARFF file.

    liac-arff supports neither dates nor tab separators and truncates integers, so the text is
    rewritten first.
    """
    header, body = re.split(r"(?im)^[ \t]*@data\b.*", str(data, "utf-8"), maxsplit=1)
    dates = re.findall(_ARFF_ATTRIBUTE % "date", header := header.replace("\t", " "))
    header = re.sub(_ARFF_ATTRIBUTE % "date", r"\1 string", header)
    header = re.sub(_ARFF_ATTRIBUTE % "(?:integer|real|numeric)", r"\1 real", header)
    body = body if "," in body else re.sub(r"\t+(?=\S)", ",", body)
    parsed = import_module("arff").loads(f"{header}@data{body}")
    types = dict(parsed["attributes"])
    frame = pd.DataFrame(parsed["data"], columns=list(types))
    for _, quoted_name, java_format in dates:
        name, java_format = quoted_name.strip("'\""), java_format.strip("'\" \r")
        fmt = re.sub("|".join(_DATE_CODES), lambda match: _DATE_CODES[match[0]], java_format)
        frame[name] = pd.to_datetime(frame[name], format=fmt or "ISO8601", utc="%z" in fmt)
    return frame.astype({name: "category" for name in types if isinstance(types[name], list)})


def _read_stata(data: Bytes, context: ReadContext) -> pd.DataFrame:
    """Read a Stata file.

    Value labels replace a column's codes if every code has one or, at inference, if they did in
    training.
    """
    with pd.read_stata(io.BytesIO(data), iterator=True, convert_categoricals=False) as reader:
        frame, label_sets = reader.read(), reader.value_labels()
    used_names = {column.name for column in context.columns}
    for name, set_name in zip(frame, reader._lbllist, strict=True):  # pandas has no public accessor
        labels = label_sets.get(set_name, {})
        is_complete = labels and name not in used_names and frame[name].dropna().isin(labels).all()
        if is_complete or context.get_labels(name).intersection(labels.values()):
            frame[name] = frame[name].astype(object).replace(labels).astype("category")
        elif codes := [code for code in labels if not context.model and code in frame[name].values]:
            labeled = format_names(f"{code} ({labels[code]})" for code in codes)
            message = "Column %s is read as numbers. If its codes %s denote missing values, set %s."
            log.warning(message, quote_value(name), labeled, format_option("missing"))
    return frame


def _read_matlab(data: Bytes, context: ReadContext) -> np.ndarray:
    variables = import_module("scipy.io").loadmat(io.BytesIO(data))
    names = [name for name in variables if not name.startswith("__")]
    if len(names) != 1 or variables[names[0]].dtype.kind not in "biuf":
        problem = f"expected exactly 1 variable, a numeric matrix, got {format_names(names) or 0}"
        raise ValueError(f"{problem}. Save one numeric matrix, or a CSV file")
    return variables[names[0]]


def _read_sas(data: Bytes, context: ReadContext) -> pd.DataFrame:
    encoding = context.options.encoding or "infer"
    return pd.read_sas(io.BytesIO(data), format="sas7bdat", encoding=encoding)


_FORMATS: dict[str, tuple[bytes, Any]] = {
    PARQUET: (rb"PAR1[\x11-\x1c]", open_parquet),
    NUMPY: (rb"\x93NUMPY", _read_numpy),
    WORKBOOK: (rb"PK\x03\x04|\xd0\xcf\x11\xe0", None),
    "Feather": (rb"ARROW1\0", lambda data, _: pa.ipc.open_file(pa.py_buffer(data)).read_all()),
    "Arrow": (rb"\xff{4}", lambda data, _: pa.ipc.open_stream(pa.py_buffer(data)).read_all()),
    JSON: (rb'\s*+(\[\s*+)?\{\s*+"', _read_json),
    "a JSON array of arrays": (rb"\s*+\[\s*+\[|\[[-+.\d, eE]*+]\s*+\[", None),
    ARFF: (rb"(?i)\s*+(%[^\r\n]*+\s*+)*+@relation\s", _read_arff),
    "Stata": (rb"<stata_dta>|[f-s][\1\2]\x01\0", _read_stata),
    "SAS": (rb"\0{12}\xc2\xea\x81\x60", _read_sas),
    "a SAS transport file": (rb"HEADER RECORD\*{7}", None),  # pandas misreads zeros and dates
    "HDF5": (rb"\x89HDF|MATLAB 7\.3 MAT-file", None),
    "a MATLAB file": (rb"MATLAB 5\.0 MAT-file", _read_matlab),
    "LIBSVM": (_LIBSVM, None),
    "SPSS": (rb"\$FL[23]@", None),
    "R data": (rb"RD[ABX][23]\n|X\n\0\0\0", None),
    "an SQLite database": (rb"SQLite format 3\0", None),
    "NetCDF": (rb"CDF[\1\2\5]", None),
    "ORC or Avro": (rb"ORC[\0-\x08\x11]|ORC\n[\0-\x1f]|Obj\x01", None),
    "a Python pickle": (rb"\x80[\2-\5]", None),
    "a tar, 7z or RAR archive": (rb"(?s).{257}ustar[\0 ][0 ]|7z\xbc\xaf|Rar!\x1a", None),
    "PDF": (rb"%PDF-", None),
    "HTML or XML": (rb"(?i)\s*<(\?xml|!doctype|html|table)[\s>]", None),
}
"""Each format's magic-byte pattern and its reader, or None if this module has none."""


def read_fann(data: Bytes, context: ReadContext) -> Table | None:
    """Read `data` as a FANN file: the sample, input and output counts, followed by the values.

    Return None if `data` is not in the FANN format.
    """
    match = _FANN_HEADER.match(data)
    if not match or context.options.separator or context.options.header is not None:
        return None
    count, inputs, outputs = map(int, match.groups())
    body = data[match.end() :].strip()
    widths = [len(line.split()) for line in body.split(b"\n", 8)[:8] if line.strip()]
    if widths[:2] != [inputs, outputs] and not _FANN_SUFFIXES.search(context.origin):
        return None
    tokens = pc.ascii_split_whitespace(pa.array([body], pa.large_string())).flatten()
    if len(tokens) != count * (inputs + outputs) or not (count and inputs and outputs):
        if set(widths) == {3} and (inputs, outputs) != (3, 3):
            return None
        raise InputError(
            f"The first line of {context.origin} declares {count:,} samples of {inputs:,} inputs "
            f"and {outputs:,} outputs ({count * (inputs + outputs):,} values), but {len(tokens):,} "
            f"follow. Correct it or, for a non-FANN file, set {format_option('header', False)}."
        )
    limits.require_limit("columns", inputs + outputs, limits.MAX_COLUMNS)
    values = parse_numbers(tokens, context.options.decimal or ".")
    if not np.isfinite(values[index := int(np.isfinite(values).argmin())]):
        sample = f"Sample {index // (inputs + outputs) + 1} of {context.origin}"
        token = quote_value(tokens[index].as_py())
        raise InputError(f"{sample} contains {token}, not a finite number.")
    x, y = np.hsplit(values.reshape(count, -1), [inputs])
    return replace(join_targets(to_table(x, context.origin), y)[0], row_noun="sample")
