"""Each file variant parses to the reference rows, or raises InputError with the cause."""

import gzip
import io
import sys

import numpy as np
import pandas as pd
import pytest

from bpgpu.config import limits
from bpgpu.data.options import ReadOptions
from bpgpu.data.reading import delimited, read_table, source
from bpgpu.errors import InputError

NAMES = ["größe", "town", "load"]
ROWS = [[1.5, "Orléans", 1200.25], [-2.25, "Lima", 3.0], [30.0, "Orléans", 0.5], [4.0, "Oslo", 7.0]]
HEADER = "größe,town,load\n"
BODY = "1.5,Orléans,1200.25\n-2.25,Lima,3\n30,Orléans,0.5\n4,Oslo,7\n"
CSV = HEADER + BODY
GERMAN = CSV.replace(",", ";").replace(".", ",")


@pytest.fixture(params=["row parser", "arrow parser"])
def parser_mode(request, monkeypatch):
    """Run a test with the row parser, then with the memory-mapped Arrow parser for large files."""
    if request.param == "arrow parser":
        monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", 0)
        monkeypatch.setattr(source, "_MIN_MMAP_BYTES", 1)


def get_rows(table):
    columns = [table.get_cells(name) for name in table.names]
    are_labels = [cells.is_text and np.isnan(cells.parsed_numbers).all() for cells in columns]
    columns = [
        [cells.get_labels()[code] for code in cells.codes]
        if is_label
        else cells.to_numbers().tolist()
        for cells, is_label in zip(columns, are_labels, strict=True)
    ]
    return [list(row) for row in zip(*columns, strict=True)]


