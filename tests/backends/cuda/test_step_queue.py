"""`Trainer` on GPU arrays: no waits, copies or allocations, and deferred failures."""

import weakref

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cuda import dlpack, plans, step_queue
from tests.emulator import copy_to_gpu, emulate_gpu, use_cuda
from tests.emulator.arrays import Stream
from tests.fixtures.compare import get_parameters

NETWORK = bpgpu.Network([3, 8, 2], "sigmoid", seed=0)


@pytest.fixture(autouse=True)
def cuda_backend(monkeypatch):
    use_cuda(monkeypatch)


def make_batch(row_count=20, seed=0):
    rng = np.random.default_rng(seed)
    arrays = rng.normal(size=(row_count, 3)), rng.uniform(0.1, 0.9, (row_count, 2))
    return [array.astype(np.float32) for array in arrays]


def test_recurring_addresses_cost_one_graph_launch_per_step(monkeypatch):
    machine, trainer = emulate_gpu(monkeypatch), bpgpu.Trainer(NETWORK)
    batches = [list(map(copy_to_gpu, make_batch(seed=seed))) for seed in range(2)]
    for batch in batches * 2:
        trainer.step(*batch)
    machine.counts.clear()
    losses = [trainer.step(*batch) for batch in batches * 5]
    assert machine.counts == {"graph": 10}
    assert float(losses[-1]) < float(losses[1])


def test_new_addresses_and_sizes_cause_no_wait_or_copy(monkeypatch):
    machine, trainer = emulate_gpu(monkeypatch), bpgpu.Trainer(NETWORK)
    batches = [list(map(copy_to_gpu, make_batch(count))) for count in (20, 17, 32, 25)]
    trainer.step(*batches[0])
    machine.counts.clear()
    for batch in batches[1:]:
        trainer.step(*batch)
    assert set(machine.counts) == {"launch"}


@pytest.mark.parametrize("plan", ["fused", "tensor", "layerwise"])
def test_unawaited_steps_match_the_reference_across_log_blocks(plan, monkeypatch):
    monkeypatch.setattr(step_queue, "MAX_BLOCK_STEPS", 3)
    batches = [make_batch(count, count) for count in (20, 70, 31)]
    results = []
    for backend, convert in ("cuda", copy_to_gpu), ("reference", np.asarray):
        trainer = bpgpu.Trainer(NETWORK, schedule=bpgpu.Cosine(0.05, epochs=12), backend=backend)
        with plans.forced(plan):
            steps = [list(map(convert, batch)) for batch in batches] * 4
            losses = [trainer.step(*batch) for batch in steps]
        results.append(np.append(list(map(float, losses)), get_parameters(trainer.network)))
    assert results[0] == pytest.approx(results[1], abs=1e-5)


@pytest.mark.parametrize(
    ("plan", "precision"),
    [
        ("fused", "float32"),
        *((p, q) for p in ("tensor", "layerwise") for q in ("float32", "mixed")),
    ],
)
@pytest.mark.parametrize(
    ("index", "value"), [(0, np.nan), (0, np.inf), (1, np.nan), (1, 2), (2, -1), (2, np.nan)]
)
def test_invalid_values_skip_the_step_and_raise_at_the_next_wait(plan, precision, index, value):
    valid = [*make_batch(), np.ones(20, np.float32)]
    invalid = [array.copy() for array in valid]
    invalid[index].flat[7] = value
    trainer, expected = (bpgpu.Trainer(NETWORK, precision=precision) for _ in range(2))
    with plans.forced(plan):
        for target, batches in (trainer, [valid, invalid, valid]), (expected, [valid, valid]):
            for inputs, targets, weights in (map(copy_to_gpu, batch) for batch in batches):
                target.step(inputs, targets, pattern_weights=weights)
    with pytest.raises(bpgpu.InputError, match=r"Skipped 1 step .* step index 1"):
        trainer.predict(valid[0])
    assert (get_parameters(trainer.network) == get_parameters(expected.network)).all()


@pytest.mark.parametrize("plan", ["tensor", "layerwise"])
def test_mixed_precision_reports_inputs_beyond_float16(plan):
    (inputs, targets), trainer = make_batch(), bpgpu.Trainer(NETWORK, precision="mixed")
    inputs[3, 1] = 1e5
    with plans.forced(plan), pytest.raises(bpgpu.InputError, match="65,504"):
        float(trainer.step(copy_to_gpu(inputs), copy_to_gpu(targets)))


@pytest.mark.parametrize("targets", [[0, 2], [0, 0.5], [[1, 0], [0.5, 0.4]]])
def test_invalid_class_targets_are_reported(targets):
    trainer = bpgpu.Trainer(bpgpu.Network([3, 2], "softmax"))
    loss = trainer.step(copy_to_gpu(make_batch(2)[0]), copy_to_gpu(np.float32(targets)))
    with pytest.raises(bpgpu.InputError, match="invalid batch"):
        float(loss)


