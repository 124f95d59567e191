"""Results are bit-identical for any number of threads and processes."""

import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import joblib
import numba
import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cpu import workers
from bpgpu.training import epoch_batcher
from tests.fixtures.compare import assert_close, assert_same_bits
from tests.fixtures.systems import requires_fork

INPUTS = np.random.default_rng(0).uniform(-1, 1, (6007, 13))
TARGETS = 0.5 + 0.3 * np.sin(INPUTS[:, :3] * 3)


def run_training(seed=0, members=1, **settings):
    networks = [bpgpu.Network([13, 67, 41, 3], seed=seed + index) for index in range(members)]
    return bpgpu.train_many(networks, INPUTS, TARGETS, 4, validation=0.1, **settings)[-1]


@pytest.fixture
def seven_threads(monkeypatch):
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 7)
    workers._get_thread_pool.cache_clear()
    yield
    workers._get_thread_pool.cache_clear()


@pytest.mark.usefixtures("seven_threads")
@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize("batch_size", [None, 50, 2000])
def test_training_is_bit_identical_for_any_thread_count(members, batch_size):
    serial = run_training(members=members, batch_size=batch_size, threads=1)
    for threads in (2, 3, 7):
        assert_same_bits(
            run_training(members=members, batch_size=batch_size, threads=threads), serial
        )


@pytest.mark.usefixtures("seven_threads")
def test_inference_is_bit_identical_for_any_thread_count():
    networks = [bpgpu.Network([13, 67, 41, 3], seed=seed) for seed in range(5)]
    serial = bpgpu.recall(networks, INPUTS, threads=1)
    assert bpgpu.recall(networks, INPUTS, threads=7).tobytes() == serial.tobytes()


@pytest.mark.usefixtures("seven_threads")
def test_queued_workers_do_not_retain_arrays():
    release = threading.Event()
    for _ in range(7):
        workers._get_thread_pool().submit(release.wait, 60)
    inputs = INPUTS.astype(np.float32)
    weak_ref = weakref.ref(inputs)
    bpgpu.recall(bpgpu.Network([13, 67, 41, 3]), inputs)
    del inputs
    referent = weak_ref()
    release.set()
    assert referent is None


@pytest.mark.usefixtures("seven_threads")
def test_workers_exit_after_multi_epoch_operation(monkeypatch):
    monkeypatch.setattr(epoch_batcher, "MAX_BLOCK_SECONDS", 1e3)
    network, schedule = bpgpu.Network([13, 21, 3], seed=0), bpgpu.Constant(0.1)
    serial, parallel = (
        bpgpu.train(network, INPUTS, TARGETS, 70, schedule=schedule, threads=n) for n in (1, 3)
    )
    assert_same_bits(parallel, serial)
    shutdown_thread = threading.Thread(target=workers._get_thread_pool().shutdown, daemon=True)
    shutdown_thread.start()
    shutdown_thread.join(60)
    assert not shutdown_thread.is_alive()


def test_small_batch_inference_retains_no_arrays_or_stale_weights():
    first, second = (bpgpu.Network([13, 5, 3], seed=seed) for seed in range(2))
    for networks in [first], [second, first], [first]:
        inputs = INPUTS[: 50 * len(networks)].astype(np.float32)
        actual = bpgpu.recall(networks, inputs, backend="cpu")
        assert_close(actual, bpgpu.recall(networks, inputs, backend="reference"), 1e-6)
        weak_refs = weakref.ref(inputs), weakref.ref(actual)
        del inputs, actual
        assert [ref() is None for ref in weak_refs] == [True, True]
        first.weights[0] *= -1


def run_in_threads(seeds):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_training, seeds))


def run_with_joblib(seeds):
    return joblib.Parallel(2)(joblib.delayed(run_training)(seed) for seed in seeds)


def run_in_forked_processes(seeds):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map_async(run_training, seeds).get(timeout=60)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "run_concurrently",
    [run_in_threads, run_with_joblib, pytest.param(run_in_forked_processes, marks=requires_fork)],
)
def test_concurrent_runs_equal_sequential_runs(run_concurrently):
    expected = [run_training(seed) for seed in range(4)]
    for actual, serial in zip(run_concurrently(range(4)), expected, strict=True):
        assert_same_bits(actual, serial)


def test_training_restores_subnormal_float_mode():
    run_training()
    assert np.float64(1e-300) * 1e-10 > 0


def test_small_batch_cache_detects_network_modification():
    network, inputs = bpgpu.Network([13, 5, 3], seed=0), INPUTS[:20]
    for array in network.weights[1], network.biases[0], network.masks[0]:
        bpgpu.recall(network, inputs)
        array.flat[2] = 0
        expected = bpgpu.recall(network, inputs, backend="reference")
        assert_close(bpgpu.recall(network, inputs), expected, 1e-6)
    network.weights[0] = network.weights[0].reshape(13, 5)
    with pytest.raises(bpgpu.InputError, match="shapes"):
        bpgpu.recall(network, inputs)
