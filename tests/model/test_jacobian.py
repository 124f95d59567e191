"""Jacobians against central differences, and minimization of `predict` with SciPy."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import bpgpu
from bpgpu.network.activations import ACTIVATIONS


@pytest.fixture
def mixed_frame(frame):
    """Return a table with an outlier, missing values, a date, categories and two targets."""
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(120) * 9.3, "D")
    table = frame.assign(day=days, z=frame.y * -1e4, far=frame.q[::-1].to_numpy())
    table.loc[3, "far"], table.loc[[5, 6], "q"] = 1e5, np.nan
    return table


def compute_differences(predict, rows, column):
    name = column.name
    step = 1e-5 * np.fmax(rows[name].abs(), column.scale) if name != "day" else 1 / 86_400
    shift = pd.Timedelta(seconds=1) if name == "day" else step
    high, low = (predict(rows.assign(**{name: rows[name] + k * shift})) for k in (1, -1))
    return (high - low) / np.reshape(2 * step, (-1, 1))


@pytest.mark.parametrize("classic", [False, True])
@pytest.mark.parametrize("target", [["y", "z"], "colour"])
def test_jacobian_matches_central_differences(mixed_frame, target, classic):
    settings = {"classic": True} if classic else {"transfer": "silu"}
    table = mixed_frame.drop(columns=["y", "z"]) if target == "colour" else mixed_frame
    model = bpgpu.fit(table, target, members=2, epochs=30, split="random", seed=0, **settings)
    assert model.numeric_columns == ("p", "q", "day", "far")
    columns = {column.name: column for column in model.encoding.inputs}
    assert columns["day"].periods
    assert classic or columns["far"].tails
    rows = table[:12].copy()
    rows.loc[0, "p"], rows.loc[1, "p"] = np.nan, columns["p"].fill_value
    predict = model.predict_proba if target == "colour" else model.predict
    jacobian = model.jacobian(rows)
    for index, name in enumerate(model.numeric_columns):
        expected = compute_differences(predict, rows, columns[name])
        np.testing.assert_allclose(
            jacobian[:, :, index], expected, 1e-4, 1e-4 * np.abs(expected).max()
        )
    outlier_derivative = compute_differences(predict, rows, columns["far"])[3]
    np.testing.assert_allclose(jacobian[3, :, 3], outlier_derivative, 1e-3, 1e-14)
    assert not jacobian[0, :, 0].any()
    assert jacobian[1, :, 0].any()
    np.testing.assert_allclose(model.jacobian(rows.to_dict("series")), jacobian)
    assert model.jacobian(rows[:0]).shape == (0, *jacobian.shape[1:])


@pytest.mark.parametrize("target", [["y", "z"], "colour"])
def test_weighted_ensemble_jacobian_matches_central_differences(mixed_frame, target):
    table = mixed_frame.drop(columns=["y", "z"]) if target == "colour" else mixed_frame
    model = bpgpu.fit(table, target, effort="normal", epochs=10, split="random", seed=0)
    assert len(model.ensemble.groups) > 1
    # Training rows lie on bin edges, where the derivative is discontinuous.
    rows = table[10:30].assign(p=table.p * 0.987, q=table.q * 0.987, far=table.far * 0.987)
    predict = model.predict_proba if target == "colour" else model.predict
    jacobian = model.jacobian(rows)
    for name in "p", "q", "far":
        high, low = (predict(rows.assign(**{name: rows[name] + h})) for h in (1e-8, -1e-8))
        expected, actual = (high - low) / 2e-8, jacobian[:, :, model.numeric_columns.index(name)]
        scale = np.abs(expected).max(axis=0)
        np.testing.assert_allclose(actual / scale, expected / scale, 0, 1e-4)


def test_peak_memory_is_bounded_by_result_size(frame, small_config, monkeypatch):
    monkeypatch.setattr("bpgpu.model.jacobian._BLOCK_VALUES", 10_000)
    model, large_frame = (
        bpgpu.fit(frame, "y", **small_config),
        pd.concat([frame] * 1000, ignore_index=True),
    )
    tracemalloc.start()
    jacobian = model.jacobian(large_frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * jacobian.nbytes
    np.testing.assert_allclose(jacobian[-120:], model.jacobian(frame))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_array_gradient_matches_central_differences(samples, activation):
    names = ["sech" if activation == "softmax" else activation] * 2 + [activation]
    networks, inputs = [bpgpu.Network([3, n, 4, 2], names, seed=n) for n in (5, 3)], samples[0]
    networks[0].masks[0][1, 2] = False
    high, low = (
        np.stack(
            [
                bpgpu.recall(networks, inputs + h, backend="reference", precision="float64")
                for h in steps
            ],
            -1,
        )
        for steps in (1e-6 * np.eye(3), -1e-6 * np.eye(3))
    )
    actual = bpgpu.gradient(networks, inputs)
    np.testing.assert_allclose(actual, (high - low) / 2e-6, atol=1e-8)
    np.testing.assert_allclose(bpgpu.gradient(networks[1], inputs), actual[1], atol=1e-14)


def test_scipy_minimize_finds_minimum_of_default_model():
    inputs = np.random.default_rng(0).uniform(-1, 1, (500, 2))
    regressor = bpgpu.Regressor(random_state=0).fit(inputs, ((inputs - [0.3, -0.2]) ** 2).sum(1))
    actual = minimize(lambda x: regressor.predict([x])[0], [-0.6, 0.6])
    np.testing.assert_allclose(actual.x, [0.3, -0.2], atol=0.1)
    batch_predictions = regressor.predict(inputs)
    np.testing.assert_allclose(
        regressor.predict(inputs[:32]), batch_predictions[:32], 0, 2e-6 * batch_predictions.std()
    )
