"""Run the ONNX and C exports, and compare their outputs with `predict`."""

import ctypes
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import onnx
import pandas as pd
import pytest

import bpgpu
from bpgpu.model.member_spec import MemberSpec, PiecewiseLinearEncoding
from bpgpu.network.activations import ACTIVATIONS
from tests.emulator import require_tool

COMPILE_COMMAND = [
    "cc",
    "-std=c99",
    "-O1",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-pedantic",
    "-shared",
    "-fPIC",
]
SPECIAL_NAMES = [
    "<b>",
    "$x$",
    "=1+1",
    "*/",
    'a"b\\',
    "温度é",
    "??/",
    "$name",
    "predictions",
    "Add_3",
]
SMALL_CONFIG = {"hidden": [7, 5], "epochs": 30, "members": 3, "seed": 0, "rule": "rprop"}
SEARCH_CONFIG = {"effort": "normal", "epochs": 8, "seed": 0}


def compile_c(*arguments):
    require_tool(shutil.which("cc"), "a C compiler")
    subprocess.run([*COMPILE_COMMAND, *arguments, "-lm"], check=True)


def open_onnx(path):
    require_tool(find_spec("onnxruntime"), "ONNX Runtime")
    import onnxruntime

    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def to_raw_values(frame, column):
    """Return the values of `column` in `frame`, in the input format of an exported model."""
    values = frame[column.name]
    if column.kind == "category":
        return np.array(["" if pd.isna(value) else str(value) for value in values], object)
    if column.kind == "date":
        values = (values - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)
    return values.to_numpy(float)


class OnnxRunner:
    def __init__(self, model, directory):
        self.model, self.path = model, directory / "model.onnx"
        bpgpu.export_onnx(model, self.path)
        onnx.checker.check_model(self.path, full_check=True)
        self.session = open_onnx(self.path)

    def __call__(self, frame):
        """Return the predicted values or probabilities, and the class labels or None."""
        pairs = zip(self.session.get_inputs(), self.model.encoding.inputs, strict=True)
        first, *rest = self.session.run(
            None, {a.name: to_raw_values(frame, b)[:, None] for a, b in pairs}
        )
        return (rest[0], first) if rest else (first, None)


class CRunner:
    def __init__(self, model, directory):
        self.model, self.path = model, directory / "model.c"
        bpgpu.export_c(model, self.path)
        compile_c(self.path, "-o", directory / "model.so")
        self.library = ctypes.CDLL(directory / "model.so")

    def predict_row(self, numbers, labels):
        outputs = (ctypes.c_double * self.model.encoding.output_count)()
        result = self.library.model_predict(
            (ctypes.c_double * len(numbers))(*numbers),
            (ctypes.c_char_p * len(labels))(
                *(None if value is None else value.encode() for value in labels)
            ),
            outputs,
        )
        return list(outputs), result

    def __call__(self, frame):
        numbers, labels = (
            [
                to_raw_values(frame, c)
                for c in self.model.encoding.inputs
                if (c.kind == "category") == is_category
            ]
            for is_category in (False, True)
        )
        rows = [
            self.predict_row(
                [value[index] for value in numbers], [value[index] for value in labels]
            )
            for index in range(len(frame))
        ]
        outputs, class_indices = map(np.array, zip(*rows, strict=True))
        return outputs, self.model.classes[class_indices] if self.model.encoding.classes else None

    def read_names(self, kind, count):
        *names, end = (ctypes.c_char_p * (count + 1)).in_dll(self.library, f"model_{kind}_names")
        assert end is None
        return [name.decode() for name in names]


@pytest.fixture(params=[OnnxRunner, CRunner])
def parity_check(request, tmp_path):
    """A function that asserts that an exported model matches `predict`, for each format."""

    def assert_parity(model, frame):
        outputs, labels = request.param(model, tmp_path)(frame)
        if model.encoding.classes:
            np.testing.assert_allclose(outputs, model.predict_proba(frame), rtol=0, atol=1e-5)
            assert labels.tolist() == model.predict(frame).tolist()
            return
        expected = model.predict(frame).reshape(len(frame), -1)
        spread = frame[list(model.encoding.target_names)].std().to_numpy()
        assert outputs.shape == expected.shape
        assert (expected.std(axis=0) > 0.01 * spread).all()
        assert (np.abs(outputs - expected) <= 1e-5 * spread).all()

    return assert_parity


