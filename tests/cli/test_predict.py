import datetime
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import bpgpu


def test_data_warnings_are_aggregated_across_chunks(cli, train, frame):
    train(frame)
    rows = pd.concat([frame] * 20, ignore_index=True)
    rows.loc[::10, "p"], rows.loc[::12, "colour"], rows.loc[1::20, "y"] = np.nan, "mauve", np.nan
    rows.to_csv("rows.csv", index=False)
    predicted = cli("predict model.npz rows.csv --memory 1K")
    assert len(predicted.to_frame()) == 2400
    assert predicted.err.count("Imputed") == predicted.err.count("Imputed 240 missing values") == 1
    assert "not seen in training in 200 rows" in predicted.err
    assert "Dropped 120 rows" in cli("evaluate model.npz rows.csv --memory 1K").err


def test_interval_columns_match_reported_coverage(cli, train, frame):
    train(frame)
    frame.to_csv("rows.csv", index=False)
    actual = cli("predict model.npz rows.csv --interval 0.9").to_frame()
    covered = frame.y.between(actual["y low"], actual["y high"]).mean()
    assert 0.7 < covered <= 1
    assert f"cover {covered:.1%}" in cli("evaluate model.npz rows.csv").out


def test_threshold_option_determines_predicted_class(cli, frame):
    frame.assign(y=np.where(frame.y > frame.y.median(), "up", "down")).to_csv("t.csv", index=False)
    assert "threshold is 0" in cli("train t.csv --target y -o f.npz --epochs 3 --threshold f1").out
    cli("train t.csv --target y -o m.npz --epochs 3 --threshold 0.2")
    actual = cli("predict m.npz t.csv --probabilities").to_frame()
    assert actual.y.eq("up").equals(actual["P(up)"] >= 0.2)


SPECIAL_STRINGS = ["=1+1", "{=A1}", "#N/A", "007", "<r>x</r>", "a\x01b", "_x0041_", "http://a.b"]


@pytest.mark.parametrize("name", ["out.XLSX", "out.parquet"])
def test_excel_and_parquet_output_match_csv_and_preserve_text(name, cli, train, frame):
    train(frame)
    rows = frame.assign(**{"=note": SPECIAL_STRINGS * 15, "id": 2**60 + frame.index})
    rows.astype({"=note": "category"}).to_parquet("rows.parquet")
    command = "predict model.npz rows.parquet --carry =note,id --memory 1K"
    cli(f"{command} -o {name}")
    if name == "out.XLSX":
        assert {cell.data_type for cell in openpyxl.load_workbook(name).active["A"]} == {"s"}
        actual = pd.read_excel(name, engine="calamine", dtype=object, keep_default_na=False)
    else:
        actual = pd.read_parquet(name)
    assert actual["=note"].tolist() == SPECIAL_STRINGS * 15
    assert list(map(int, actual.id)) == rows.id.tolist()
    assert actual.y.tolist() == pytest.approx(cli(command).to_frame().y.tolist(), rel=1e-12)


def test_exceeding_excel_limits_fails_and_preserves_existing_file(cli, train, frame):
    train(frame)
    Path("out.xlsx").write_text("old")
    frame.loc[np.zeros(2**20, int)].to_parquet("long.parquet", index=False)
    assert "1,048,576 rows" in cli("predict model.npz long.parquet -o out.xlsx", status=1).err
    frame[:2].assign(note=["a", "b" * 40_000]).to_csv("rows.csv", index=False)
    assert "too long" in cli("predict model.npz rows.csv --carry note -o out.xlsx", status=1).err
    assert Path("out.xlsx").read_text() == "old"


def test_carry_preserves_decimals_exactly(cli, train, frame):
    train(frame)
    ids = [Decimal("12345678901234567890"), Decimal("12345678901234567891"), None, Decimal(7)]
    parts = [Decimal("0.1234567890123456789"), Decimal("1.5"), None, None]
    frame[:4].assign(id=ids, part=parts).to_parquet("rows.parquet")
    command = "predict model.npz rows.parquet --carry id,part --memory 1K"
    lines = cli(command).out.splitlines()[1:]
    assert [line.split(",")[0] for line in lines] == [str(value or "") for value in ids]
    cli(f"{command} -o out.parquet")
    actual = pd.read_parquet("out.parquet")
    assert actual.id.dropna().tolist() == [*filter(None, ids)]
    assert actual.part.dropna().tolist() == parts[:2]
    cli(f"{command} -o out.xlsx")
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [cell.value for cell in sheet["A"][1:]] == [str(ids[0]), str(ids[1]), None, 7]
    assert [cell.value for cell in sheet["B"][1:]] == [str(parts[0]), 1.5, None, None]