VARIANTS = {
    "reference": CSV,
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "pipes": CSV.replace(",", "|"),
    "runs of spaces": CSV.replace(",", "   "),
    "spaces after commas": CSV.replace(",", ", "),
    "spaces before quotes": CSV.replace(",Lima", ', "Lima"'),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "decimal commas and spaces": GERMAN.replace(";", " "),
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands points": GERMAN.replace("1200", "1.200"),
    "thousands commas": CSV.replace("1200.25", '"1,200.25"'),
    "accounting format": CSV.replace("-2.25", "(2.25)").replace("1200", "$1200"),
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "no final newline": CSV.rstrip(),
    "blank lines": "\n" + CSV.replace("3\n", "3\n\n  \n") + "\n\n",
    "empty rows at the end": CSV + ",,\n,,\n",
    "empty columns": "".join(f",{line},\n" for line in CSV.splitlines()),
    "separators after the data": HEADER + BODY.replace("\n", ",\n"),
    "title": "Loads by town\n\n" + CSV,
    "padded title": "Loads 2024,,\n,,\n" + CSV,
    "title above spaces": "Loads by town, as measured\n" + CSV.replace(",", " "),
    "metadata": "Exported,2024-01-31\nBy,the works\n" + CSV,
    "groups": "Details,,Values\n" + CSV,
    "units": HEADER + "m,,kg\n" + BODY,
    "two unit rows": HEADER + "m,,kg\nAvg,,Max\n" + BODY,
    "numeric metadata": "Date,2024-01-31,\nRows,,4\n" + CSV,
    "divider row": HEADER + "---,---,---\n" + BODY,
    "types and roles": HEADER + "c,d,c\n,class,\n" + BODY,
    "titles with cells": "TOA5,Shed,CR300,7\nSource,Survey\nBy,Works,Town\n\n" + CSV,
    "comments": '# a 5" pipe, of steel\n' + CSV.replace("3\n", "3\n# checked\n#9,Oslo,9\n"),
    "names in a comment": "# " + CSV,
    "footer": CSV + "\nSource: the works\n",
    "totals": CSV + "33.25,Total,1210.75\n",
    "separator line": "sep=;\n" + CSV.replace(",", ";"),
    "code fence": f"```csv\n{CSV}```\n",
    "utf-8 bom": CSV.encode("utf-8-sig"),
    "utf-16": CSV.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CSV).encode("utf-16-be"),
    "gzip": gzip.compress(GERMAN.encode()),
}


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize("variant", VARIANTS)
def test_file_variant_matches_reference_rows(read_content, variant):
    table = read_content(VARIANTS[variant])
    assert table.names == NAMES
    assert get_rows(table) == ROWS


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        (BODY, None, ROWS),
        ("1,5;2\n3;4,5\n", None, [[1.5, 2], [3, 4.5]]),
        ("1 2,3\t4\n5, 6 7,8\n9\t1 ,2 3\n", None, [[1, 2, 3, 4], [5, 6, 7, 8], [9, 1, 2, 3]]),
        ("1.5 \t2 \n3 \t4 \n", None, [[1.5, 2], [3, 4]]),
        ('1  2\t"a b"\n3  4\t"c"\n', None, [[1, 2, "a b"], [3, 4, "c"]]),
        ("1 2 3\n4 5 6\n", None, [[1, 2, 3], [4, 5, 6]]),
        ("7\n8\n", None, [[7], [8]]),
        ("1,2,3", None, [[1, 2, 3]]),
        ("y\n1,5\n2,25\n", ["y"], [[1.5], [2.25]]),
        ("town\nNew York\nSan Jose\n", ["town"], [["New York"], ["San Jose"]]),
        ("a,b\nx,u\ny,u\n", ["a", "b"], [["x", "u"], ["y", "u"]]),
        ("x,u\ny,u\nx,v\n", None, [["x", "u"], ["y", "u"], ["x", "v"]]),
        ("a,a,\n1,2,3\n", ["a", "a (2)", "column 3"], [[1, 2, 3]]),
        ('"x" "y"\n"1" 5 6\n"2" 7 8\n', ["column 1", "x", "y"], [[1, 5, 6], [2, 7, 8]]),
        ("x,y\nu,5,6\nv,7,8\n", ["column 1", "x", "y"], [["u", 5, 6], ["v", 7, 8]]),
        ("k,2001,2002\nu,5,6\nv,7,8\n", ["k", "2001", "2002"], [["u", 5, 6], ["v", 7, 8]]),
        ("k,2001-01\nu,5\nv,7\n", ["k", "2001-01"], [["u", 5], ["v", 7]]),
        ("u,2001,2002\nv,1990,2010\n", None, [["u", 2001, 2002], ["v", 1990, 2010]]),
        ("x,tags\n1,a;b\n2,c;d\n", ["x", "tags"], [[1, "a;b"], [2, "c;d"]]),
        ("color,x\n#f00,1\nred,2\nred,3\n", ["color", "x"], [["#f00", 1], ["red", 2], ["red", 3]]),
        ('x,note\n1,"a\n# b"\n2,c\n', ["x", "note"], [[1, "a\n# b"], [2, "c"]]),
        ('x,size\n1,5" pipe\n2,c\n', ["x", "size"], [[1, '5" pipe'], [2, "c"]]),
        ("#x,y\n1,2\n", ["#x", "y"], [[1, 2]]),
        ("x y\n1\t2\n", ["x", "y"], [[1, 2]]),
        ("x,y\n€,1\n£,2\n", ["x", "y"], [["€", 1], ["£", 2]]),
        ("PAR1,y\n1,2\n", ["PAR1", "y"], [[1, 2]]),
        ("a;b\n1.5;2,5\n", ["a", "b"], [[1.5, 2.5]]),
        ("k,x\nA,1\nB,5\nTotal,2\n", ["k", "x"], [["A", 1], ["B", 5], ["Total", 2]]),
    ],
)
def test_header_is_detected(read_content, text, names, rows):
    table = read_content(text)
    assert (table.names if table.has_names else None) == names
    assert get_rows(table) == rows


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    ("text", "option", "options", "first_row"),
    [
        ('x,y\n"1,234",2\n', "decimal=", {"decimal": "."}, [1234, 2]),
        ("x;y\n1.234;2\n", "decimal=", {"decimal": ","}, [1234, 2]),
        ("1,5 2,5\n3,5 4,5\n", "separator='space'", {"separator": "space"}, [1.5, 2.5]),
        ("1,5 2,5\n3,5 4,5\n", "separator='mixed'", {"separator": "mixed"}, [1, 5, 2, 5]),
        (
            "2019,2020,2021\n" + "1.5,2.5,3.5\n" * 6,
            "header=True",
            {"header": True},
            [1.5, 2.5, 3.5],
        ),
        ("k,2020\nu,5\nv,7\n", "header=True", {"header": True}, ["u", 5]),
        ("400,410,fat\n1,2,3\n4,5,6\n", "header=True", {"header": True}, [1, 2, 3]),
        ("0,1,2\n" + "0.5,1.5,2.5\n" * 6, "header=True", {"header": True}, [0.5, 1.5, 2.5]),
        ("Loads by town\n" + BODY, "skip_lines=", {"skip_lines": 1}, ROWS[0]),
        ("9,8\n1,2,3\n4,5,6\n", "skip_lines=", {"skip_lines": 1}, [1, 2, 3]),
        ("x,y\n1,2\n".encode("utf-16-le"), "encoding=", {"encoding": "utf-16-le"}, [1, 2]),
    ],
)
def test_ambiguous_file_error_suggests_resolving_option(
    read_content, text, option, options, first_row
):
    with pytest.raises(InputError, match=option):
        read_content(text)
    assert get_rows(read_content(text, **options))[0] == first_row


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("# nothing\n", "no rows"),
        (HEADER, "no rows"),
        (CSV + "5,Li", "Line 6 .* 2 cells where most have 3"),
        (CSV.replace("-2.25", "-2,25"), "Line 3 .* 4 cells"),
        (CSV.replace("1.5", "1,5"), "Line 2 .* 4 cells"),
        ("a,b\n1,2,3\n4,5,6\n", "Line 1 .* 2 cells"),
        ('x,y\n1,"a\n2,b\n3,c\n', "Unclosed quote .* in line 2"),
        (gzip.compress(CSV.encode())[:-9], "Cannot read"),
        (b"PK\x03\x04 and no more", "as a workbook"),
        (bytes(range(256)), "as UTF-8"),
        (bytes(64), "as text"),
    ],
)
def test_malformed_file_raises_input_error(read_content, text, message):
    with pytest.raises(InputError, match=message):
        read_content(text)