@pytest.fixture
def table():
    """Each column type, with missing values, a sentinel code, and values that need float64."""
    rng, rows = np.random.default_rng(0), 400
    a, b, days = rng.uniform(-1, 1, rows), rng.uniform(-1, 1, rows), rng.random(rows) * 900
    kind = rng.choice(["red", "Green", "blue", None], rows)
    table = pd.DataFrame(
        {
            "tiny": a * 1e-18,
            "kind": kind,
            "when": (pd.Timestamp("2021-01-01") + pd.to_timedelta(days, "D")).round("s"),
            "constant": 0.7,
            "huge": 1.7e9 + 25 * b,
            "coded": np.where(rng.random(rows) < 0.1, -200, rng.normal(size=rows)),
            "shop": [f"s{index % 100 if index > 20 else 100 + index}" for index in range(rows)],
            "y": 2e5 + 1e3 * (a + b * b + (kind == "red") + np.sin(days / 58)),
        }
    )
    table.loc[::50, ["tiny", "when"]] = None
    return table


@pytest.fixture
def test_table(table):
    """Rows with new missing values, unseen categories, and case variants of known categories."""
    test_table = table[:120].copy()
    test_table.loc[3:5, "huge"] = np.nan
    test_table.loc[6:11, "kind"] = ["mauve", "RED", "green", "NA", "-200", "?"]
    test_table.loc[12:13, "shop"] = [None, "new"]
    return test_table


def fit_model(table, target="y", **settings):
    return bpgpu.fit(table, target, **SMALL_CONFIG | {"missing": [-200]} | settings)


@pytest.mark.parametrize("activation", sorted(ACTIVATIONS.keys() - {"softmax"}))
def test_export_matches_model_for_each_activation_and_column_type(
    parity_check, table, test_table, activation
):
    output = "linear" if activation == "relu" else activation
    model = fit_model(table, transfer=[activation, activation, output], categories=["shop"])
    columns = {column.name: column for column in model.encoding.inputs}
    assert columns["shop"].rare
    assert len(columns["when"].periods) == 3
    assert columns["coded"].has_missing_flag
    parity_check(model, test_table)


@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (["pear", "apple", "fig"], {}),
        ([3, 10, 7], {"classic": True, "task": "classification"}),
        ([True, False, False], {"members": 1}),
    ],
)
def test_export_matches_classifier(parity_check, table, test_table, labels, settings):
    table["y"] = np.array(labels)[pd.qcut(table.y, 3, labels=False)]
    model = fit_model(table, **settings)
    assert model.networks[0].layout.has_softmax != ("classic" in settings)
    parity_check(model, test_table)


def test_export_matches_pruned_multi_target_float64_model(parity_check, frame):
    frame["z"] = 1e-6 * frame.p * frame.q
    model = fit_model(frame, ["y", "z"], precision="float64")
    parity_check(bpgpu.remove_connections(model, [(1, "colour", 2), (2, 3, "*")]), frame)


@pytest.mark.parametrize("columns", [["p"], ["colour"]])
def test_export_matches_single_column_linear_model(parity_check, frame, columns):
    parity_check(
        fit_model(frame, inputs=columns, hidden=[], members=1, input_scaling="none"), frame
    )


def test_export_matches_model_with_numeric_categories(parity_check, frame):
    frame["zone"], frame["flag"] = (frame.p * 2 + 2).round() - 2, frame.q > 0
    parity_check(fit_model(frame, categories=["zone", "flag"], drop=["p", "q"]), frame)


def test_export_matches_model_with_target_encoding(parity_check):
    labels = [*(f"z{value}" for value in range(300)), *["common"] * 20, None] * 4
    frame = pd.DataFrame({"zip": labels, "y": np.sin(np.arange(len(labels)) % 321.0)})
    model = bpgpu.fit(frame, "y", categories=["zip"], **SMALL_CONFIG)
    assert model.encoding.input_count == 5
    parity_check(model, pd.DataFrame({"zip": ["z7", "Z299", "common", "new", None], "y": range(5)}))


