"""Column type inference, and the encoding of columns as network inputs and targets."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bpgpu.config import limits
from bpgpu.data.encoding import fit_encoding, get_target_mask
from bpgpu.data.options import ColumnOptions
from bpgpu.data.reading import read_table
from bpgpu.data.table import join_targets, to_table
from bpgpu.errors import InputError
from bpgpu.model.encoding_serialization import deserialize_encoding, serialize_encoding
from bpgpu.runtime.data_warnings import DataWarnings

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"
INDICES = np.arange(50.0)


def build_csv(cells, name="x"):
    return f"{name},z,y\n" + "".join(
        f"{cell},{index % 7},{index}\n" for index, cell in enumerate(cells)
    )


def round_trip_encoding(encoding):
    return deserialize_encoding(json.loads(json.dumps(serialize_encoding(encoding))))


def test_encoding_matches_analytic_values(fit_table, read_content):
    text = "x,color,y\n1,red,10\n3,blue,30\n"
    encoding, qnet = fit_table(text), fit_table(text, input_scaling="qnet", target_scaling="qnet")
    assert encoding.encode_inputs(read_content(text)).tolist() == [[-1, 0, 1], [1, 1, 0]]
    assert encoding.encode_targets(read_content(text)).tolist() == [[-1], [1]]
    assert encoding.head.decode(np.array([[0.5]])).tolist() == [[25]]
    expected = [[0.15, 0.15, 0.85], [0.85, 0.85, 0.15]]
    np.testing.assert_allclose(qnet.encode_inputs(read_content(text)), expected, rtol=1e-6)
    assert fit_table(text, input_scaling="none").encode_inputs(read_content(text))[
        :, 0
    ].tolist() == [1, 3]


def test_penguins_encoding_has_expected_classes_and_round_trips(fit_table):
    table = read_table(PENGUINS)
    encoding = fit_table(table, "species")
    assert encoding.classes == ("Adelie", "Chinstrap", "Gentoo")
    assert encoding.encode_targets(table).sum(axis=0).tolist() == [152, 68, 124]
    assert np.bincount(encoding.read_targets(table)).tolist() == [152, 68, 124]
    assert "Input 'body_mass_g': numbers from 2700 to 6300" in encoding.describe()
    assert encoding == round_trip_encoding(encoding) == pickle.loads(pickle.dumps(encoding))


def test_single_row_encoding_matches_batch_encoding(fit_table):
    frame = pd.read_csv(PENGUINS)
    for columns in (frame, frame.select_dtypes("number"), frame.select_dtypes("number").dropna()):
        encoding, inputs = fit_table(to_table(columns), "year"), columns.drop(columns="year")
        expected = encoding.encode_inputs(inputs)
        for index in range(6):
            row = inputs.iloc[index : index + 1]
            for batch in (row, row.iloc[:, ::-1], row.to_numpy(), row.to_numpy().tolist()):
                np.testing.assert_array_equal(
                    encoding.encode_inputs(batch), expected[index : index + 1]
                )


def test_large_table_encoding_matches_numpy_standardization(fit_table):
    rng = np.random.default_rng(0)
    x, color = rng.normal(5, 2, 300_000), rng.integers(3, size=300_000)
    table = to_table({"x": x, "color": pd.Categorical(color), "y": x})
    expected = np.column_stack([(x - x.mean()) / x.std(), np.eye(3)[color]])
    np.testing.assert_allclose(fit_table(table).encode_inputs(table), expected, atol=1e-6)


def test_changed_constant_column_logs_warning(fit_table, read_content, caplog):
    encoding = fit_table(build_csv([0.7] * 9))
    assert "Excluded 'x': constant" in encoding.describe()
    for rows in (
        read_content("x,z\n0.9,1\n"),
        np.array([[0.9, 1]]),
        pd.DataFrame({"x": [0.9], "z": [1]}),
    ):
        caplog.clear()
        assert np.isfinite(encoding.encode_inputs(rows)).all()
        assert "constant in training: 1 in 'x'" in caplog.text


@pytest.mark.parametrize("scaling", ["standard", "qnet"])
@pytest.mark.parametrize(
    "x", [INDICES * 1e-18, INDICES + 1.7e9, INDICES * 1e200, 2e5 + 1e5 * INDICES]
)
def test_scaling_is_invariant_to_offset_and_scale(x, scaling):
    options = ColumnOptions(input_scaling=scaling, target_scaling=scaling)
    unscaled, names = join_targets(INDICES[:, None], INDICES)
    table, _ = join_targets(x[:, None], x)
    expected = fit_encoding(unscaled, names, options).encode_inputs(unscaled)
    encoding = round_trip_encoding(fit_encoding(table, names, options))
    np.testing.assert_allclose(encoding.encode_inputs(table), expected, atol=1e-6)
    outputs = encoding.encode_targets(table, np.float64)
    np.testing.assert_allclose(outputs, expected, atol=1e-6)
    np.testing.assert_allclose(encoding.head.decode(outputs)[:, 0], x, atol=1e-12 * x.max())


def test_input_columns_are_matched_by_name(fit_table, read_content):
    encoding = fit_table("p,q_r,y\n1,10,0\n3,30,1\n")
    assert encoding.encode_inputs(read_content("Q R,note,p\n30,a,1\n", encoding)).tolist() == [
        [-1, 1]
    ]
    with pytest.raises(InputError, match=r"missing from .*: 'p'"):
        encoding.encode_inputs(read_content("q_r,note\n30,a\n", encoding))


def test_classes_are_invariant_to_row_order_and_case(fit_table, read_content):
    first, second = (
        fit_table("x,y\n1,pear\n2,apple\n3,pear\n4, Pear\n"),
        fit_table("x,y\n2,apple\n1,pear\n"),
    )
    assert round_trip_encoding(first).classes == second.classes == ("apple", "pear")
    assert first.read_targets(read_content("x,y\n1,PEAR\n1,apple\n1,fig\n")).tolist() == [1, 0, -1]
    assert first.encode_targets(read_content("x,y\n1,pear\n1,fig\n")).tolist() == [[0, 1], [0, 0]]


def test_unseen_category_is_encoded_as_training_mean(fit_table, read_content, caplog):
    encoding = fit_table("color,y\nred,1\nred,2\nred,3\nblue,4\n")
    samples = encoding.encode_inputs(read_content("color\nred\ngreen\n", encoding))
    assert samples.tolist() == [[0, 1], [0.25, 0.75]]
    assert "not seen in training in 1 row" in caplog.text


def test_missing_inputs_are_imputed_and_counted(fit_table, read_content, caplog):
    text = build_csv([1, "", "NA", "?", -200, 3])
    assert fit_table(text, missing=-200).encode_inputs(read_content(text))[:, 0].tolist() == [
        -1,
        0,
        0,
        0,
        0,
        1,
    ]
    assert "4 in 'x'" in caplog.text


def test_na_string_can_be_category_or_class(fit_table):
    text = build_csv(["NA", "EU"] * 5)
    assert fit_table(text, not_missing="NA").inputs[0].categories == ("EU", "NA")
    assert fit_table(text, "x").classes == ("EU", "NA")


@pytest.mark.parametrize("target", ["1", "cat"])
def test_rows_with_missing_target_are_dropped_and_counted(read_content, caplog, target):
    table = read_content(f"x,y\n1,{target}\n2,\n3,NA\n4,{target}\n")
    warnings = DataWarnings()
    assert np.flatnonzero(get_target_mask(table, ["y"], ColumnOptions(), warnings)).tolist() == [
        0,
        3,
    ]
    warnings.emit()
    assert "Dropped 2 rows with no value for 'y'; the first is line 3" in caplog.text


@pytest.mark.parametrize("cell", ["inf", '"12,5 kg"', "unknown"])
def test_invalid_cell_error_reports_column_and_line(fit_table, read_content, cell):
    text = build_csv([*range(500), cell])
    with pytest.raises(InputError, match=r"Column 'x' contains .* in line 502"):
        fit_table(text)
    with pytest.raises(InputError, match=r"Column 'x' contains .* in line 502"):
        fit_table(build_csv(range(500))).encode_inputs(read_content(text))


def test_vector_and_column_targets_give_equal_encodings():
    vector, matrix = (join_targets(INDICES[:, None], y) for y in (INDICES, INDICES[:, None]))
    assert fit_encoding(*vector) == fit_encoding(*matrix)


def test_transposed_row_error_reports_both_shapes():
    encoding = fit_encoding(*join_targets(np.eye(3), [1.0, 2.0, 3.0]))
    with pytest.raises(InputError, match=r"\(3, 1\).*\(3, 3\)"):
        encoding.encode_inputs(np.ones((3, 1)))


def test_outlier_input_logs_warning_and_stays_finite(fit_table, caplog):
    encoding = fit_table(build_csv([1, 3]))
    assert encoding.encode_inputs([[1000, 0], [1e300, 0]])[:, 0].tolist() == [998, np.float32(1e30)]
    assert "far outside the training range" in caplog.text


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("id", range(100, 160), "an id or row number"),
        ("x", [f"A{index}" for index in range(60)], "an id or free text"),
        ("x", [""] * 60, "empty"),
    ],
)
def test_id_and_empty_columns_are_excluded(fit_table, name, cells, reason):
    (unused,) = fit_table(build_csv(cells, name)).unused
    assert unused.name == name
    assert unused.reason.startswith(reason)


def test_rare_categories_share_one_feature(fit_table):
    column = fit_table(build_csv([f"k{index % 300}" for index in range(1500)])).inputs[0]
    assert (column.width, len(column.rare)) == (101, 200)


def test_category_count_above_limit_raises(fit_table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 5)
    with pytest.raises(InputError, match="limit is 5"):
        fit_table(build_csv(range(6)), categories="x")


@pytest.mark.parametrize(
    "date_format", ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", '"%B %d, %Y"']
)
def test_date_formats_encode_like_iso_8601(fit_table, read_content, date_format):
    days = pd.date_range("2022-01-05", periods=40, freq="23D")
    iso_text, text = build_csv(days.strftime("%Y-%m-%d")), build_csv(days.strftime(date_format))
    assert fit_table(iso_text).inputs[0].periods == (7, 365.2425)
    np.testing.assert_array_equal(
        fit_table(text).encode_inputs(read_content(text)),
        fit_table(iso_text).encode_inputs(read_content(iso_text)),
    )


def test_ambiguous_dates_require_date_order(fit_table, read_content):
    text = build_csv(["01/02/2024", "03/04/2024"])
    with pytest.raises(InputError, match="date_order="):
        fit_table(text)
    column = fit_table(read_content(text, date_order="month-first")).inputs[0]
    assert column.max - column.min == 62


def test_select_columns_resolves_names_numbers_and_ranges(read_content):
    table = read_content("a,b,c,2\n1,2,3,4\n")
    selectors = ["B", "column 2", 4, "columns 1-2,last", -2, "-4"]
    assert table.select_columns(selectors) == ["b", "2", "a", "c"]
    for selector, message in ((5, "numbered 1 to 4"), (-5, "numbered 1 to 4"), ("bb", "mean 'b'")):
        with pytest.raises(InputError, match=message):
            table.select_columns(selector)
    with pytest.raises(InputError, match="no header"):
        read_content("1,2\n3,4\n").select_columns("y")
