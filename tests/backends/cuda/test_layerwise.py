"""The layerwise path: GEMM tiles per device, operand ranges, and launch counts."""

import re
from dataclasses import replace

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cuda import linearization, plans, source
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.card import CARDS
from bpgpu.backends.cuda.gemm import MAX_SLICE, list_tiles
from bpgpu.backends.parity import (
    TOLERANCES,
    compute_curvature_error,
    compute_gradient_error,
    make_random_job,
)
from bpgpu.backends.protocol import Resources, Split
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import LOSSES
from tests.backends.cuda.jobs import (
    ODD,
    assert_close,
    create_backend,
    create_backend_with_plan,
    make_architecture,
    make_split_job,
)
from tests.backends.cuda.mutations import (
    SYNCHRONIZATION,
    find_required_statements,
    inject_fault,
    instrument_synchronization,
)
from tests.fixtures.compare import assert_same_bits

WIDE = Architecture((141, 270, 21, 3), ("sech", "symmetric_tanh", "softmax"))
TILES = [
    pytest.param(spec, tile, id=f"sm_{spec.sm_version}-{tile.precision}-{tile}")
    for spec in CARDS.values()
    for precision in spec.precisions
    for index, tile in enumerate(list_tiles(precision, spec))
    if spec.sm_version in (75, 90) or (index and precision != "float64") or spec is CARDS[80]
]


def create_backend_with_tile(job, step_params, state, tile_index, spec=CARDS[90]):
    tile = list_tiles(job.precision, spec)[tile_index]
    return create_backend_with_plan(job, step_params, state, "layerwise", tiles=(tile,))


@pytest.mark.parametrize(("spec", "tile"), TILES)
def test_every_tile_matches_reference(machine, spec, tile):
    machine.spec = replace(spec, sm_count=2)
    job = make_random_job(WIDE, 139, tile.precision, fp=0.5, masked_fraction=0.2, weighted=True)
    backend = create_backend_with_plan(*job, "layerwise", tiles=(tile,))
    assert compute_gradient_error(backend) < TOLERANCES[tile.precision]


@pytest.mark.parametrize("size", [1, 7, 8, 9, 31, 33, 63, 64, 65, 129])
def test_sizes_at_block_and_tile_boundaries_match_reference(machine, size):
    job = make_random_job(make_architecture(size, size, size), size)
    assert compute_gradient_error(create_backend_with_tile(*job, 0)) < TOLERANCES["float32"]


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_float32_is_accurate_for_extreme_column_scales(machine, scale):
    arch = make_architecture(6, 9, 2)
    job, step_params, state = make_random_job(arch, 300)
    scales = np.geomspace(1, scale, 6, dtype=np.float32)
    job.dataset.inputs[...] *= scales
    arch.view_weights(state.weights[0])[0][...] /= scales
    reference = ReferenceBackend(job, step_params)
    reference.load_state(state)
    reference.compute_gradients()
    for tile_index in range(2):
        backend = create_backend_with_tile(job, step_params, state, tile_index)
        backend.compute_gradients()
        actual, expected = (
            arch.view_weights(b.get_gradient_sums()[0])[0] for b in (backend, reference)
        )
        assert_close(actual / scales, expected / scales, 1e-5)


def test_extreme_float32_input_does_not_affect_other_rows(machine):
    job, _, state = make_random_job(make_architecture(6, 9, 2), 20)
    state.weights[...] /= 4
    job.dataset.inputs[3, 1] = np.finfo(np.float32).min
    args = job.architecture, state.weights, job.dataset.inputs, "float32", Resources()
    with plans.forced("layerwise"):
        assert_close(CudaBackend.predict(*args), ReferenceBackend.predict(*args), 1e-6)


@pytest.mark.parametrize("sample_weight", [1e-20, 1, 1e20])
@pytest.mark.parametrize("gain", [0, 1e-2, 3e4])
def test_mixed_precision_is_accurate_for_extreme_deltas(machine, sample_weight, gain):
    arch = Architecture((6, 9, 9, 2), ("sigmoid", "sigmoid", "linear"))
    job, step_params, state = make_random_job(arch, 70, "mixed", weighted=True)
    job.dataset.sample_weights[...] *= sample_weight
    arch.view_weights(state.weights[0])[-1][...] *= gain
    assert (
        compute_gradient_error(create_backend_with_tile(job, step_params, state, 0))
        < TOLERANCES["mixed"]
    )


def test_mixed_precision_rescales_deltas_per_layer_and_pass(machine):
    job, step_params, state = make_random_job(
        make_architecture(*[8] * 13), 70, "mixed", weighted=True
    )
    state.weights[...] /= 4
    backend = create_backend_with_tile(job, step_params, state, 0)
    backend.compute_gradients()
    first = backend.get_gradient_sums()
    backend.load_state(state._replace(weights=1e3 * state.weights))
    backend.compute_gradients()
    backend.load_state(state)
    assert compute_gradient_error(backend) < TOLERANCES["mixed"]
    assert np.array_equal(backend.get_gradient_sums(), first)


@pytest.mark.parametrize(("architecture", "tile_index"), [(75, 0), (90, 0), (90, 1)])
def test_longest_slice_of_equal_samples_is_within_tolerance(machine, architecture, tile_index):
    machine.spec = replace(CARDS[architecture], sm_count=1)
    job, step_params, state = make_random_job(make_architecture(130, 2), MAX_SLICE)
    job = replace(job, splits=(Split(np.zeros(MAX_SLICE, np.int64)),))
    backend = create_backend_with_tile(job, step_params, state, tile_index, machine.spec)
    assert compute_gradient_error(backend) < TOLERANCES["float32"]