@pytest.mark.parametrize(("name", "method"), [("a.xlsx", "to_excel"), ("a.csv", "to_csv")])
def test_carry_writes_empty_cell_as_missing_value(name, method, cli, train, frame):
    train(frame)
    getattr(frame[:3].assign(id=["007", None, "x"]), method)(name, index=False)
    cli(f"predict model.npz {name} --carry id -o out.parquet")
    assert pd.read_parquet("out.parquet").id.fillna("null").tolist() == ["007", "null", "x"]


ARROW_COLUMNS = {
    "int32": pa.array([1, None], pa.int32()),
    "uint64": pa.array([2**64 - 1, None], pa.uint64()),
    "float32": pa.array([0.5, None], pa.float32()),
    "bool": pa.array([True, None]),
    "date": pa.array([datetime.date(2020, 1, 2), None]),
    "time": pa.array([datetime.time(1, 2), None]),
    "zoned": pa.array([0, None], pa.timestamp("ms", "UTC")),
    "duration": pa.array([datetime.timedelta(1), None]),
    "binary": pa.array([b"a\xff", None]),
    "dictionary": pa.array(["=a", None]).dictionary_encode(),
    "list": pa.array([list(range(2000)), None]),
    "struct": pa.array([{"a": "é"}, None]),
}


@pytest.mark.parametrize("write_table", [pq.write_table, pyarrow.feather.write_feather])
def test_carry_preserves_arrow_types_and_values(write_table, cli, train, frame):
    train(frame)
    write_table(pa.table(frame[:2].to_dict("list") | ARROW_COLUMNS), "rows")
    command = f"predict model.npz rows --carry {','.join(ARROW_COLUMNS)}"
    cli(f"{command} -o out.parquet")
    assert pq.read_table("out.parquet").drop_columns("y").equals(pa.table(ARROW_COLUMNS))
    assert len(pd.read_parquet("out.parquet")) == 2

    cells = cli(command).to_frame(dtype=str).drop(columns="y")
    assert cells.iloc[1].isna().all()
    assert cells.iloc[0].tolist() == [
        *("1", str(2**64 - 1), "0.5", "True", "2020-01-02", "01:02:00"),
        *("1970-01-01 00:00:00+00:00", "1 day, 0:00:00", "a\\xff", "'=a"),
        *(json.dumps(list(range(2000))), '{"a": "é"}'),
    ]
    cli(f"{command} -o out.xlsx")
    row = [cell.value for cell in openpyxl.load_workbook("out.xlsx").active[2]]
    assert row[:5] == [1, str(2**64 - 1), 0.5, True, datetime.datetime(2020, 1, 2)]
    assert row[-3:-1] == cells.iloc[0].tolist()[-2:]


def test_predict_does_not_require_unused_date_column(cli, train, frame):
    dated = frame.assign(day=pd.date_range("2024-01-01", periods=len(frame), freq="min"))
    assert re.search(r"with no .*gain.*: elapsed time in 'day'", train(dated).out)
    frame.to_csv("rows.csv", index=False)
    assert cli("predict model.npz rows.csv").out == cli("predict model.npz table.csv").out


def test_predict_requires_only_connected_columns(frame, small_config):
    model = bpgpu.fit(frame, "y", **small_config)
    network = model.networks[0].copy()
    network.masks[0][:, model.encoding.inputs[2].slice] = False
    model = model.with_networks([network])
    np.testing.assert_array_equal(model.predict(frame[["p", "q"]]), model.predict(frame))
    with pytest.raises(bpgpu.InputError, match=r"missing from .*: 'q'\."):
        model.predict(frame[["p"]])
