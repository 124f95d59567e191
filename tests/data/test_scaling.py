"""Robust scaling of inputs with outliers, and detection of missing-value sentinels in targets."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.data.encoding import fit_encoding
from bpgpu.data.moments import Histogram
from bpgpu.data.options import ColumnOptions
from bpgpu.errors import InputError
from bpgpu.model.encoding_serialization import deserialize_encoding, serialize_encoding

rng = np.random.default_rng(0)
A, B, Z = rng.uniform(0, 40, 1500), rng.uniform(-3, 3, 1500), rng.normal(size=1500)
NOISE, UNIFORM = rng.normal(size=1500), rng.random(1500)
SPARSE = A * (rng.random(1500) < 0.2)
DATES = np.datetime64("2024-01-01") + A.astype(int)
SINGLE_ROW = np.arange(1500) == 7
CASES = {  # name: (target signal, input column, outlier value, outlier row mask)
    "-999": (A, A, -999, UNIFORM < 0.05),
    "999999": (A, A, 999_999, UNIFORM < 0.05),
    "one cell": (A, A, 999_999, SINGLE_ROW),
    "20% of rows": (A, A, 999_999, UNIFORM < 0.2),
    "both tails": (A, A, np.where(Z > 0, 9.97e36, -999), UNIFORM < 0.1),
    "scattered": (A, A, 500 + 100 * np.roll(A, 1), UNIFORM < 0.1),
    "mostly zero": (SPARSE, SPARSE, 999_999, UNIFORM < 0.05),
    "tiny": (A, A * 1e-18, 1, UNIFORM < 0.05),
    "offset": (A, A + 1.7e9, 0, UNIFORM < 0.05),
    "exp": (12 * Z, np.exp(4 * Z), 0, UNIFORM < 0),
    "sinh": (12 * Z, np.sinh(4 * Z), 0, UNIFORM < 0),
    "dates": (A, DATES, np.datetime64("9999-12-31"), UNIFORM < 0.05),
}


def fit_column_encoding(a, y=NOISE, **options):
    return fit_encoding(pd.DataFrame({"a": a, "y": y}), ["y"], ColumnOptions(**options))


@pytest.mark.parametrize("case", CASES)
def test_outliers_do_not_degrade_inlier_accuracy(case):
    signal, column, outlier, rows = CASES[case]
    frame = pd.DataFrame({"a": np.where(rows, outlier, column), "b": B})
    frame["y"] = signal + 5 * np.sin(2 * B) + NOISE
    model = bpgpu.fit(frame[:1000], "y", seed=0, threads=1, members=2)
    inliers = frame[1000:][~rows[1000:]]
    error = np.mean((model.predict(inliers) - inliers.y) ** 2)
    assert 1 - error / inliers.y.var() > 0.95


@pytest.mark.parametrize(
    "column",
    [A, Z, np.exp(Z), SPARSE, A + 365 * Z.round(), SINGLE_ROW * 5000, A.round(-1), A + 1.7e9],
)
def test_column_without_outliers_uses_standard_scaling(column):
    assert fit_column_encoding(column) == fit_column_encoding(column, input_scaling="standard")


def test_only_outlier_tail_is_compressed_and_inliers_set_fill_value(caplog):
    encoding = fit_column_encoding(np.where(UNIFORM < 0.005, 999_999, A))
    assert deserialize_encoding(serialize_encoding(encoding)) == encoding
    assert encoding.inputs[0].fill_value == pytest.approx(20, abs=1.5)
    values = np.array([-1e4, 0, 40, 55, 5000])
    derivatives = np.diff(encoding.encode_inputs(values[:, None], np.float64)[:, 0]) / np.diff(
        values
    )
    assert derivatives[:3] == pytest.approx(derivatives[0])
    assert 0 < derivatives[3] < derivatives[0] / 10
    assert "2 values far outside" in caplog.text


@pytest.mark.parametrize("fraction", [0.02, 0.09, 0.3])
@pytest.mark.parametrize("outlier", [870, -640, 870 + A])
def test_frequent_distant_values_are_not_compressed(outlier, fraction):
    column = np.where(fraction > UNIFORM, outlier, A)
    assert fit_column_encoding(column) == fit_column_encoding(column, input_scaling="standard")


def test_rare_outlier_beyond_distant_cluster_is_compressed_and_logged(caplog):
    column = np.where(SINGLE_ROW, 1e7, np.where(UNIFORM < 0.09, 870, A))
    encoding = fit_column_encoding(column)
    encoding.encode_inputs(column[:, None])
    assert encoding.inputs[0].inlier_range == (column.min(), 870)
    assert encoding.inputs[0].tails.above > 870
    assert "1 value far outside" in caplog.text


@pytest.mark.parametrize("outlier", [870, 999_999])
def test_frequent_distant_value_is_in_range_and_in_response_curve(caplog, outlier):
    frame = pd.DataFrame({"a": np.where(UNIFORM < 0.09, outlier, A), "y": NOISE})
    model = bpgpu.fit(frame, "y", hidden=[], members=1, epochs=1, seed=0, threads=1)
    values = bpgpu.analyse(model, frame).curves(["a"])["a"].values
    assert values[-1] == pytest.approx(outlier, 1e-4)
    assert (values < 40).sum() >= 2
    assert "far outside" not in caplog.text


def test_tail_compression_matches_between_small_and_large_batches():
    frame = pd.DataFrame({"a": np.exp(4 * Z)})
    encoding = fit_column_encoding(frame.a)
    for batch in frame[:5], frame[:5].to_numpy():
        assert (encoding.encode_inputs(batch) == encoding.encode_inputs(frame)[:5]).all()


@pytest.mark.parametrize("rows", [SINGLE_ROW, UNIFORM < 0.05])
def test_outlier_date_adds_no_period(rows):
    assert fit_column_encoding(np.where(rows, np.datetime64("9999-12-31"), DATES)).inputs[
        0
    ].periods == (7,)


@pytest.mark.parametrize("values", [Z, np.sort(np.exp(4 * Z)), -SPARSE, A + 1.7e9, Z * 1e307])
@pytest.mark.parametrize("chunk_count", [2, 7, 300])
def test_histogram_is_independent_of_chunking(values, chunk_count):
    merged = reduce(
        Histogram.merge, map(Histogram.from_values, np.array_split(values, chunk_count))
    )
    np.testing.assert_equal(vars(merged), vars(Histogram.from_values(values)))


@pytest.mark.parametrize(
    ("values", "code"), [(A, -200), (A * A, -200), (Z, -999), (A, 9999), (A // 8, 99), (Z, -99.9)]
)
def test_target_sentinel_raises_unless_declared(fit_table, values, code):
    y = np.where(UNIFORM < 0.05, code, values)
    with pytest.raises(InputError, match=f" missing='{code}' .* not_missing='{code}'"):
        fit_column_encoding(B, y.astype(np.float32))
    text = pd.DataFrame({"a": B, "y": y}).to_csv(index=False)
    for option, is_kept in ("not_missing", True), ("missing", False):
        target = fit_table(text, **{option: code}).targets[0]
        assert (code in (target.min, target.max)) == is_kept


@pytest.mark.parametrize(
    "y",
    [
        (A + 500) * (UNIFORM < 0.8),
        (A * 30).clip(0, 999),
        np.sign(Z),
        A // 4 - 1,
        (Z * 80).clip(-100),
    ],
)
def test_valid_point_mass_in_target_is_kept(y):
    assert fit_column_encoding(B, y).targets[0].min == y.min()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("code", [-999, -999.25, 9.96921e36, -3.4028235e38, -1e30, 1e20])
def test_sentinel_in_two_rows_raises_with_usable_suggestion(fit_table, code, dtype):
    y = np.append(A[2:], [code, code]).astype(dtype)
    text = pd.DataFrame({"a": B, "y": y.astype(float)}).to_csv(index=False)
    with pytest.raises(InputError, match="in 2 rows") as error:
        fit_table(text)
    suggested_code = str(error.value).split("not_missing=")[-1].rstrip(".").strip("'")
    for option, is_kept in ("not_missing", True), ("missing", False):
        target = fit_table(text, **{option: suggested_code}).targets[0]
        assert (float(y[-1]) in (target.min, target.max)) == is_kept


@pytest.mark.parametrize("outlier", [[-999], [1e30], [5234.5] * 2, [2.5e30] * 3, [99, 99]])
def test_non_sentinel_target_outlier_is_kept(outlier):
    y = np.append(Z[len(outlier) :] * 10, outlier)
    assert fit_column_encoding(B, y).targets[0].max == y.max()
