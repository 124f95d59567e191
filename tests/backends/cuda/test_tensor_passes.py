"""The tensor-core kernels against the reference: widths, segments, rows, losses and faults."""

import numpy as np
import pytest

from bpgpu.backends.cuda import plans, source
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.self_test import avoid_relu_kinks
from bpgpu.backends.parity import TOLERANCES, compute_gradient_error, make_random_job
from bpgpu.backends.protocol import Resources
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.errors import BackendError
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import resolve_loss
from tests.backends.cuda.jobs import (
    MMA,
    SMALL,
    WGMMA,
    assert_close,
    create_backend,
    create_backend_with_plan,
    make_architecture,
)
from tests.backends.cuda.mutations import (
    SYNCHRONIZATION,
    find_required_statements,
    inject_fault,
    instrument_synchronization,
)

SEGMENTED = Architecture((9, 40, 33, 48, 41, 5), ("sech", "relu", "silu", "tanh", "linear"))
SLICED = Architecture((5, 130, 137, 2), ("silu", "sigmoid", "linear"))
SEGMENTED_PLAN, SLICED_PLAN = "tensor wgmma threads=128 registers=128", "tensor threads=128 sliced"


def assert_parity(backend, state):
    tolerance = TOLERANCES[backend.job.precision]
    reference = ReferenceBackend(backend.job, backend.step_params)
    assert compute_gradient_error(backend) < tolerance
    reference.load_state(state)
    reference.compute_gradients()
    assert_close(backend.get_metric_sums(), reference.get_metric_sums(), tolerance)
    assert not backend.plan.fallback or backend.count_fallback_blocks() == 0


@pytest.mark.parametrize(
    ("sizes", "precision", "plan"),
    [
        ((1, 1), "float32", WGMMA),
        ((1, 1, 1), "mixed", MMA),
        ((19, 48, 80, 5), "mixed", WGMMA),
        ((19, 48, 80, 5), "float32", "tensor mma"),
        ((7, 65, 9, 73), "float32", WGMMA),
        ((81, 17, 129, 18), "mixed", "tensor wgmma threads=256"),
        ((33, 127, 72, 2), "float32", "tensor wgmma threads=256"),
        ((15, 100, 64), "mixed", "tensor mma threads=256"),
    ],
    ids=str,
)
def test_tensor_plan_matches_reference_for_any_layer_widths(gpu, sizes, precision, plan):
    job, step_params, state = make_random_job(
        make_architecture(*sizes), 397, precision, members=2, masked_fraction=0.1 * (sizes[0] > 1)
    )
    assert_parity(create_backend_with_plan(job, step_params, state, plan, blocks=2, chunk=2), state)


@pytest.mark.parametrize(
    ("arch", "precision", "fp", "plan"),
    [
        (SEGMENTED, "mixed", 0.7, SEGMENTED_PLAN),
        (SEGMENTED, "float32", 0, SEGMENTED_PLAN),
        (SEGMENTED, "float32", 0.7, "tensor mma threads=128 registers=168"),
        (SLICED, "float32", 0, f"{SLICED_PLAN} wgmma"),
        (SLICED, "mixed", 0, "tensor mma threads=256 sliced"),
        (make_architecture(200, 130, 4), "mixed", 0.7, "tensor wgmma threads=256 sliced"),
    ],
    ids=str,
)
def test_tensor_segments_over_multiple_chunks_match_reference(gpu, arch, precision, fp, plan):
    job, step_params, state = make_random_job(arch, 1500, precision, fp=fp, weighted=True)
    backend = create_backend_with_plan(
        avoid_relu_kinks(job, state, 701), step_params, state, plan, blocks=2, chunk=2
    )
    assert len(backend.plan.config.segments) > 1
    assert_parity(backend, state)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_segmented_wgmma_tensor_inference_matches_reference(gpu, precision):
    arch = make_architecture(11, *[64] * 5, 6)
    job, _, state = make_random_job(arch, 2500, precision, members=2)
    args = arch, state.weights, job.dataset.inputs, precision, Resources()
    registers = 128 if precision == "float32" else 80
    with plans.forced(f"tensor wgmma threads=128 registers={registers} segments=2"):
        assert_close(
            CudaBackend.predict(*args), ReferenceBackend.predict(*args), TOLERANCES[precision]
        )