def test_unreadable_path_error_reports_path(tmp_path):
    for path in (tmp_path / "absent.csv", tmp_path):
        with pytest.raises(InputError, match=path.name):
            read_table(path)


def test_column_count_above_limit_raises(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    with pytest.raises(InputError, match="Too many columns: 3"):
        read_content(CSV)


def test_dash_path_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CSV.encode("utf-16"))))
    table = read_table("-")
    assert get_rows(table) == ROWS
    assert table.format_location(1) == "line 3 of standard input"


def test_skipped_lines_are_logged_and_line_numbers_preserved(read_content, caplog):
    table = read_content("Loads by town\n" + CSV.replace("3\n", "3\n# checked\n"))
    assert table.frame.index.tolist() == [3, 4, 6, 7]
    assert "line 1 " in caplog.text
    assert "line 5 " in caplog.text


@pytest.mark.parametrize(
    ("last_cell", "value"), [("n.a.", np.nan), ("2,5", 2.5), ("1.234,5", 1234.5)]
)
def test_last_row_of_large_file_affects_type_inference(read_content, last_cell, value):
    table = read_content("x;y\n" + "1;2\n" * 20_000 + f"{last_cell};2\n")
    np.testing.assert_array_equal(table.get_cells("x").to_numbers()[-2:], [1, value])
    assert table.format_location(-1).startswith("line 20002 ")


@pytest.mark.usefixtures("parser_mode")
def test_as_text_columns_preserve_strings(read_content):
    ids = ["1.50", "007", "12345678901234567890", "NA", "", "1e3"]
    table = read_content("id,x\n" + "".join(f"{value},1\n" for value in ids), as_text=["ID"])
    assert table.frame["id"].tolist() == ids


