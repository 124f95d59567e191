"""Fault injection: the emulator or the self-test must detect each mutation of a kernel."""

import itertools

import numpy as np
import pytest

from bpgpu.backends.cuda import driver, launch, plans, source
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.parity import compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Resources
from bpgpu.errors import BackendError
from bpgpu.network.architecture import Architecture
from tests.backends.cuda.jobs import (
    FUSED,
    MMA,
    ODD,
    OFFLOADED,
    SMALL,
    WGMMA,
    create_backend,
    make_architecture,
    make_split_job,
)
from tests.backends.cuda.mutations import (
    BARRIER,
    find_required_statements,
    inject_fault,
    instrument_synchronization,
)
from tests.emulator.gpu import KernelFault


def test_removed_fused_pass_barrier_is_detected(fresh_machine):
    fresh_machine.transform_source = instrument_synchronization
    required = set()
    for fp in 0, 0.5:
        job, step_params, state = make_random_job(make_architecture(5, 24, 24, 24, 3), 70, fp=fp)
        plan = create_backend(job, step_params, state, "threads=64 tile=32 streamed offloaded").plan

        def run_pass(job=job, step_params=step_params, state=state, plan=plan):
            backend = CudaBackend(job, step_params, plan._replace(blocks=1))
            backend.load_state(state)
            backend.compute_gradients()
            backend.evaluate()
            backend.get_metric_sums()

        code = source.get_fused_source(plan.config)
        required |= find_required_statements(code, run_pass, "race")
    # Barrier 0, in set_block_memory, is compiled only with GLOBAL_BLOCK_MEMORY.
    assert required == set(range(1, code.count(BARRIER)))


def test_removed_global_block_memory_barrier_is_detected(fresh_machine):
    inject_fault(fresh_machine, f"= address;\n  {BARRIER}", "= address;")
    arch = Architecture((3, 8, 2), ("softplus", "linear"))
    with pytest.raises(KernelFault, match="derivative_pass: a race"):
        create_backend(*make_random_job(arch, 20, with_jacobian=True), "global")


def test_removed_reduction_barrier_is_detected(fresh_machine):
    inject_fault(fresh_machine, f"{BARRIER}\n  if (warp", "if (warp")
    job, step_params, state = make_random_job(SMALL, 1100)
    backend = CudaBackend(
        job, step_params, create_backend(job, step_params, state).plan._replace(blocks=20)
    )
    backend.load_state(state)
    with pytest.raises(KernelFault, match="reduce_partials: a race"):
        compute_gradient_error(backend)


def test_removed_update_barrier_is_detected(fresh_machine):
    inject_fault(fresh_machine, f"{BARRIER}\n  if (threadIdx", "if (threadIdx")
    with pytest.raises(BackendError, match="disagree"):
        create_backend(*make_random_job(SMALL, 40))


def test_removed_inference_barrier_is_detected(fresh_machine):
    inject_fault(fresh_machine, f"{BARRIER}\n  }}\n}}\n", "}}")
    job, _, state = make_random_job(make_architecture(4, 8, 3), 40)
    with pytest.raises(KernelFault, match="inference: a race"), plans.forced(FUSED):
        CudaBackend.predict(
            job.architecture, state.weights, job.dataset.inputs, "float32", Resources()
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "position >= count_positions()",
            "position > count_positions()",
            "global memory is out of bounds",
        ),
        (
            "inputs + row * INPUT_COUNT + column)",
            "inputs + row * INPUT_COUNT + column + 1)",
            "misaligned",
        ),
        (
            "get_block_memory() + offset",
            "get_block_memory() + offset + 16",
            "shared memory is out of bounds",
        ),
        (
            "warp_reduce_sum<WARP_SIZE>(",
            "thread % 2 ? 0 : warp_reduce_sum<WARP_SIZE>(",
            "part of a warp",
        ),
    ],
)
def test_invalid_access_raises_kernel_fault(fresh_machine, old, new, message):
    inject_fault(fresh_machine, old, new)
    with pytest.raises(KernelFault, match=message):
        create_backend(*make_random_job(SMALL, 40))


@pytest.mark.parametrize(
    ("old", "new", "plan"),
    [
        ("step < STEPS", "step < STEPS - 1", FUSED),
        (
            "unit < LayerShape<L>::PADDED_COUNT;",
            "unit + 1 < LayerShape<L>::PADDED_COUNT;",
            FUSED,
        ),
        (
            "column_offset < remaining_columns",
            "column_offset < remaining_columns && column_block < 32",
            "layerwise",
        ),
        ("- decay) + step.momentum", "+ 9 * decay) + step.momentum", FUSED),
    ],
    ids=["missing term", "bias not loaded", "missing pipeline stage", "wrong update rule"],
)
def test_self_test_failure_reports_device_and_architecture(fresh_machine, old, new, plan):
    inject_fault(fresh_machine, old, new)
    with pytest.raises(BackendError, match=r"On Emulator \(sm_90.* 4-8-2 network .* disagree"):
        create_backend(*make_random_job(SMALL, 40), plan)


