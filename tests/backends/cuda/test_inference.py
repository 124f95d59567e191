"""Repeated inference on a GPU: device operations per call, and cache invalidation."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cuda import plans
from bpgpu.errors import InputError
from bpgpu.inference import predict
from tests.backends.cuda.jobs import FUSED, SMALL, WGMMA, assert_close
from tests.fixtures.calls import count_python_calls

INPUTS = np.random.default_rng(0).uniform(-1, 1, (90, 4)).astype(np.float32)


@pytest.fixture
def networks():
    return [bpgpu.Network(SMALL.sizes, SMALL.activations, seed) for seed in range(3)]


def assert_inference_matches(machine, networks, inputs=INPUTS, plan=FUSED, **settings):
    with plans.forced(plan):
        outputs = bpgpu.recall(networks, machine.create_array(inputs), **settings).get()
    tolerance = 2e-3 if settings.get("precision") == "mixed" else 1e-5
    assert_close(outputs, bpgpu.recall(networks, inputs, backend="reference"), tolerance)


@pytest.mark.parametrize(
    ("plan", "precision", "launch_count"),
    [(FUSED, "float32", 1), (WGMMA, "mixed", 1), (WGMMA, "float32", 2)],
)
def test_repeated_inference_has_no_upload_and_one_sync(
    machine, networks, plan, precision, launch_count
):
    for _ in range(2):
        machine.counts.clear()
        assert_inference_matches(machine, networks, plan=plan, precision=precision)
    assert machine.counts == {"allocation": 1, "launch": launch_count, "wait": 1}


@pytest.mark.parametrize(
    "change",
    [
        lambda networks: networks[2].weights[1].fill(0.3),
        lambda networks: networks[0].biases[0].fill(-1),
        lambda networks: networks[1].masks[0][:4].fill(False),
        lambda networks: networks[0].weights.__setitem__(0, np.ones((8, 4), np.float32)),
        lambda networks: networks[1].weights.__setitem__(0, np.arange(32.0).reshape(4, 8).T / 32),
        lambda networks: networks[1].biases.__setitem__(0, [0.5] * 8),
        lambda networks: networks.pop(),
        lambda networks: networks.insert(1, networks.pop()),
    ],
    ids=["weights", "biases", "masks", "float32", "transposed", "list", "fewer", "reordered"],
)
def test_modified_networks_invalidate_cached_weights(machine, networks, change):
    assert_inference_matches(machine, networks)
    change(networks)
    assert_inference_matches(machine, networks)


@pytest.mark.parametrize("member_count", [1, 100])
def test_repeated_inference_bounds_python_call_count(machine, member_count):
    networks = [bpgpu.Network(SMALL.sizes, SMALL.activations, seed) for seed in range(member_count)]
    inputs = machine.create_array(INPUTS[:4])
    with plans.forced(FUSED):
        call_count = count_python_calls(lambda: bpgpu.recall(networks, inputs, backend="cuda"))
    assert call_count <= (22 if member_count == 1 else 28)


def test_host_inputs_reuse_cached_weights_on_current_device(machine, networks):
    def assert_host_inference_matches(inputs=INPUTS):
        with plans.forced(FUSED):
            outputs = bpgpu.recall(networks, inputs, backend="cuda")
        assert_close(outputs, bpgpu.recall(networks, inputs, backend="reference"), 1e-5)

    for _ in range(2):
        machine.counts.clear()
        assert_host_inference_matches()
    assert machine.counts == {"allocation": 2, "upload": 1, "launch": 1, "download": 1, "wait": 2}
    networks[1].biases[0] += 1
    assert_host_inference_matches()
    machine.current_device = 1
    assert_host_inference_matches()
    assert predict._gpu_cache[networks[0]][1].gpu.index == 1
    with pytest.raises(InputError, match=r"\[0, 0\] is NaN"):
        assert_host_inference_matches(INPUTS * np.nan)


def test_concurrent_inference_uses_separate_invalid_input_flags(machine, networks):
    assert_inference_matches(machine, networks)
    gpu = predict._gpu_cache[networks[0]][1].gpu
    synchronize = gpu.synchronize

    def predict_in_another_thread():
        with ThreadPoolExecutor() as pool:
            pool.submit(assert_inference_matches, machine, networks).result()
        synchronize()

    with mock.patch.object(gpu, "synchronize", predict_in_another_thread):  # noqa: SIM117
        with pytest.raises(InputError, match="is NaN"):
            assert_inference_matches(machine, networks, INPUTS * np.nan)
    assert_inference_matches(machine, networks)


def test_inference_uses_the_forced_plan(machine, networks):
    for plan, name in [
        (FUSED, "fused_inference"),
        (WGMMA, "tensor_inference"),
        (FUSED, "fused_inference"),
    ]:
        assert_inference_matches(machine, networks, plan=plan)
        machine.launched.clear()
        assert_inference_matches(machine, networks, plan=plan)
        assert machine.launched[0] == name


def test_inference_handles_changed_precision_row_count_and_device(machine, networks):
    assert_inference_matches(machine, networks, plan=WGMMA, precision="mixed")
    for count in 90, 0, 3, 90:
        assert_inference_matches(machine, networks, INPUTS[:count])
    assert_inference_matches(machine, networks, plan="layerwise")
    with plans.forced(FUSED):
        assert bpgpu.recall(networks, machine.create_array(INPUTS, 1)).device_index == 1
    with pytest.raises(InputError, match="must be 'cuda' or 'auto'"):
        bpgpu.recall(networks, machine.create_array(INPUTS, 1), backend="cpu")


def test_reshaped_weights_with_equal_values_raise(machine, networks):
    assert_inference_matches(machine, networks)
    networks[1].weights[0] = networks[1].weights[0].reshape(4, 8)
    with pytest.raises(InputError, match="have shapes"):
        assert_inference_matches(machine, networks)


@pytest.mark.parametrize("plan", [FUSED, WGMMA, "layerwise"])
def test_nonfinite_input_raises_without_affecting_later_calls(machine, networks, plan):
    invalid_inputs = INPUTS.copy()
    invalid_inputs[5, 1] = np.inf
    for _ in range(2):
        assert_inference_matches(machine, networks, plan=plan)
        with pytest.raises(InputError, match=r"\[5, 1\] is inf"):
            assert_inference_matches(machine, networks, invalid_inputs, plan)


def test_device_weights_are_freed_with_the_network(machine, networks):
    assert_inference_matches(machine, networks)
    resident = weakref.ref(predict._gpu_cache[networks[0]][1])
    networks.clear()
    gc.collect()
    assert resident() is None


def test_repeated_inference_streams_when_free_memory_is_low(machine):
    network, inputs = bpgpu.Network([4, 8, 2], seed=0), np.ones((3000, 4), np.float32)
    with plans.forced(FUSED):
        expected = bpgpu.recall(network, inputs, backend="cuda")
        machine.free_bytes = inputs.nbytes
        machine.launched.clear()
        assert np.array_equal(bpgpu.recall(network, inputs, backend="cuda"), expected)
    assert len(machine.launched) > 2
