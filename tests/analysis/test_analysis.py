"""Importance, sensitivity, curves and unit contributions, against known ground truth."""

import numpy as np
import pandas as pd
import pytest

import bpgpu
from bpgpu.analysis.sampling import sample_table
from bpgpu.data.chunks import TableReader
from bpgpu.data.table import to_table


@pytest.fixture
def linear_case():
    """A model of y = 3 a + b + 7 whose hidden units compute a, b and 1, and its table."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3000, 3)) * [2, 1, 5], columns=["a", "b", "c"])
    frame["y"] = 3 * frame.a + frame.b + 7
    unscaled = {"input_scaling": "none", "target_scaling": "none"}
    model = bpgpu.fit(frame, "y", hidden=[3], transfer="linear", members=1, epochs=0, **unscaled)
    network = model.networks[0].copy()
    network.weights[0][:], network.biases[0][:] = np.diag([1, 1, 0]), [0, 0, 1]
    network.weights[1][:], network.biases[1][:] = [3, 1, 7], 0
    return model.with_networks([network]), frame


def test_importance_of_linear_model_equals_weighted_standard_deviation(linear_case):
    model, frame = linear_case
    importance = bpgpu.analyse(model, frame.drop(columns="y")).importance
    np.testing.assert_allclose(importance.change[:, 0], [6, 1, 0], rtol=0.05)
    np.testing.assert_allclose(importance.share[:, 0], [6 / 7, 1 / 7, 0], rtol=0.05)


def test_curve_equals_mean_prediction_at_each_grid_value(linear_case):
    model, frame = linear_case
    curve = bpgpu.analyse(model, frame[:300]).curves("A")["a"]
    np.testing.assert_allclose(curve.values[[0, -1]], frame.a[:300].quantile([0.01, 0.99]), 1e-6)
    expected = 3 * curve.values + frame.b[:300].mean() + 7
    np.testing.assert_allclose(curve.answers[:, 0], expected, atol=1e-4)


def test_node_shares_reflect_activations_and_masks(linear_case):
    model, frame = linear_case
    contributions = np.array([3 * frame.a.std(), frame.b.std(), 0])
    np.testing.assert_allclose(
        bpgpu.analyse(model, frame).node_shares, [[contributions / contributions.sum()]], 1e-5
    )
    analysis = bpgpu.analyse(bpgpu.remove_connections(model, [(2, 1, 1)]), frame)
    assert analysis.node_shares[0].tolist() == [[0, 1, 0]]
    assert analysis.importance.share[:, 0].tolist() == [0, 1, 0]
    disconnected = bpgpu.analyse(bpgpu.remove_connections(model, [("*", "*", "*")]), frame)
    assert not disconnected.importance.share.any()
    assert not disconnected.node_shares[0].any()


@pytest.mark.parametrize(
    ("hidden", "activation"), [([16], "sigmoid"), ([12, 8], "gaussian"), ([12, 8, 8], "relu")]
)
def test_importance_ranks_informative_inputs_above_noise(hidden, activation):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(rng.uniform(-1, 1, (1200, 8)), columns=list("abcdefgh"))
    frame["kind"], frame["noise"] = rng.choice(list("pqrs"), (2, 1200))
    frame["y"] = frame.a * frame.b + 0.5 * (frame.kind == "p") + rng.normal(0, 0.05, 1200)
    frame["z"] = 1000 * (frame.c**2 + 0.3 * frame.d)
    settings = {"rule": "rprop", "epochs": 300, "members": 2, "seed": 0}
    analysis = bpgpu.analyse(
        bpgpu.fit(frame, ["y", "z"], hidden=hidden, transfer=activation, **settings), frame
    )
    ranked = analysis.importance.to_json()
    assert len(ranked["y"]) == 10
    assert set(list(ranked["y"])[:3]) == {"a", "b", "kind"}
    assert list(ranked["z"])[:2] == ["c", "d"]
    assert [layer.shape for layer in analysis.node_shares] == [(2, size) for size in hidden]
    for layer in analysis.node_shares:
        np.testing.assert_allclose(layer.sum(axis=1), 1)


def test_category_and_date_curves_match_predict(frame, small_config):
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(120) * 7 % 120, "h") / 4
    frame["fruit"] = np.where(frame.y > 22, "pear", "fig")
    model = bpgpu.fit(frame, "fruit", drop=["y"], **small_config | {"members": 2})
    curves = bpgpu.analyse(model, frame).curves()
    assert curves["colour"].outputs == ("fig", "pear")
    assert sorted(curves["colour"].values) == ["blue", "green", "red"]
    for name in ("colour", "day"):
        for value, actual in zip(curves[name].values[:3], curves[name].answers, strict=False):
            expected = model.predict_proba(frame.assign(**{name: value})).mean(axis=0)
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_sample_table_covers_sorted_table_deterministically(linear_case, monkeypatch):
    model, frame = linear_case
    monkeypatch.setattr("bpgpu.analysis.sampling.get_chunk_size", lambda *_: 700)
    source = TableReader(to_table(frame.sort_values("a")))
    first, second = (sample_table(model, source, 500).frame for _ in range(2))
    assert first.equals(second)
    assert (len(first), first.index.is_unique) == (500, True)
    assert set(first.index[:100] // 1000) >= {0, 1, 2}


def test_analyse_rejects_single_row_and_unknown_column(linear_case):
    model, frame = linear_case
    with pytest.raises(bpgpu.InputError, match="at least 2 rows, got 1"):
        bpgpu.analyse(model, frame[:1])
    with pytest.raises(bpgpu.InputError, match="no column 'y' in the model's inputs"):
        bpgpu.analyse(model, frame).curves(["y"])


def test_analyse_command_prints_text_and_json(cli, train, frame):
    train(frame.rename(columns={"q": "q\x1b[2J"}))
    text = cli("analyse model.npz table.csv --curve p,colour --nodes").out
    assert [line.split()[0] for line in text.splitlines()[3:6]] == ["p", "colour", "q\\x1b[2J"]
    assert all(word in text for word in ("green", "unit 8"))
    result = cli("analyse model.npz table.csv --json").parse_json()
    assert sum(entry["share"] for entry in result["importance"]["y"].values()) == pytest.approx(1)
    curve = result["curves"]["p"]
    assert np.polyfit(curve["values"], curve["outputs"]["y"], 1)[0] == pytest.approx(10, rel=0.05)
    assert np.shape(result["node_shares"]) == (1, 1, 8)


def test_analyse_command_preserves_curve_precision_at_large_offset(cli, train, frame):
    train(frame.assign(p=frame.p + 1_700_000_000, y=frame.y + 1_700_000_000))
    lines = cli("analyse model.npz table.csv --curve p").out.splitlines()[-33:]
    curve = cli("analyse model.npz table.csv --json").parse_json()["curves"]["p"]
    expected = np.transpose([curve["values"], curve["outputs"]["y"]])
    assert (np.abs(np.loadtxt(lines) - expected) < 1e-3 * np.ptp(expected, axis=0)).all()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("analyse", ["table.csv"]),
        ("prune", ["table.csv"]),
        ("write_report", ["table.csv", "page.html"]),
        ("export_c", ["model.c"]),
        ("export_onnx", ["model.onnx"]),
        ("list_connections", []),
        ("remove_connections", [[]]),
        ("restore_connections", [[]]),
    ],
)
def test_model_argument_rejects_estimator_and_path(name, arguments):
    for argument in (bpgpu.Regressor(), "model.npz"):
        with pytest.raises(bpgpu.InputError, match="estimator's model_"):
            getattr(bpgpu, name)(argument, *arguments)


def test_sensitivity_equals_derivative_on_nonmissing_rows(linear_case, cli, tmp_path):
    model, frame = linear_case
    network = model.networks[0].copy()
    network.weights[1][0, 1] = -1
    model, frame = model.with_networks([network]), frame[:60].assign(a=frame.a[:30])
    sensitivity = bpgpu.analyse(model, frame).sensitivity
    assert sensitivity.columns == ("a", "b", "c")
    np.testing.assert_allclose(sensitivity.mean[:, 0], [3, -1, 0])
    model.save("model.npz")
    frame.to_csv("table.csv", index=False)
    actual = cli("analyse model.npz table.csv --json").parse_json()["sensitivity"]
    assert actual["y"]["b"] == {"mean": -1, "mean_absolute": 1}
    assert "a       +3\nb       -1\n" in cli("analyse model.npz table.csv").out
    bpgpu.write_report(model, frame, "report.html")
    assert "<th>b</th><td>-1</td>" in (tmp_path / "report.html").read_text("utf-8")
