"""Each prediction path of a weighted ensemble returns the weighted mean of its members."""

from dataclasses import replace

import numpy as np
import pytest

import bpgpu
from bpgpu.model.member_spec import MemberSpec, PiecewiseLinearEncoding


def make_random_features(count, feature_count, rng):
    low = rng.uniform(-2, 2, count)
    high = low + 10 ** rng.uniform(-3, 0.5, count)
    return PiecewiseLinearEncoding(
        rng.integers(feature_count, size=count), low, high, low, 1 / (high - low)
    )


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("hidden", ["relu", "symmetric_tanh", "linear", "silu"])
@pytest.mark.parametrize(("target", "output"), [("y", "linear"), ("colour", "softmax")])
def test_small_and_large_batches_match_weighted_mean(
    frame, small_config, target, output, hidden, backend
):
    model, rng = bpgpu.fit(frame, target, **small_config), np.random.default_rng(0)
    networks, specs = [], []
    for *sizes, member_count in (1, 1), (37, 13, 5, 2), (6, 64, 3):
        features = make_random_features(sizes[0], model.encoding.input_count, rng)
        activations = [hidden] * (len(sizes) - 1) + [output]
        for seed in range(member_count):
            networks.append(
                bpgpu.Network([*sizes, model.encoding.output_count], activations, seed=seed)
            )
            networks[-1].biases[0][:] = rng.normal(size=len(networks[-1].biases[0]))
            specs.append(MemberSpec(features, 1 + rng.random()))
    ensemble = replace(model, networks=networks, roles=specs, backend=backend).ensemble
    samples = model.encode(frame).astype(float)
    outputs = [
        bpgpu.recall(network, spec.features(samples), backend="reference", precision="float64")
        for network, spec in zip(networks, specs, strict=True)
    ]
    expected = np.average(outputs, 0, [spec.weight for spec in specs])
    for row_count in 0, 1, 32:
        np.testing.assert_allclose(
            ensemble.compute_mean(samples[:row_count]), expected[:row_count], 0, 1e-12
        )
    np.testing.assert_allclose(ensemble.compute_mean(samples.astype(np.float32)), expected, 0, 1e-5)


def test_weighted_ensemble_predicts_on_every_backend(frame, backend):
    model = bpgpu.fit(frame, "y", effort="quick", epochs=3, hidden=[4], seed=0)
    actual = replace(model, backend=backend).predict(frame[:40])
    np.testing.assert_allclose(actual, model.predict(frame[:40]), 0, 1e-5 * frame.y.std())


def test_blocked_features_match_formula():
    rng = np.random.default_rng(0)
    features, samples = make_random_features(300, 7, rng), rng.normal(size=(5000, 7))
    clipped = samples[:, features.source].clip(features.low, features.high)
    np.testing.assert_array_equal(features(samples), (clipped - features.shift) * features.scale)
