"""Seeded property tests: round trips are exact, and corrupt files raise only InputError."""

import contextlib
import gzip
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bpgpu.data.reading import delimited
from bpgpu.errors import InputError, ModelFileError
from bpgpu.model.encoding_serialization import deserialize_encoding, serialize_encoding
from bpgpu.storage.table_writer import FORMULA_PATTERN, write_csv

deterministic = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
numbers = st.floats(allow_nan=False, allow_infinity=False)
strings = st.text("ab é\"',;|\t\n#=-01", max_size=6)
thresholds = st.sampled_from([0, delimited.MIN_ARROW_BYTES])

FRAME = pd.DataFrame(
    {
        "x": np.arange(12) * 1.5,
        "day": [f"2024-01-{day:02}" for day in range(1, 25, 2)],
        "kind": ["a, b", "é", "c"] * 4,
        "y": np.arange(12) % 5,
    }
)


def write_to_bytes(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


FILES = {
    "csv": FRAME.to_csv(index=False).encode(),
    "spaces": FRAME.to_csv(index=False, header=False, sep=" ").encode(),
    "semicolons": FRAME.to_csv(sep=";", decimal=",").encode("utf-16"),
    "gzip": gzip.compress(FRAME.to_csv().encode(), mtime=0),
    "fann": b"3 2 1\n0 0\n0\n0 1\n1\n1 0\n1\n",
    "parquet": FRAME.to_parquet(),
    "npy": write_to_bytes(lambda file: np.save(file, FRAME[["x", "y"]].to_numpy())),
    "xlsx": write_to_bytes(FRAME.to_excel),
}


@deterministic
@given(st.lists(st.tuples(strings, numbers, numbers), min_size=1, max_size=8), thresholds)
def test_written_csv_round_trips_exactly(read_content, monkeypatch, rows, threshold):
    monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", threshold)
    frame = pd.DataFrame(rows, columns=["=note", "x", "y"])
    table = read_content(write_to_bytes(lambda file: write_csv(frame, file)), as_text=["'=note"])
    for actual, note in zip(table.frame["'=note"], frame["=note"], strict=True):
        assert actual == note or (actual == f"'{note}" and re.match(FORMULA_PATTERN, note))
    assert table.get_numbers("x").tolist() == frame["x"].tolist()
    assert table.get_numbers("y").tolist() == frame["y"].tolist()


@deterministic
@given(
    st.lists(st.tuples(numbers, numbers), max_size=8),
    st.sampled_from([(",", "."), (";", "."), (";", ","), ("\t", "."), ("\t", ","), (" ", ".")]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
    thresholds,
)
def test_numbers_round_trip_in_every_dialect(
    read_content, monkeypatch, rows, marks, line_terminator, header, threshold
):
    monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", threshold)
    frame = pd.DataFrame([*rows, (0.5, 0.25)], columns=["x", "y"])
    text = frame.to_csv(
        sep=marks[0], decimal=marks[1], lineterminator=line_terminator, header=header, index=False
    )
    table = read_content(text)
    assert table.has_names == header
    assert [table.get_numbers(index).tolist() for index in (1, 2)] == frame.to_numpy().T.tolist()


@pytest.mark.parametrize("file_format", FILES)
def test_corrupt_file_is_read_or_raises_input_error(
    read_content, fit_table, monkeypatch, file_format
):
    rng = np.random.default_rng(0)
    assert fit_table(read_content(FILES[file_format])).input_count
    for trial in range(40):
        monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", trial % 2 << 16)
        data = bytearray(FILES[file_format])
        for index in rng.integers(len(data), size=rng.integers(1, 4)):
            replacements = rng.bytes(1), bytes([rng.choice(list(b'\n\r",;# .-e'))]), b""
            data[index : index + 1] = replacements[rng.integers(3)]
        with contextlib.suppress(InputError):
            table = read_content(bytes(data[: rng.integers(len(data)) if trial % 5 == 0 else None]))
            assert np.isfinite(fit_table(table).encode_inputs(table)).all()


@deterministic
@given(st.data())
def test_mutated_encoding_is_finite_or_raises_model_file_error(read_content, fit_table, data):
    table = read_content(FILES["csv"])
    container = serialized = json.loads(json.dumps(serialize_encoding(fit_table(table))))
    while True:
        key = data.draw(
            st.sampled_from(list(container) if type(container) is dict else range(len(container)))
        )
        if not (isinstance(container[key], dict | list) and container[key]):
            break
        container = container[key]
    container[key] = data.draw(st.sampled_from([None, -1, 0.0, -1e308, 1e308, "", [], {}, True]))
    with contextlib.suppress(ModelFileError):
        assert np.isfinite(deserialize_encoding(serialized).encode_inputs(table)).all()


@pytest.mark.parametrize("key", ["off", "on", "fallback"])
def test_serialized_feature_value_above_float32_range_raises(read_content, fit_table, key):
    serialized = json.loads(json.dumps(serialize_encoding(fit_table(read_content(FILES["csv"])))))
    column = next(column for column in serialized["inputs"] if column["kind"] == "category")
    column[key] = np.full_like(column[key], -1e308, float).tolist()
    with pytest.raises(ModelFileError):
        deserialize_encoding(serialized)
