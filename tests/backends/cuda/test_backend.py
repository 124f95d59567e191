"""CudaBackend: device operations per epoch, array placement, streaming and validation."""

import subprocess
import sys
import types
from dataclasses import replace

import numpy as np
import pytest

import bpgpu
from bpgpu.backends import cuda
from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.card import GIB
from bpgpu.backends.cuda.loaders import ResidentLoader, StreamingLoader
from bpgpu.backends.parity import compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Dataset, Resources
from bpgpu.errors import BackendError, InputError
from tests import emulator
from tests.backends.cuda.jobs import (
    FUSED,
    PATHS,
    SMALL,
    TENSOR_PLANS,
    assert_close,
    create_backend,
    make_split_job,
)

NETWORK = bpgpu.Network(SMALL.sizes, SMALL.activations, seed=0)
DATASET = make_random_job(SMALL, 90)[0].dataset


def train_on_gpu(inputs=DATASET.inputs, targets=DATASET.targets, epochs=3, **settings):
    with plans.forced(FUSED):
        return bpgpu.train(NETWORK, inputs, targets, epochs, backend="cuda", **settings)


def count_epoch_operations(machine, **settings):
    counts = []

    def record_counts(_):
        counts.append(dict(machine.counts))
        machine.counts.clear()

    train_on_gpu(
        epochs=8, callback=record_counts, schedule=bpgpu.Cosine(), validation=0.2, **settings
    )
    return counts[2:]


def test_full_batch_epoch_has_three_launches_two_copies_one_sync_and_no_allocation(machine):
    assert (
        count_epoch_operations(machine)
        == [{"launch": 3, "upload": 1, "download": 1, "wait": 1}] * 6
    )


def test_snapshot_epochs_run_as_graphs_with_two_copies_and_one_sync(machine):
    snapshots = create_backend(*make_split_job()).create_snapshot_buffer()
    rates = np.full((16, snapshots.weights.shape[1]), 0.1)
    snapshots.run_epochs(rates)
    machine.counts.clear()
    snapshots.run_epochs(rates)
    assert machine.counts == {"graph": 2, "upload": 1, "download": 1, "wait": 1}


def test_mini_batch_epoch_runs_as_one_graph(machine):
    few_batches, many_batches = (
        count_epoch_operations(machine, batch_size=size) for size in (36, 4)
    )
    assert few_batches[-1]["graph"] == many_batches[-1]["graph"] == 1
    assert few_batches[-1]["launch"] == many_batches[-1]["launch"] == 3
    assert "allocation" not in many_batches[-1]


def test_long_mini_batch_epoch_replays_two_graphs(machine, monkeypatch):
    settings = {"batch_size": 1, "validation": 0.2, "schedule": bpgpu.Cosine()}
    single_graph = train_on_gpu(**settings)
    monkeypatch.setattr("bpgpu.backends.cuda.backend.GRAPH_BATCHES", 1)
    counts = count_epoch_operations(machine, batch_size=1)[-1]
    assert (counts["graph"], counts["launch"]) == (72, 3)
    monkeypatch.setattr("bpgpu.backends.cuda.backend.GRAPH_BATCHES", 7)
    machine.launched.clear()
    replayed = train_on_gpu(**settings)
    assert machine.launched.count("fused_pass") == 2 * 7 + 3 + 1
    assert np.array_equal(replayed.history.rms, single_graph.history.rms)
    assert np.array_equal(replayed.network.weights[0], single_graph.network.weights[0])


def test_step_parameters_updated_without_sync_apply_in_order(gpu):
    job, step_params, state = make_split_job()
    states = []
    for synchronizes in True, False:
        backend = create_backend(job, step_params, state)
        for rate in 0.1, 0.02, 0.3:
            step_params.learning_rate[:] = rate
            backend.compute_gradients()
            if synchronizes:
                backend.get_metric_sums()
            backend.apply_gradients()
        states.append(backend.get_state().weights)
    assert np.array_equal(*states)


def test_device_arrays_train_identically_and_return_device_outputs(gpu):
    inputs, targets = emulator.copy_to_gpu(DATASET.inputs), emulator.copy_to_gpu(DATASET.targets)
    result, on_host = (
        train_on_gpu(inputs, targets, validation=(inputs[:9], targets[:9])),
        train_on_gpu(),
    )
    assert np.array_equal(result.history.rms, on_host.history.rms)
    with plans.forced(FUSED):
        outputs = bpgpu.recall(NETWORK, emulator.copy_to_gpu(DATASET.inputs.astype(float))[1::2])
    assert type(outputs) is type(inputs)
    expected = bpgpu.recall(NETWORK, DATASET.inputs[1::2], backend="reference")
    assert_close(outputs.get(), expected, 1e-5)


def test_device_dataset_is_not_copied(machine):
    job, step_params, state = make_random_job(SMALL, 90)
    dataset = Dataset(
        machine.create_array(job.dataset.inputs), machine.create_array(job.dataset.targets)
    )
    job = replace(job, dataset=dataset, resources=Resources(memory=100))
    [chunk] = create_backend(job, step_params, state)._loader.iter_chunks(
        step_params.active, range(2), None
    )
    assert chunk.inputs is dataset.inputs