@pytest.mark.usefixtures("parser_mode")
def test_model_encoding_resolves_ambiguous_file(read_content, fit_table):
    text = (
        "size;zip;day;y\n1000,5;007;31/01/2024;1\n2000,5;1.10;02/03/2024;2\n3000;1.1;01/02/2024;3\n"
    )
    model = fit_table(text, categories="zip")
    expected = model.encode_inputs({"size": [1234], "zip": ["007"], "day": ["2024-02-01"]})
    for content in ("1.234;007;01/02/2024", "Day;SIZE;zip\n01/02/2024;1.234;007\n"):
        np.testing.assert_array_equal(model.encode_inputs(read_content(content, model)), expected)


@pytest.mark.usefixtures("parser_mode")
def test_inference_keeps_every_row(read_content, fit_table):
    model = fit_table(CSV)
    assert len(read_content("größe,town\n,Lima\n,\nNA,NA\n1,Oslo\n", model)) == 4
    assert len(read_content(",Lima\n1,Oslo\n", model)) == 2
    assert read_content("1,\n2,\n", model).frame.shape == (2, 2)
    labels = fit_table("a,b,y\nx,u,1\nz,v,2\n")
    assert len(read_content("x,u\nz,v\n", labels)) == 2
    assert len(read_content("b,a\nu,x\n", labels)) == 1


def test_targets_file_is_joined_by_row(write_file, fit_table):
    options = ReadOptions(targets_file=write_file("10 1\n20 0\n40 1\n", "targets"))
    table = read_table(write_file("1 2,3\n4\t5 7\n7, 8 9\n"), options)
    assert table.default_targets == ("target 1", "target 2")
    assert [column.name for column in fit_table(table, "target 1").inputs] == table.names[:3]
    assert [column.name for column in fit_table(table, -2, inputs="2-3").inputs] == table.names[1:3]
    with pytest.raises(InputError, match=r"2 rows in .* but 3 in"):
        read_table(write_file("1 2\n3 4\n"), options)


def test_fann_file_is_parsed_and_validated(write_file):
    xor = "4 2 1\n0 0\n0\n0 1\n1\n1 0\n1\n1 1\n0\n"
    for path in (write_file(xor, "xor.data"), write_file(xor.replace("0\n0", "0 0"), "xor.train")):
        table = read_table(path)
        assert table.default_targets == ("target",)
        assert get_rows(table) == [[0, 0, 0], [0, 1, 1], [1, 0, 1], [1, 1, 0]]
    with pytest.raises(InputError, match=r"5 samples .* \(15 values\), but 12 follow"):
        read_table(write_file("5" + xor[1:], "xor.train"))
    with pytest.raises(InputError, match=r"Sample 4 .* 'x'"):
        read_table(write_file(xor[:-2] + "x", "xor.train"))


def test_workbook_sheet_is_detected_or_selected(tmp_path, caplog):
    path, frame = tmp_path / "book.xlsx", pd.DataFrame(ROWS, columns=NAMES)
    with pd.ExcelWriter(path) as book:
        pd.DataFrame().to_excel(book, sheet_name="Empty")
        frame.to_excel(book, sheet_name="Loads", index=False, startrow=2, startcol=1)
        book.sheets["Loads"]["A1"] = "Loads by town"
        mixed_types = pd.DataFrame({"x": [1.234, "2,5"], "y": [1, 2]})
        mixed_types.to_excel(book, sheet_name="Typed", index=False)
    table = read_table(path)
    assert (table.names, get_rows(table)) == (NAMES, ROWS)
    assert table.format_location(0).startswith("row 4 of sheet 'Loads'")
    assert "Use sheet= to read 'Typed' instead" in caplog.text
    for sheet in ("typed", 3):
        assert get_rows(read_table(path, ReadOptions(sheet=sheet))) == [[1.234, 1], [2.5, 2]]
    with pytest.raises(InputError, match="Its sheets are 'Empty', 'Loads', 'Typed'"):
        read_table(path, ReadOptions(sheet="Other"))


