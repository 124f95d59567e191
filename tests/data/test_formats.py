"""Format detection and parsing, and errors for unsupported, corrupt or oversized files."""

import bz2
import gzip
import io
import json
import lzma
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io

from bpgpu.config import limits
from bpgpu.data.chunks import open_rows
from bpgpu.data.encoding import fit_encoding
from bpgpu.data.options import ReadOptions
from bpgpu.errors import InputError

FRAME = pd.DataFrame({"x": [1.5, 2.0, -3.0], "state": ["dry", "wet", "dry"]})
CSV = FRAME.to_csv(index=False).encode()


def write_to_bytes(write, **settings):
    file = io.BytesIO()
    write(file, **settings)
    return file.getvalue()


def create_zip(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def create_matlab_file(**arrays):
    return write_to_bytes(scipy.io.savemat, mdict=arrays)


FILES = {
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pa.compress(CSV, "zstd", asbytes=True),
    "lz4": pa.compress(CSV, "lz4", asbytes=True),
    "zip": create_zip({"data/": "", "data/t.csv": CSV, "__MACOSX/._t.csv": "?"}),
    "json lines": FRAME.to_json(orient="records", lines=True),
    "json with bom": FRAME.to_json(orient="records", indent=2).encode("utf-8-sig"),
    "feather": write_to_bytes(FRAME.to_feather),
    "stata": write_to_bytes(FRAME.to_stata, write_index=False),
    "stata 118": write_to_bytes(FRAME.to_stata, write_index=False, version=118),
    "arff": "% note\n" * 200 + "@RELATION t\n@attribute x real\n@attribute state {dry,wet}\n"
    "@data\n1.5,dry\n2,wet\n-3,dry\n%\n",
}


@pytest.mark.parametrize("file_format", FILES)
def test_supported_format_matches_source_frame(read_content, file_format):
    assert read_content(FILES[file_format]).frame.to_dict("list") == FRAME.to_dict("list")


def test_matlab_matrix_is_read_as_table(read_content):
    assert (
        read_content(create_matlab_file(x=np.eye(2, 3))).frame.to_numpy().tolist()
        == np.eye(2, 3).tolist()
    )


INVALID_FILES = {
    "LIBSVM": "+1 1:0.5 3:1\n-1 2:1 3:0.25\n",
    "is LIBSVM": "0\n1\t5:10\t7:22\n1\t2:0.5",
    "SPSS": b"$FL2@(#) SPSS DATA FILE",
    "is a SAS transport file": b"HEADER RECORD*******LIBRARY HEADER RECORD!!!!!!!",
    "is a JSON array of arrays": "[[1, 2], [3, 4]]",
    "as ARFF: .*line 4": "@relation r\n@attribute c {a,b}\n@data\nz\n",
    "as ARFF: .*line 5": "@relation r\n@attribute x real\n@data\n1\nmany\n",
    "HDF5": b"\x89HDF\r\n\x1a\n",
    "HTML": "<!DOCTYPE html>\n<html>",
    "MATLAB file: expected exactly 1 variable, a numeric matrix, got 'x', 'y'": create_matlab_file(
        x=np.eye(2), y=np.eye(2)
    ),
    "must contain 1 file, got 'a', 'b'": create_zip({"a": CSV, "b": CSV}),
    "JSON: fields must be scalars, got nested values in 'x'": FRAME.to_json(),
    "as xz": FILES["xz"][:-20],
    "as Stata": FILES["stata"][:200],
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_unsupported_or_corrupt_file_error_reports_format(read_content, message):
    with pytest.raises(InputError, match=message):
        read_content(INVALID_FILES[message])


def test_times_of_day_are_not_detected_as_libsvm(read_content):
    assert read_content("1 10:30\n2 11:45\n").frame.shape == (2, 2)


@pytest.mark.parametrize(
    "compress", [gzip.compress, lzma.compress, lambda data: create_zip({"a": data})]
)
def test_decompressed_size_above_limit_raises(read_content, monkeypatch, compress):
    monkeypatch.setattr(limits, "MAX_DECOMPRESSED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="decompresses to over 1 MiB"):
        read_content(compress(b"0,0\n" * (1 << 19)))


def test_sparse_worksheet_raises_only_when_selected(read_content):
    book = openpyxl.Workbook()
    for row in (["x", "y"], [1, 2], [3, 4]):
        book.active.append(row)
    book.active["XFD900000"].number_format = "0.0"
    sheet = book.create_sheet("Notes")
    sheet["A1"], sheet["ZZ100000"] = "a", " "
    assert read_content(write_to_bytes(book.save)).frame.to_numpy().tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match=r"'Notes' .* extends to ZZ100000"):
        read_content(write_to_bytes(book.save), sheet="Notes")


@pytest.mark.parametrize(
    ("content", "option", "options"),
    [
        (CSV, "sheet=1", {"sheet": 1}),
        (write_to_bytes(FRAME.to_excel), "separator=','", {"separator": ","}),
        (FRAME.to_parquet(), "header=False", {"header": False}),
        (FILES["feather"], "skip_lines=1", {"skip_lines": 1}),
    ],
    ids=["text", "workbook", "parquet", "feather"],
)
def test_option_inapplicable_to_format_raises(write_file, content, option, options):
    with pytest.raises(InputError, match=f"{option} does not apply"):
        open_rows(write_file(content), ReadOptions(**options))


def test_parquet_categorical_dtypes_are_preserved(read_content, write_file):
    frame = pd.DataFrame({"n": [7, 30, 7], "s": ["1", "2", "1"]}).astype("category")
    data = frame.to_parquet()
    for table in (read_content(data), *open_rows(write_file(data)).iter_chunks(chunk_rows=2)):
        assert [table.get_cells(name).kind for name in table.names] == ["category"] * 2
    assert read_content(data).frame["n"].tolist() == [7, 30, 7]


def test_shared_options_ignore_inapplicable_fields(write_file):
    options = ReadOptions(sheet=2, separator=";", targets_file="absent.csv").to_shared_options()
    for content in (FRAME.to_csv(sep=";", index=False), FRAME.to_parquet()):
        (table,) = open_rows(write_file(content), options).iter_chunks()
        assert (table.names, len(table)) == (list(FRAME), len(FRAME))


def create_stata_file(frame, **value_labels):
    return write_to_bytes(frame.to_stata, write_index=False, value_labels=value_labels)


def test_stata_labels_replace_only_fully_labeled_codes(read_content, fit_table, caplog):
    frame = pd.DataFrame({"age": [18, 40, 99, 63], "site": [1, 2, 3, 1], "y": [1, 2, 3, 5]})
    labels = {"age": {18: "Other", 99: "Other"}, "site": {1: "north", 2: "Other", 3: "Other"}}
    table = read_content(create_stata_file(frame, **labels))
    assert table.frame["age"].tolist() == [18, 40, 99, 63]
    assert table.frame["site"].tolist() == ["north", "Other", "Other", "north"]
    assert "'99 (Other)'" in caplog.text
    inference_data = create_stata_file(frame[:3:2].assign(site=[1, 7]), **labels)
    assert read_content(inference_data, fit_table(table)).frame.to_numpy().tolist() == [
        [18, "north", 1],
        [99, 7, 3],
    ]


@pytest.mark.parametrize(("option", "expected"), [(None, "infer"), ("cp1251", "cp1251")])
def test_sas_reader_receives_encoding_option_or_infer(read_content, monkeypatch, option, expected):
    monkeypatch.setattr(pd, "read_sas", lambda _, **kwargs: pd.DataFrame([kwargs]))
    table = read_content(bytes(12) + b"\xc2\xea\x81\x60", encoding=option)
    assert table.frame["encoding"].tolist() == [expected]


@pytest.mark.parametrize("is_list", [True, False])
def test_json_records_preserve_nan_mixed_types_and_long_values(read_content, is_list):
    records = [
        {"x": 1.5, "n": 2**60 + 1, "w": 1, "note": "}\n{"},
        {"x": np.nan, "w": "NA", "note": "a" * (1 << 21)},
    ]
    table = read_content(
        json.dumps(records) if is_list else "\r\n\n".join(map(json.dumps, records))
    )
    np.testing.assert_array_equal(table.get_cells("x").to_numbers(), [1.5, np.nan])
    np.testing.assert_array_equal(table.get_cells("w").to_numbers(), [1, np.nan])
    assert table.frame["n"].iloc[0] == 2**60 + 1
    assert table.frame["note"].tolist() == [record["note"] for record in records]


ARFF_HEADER = "@relation r\n@attribute x integer\n@attribute\t'a b' %s\n@data\n"


@pytest.mark.parametrize(
    ("declaration", "rows", "expected"),
    [
        ("{thé,'a, b'}", "1.5,thé\n2,'a, b'\n", ["thé", "a, b"]),
        ("string", '1.5, "it\'s"\r\n% note\r\n2, x\r\n', ["it's", "x"]),
        ("{u,v}", "1.5\tu\n2\tv\n", ["u", "v"]),
        ("{0,1}", "{0 1.5, 1 1}\n{0 2}\n", ["1", "0"]),
        ("real [0, 9]", "1.5,3\n2,4\n", [3, 4]),
        ("date", "1.5,2001-04-03T12:30:00\n2,?\n", [pd.Timestamp("2001-04-03 12:30"), pd.NaT]),
        ('DATE "dd/MM/yy"', "1.5,03/04/01\n2,?\n", [pd.Timestamp("2001-04-03"), pd.NaT]),
        ("date \"yyyyMMdd'T'HH\"", "1.5,20010403T07\n2,?\n", [pd.Timestamp(2001, 4, 3, 7), pd.NaT]),
    ],
)
def test_arff_attribute_types_are_parsed(read_content, declaration, rows, expected):
    frame = read_content(ARFF_HEADER % declaration + rows).frame
    assert frame.to_dict("list") == {"x": [1.5, 2], "a b": expected}


@pytest.mark.parametrize("text", [ARFF_HEADER % "{Łódź}" + "1,Łódź", '{"a b": "Łódź"}'])
def test_json_and_arff_use_encoding_option(read_content, text):
    with pytest.raises(InputError, match="encoding="):
        read_content(text.encode("cp1250"))
    assert read_content(text.encode("cp1250"), encoding="cp1250").frame["a b"].tolist() == ["Łódź"]


def test_multiple_binary_nominal_targets_are_numeric(read_content):
    attributes = "@attribute x real\n@attribute p {0,1}\n@attribute q {0,1}\n"
    table = read_content(f"@relation r\n{attributes}@data\n1,0,1\n2,1,1\n3,1,0\n")
    encoding = fit_encoding(table, ["p", "q"])
    assert encoding.read_targets(table).tolist() == [[0, 1], [1, 1], [1, 0]]
    assert fit_encoding(table, ["p"]).classes == ("0", "1")