def test_export_array_converts_to_the_input_library(monkeypatch):
    library = types.SimpleNamespace(from_dlpack=lambda result: ("converted", result))
    monkeypatch.setitem(sys.modules, "tensors", library)
    base = type("Base", (), {"__module__": "tensors._native"})
    subclass = type("Subclass", (base,), {})
    standard = type("Standard", (), {"__array_namespace__": lambda self: library})
    assert cuda.export_array(5, subclass()) == cuda.export_array(5, standard()) == ("converted", 5)


def test_device_option_selects_gpu_and_restores_current_device(machine):
    """The emulator raises KernelFault if a kernel or its arrays are not on the current device."""
    job, step_params, state = make_random_job(SMALL, 90, resources=Resources(device=1))
    backend = create_backend(job, step_params, state)
    assert compute_gradient_error(backend) < 1e-5
    assert (backend.gpu.index, machine.current_device) == (1, 0)
    assert cuda.describe_devices() == [f"GPU {n}: Emulator (sm_90, 80 GiB)" for n in (0, 1)]


def test_input_arrays_determine_the_device(machine):
    inputs, targets = (
        machine.create_array(DATASET.inputs, 1),
        machine.create_array(DATASET.targets, 1),
    )
    assert train_on_gpu(inputs, targets).rms == train_on_gpu().rms
    with pytest.raises(InputError, match="selected device, GPU 0, got one on GPU 1"):
        train_on_gpu(inputs, targets, device=0)
    with pytest.raises(InputError, match="targets is on GPU 0, but inputs is on GPU 1"):
        train_on_gpu(inputs, machine.create_array(DATASET.targets, 0))


@pytest.mark.skipif(not emulator.has_gpu(), reason="The current stream requires CuPy.")
def test_kernels_are_ordered_on_the_current_stream():
    import cupy

    expected = bpgpu.recall(NETWORK, DATASET.inputs, backend="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        args = cupy.asarray(DATASET.inputs)
        inputs = cupy.zeros_like(args)
        cupy.sort(cupy.random.random(1 << 24))
        inputs += args
        assert np.array_equal(bpgpu.recall(NETWORK, inputs).get(), expected)


def test_insufficient_memory_raises_before_any_device_operation(machine):
    machine.free_bytes = 1000
    with pytest.raises(BackendError, match=r"required for 1 × 58 parameters.* fewer members"):
        train_on_gpu()
    assert not machine.counts


@pytest.mark.parametrize("plan", PATHS)
def test_memmap_exceeding_device_memory_is_streamed(machine, tmp_path, plan):
    job, step_params, state = make_random_job(SMALL, 20_000, "float64")
    resident = create_backend(job, step_params, state, plan)
    np.save(tmp_path / "table.npy", np.hstack([job.dataset.inputs, job.dataset.targets]))
    table = np.load(tmp_path / "table.npy", mmap_mode="r")
    machine.free_bytes = int(resident.plan.memory / 0.9) + 300_000
    job = replace(job, dataset=Dataset(table[:, :4], table[:, 4:]))
    streamed = create_backend(job, step_params, state, plan)
    assert (type(resident._loader), type(streamed._loader)) == (ResidentLoader, StreamingLoader)
    machine.counts.clear()
    for backend in (resident, streamed) * 2:
        backend.compute_gradients()
        backend.apply_gradients()
    assert "allocation" not in machine.counts
    assert_close(streamed.get_state().weights, resident.get_state().weights)


def test_streaming_uploads_overlap_with_kernels(machine):
    backend = create_backend(*make_random_job(SMALL, 1000, resources=Resources(memory=4800)))
    uploaded, completed, backlogs = [], [], []
    for chunk in backend._loader.iter_chunks(np.ones(1), range(2), None):
        backlogs.append(len(uploaded) - len(completed))
        uploaded.append(chunk)
        machine.stream.enqueue(lambda: completed.append("kernels"))
    assert len(uploaded) == 10
    assert min(backlogs[1:]) >= 1


def test_memory_limit_below_two_samples_raises(gpu):
    with pytest.raises(InputError, match="requires 48 bytes"):
        train_on_gpu(memory=47)


def test_unsupported_compute_capability_raises(machine):
    machine.spec = replace(machine.spec, name="P100", sm_version=60, memory=16 * GIB)
    with pytest.raises(BackendError, match=r"P100 .* is unsupported"):
        train_on_gpu()


def test_package_import_loads_neither_cupy_nor_planner():
    code = "import sys, bpgpu.backends.cuda; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"cupy", "bpgpu.backends.cuda.plans"} & set(loaded_modules)


@pytest.mark.parametrize("plan", PATHS + TENSOR_PLANS)
@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize(("value", "word"), [(np.inf, "inf"), (np.nan, "NaN")])
def test_inference_kernels_detect_nonfinite_input(gpu, plan, precision, value, word):
    """The sigmoid maps an infinite pre-activation to a finite output, so inputs are checked."""
    inputs = DATASET.inputs.copy()
    inputs[77, 3] = value
    for args in inputs, emulator.copy_to_gpu(inputs):
        with plans.forced(plan), pytest.raises(InputError, match=rf"\[77, 3\] is {word}"):
            bpgpu.recall(NETWORK, args, backend="cuda", precision=precision)