@pytest.mark.parametrize("architecture", [80, 90])
def test_removed_barrier_fence_or_wait_is_detected(fresh_machine, architecture):
    fresh_machine.spec, fresh_machine.transform_source = (
        replace(CARDS[architecture], sm_count=2),
        instrument_synchronization,
    )
    backend = create_backend_with_tile(
        *make_random_job(make_architecture(390, 9), 40), 0, fresh_machine.spec
    )
    code = source.get_gemm_source(source.GEMM_FILE, backend.plan.tiles[0])

    def run_pass():
        backend.compute_gradients()
        backend.get_metric_sums()

    required = find_required_statements(code, run_pass, "race|wgmma|flight")
    _, wgmma, mma, _, gemm = re.split(
        "#if WGMMA\n\nDEVICE void sync|#elif|#else\n\nDEVICE void sync|struct Tile ", code
    )
    for part in gemm, wgmma if architecture == 90 else mma:
        first = len(SYNCHRONIZATION.findall(code[: code.index(part)]))
        expected = range(first, first + len(SYNCHRONIZATION.findall(part)))
        assert expected
        assert required >= set(expected)


@pytest.mark.parametrize("precision", ["float32", "mixed"])
def test_cached_packed_inputs_are_bit_identical(machine, precision):
    job, step_params, state = make_random_job(ODD, 150, precision, members=3)
    job = replace(job, splits=(Split(np.arange(149, 30, -1), range(31)),))
    data_bytes = sum(array.nbytes for array in job.dataset.arrays) + 8 * 150
    results, allocations = [], []
    for memory in None, data_bytes:
        machine.counts.clear()
        limited_job = replace(job, resources=Resources(memory=memory))
        backend = create_backend_with_plan(
            limited_job, step_params, state, "layerwise", chunk=64, group=2
        )
        allocations.append(machine.counts["allocation"])
        backend.compute_gradients()
        results.append(np.append(backend.get_gradient_sums(), backend.get_metric_sums()))
    assert allocations[0] == allocations[1] + 3
    assert np.array_equal(*results)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_training_steps_are_replayed_from_graphs(machine, samples, batch_size):
    def count_launches(epochs):
        machine.counts.clear()
        with plans.forced("layerwise"):
            bpgpu.train(network, *samples, epochs, batch_size=batch_size, backend="cuda")
        return machine.counts["launch"]

    network = bpgpu.Network([3, 4, 2], seed=0)
    count_launches(1)
    assert count_launches(9) - count_launches(4) == 5  # Only the update is outside the graph.


@pytest.mark.parametrize("precision", ["float32", "mixed"])
@pytest.mark.parametrize("batch_size", [None, 16])
def test_resumed_run_is_bit_identical(machine, samples, tmp_path, precision, batch_size):
    args, path = (bpgpu.Network([3, 9, 5, 2], seed=0), *samples), tmp_path / "run.npz"
    settings = {"backend": "cuda", "precision": precision, "batch_size": batch_size}
    settings |= {"rule": bpgpu.Adam(), "schedule": bpgpu.Constant(0.01), "validation": 0.2}
    with plans.forced("layerwise"):
        bpgpu.train(*args, 3, checkpoint=path, **settings)
        resumed = bpgpu.train(*args, 6, resume=path, **settings)
        assert_same_bits(resumed, bpgpu.train(*args, 6, **settings))


@pytest.mark.parametrize("loss", [cls() for cls in LOSSES if cls.has_curvature], ids=str)
def test_curvature_and_trial_match_reference_for_every_loss(machine, loss):
    loss = replace(loss, delta=0.1) if loss.name == "huber" else loss
    arch = Architecture((3, 5, 11), ("silu", loss.output_activations[0]))
    job, step_params, state = make_random_job(arch, 37, "float64", weighted=True, loss=loss)
    backend, reference = (
        create_backend(job, step_params, state, "layerwise"),
        ReferenceBackend(job, step_params),
    )
    reference.load_state(state)
    assert compute_curvature_error(backend) < TOLERANCES["float64"]
    trial_weights = state.weights[0] + 0.1
    assert_close(
        backend.linearize(0).evaluate_trial(trial_weights),
        reference.linearize(0).evaluate_trial(trial_weights),
    )


def test_curvature_on_large_tile_is_accurate_and_positive_semidefinite(machine):
    job, step_params, state = make_random_job(make_architecture(12, 18, 1), 520, weighted=True)
    assert linearization.JacobianPlan.from_job(job, machine.spec).tile.sum_parts == 2
    backend = create_backend(job, step_params, state, "layerwise")
    assert compute_curvature_error(backend) < TOLERANCES["float32"]
    lower = backend.linearize(0).compute_matrix()
    roots = np.sqrt(lower.diagonal())
    rounding = 8 * np.finfo(np.float32).eps
    assert np.linalg.eigvalsh(lower / np.outer(roots, roots)).min() > -rounding


def test_linearization_of_empty_shard_is_zero(machine):
    job, step_params, state = make_split_job()
    job.dataset.targets[...] = np.nan
    linearized = create_backend(job, step_params, state, "layerwise").linearize(3)
    assert not linearized.evaluate_trial(state.weights[3] + 0.1).any()
    assert not linearized.compute_matrix().any()


def test_self_test_detects_incorrect_curvature(fresh_machine, samples):
    inject_fault(fresh_machine, "(bias_index < 0 ? value : 1)", "(bias_index < 0 ? value : 0)")
    network, rule = bpgpu.Network([3, 4, 2], seed=0), bpgpu.LevenbergMarquardt()
    with (
        pytest.raises(bpgpu.BackendError, match=r"JᵀJ on 64x32.* disagree"),
        plans.forced("layerwise"),
    ):
        bpgpu.train(network, *samples, 1, rule=rule, backend="cuda")
