"""Selection with `backend="auto"`, and the fallback to the CPU after a GPU error."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import numpy as np
import pytest

import bpgpu
from bpgpu.backends import selection
from bpgpu.backends.cuda import kernel_cache, launch, plans, self_test
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.compilation import list_modules
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.mpi import Ranks
from bpgpu.backends.protocol import Resources
from bpgpu.backends.workload import Workload
from bpgpu.config.settings import ExecutionOptions
from bpgpu.errors import BackendError
from bpgpu.network.architecture import Architecture
from tests import emulator
from tests.emulator.gpu import EmulatedGpu

ARCHITECTURE = Architecture((16, 64, 64, 1), ("sigmoid",) * 3)
LONG_WORKLOAD = Workload(ARCHITECTURE, "float32", 1_000_000, 1, 500)
NETWORK = bpgpu.Network([3, 4, 2], seed=0)


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.setattr("numba.config.NUMBA_NUM_THREADS", 64)
    machine = emulator.emulate_gpu(monkeypatch)
    machine.spec = CARDS[90]
    return machine


def select_backend(workload, threads=2):
    return selection.start_on_backend(
        ExecutionOptions(threads=threads), workload, lambda backend_class, _: backend_class.name
    )


def test_auto_selects_backend_with_lower_estimated_time(machine):
    assert select_backend(LONG_WORKLOAD) == "cuda"
    assert select_backend(LONG_WORKLOAD, threads=64) == "cpu"
    assert select_backend(LONG_WORKLOAD._replace(epoch_count=20)) == "cpu"
    assert select_backend(LONG_WORKLOAD._replace(epoch_count=None)) == "cpu"
    assert select_backend(LONG_WORKLOAD._replace(batch_size=8)) == "cpu"
    assert select_backend(LONG_WORKLOAD._replace(batch_size=8, member_count=256)) == "cuda"


def test_cached_kernels_add_no_compile_time(machine, monkeypatch):
    workload = LONG_WORKLOAD._replace(epoch_count=20)
    monkeypatch.setattr(kernel_cache, "is_compiled", lambda: True)
    assert select_backend(workload) == "cpu"
    task = Task(ARCHITECTURE)
    modules = list_modules(task, plans.choose_plan(task, machine.spec, workload.sample_count))
    machine.cached.update(module.code for module in modules)
    assert select_backend(workload) == "cuda"


def test_consecutive_runs_amortize_gpu_startup(machine):
    """The workload is a default fit of 12,000 rows, which an H200 ran 3 times faster."""
    arch = Architecture((215, 128, 64, 1), ("silu", "silu", "linear"))
    workload = Workload(arch, "float32", 12_000, 2, 41, 128, is_shape_reused=False)
    assert select_backend(workload, threads=16) == "cpu"
    assert select_backend(workload._replace(run_count=8), threads=16) == "cuda"


def test_resumed_run_keeps_checkpoint_backend(machine, monkeypatch, samples, tmp_path):
    for backend, cpu_seconds in ("cuda", 0), ("cpu", 1e6):
        monkeypatch.setattr(
            Workload, "estimate_cpu_seconds", lambda *_, seconds=cpu_seconds: seconds
        )
        bpgpu.train(NETWORK, *samples, 2, backend=backend, checkpoint=tmp_path / f"{backend}.npz")
        resumed = bpgpu.train(NETWORK, *samples, 4, resume=tmp_path / f"{backend}.npz")
        assert resumed.backend == backend
    machine.free_bytes = 100
    assert bpgpu.train(NETWORK, *samples, 4, resume=tmp_path / "cuda.npz").backend == "cpu"


def test_second_order_cost_shifts_selection_to_gpu(machine):
    workload = LONG_WORKLOAD._replace(epoch_count=20, second_order=True)
    assert select_backend(workload, threads=64) == "cuda"
    assert select_backend(workload._replace(sample_count=500)) == "cpu"


def make_failing_stub(message):
    def raise_error(*_):
        raise BackendError(message)

    return raise_error


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (
            lambda m, patch: patch(
                EmulatedGpu, "get_free_memory", make_failing_stub("It is busy.")
            ),
            "busy",
        ),
        (
            lambda m, patch: patch(EmulatedGpu, "compile_kernel", make_failing_stub("No headers.")),
            "headers",
        ),
        (
            lambda m, patch: patch(
                EmulatedGpu, "allocate_pinned", make_failing_stub("No pinning.")
            ),
            "pinning",
        ),
        (lambda m, patch: patch(m, "free_bytes", 100), "Out of memory"),
        (lambda m, patch: patch(m, "spec", replace(m.spec, sm_version=60)), "is unsupported"),
    ],
)
def test_auto_falls_back_to_cpu_and_logs_gpu_error(
    machine, monkeypatch, samples, caplog, inject_fault, message
):
    monkeypatch.setattr(Workload, "estimate_cpu_seconds", lambda *_: 1e6)
    monkeypatch.setattr("bpgpu.inference.predict.SMALL_MAX_WORK", 0)
    monkeypatch.setattr(launch, "_compiled", {})
    monkeypatch.setattr(self_test, "_verified", set())
    inject_fault(machine, monkeypatch.setattr)
    result = bpgpu.train(NETWORK, *samples, 3, threads=1)
    assert result.rms == bpgpu.train(NETWORK, *samples, 3, backend="cpu", threads=1).rms
    assert (result.backend, caplog.text.count(message)) == ("cpu", 1)
    assert bpgpu.recall(NETWORK, samples[0]).shape == (40, 2)
    assert caplog.text.count(message) == 2
    with pytest.raises(BackendError, match=message):
        bpgpu.train(NETWORK, *samples, 3, backend="cuda")


def run_on_two_ranks(run_rank):
    """Return `run_rank(ranks)` from each of two threads, which simulate the ranks of one node."""
    barrier, values = Barrier(2, timeout=30), [None, None]

    class ThreadRanks(Ranks):
        def __init__(self, rank):
            self.rank, self.count = rank, 2

        def allgather(self, value):
            values[self.rank] = value
            barrier.wait()
            gathered = list(values)
            barrier.wait()
            return gathered

        def get_local_rank_and_threads(self):
            return self.rank, 2

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_rank, map(ThreadRanks, range(2))))


def test_ranks_select_same_backend_and_distinct_gpus(machine):
    def run_rank(ranks):
        workload = LONG_WORKLOAD._replace(sample_count=LONG_WORKLOAD.sample_count * ranks.rank)
        return selection.start_on_backend(
            ExecutionOptions(), workload, lambda cls, resources: (cls.name, resources), ranks=ranks
        )

    assert run_on_two_ranks(run_rank) == [("cuda", Resources(device, 2)) for device in (0, 1)]


def test_gpu_error_on_one_rank_moves_all_ranks_to_cpu(machine):
    def start_backend(backend_class, resources):
        return make_failing_stub("It is busy.")() if resources.device == 1 else backend_class.name

    def run_rank(ranks):
        return selection.start_on_backend(
            ExecutionOptions(), LONG_WORKLOAD, start_backend, ranks=ranks
        )

    assert run_on_two_ranks(run_rank) == ["cpu", "cpu"]


def test_rank_selects_gpu_that_holds_its_arrays(machine):
    from bpgpu.backends import cuda

    def run_rank(ranks):
        array = machine.create_array(np.ones(1), 1 - ranks.rank)

        def start_backend(_, resources):
            return cuda.open_gpu("float32", resources.device, array).index

        return selection.start_on_backend(
            ExecutionOptions(), LONG_WORKLOAD._replace(epoch_count=1), start_backend, True, ranks
        )

    assert run_on_two_ranks(run_rank) == [1, 0]
