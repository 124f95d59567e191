"""Row counters, identifiers and currencies, and the warning for each excluded column."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.data.encoding import fit_encoding
from bpgpu.data.options import ColumnOptions

ROW_COUNT = 600
SETTINGS = {"hidden": [], "members": 1, "epochs": 1, "threads": 1}
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["x", "y"])
INDICES = np.arange(ROW_COUNT)


def get_input_names(frame, **options):
    encoding = fit_encoding(frame, ["y"], ColumnOptions(**options))
    return [column.name for column in encoding.inputs]


@pytest.mark.parametrize(
    "values", [INDICES, INDICES + 1.0, rng.permutation(800)[:ROW_COUNT], INDICES.astype(str)]
)
def test_row_counter_is_excluded_unless_selected(values):
    frame = TABLE.assign(Trial=values)
    assert get_input_names(frame) == ["x"]
    assert get_input_names(frame, inputs=["x", "Trial"]) == ["x", "Trial"]
    assert get_input_names(frame.drop(columns="x")) == ["Trial"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a", INDICES + 1400),
        ("a", INDICES * 2),
        ("a", INDICES / 2),
        ("a", INDICES % 300),
        ("a", rng.integers(ROW_COUNT, size=ROW_COUNT)),
        ("index", rng.integers(500, size=ROW_COUNT)),
        ("day", INDICES),
    ],
)
def test_non_counter_column_is_kept(name, values):
    assert get_input_names(TABLE.assign(**{name: values})) == ["x", name]


def test_consecutive_integer_input_warns(caplog):
    bpgpu.fit(TABLE.assign(ticket=INDICES + 5001, year=INDICES + 1400), "y", **SETTINGS)
    assert "The input 'ticket' holds consecutive integers" in caplog.text


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(
    ("template", "category_count"), [("u{}@example.org", 40), ("Person {}", 200)]
)
def test_identifiers_are_stored_only_on_request(tmp_path, caplog, template, category_count, dtype):
    frame = TABLE.assign(
        owner=pd.Series(map(template.format, INDICES % category_count), dtype=dtype)
    )
    model = bpgpu.fit(frame, "y", **SETTINGS)
    bpgpu.export_c(model, tmp_path / "model.c")
    assert template.format(7) not in (tmp_path / "model.c").read_text() + repr(model.encoding)
    assert "Excluded 'owner'" in caplog.text
    assert get_input_names(frame, categories=["owner"]) == ["x", "owner"]


def test_estimator_warns_about_every_excluded_column(caplog):
    unused = {f"c{index}": 1 for index in range(12)} | {"blank": np.nan, "Run": INDICES}
    bpgpu.Regressor(**SETTINGS).fit(TABLE[["x"]].assign(**unused), TABLE.y)
    assert all(f"'{name}'" in caplog.text for name in unused)


def test_dropped_column_has_no_warning(caplog):
    bpgpu.fit(TABLE.assign(Run=INDICES), "y", drop="Run", **SETTINGS)
    assert "'Run'" not in caplog.text


@pytest.mark.parametrize(
    "template", ["EUR {}", "{} EUR", "CHF{}", "R$ {}", "{}\u00a0kr.", "US${}", "DKK\u00a0{}"]
)
def test_currency_column_is_numeric(template):
    frame = TABLE[:3].assign(price=[template.format(text) for text in ("-7.25", "1,234.50", "0.5")])
    column = fit_encoding(frame, ["y"]).inputs[1]
    assert (column.min, column.max) == (-7.25, 1234.5)


def test_product_code_is_categorical():
    frame = TABLE.assign(part=[f"ABC {index % 9}" for index in INDICES])
    assert fit_encoding(frame, ["y"]).inputs[1].kind == "category"