def test_failure_is_raised_by_a_later_step_if_nothing_waits(monkeypatch):
    monkeypatch.setattr(step_queue, "MAX_BLOCK_STEPS", 2)
    (inputs, targets), trainer = make_batch(), bpgpu.Trainer(NETWORK)
    trainer.step(copy_to_gpu(inputs * np.nan), copy_to_gpu(targets))
    batch = copy_to_gpu(inputs), copy_to_gpu(targets)
    with pytest.raises(bpgpu.InputError, match="step index 0"):
        [trainer.step(*batch) for _ in range(5)]
    assert np.isfinite(float(trainer.step(*batch)))


def test_steps_in_different_streams_stay_in_order(monkeypatch):
    machine, results = emulate_gpu(monkeypatch), []
    batch = list(map(copy_to_gpu, make_batch()))
    for streams in [machine.stream] * 4, [Stream(), Stream()] * 2:
        trainer = bpgpu.Trainer(NETWORK, schedule=bpgpu.Constant(0.1))
        for machine.stream in streams:
            trainer.step(*batch)
        machine.stream = Stream()
        results.append(get_parameters(trainer.network))
    assert (results[0] == results[1]).all()


def test_converted_batches_are_not_replayed():
    (inputs, targets), losses = make_batch(), []
    for dtype in np.float32, np.float64:
        trainer, device_inputs = bpgpu.Trainer(NETWORK), copy_to_gpu(inputs.astype(dtype))
        device_targets = copy_to_gpu(targets)
        for _ in range(4):
            device_inputs[...] = device_inputs * 2
            loss = trainer.step(device_inputs, device_targets)
        losses.append(float(loss))
    assert losses[0] == losses[1]


def test_converted_arrays_of_other_libraries_are_held_until_the_step_finishes(monkeypatch):
    emulate_gpu(monkeypatch)
    monkeypatch.setattr(dlpack, "get_signature", lambda arrays: None)  # As for JAX arrays.
    trainer, batch = bpgpu.Trainer(NETWORK), [copy_to_gpu(np.float64(a)) for a in make_batch()]
    reference, loss = weakref.ref(batch[0]), trainer.step(*batch)
    batch.clear()
    assert reference() is not None
    float(loss)
    assert reference() is None


@pytest.mark.parametrize("previous_steps", [0, 3], ids=["launches", "graph"])
def test_losses_belong_to_their_steps_after_an_interrupt(previous_steps, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    batch = list(map(copy_to_gpu, make_batch()))
    trainer, expected = bpgpu.Trainer(NETWORK), bpgpu.Trainer(NETWORK)
    for _ in range(previous_steps):
        trainer.step(*batch)
    with monkeypatch.context() as patch:
        patch.setattr(step_queue.StepQueue, "_finish_step", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(*batch)
    losses = [float(expected.step(*batch)) for _ in range(previous_steps + 3)]
    assert [float(trainer.step(*batch)) for _ in range(2)] == losses[-2:]


def test_rollback_in_another_stream_precedes_the_next_step(monkeypatch):
    machine, trainer = emulate_gpu(monkeypatch), bpgpu.Trainer(NETWORK)
    float(trainer.step(*make_batch()))
    machine.stream = Stream()
    trainer._stepper._roll_back_overflows()
    assert not machine.stream.queue


def test_host_batches_with_alternating_arguments_reuse_their_buffers(monkeypatch):
    machine, trainer = emulate_gpu(monkeypatch), bpgpu.Trainer(NETWORK)
    for _ in range(2):
        machine.counts.clear()
        for weights in None, np.ones(20, np.float32):
            trainer.step(*make_batch(), pattern_weights=weights)
    assert machine.counts["allocation"] == 0


def test_wrong_device_names_the_argument(monkeypatch):
    machine, (inputs, targets) = emulate_gpu(monkeypatch), make_batch()
    trainer, on_cpu = bpgpu.Trainer(NETWORK), bpgpu.Trainer(NETWORK, backend="cpu")
    with pytest.raises(bpgpu.InputError, match="targets is on the host, but inputs is on GPU 0"):
        trainer.step(copy_to_gpu(inputs), targets)
    trainer.step(copy_to_gpu(inputs), copy_to_gpu(targets))
    on_cpu.step(inputs, targets)
    for target in trainer, on_cpu:
        with pytest.raises(bpgpu.InputError, match="inputs is on GPU 1, but this Trainer"):
            target.step(machine.create_array(inputs, 1), machine.create_array(targets, 1))
        assert target.step_count == 1


def test_predict_and_gradient_answer_gpu_arrays_in_kind():
    batch, trainer = list(map(copy_to_gpu, make_batch())), bpgpu.Trainer(NETWORK)
    trainer.step(*batch)
    expected = bpgpu.recall(trainer.network, make_batch()[0], backend="reference")
    assert trainer.predict(batch[0]).get() == pytest.approx(expected, abs=1e-5)
    expected = bpgpu.gradient(NETWORK, make_batch()[0], backend="reference")
    assert bpgpu.gradient(NETWORK, batch[0], on_device=True).get() == pytest.approx(
        expected, abs=1e-12
    )
    assert bpgpu.gradient(NETWORK, batch[0]) == pytest.approx(expected, abs=1e-12)