def test_export_escapes_column_and_class_names(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(80, len(SPECIAL_NAMES))), columns=SPECIAL_NAMES)
    frame["/* '\n#error"], frame["class"] = rng.choice(SPECIAL_NAMES, (2, 80))
    model = fit_model(frame, "class")
    c_runner, onnx_runner = CRunner(model, tmp_path), OnnxRunner(model, tmp_path)
    assert c_runner.read_names("number", len(SPECIAL_NAMES)) == SPECIAL_NAMES
    assert c_runner.read_names("label", 1) == ["/* '\n#error"]
    assert c_runner.read_names("output", len(SPECIAL_NAMES)) == sorted(SPECIAL_NAMES)
    assert [info.name for info in onnx_runner.session.get_inputs()][:-1] == SPECIAL_NAMES
    assert json.loads(onnx_runner.session.get_modelmeta().custom_metadata_map["outputs"]) == sorted(
        SPECIAL_NAMES
    )
    for exported in (c_runner, onnx_runner):
        np.testing.assert_allclose(exported(frame)[0], model.predict_proba(frame), atol=1e-5)


def test_c_export_handles_null_and_infinity_and_includes_only_math(frame, tmp_path):
    model = fit_model(frame)
    exported = CRunner(model, tmp_path)
    assert exported.predict_row([0.1, 0.2], [None]) == exported.predict_row([0.1, 0.2], [""])
    outputs, result = exported.predict_row([np.inf, 0.2], ["red"])
    assert (result, np.isnan(outputs).all()) == (-1, True)
    lines = exported.path.read_text("utf-8").splitlines()
    assert [line for line in lines if line.startswith("#include")] == ["#include <math.h>"]


def test_export_command_writes_files_and_rejects_invalid_options(
    cli, train, frame, tmp_path, monkeypatch
):
    train(frame)
    cli("export model.npz -o 2nd-try.c")
    cli("export model.npz -o other.c --name price")
    cli("export model.npz -o model.onnx")
    compile_c("2nd-try.c", "other.c", "-o", "both.so")
    assert "int price_predict(" in (tmp_path / "other.c").read_text("utf-8")
    inputs = open_onnx("model.onnx").get_inputs()
    assert [(info.name, info.type, info.shape) for info in inputs] == [
        ("p", "tensor(double)", ["n", 1]),
        ("q", "tensor(double)", ["n", 1]),
        ("colour", "tensor(string)", ["n", 1]),
    ]
    assert ".onnx or .c" in cli("export model.npz -o model.txt", status=1).err
    assert "Cannot write" in cli("export model.npz -o nowhere/model.c", status=1).err
    assert "--name must be a letter" in cli("export model.npz -o model.c --name a-b", status=1).err
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert 'pip install ".[onnx]"' in cli("export model.npz -o new.onnx", status=1).err
    assert not (tmp_path / "new.onnx").exists()
    cli("export model.npz -o model.c")


@pytest.mark.parametrize("unit", [1, 1e-300])
@pytest.mark.parametrize("columns", [["a"], ["coded"], ["a", "coded", "wide"]])
def test_export_matches_model_with_outliers_and_tiny_values(parity_check, columns, unit):
    a, z = np.random.default_rng(0).uniform(-2, 4, (2, 200))
    coded = np.r_[-999, 1e8, np.nan, a[3:]]
    frame = (pd.DataFrame({"a": a, "coded": coded, "wide": np.exp(4 * z)}) * unit).assign(y=a + z)
    parity_check(bpgpu.fit(frame, "y", inputs=columns, **SMALL_CONFIG), frame)


def test_export_applies_decision_threshold(parity_check, table, test_table):
    base_model = fit_model(table.assign(y=np.where(table.y > table.y.median(), "up", "down")))
    model = base_model.with_threshold(
        np.quantile(base_model.predict_proba(test_table)[:, 1], 0.8) * 0.999
    )
    assert (model.predict(test_table) != base_model.predict(test_table)).any()
    parity_check(model, test_table)