@pytest.mark.parametrize(
    ("name", "output", "width"),
    [
        ("cross_entropy", "softmax", 1),
        ("cross_entropy", "softmax", 0),
        ("binary_cross_entropy", "sigmoid", 0),
        ("huber:0.1", "linear", 0),
        ("quantile:0.8", "linear", 0),
        ("poisson", "softplus", 0),
    ],
)
def test_tensor_plan_matches_reference_for_every_loss(gpu, name, output, width):
    arch, loss = Architecture((6, 10, 11), ("symmetric_tanh", output)), resolve_loss(name, output)
    job, step_params, state = make_random_job(arch, 150, weighted=True, loss=loss, width=width)
    assert_parity(create_backend_with_plan(job, step_params, state, "tensor"), state)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_tensor_nan_weight_under_relu_affects_only_its_member(gpu, precision):
    job, step_params, state = make_random_job(
        Architecture((4, 8, 2), ("relu", "linear")), 90, precision, members=3
    )
    state.weights[1, 0] = np.nan
    backend = create_backend(job, step_params, state, "tensor")
    backend.compute_gradients()
    assert np.isnan(backend.get_metric_sums()).any(axis=(1, 2)).tolist() == [False, True, False]


def test_removed_barrier_fence_or_wait_is_detected(fresh_machine):
    fresh_machine.transform_source = instrument_synchronization
    required = set()
    for arch, precision, plan in (
        (make_architecture(5, 24, 3), "float32", WGMMA),
        (make_architecture(5, 24, 3), "mixed", MMA),
        (SLICED, "mixed", f"{SLICED_PLAN} wgmma"),
    ):
        job_args = make_random_job(arch, 70, precision)

        def run_pass(job_args=job_args, plan=plan):
            backend = create_backend_with_plan(*job_args, plan, blocks=1, chunk=2)
            backend.compute_gradients()
            backend.get_metric_sums()

        code = source.get_fused_source(create_backend_with_plan(*job_args, plan).plan.config)
        required |= find_required_statements(code, run_pass, "race|wgmma")
    # Barrier 0, in set_block_memory, is compiled only with GLOBAL_BLOCK_MEMORY.
    assert required == set(range(1, len(SYNCHRONIZATION.findall(code))))


@pytest.mark.parametrize(
    ("old", "new", "precision"),
    [
        ("index < TERMS * WARP_COUNT", "index < TERMS * WARP_COUNT - 1", "mixed"),
        ("value0 - rounded[0]", "0", "float32"),
    ],
    ids=["missing GEMM step", "missing low part"],
)
def test_self_test_detects_incorrect_tensor_kernel(fresh_machine, old, new, precision):
    inject_fault(fresh_machine, old, new)
    with pytest.raises(BackendError, match=r"\(tensor wgmma .* disagree"):
        create_backend(*make_random_job(SMALL, 40, precision), WGMMA)


def test_self_test_logs_tensor_kernel_fallback(fresh_machine, caplog):
    create_backend(*make_random_job(SMALL, 40), MMA)
    assert not caplog.text
    inject_fault(fresh_machine, "sum = sum * FACTOR + bias;", "sum = 0.0f / 0.0f;")
    create_backend(*make_random_job(SMALL, 40), WGMMA)
    assert "fell back from tensor cores to FMA" in caplog.text


def test_self_test_detects_incorrect_fallback_kernel(fresh_machine):
    inject_fault(
        fresh_machine,
        "step < STEPS; ++step) {\n      Real a_values",
        "step < 0; ++step) {\n      Real a_values",
    )
    with pytest.raises(BackendError, match=r"\(fused .* disagree"):
        create_backend(*make_random_job(SMALL, 40), WGMMA)