def test_parquet_drops_index_and_preserves_large_integers(read_content):
    frame = pd.DataFrame(ROWS, columns=NAMES, index=[7, 3, 9, 1])
    table = read_content(frame.to_parquet())
    assert (table.names, get_rows(table)) == (NAMES, ROWS)
    ids = pd.DataFrame({"id": pd.array([2**60 + 1, None], "Int64")})
    assert read_content(gzip.compress(ids.to_parquet())).frame["id"].iloc[0] == 2**60 + 1


@pytest.mark.parametrize("dtype", ["f2", ">f8", "i1"])
def test_npy_file_is_read_for_each_dtype(tmp_path, dtype):
    np.save(tmp_path / "a.npy", np.arange(6).reshape(3, 2).astype(dtype))
    assert get_rows(read_table(tmp_path / "a.npy")) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize("array", [np.array([{}, {}]), np.zeros((2, 2, 2)), np.zeros((0, 2))])
def test_npy_with_pickles_or_invalid_shape_raises(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=r"a\.npy"):
        read_table(tmp_path / "a.npy")


def test_timestamps_and_ids_match_between_parsers(read_content, fit_table, monkeypatch):
    hours = np.arange(21_000)
    frame = pd.DataFrame({"at": np.datetime64("2024-01-01") + hours.astype("m8[h]"), "y": hours})
    text = frame.assign(key=[f"K{hour}" for hour in hours]).to_csv(index=False)
    table = read_content(text)
    encoding = fit_table(table, "y")
    monkeypatch.setattr(delimited, "MIN_ARROW_BYTES", len(text))
    assert encoding == fit_table(text, "y")
    assert encoding.inputs[0].periods == (1, 7, 365.2425)
    assert [column.name for column in encoding.unused] == ["key"]
    np.testing.assert_array_equal(
        encoding.encode_inputs(table), encoding.encode_inputs(read_content(text))
    )


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,w\n,2\n10,\n,\n", [[None, 2], [10, None], [None, None]]),
        (",\n1,2\n", [[None, None], [1, 2]]),
        ("x,w\n<5,\n1,2\n3,4\n", [["<5", None], ["1", 2], ["3", 4]]),
        ("id,x,w,v\n,-,-,-\n1,2,3,4\n", [[1, 2, 3, 4]]),
        ("Site,Shed\nw,x\nkg,m\nAvg,Max\n1,2\n3,4\n", [[1, 2], [3, 4]]),
        ("x\n10\n\n30\n40\n\n", [[10], [None], [30], [40]]),
        ("<5,1\n2,3\n", [["<5", 1], ["2", 3]]),
        ("x\n\n30\n", [[None], [30]]),
    ],
)
def test_inference_preserves_row_positions(read_content, fit_table, text, expected):
    frame = read_content(text, fit_table("x,w,y\n1,5,1\n7,2,3\n4,4,8\n")).frame.astype(object)
    assert frame.where(frame.notna(), None).to_numpy().tolist() == expected


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize("text", ["# " + CSV, "Loads by town\n" + CSV, VARIANTS["two unit rows"]])
def test_header_option_drops_no_data_row(read_content, text):
    table = read_content(text, header=True)
    assert (table.names, get_rows(table)) == (NAMES, ROWS)


def test_skip_lines_can_skip_header(read_content):
    assert get_rows(read_content(CSV, skip_lines=1)) == ROWS


@pytest.mark.usefixtures("parser_mode")
def test_formula_escape_is_removed_only_for_known_labels(read_content, fit_table):
    assert read_content("k,y\n'-1',1\n'=a,2\n").frame["k"].tolist() == ["'-1'", "'=a"]
    model = fit_table("=k,y\n" + "+ve,1\n'-1',2\n" * 3)
    assert read_content("'=k,y\n'+ve,1\n'-1',2\n", model).frame["=k"].tolist() == ["+ve", "'-1'"]


