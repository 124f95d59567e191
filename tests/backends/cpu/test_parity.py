"""Parity of the CPU kernels with the reference backend."""

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cpu.backend import CpuBackend
from bpgpu.backends.cpu.vector import TILE_SIZE
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import FLUSH_INTERVAL
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.network.activations import ACTIVATIONS
from bpgpu.network.architecture import Architecture
from tests.fixtures.compare import assert_close

pytestmark = pytest.mark.parametrize("precision", ["float32", "float64"])

BOUNDARIES = (4, 8, 16, 32, 64, 128, TILE_SIZE, FLUSH_INTERVAL)
SAMPLE_COUNTS = sorted(
    {1, 2, 97, 10_007} | {boundary + step for boundary in BOUNDARIES for step in (-1, 0, 1)}
)
WIDTHS = (*range(1, 10), 11, 12, 13, 15, 16, 17, 23, 24, 25, 31, 32, 33, 47, 49, 63, 65, 127, 257)


def assert_parity(arch, count, precision, **options):
    job, step_params, state = make_random_job(arch, count, precision, **options)
    cpu, reference = CpuBackend(job, step_params), ReferenceBackend(job, step_params)
    cpu.load_state(state)
    reference.load_state(state)
    tolerance, case = TOLERANCES[precision], f"{arch} on {count} samples"
    assert compute_gradient_error(cpu) <= tolerance, case
    reference.evaluate()
    assert_close(cpu.get_metric_sums(), reference.get_metric_sums(), tolerance)
    args = arch, state.weights.astype(float), job.dataset.inputs, precision, job.resources
    assert_close(cpu.predict(*args), reference.predict(*args), tolerance)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "options", [{}, {"masked_fraction": 0.3, "fp": 1.5, "weighted": True, "members": 3}], ids=str
)
def test_every_activation_matches_reference(name, options, precision):
    hidden = "gaussian" if name == "softmax" else name
    assert_parity(Architecture((13, 37, 21, 3), (hidden, hidden, name)), 301, precision, **options)


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_sample_counts_at_tile_boundaries_match_reference(output, precision):
    for count in SAMPLE_COUNTS:
        assert_parity(Architecture((5, 7, 2), ("sech", output)), count, precision, fp=0.5)


def test_widths_at_register_block_boundaries_match_reference(precision):
    for width in WIDTHS:
        for sizes in (width, 5, 2), (3, width, 2), (3, 5, width), (width, width, width):
            assert_parity(
                Architecture(sizes, ("tanh", "sigmoid")), 67, precision, masked_fraction=0.1
            )


@pytest.mark.parametrize("sizes", [(4, 1), (9,) * 13, (784, 256, 10), (3, 1031, 521, 1)], ids=str)
def test_shallow_deep_and_wide_networks_match_reference(sizes, precision):
    assert_parity(Architecture(sizes, ("sigmoid",) * (len(sizes) - 1)), 259, precision, fp=0.5)


def test_partial_last_batch_has_no_stale_gradient(precision):
    rng = np.random.default_rng(0)
    network, data = bpgpu.Network([13, 67, 41, 3], seed=0), rng.random((1030, 16))
    args = network, data[:, :13], data[:, 13:], 1
    actual, expected = (
        bpgpu.train(*args, batch_size=1024, keep="last", precision=precision, backend=name).network
        for name in ("cpu", "reference")
    )
    assert_close(actual.weights[1], expected.weights[1], TOLERANCES[precision])


def test_sum_over_many_samples_matches_reference(precision):
    assert_parity(Architecture((5, 7, 2), ("sigmoid", "linear")), 127_001, precision, weighted=True)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"softmax"}))
def test_activation_is_accurate_across_input_magnitudes(name, precision):
    network = bpgpu.Network([1, 1], [name])
    network.weights[0][:], network.biases[0][:] = 1, 0
    magnitudes = np.concatenate([np.logspace(-30, 30, 121), np.linspace(0, 100, 401)]).astype(
        precision
    )
    preactivations = np.concatenate([magnitudes, -magnitudes])
    actual = bpgpu.recall(network, preactivations, backend="cpu", precision=precision)[:, 0]
    expected = ACTIVATIONS[name].function(preactivations.astype(float))[0]
    assert_close(actual, expected, 4 * np.finfo(precision).eps)


def test_nan_weight_gives_infinite_gradient_error(precision):
    job, step_params, state = make_random_job(Architecture((2, 2), ("linear",)), 5, precision)
    state.weights[0, 0] = np.nan
    cpu = CpuBackend(job, step_params)
    cpu.load_state(state)
    assert compute_gradient_error(cpu) == np.inf