def fit_weighted_ensemble(table, target="y", **settings):
    """Run a portfolio search, and add a member without derived features to its ensemble."""
    model = bpgpu.fit(table, target, missing=[-200], **SEARCH_CONFIG | settings)
    base_model = bpgpu.fit(table, target, missing=[-200], **SMALL_CONFIG | settings).networks[0]
    model = replace(
        model, networks=[*model.networks, base_model], roles=[*model.roles, MemberSpec(None, 0.03)]
    )
    assert len({group.architecture for group in model.ensemble.groups}) > 1
    return model


def test_export_matches_weighted_ensemble_with_step_features(parity_check, table, test_table):
    table["y"] += 2e3 * (table.coded > 0.3)
    model = fit_weighted_ensemble(table)
    assert np.ptp(model.ensemble.weights) > 0
    parity_check(model, test_table)


def test_export_matches_weighted_classifier_ensemble_with_threshold(
    parity_check, table, test_table
):
    parity_check(
        fit_weighted_ensemble(table.assign(y=table.y > table.y.median()), threshold=0.7), test_table
    )


def test_export_matches_ensemble_of_different_architectures(parity_check, frame):
    model = fit_model(frame, "colour", classic=True, members=1)
    parameters = np.array([[0.1, -9], [0.6, 9], [0.3, 0.1], [5, 2]])
    features = PiecewiseLinearEncoding(np.array([1, 0]), *parameters)
    others = [bpgpu.Network([2, 3], ["softmax"], seed=1), bpgpu.Network([2, 9, 3], "sech", seed=2)]
    roles = [MemberSpec(None, 1), MemberSpec(features, 3), MemberSpec(features, 2)]
    parity_check(replace(model, networks=[*model.networks, *others], roles=roles), frame)


@pytest.mark.parametrize("fit_function", [fit_model, fit_weighted_ensemble])
def test_exported_intervals_match_model(table, test_table, tmp_path, fit_function):
    noise = np.random.default_rng(1).normal(size=(2, len(table))) * [table.kind == "blue"]
    table = table.assign(y=table.y + 2e3 * noise[0], z=table.y.rank() ** 2 + 1e5 * noise[1])
    model = fit_function(table, ["y", "z"], split="random")
    assert_intervals_match(model, test_table, tmp_path)


@pytest.mark.parametrize(
    "settings", [{}, {"target_scaling": "log"}, {"loss": "poisson"}, {"loss": "bce"}]
)
def test_export_applies_output_bounds_and_log_scaling(table, test_table, tmp_path, settings):
    frame = table.assign(y=(table.y > table.y.median()) * 1)
    model = bpgpu.fit(frame, "y", split="random", **SMALL_CONFIG, **settings)
    assert np.min(model.predict_interval(test_table, 0.8)) == 0
    for export in OnnxRunner, CRunner:
        actual = export(model, tmp_path)(test_table)[0]
        assert np.ravel(actual) == pytest.approx(model.predict(test_table), abs=1e-5)
    (tmp_path / "intervals").mkdir()
    assert_intervals_match(model, test_table, tmp_path / "intervals")


def test_exported_intervals_widen_after_training_period(tmp_path):
    day = np.arange(900)
    y = day / 30 + (day / 200) ** 2 + 0.1 * np.random.default_rng(0).normal(size=900)
    frame = pd.DataFrame({"day": day, "y": y})
    # A linear model always diverges from the curve. An MLP's divergence depends on rounding.
    model = bpgpu.fit(frame[:600], "y", time="day", hidden=[], members=2, seed=0)
    low, high = model.predict_interval(frame, 0.8)
    assert (high - low)[-1] > 2 * (high - low)[600]
    assert_intervals_match(model, frame, tmp_path)