@pytest.mark.parametrize("last_line", ["01271,2.5\n", "2.5,01", '"01271",2\n', "1, 007\n"])
def test_leading_zero_in_last_row_is_preserved(read_content, last_line):
    cells = read_content("a,b\n" + "10115,0.5\n" * 12_000 + last_line).frame.iloc[-1].tolist()
    assert [cell.strip()[0] for cell in cells if isinstance(cell, str)] == ["0"]


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    "first_lines", ["x,w\nerr,err", "x,w\nlow,", "x,w\nND,x", "low,", "no data,"]
)
def test_text_first_row_is_kept_at_inference(read_content, fit_table, first_lines):
    model = fit_table("x,w,y\n1,5,1\n7,2,3\n4,4,8\n")
    table = read_content(first_lines + "\n1,2\n3,4\n5,6\n", model)
    assert len(table) == 4
    with pytest.raises(InputError, match="not a number"):
        model.encode_inputs(table)


@pytest.mark.usefixtures("parser_mode")
def test_totals_row_at_inference_has_inputs_and_missing_target(read_content, fit_table):
    text = "k,x,y\nA,1,2\nB,5,3\nA,2,4\nTotal,8,9\n"
    model = fit_table(text)
    assert model.inputs[1].max == 5
    assert len(model.encode_inputs(read_content("k,x\nA,1\nB,5\nTotal,6\n", model))) == 3
    np.testing.assert_array_equal(read_content(text, model).frame["y"], [2, 3, 4, np.nan])


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize("header", ["x,y\n", "\ufeffx,y\n", "X, Y\n"])
def test_repeated_header_error_reports_line(fit_table, header):
    rows = "".join(f"{index},{index % 7}\n" for index in range(30))
    with pytest.raises(InputError, match=r"line 32 .*a repeated header"):
        fit_table("x,y\n" + rows + header + rows)


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    ("encoding", "label"),
    [("cp1250", "Łódź"), ("cp1251", "Пермь"), ("cp1252", "Málaga"), ("shift_jis", "東京")],
)
def test_legacy_code_page_requires_encoding_option(read_content, encoding, label):
    content = f"x,city\n1,{label}\n2,Oslo\n".encode(encoding)
    with pytest.raises(InputError, match="encoding="):
        read_content(content)
    assert get_rows(read_content(content, encoding=encoding)) == [[1, label], [2, "Oslo"]]


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize(
    "type_rows",
    [
        "d\td\td\n\t\tclass\n",
        "discrete\tstring\tdiscrete\nm\t\tc\n",
        "day night\ta b d\tpass fail\n\t\tclass\n",
        "<chr>\t<fct>\t<chr>\n",
        "TEXT\tVARCHAR(8)\tTEXT\n",
        "",
    ],
)
def test_type_rows_above_text_columns_are_skipped(read_content, fit_table, type_rows):
    rows = [["day", "d", "pass"], ["night", "a", "fail"], ["day", "d", "fail"]] * 3
    text = "shift\tgrade\tresult\n" + type_rows + "".join("\t".join(row) + "\n" for row in rows)
    assert get_rows(read_content(text)) == get_rows(read_content(text, fit_table(text))) == rows


def test_labels_matching_type_names_are_read_as_data(read_content):
    assert get_rows(read_content("p,q\n" + "d,c\ns,t\n" * 3)) == [["d", "c"], ["s", "t"]] * 3


@pytest.mark.usefixtures("parser_mode")
@pytest.mark.parametrize("trailer", ["", ",,\n"])
@pytest.mark.parametrize("first_cells", [("2024-01-30", "2024-01-31"), ("1.5", "2.5")])
def test_totals_label_in_date_or_numeric_column_is_missing(
    read_content, fit_table, first_cells, trailer
):
    text = "k,x,y\n{},1,2\n{},5,3\nTotal,6,5\n".format(*first_cells) + trailer
    model = fit_table(text)
    table = read_content(text, model, as_text=["k"])
    assert len(model.encode_inputs(table)) == 3 + bool(trailer)
    assert np.isnan(model.read_numeric_inputs(table)[0][2])
    assert np.isnan(table.frame["y"].iloc[2])
    assert table.get_raw_columns(["k", "y"]).iloc[2].tolist() == ["Total", 5]