def test_self_test_detects_incorrect_inference(fresh_machine):
    inject_fault(
        fresh_machine, ": compute_activation(y).value", ": compute_activation(y).derivative"
    )
    job, _, state = make_random_job(SMALL, 40)
    with pytest.raises(BackendError, match="disagree"), plans.forced(FUSED):
        CudaBackend.predict(SMALL, state.weights, job.dataset.inputs, "float32", Resources())


def test_self_test_does_not_retry_intermittent_fault(fresh_machine, monkeypatch):
    sums, calls = CudaBackend.get_gradient_sums, itertools.count()
    monkeypatch.setattr(
        CudaBackend, "get_gradient_sums", lambda self: sums(self) * (1 if next(calls) else 1.01)
    )
    with pytest.raises(BackendError, match="disagree"):
        create_backend(*make_random_job(SMALL, 40))


@pytest.mark.parametrize(
    "arch",
    [
        Architecture((2, 1, 33, 33, 1, 1, 8), ("relu",) * 6),
        Architecture((64, 1, 8, 3), ("sech", "relu", "sigmoid")),
    ],
    ids=str,
)
def test_self_test_passes_once_on_ill_conditioned_architecture(fresh_machine, arch):
    assert create_backend(*make_random_job(arch, 40, "mixed"), "tensor").plan.config
    assert fresh_machine.launched.count("tensor_pass") == 1


def test_self_test_runs_once_per_kernel(fresh_machine):
    create_backend(*make_random_job(SMALL, 40))
    assert "fused_pass" in fresh_machine.launched
    fresh_machine.launched.clear()
    create_backend(*make_random_job(SMALL, 41))
    assert not fresh_machine.launched


def test_launch_rejects_invalid_arguments(machine):
    kernel = launch.get_kernel(
        driver.Gpu(), source.get_generic_source("update.cu", "float32"), "copy_best_weights"
    )
    snapshots, best = (
        machine.create_array(np.arange(8, dtype="f")),
        machine.create_array(np.zeros(4, "f")),
    )
    valid_args = {
        "snapshots": snapshots,
        "epochs": machine.create_array(np.ones(1, np.int64)),
        "best_params": best,
        "parameter_count": 4,
    }
    kernel.bind_elementwise(4, 1, **valid_args)()
    assert best.tolist() == [4, 5, 6, 7]
    for invalid_args in (
        {"snapshots": machine.create_array(np.ones(8))},
        {"snapshots": snapshots[::2]},
        {"snapshots": snapshots.get()},
        {"snapshots": 0},
        {"parameter_count": 2.0},
        {"parameter_count": None},
        {"size": 2},
    ):
        with pytest.raises(TypeError, match=next(iter(invalid_args))):
            kernel.bind_elementwise(4, 1, **valid_args | invalid_args)
    with pytest.raises(TypeError, match=r"missing the arguments \['best_params', 'epochs'"):
        kernel.bind_elementwise(4, 1, parameter_count=2)()


@pytest.mark.parametrize(
    ("grid", "threads", "shared"),
    [((0, 1), 32, 0), ((1, 65_536), 32, 0), ((1, 1), 1056, 0), ((1, 1), 32, 49_153)],
)
def test_launch_exceeding_device_limits_raises_kernel_fault(machine, grid, threads, shared):
    function = driver.Gpu().compile_kernel(
        source.get_generic_source("update.cu", "float32"), "reduce_partials", 0
    )
    with pytest.raises(KernelFault):
        function(grid, threads, shared, ())


@pytest.mark.parametrize(
    ("make_job", "plan"),
    [
        (lambda: make_random_job(ODD, 1100), FUSED),
        (lambda: make_random_job(ODD, 300, fp=0.5), OFFLOADED.removesuffix(" spilled")),
        (lambda: make_random_job(ODD, 300, "mixed", fp=0.5), WGMMA),
        (lambda: make_random_job(ODD, 1100), MMA),
        (make_split_job, "layerwise"),
    ],
    ids=["fused", "offloaded", "wgmma", "mma", "layerwise"],
)
def test_results_are_bit_identical_in_reverse_scheduling_order(machine, make_job, plan):
    results = []
    for machine.reverse in False, True:
        backend = create_backend(*make_job(), plan)
        assert compute_gradient_error(backend) < 2e-3
        backend.apply_gradients()
        results.append(
            [backend.get_gradient_sums(), backend.get_metric_sums(), *backend.get_state()]
        )
    for forward, reverse in zip(*results, strict=True):
        assert np.array_equal(forward, reverse)