def assert_intervals_match(model, test_table, tmp_path):
    expected = np.array(model.predict_interval(test_table, 0.8)).reshape(2, len(test_table), -1)
    widths = np.ptp(expected, axis=0)
    assert (widths.std(axis=0) > 0.01 * widths.mean(axis=0)).all()
    columns = {column: to_raw_values(test_table, column) for column in model.encoding.inputs}

    bpgpu.export_onnx(model, tmp_path / "model.onnx", interval=0.8)
    session = open_onnx(tmp_path / "model.onnx")
    actual = session.run(["low", "high"], {c.name: v[:, None] for c, v in columns.items()})
    assert (np.abs(actual - expected) < 1e-4 * widths).all()

    bpgpu.export_c(model, tmp_path / "model.c", interval=0.8)
    compile_c(tmp_path / "model.c", "-o", tmp_path / "model.so")
    interval, actual = ctypes.CDLL(tmp_path / "model.so").model_interval, np.zeros_like(expected)
    for index in range(len(test_table)):
        numbers = np.array([v[index] for c, v in columns.items() if c.kind != "category"])
        labels = [v[index].encode() for c, v in columns.items() if c.kind == "category"]
        texts = (ctypes.c_char_p * len(labels))(*labels)
        assert (
            interval(numbers.ctypes, texts, actual[0, index].ctypes, actual[1, index].ctypes) == 0
        )
    assert (np.abs(actual - expected) < 1e-4 * widths).all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_network_export_matches_reference_backend(tmp_path, activation):
    network = bpgpu.Network([3, 4, 2], [activation.replace("softmax", "relu"), activation], seed=0)
    network.masks[0][1, 2] = False
    inputs = np.random.default_rng(0).normal(size=(9, 3)) * 3
    expected = bpgpu.recall(network, inputs, precision="float64", backend="reference")
    (outputs,) = OnnxRunner(network, tmp_path).session.run(["outputs"], {"inputs": inputs})
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-6)
    predict, outputs = CRunner(network, tmp_path).library.model_predict, np.zeros((9, 2))
    results = [predict(x.ctypes, None, y.ctypes) for x, y in zip(inputs, outputs, strict=True)]
    np.testing.assert_allclose(outputs, expected, rtol=0, atol=1e-12)
    assert results == (expected.argmax(axis=1) * (activation == "softmax")).tolist()
    assert predict(np.array([0, np.nan, 0]).ctypes, None, outputs.ctypes) == -1
    with pytest.raises(bpgpu.InputError, match=r"interval=0\.9 requires a Model"):
        bpgpu.export_onnx(network, tmp_path / "other.onnx", interval=0.9)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_export_normalizes_category_whitespace(parity_check, dtype):
    labels = ["iPhone ", "  New York   ", "São  Paulo\t", "à la\u00a0carte", "West\u00a0", "New"]
    indices = np.arange(120) % len(labels)
    rows = pd.DataFrame({"label": pd.Series(np.array(labels)[indices], dtype=dtype)})
    model = fit_model(rows.assign(y=indices**2.0))
    variants = [
        "iPhone",
        " NEW   YORK",
        "West" + " " * 40,
        "New\r\n",
        "New York City",
        "  ",
        " NA ",
    ]
    parity_check(model, pd.DataFrame({"label": labels + variants, "y": np.arange(13.0)}))


def test_onnx_export_accepts_empty_batch(frame, tmp_path):
    assert OnnxRunner(fit_model(frame), tmp_path)(frame[:0])[0].shape == (0, 1)


def test_export_applies_multilabel_threshold(frame, tmp_path):
    inputs = frame[["p", "q"]]
    classifier = bpgpu.Classifier(hidden=4, epochs=5, members=1, threshold=0.3, random_state=0)
    model = classifier.fit(inputs, (inputs > 0).add_prefix("is_")).model_
    probabilities, labels = OnnxRunner(model, tmp_path)(inputs)
    np.testing.assert_array_equal(labels, classifier.predict(inputs))
    exported = CRunner(model, tmp_path)
    for actual in probabilities, exported(inputs)[0]:
        np.testing.assert_allclose(actual, classifier.predict_proba(inputs), rtol=0, atol=1e-5)
    assert ctypes.c_double.in_dll(exported.library, "model_threshold").value == 0.3
