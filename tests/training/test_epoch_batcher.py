"""Blocks of epochs, compared with the single-epoch loop, which any callback enables."""

import time

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cuda import plans
from bpgpu.optim.schedules import Schedule, Scheduler
from bpgpu.training import checkpoint, epoch_batcher
from tests.emulator import use_cuda
from tests.fixtures.compare import assert_same_bits

SIGMOID = [bpgpu.Network([3, 4, 2], seed=seed) for seed in range(3)]
LINEAR = [bpgpu.Network([3, 4, 2], "linear", seed=seed) for seed in (1, 0, 0)]
ADAM = bpgpu.Adam()
OPTIMIZERS = [bpgpu.Momentum(), bpgpu.Adam(weight_decay=0.1), bpgpu.Rprop()]
CASES = {
    "constant": (SIGMOID, {"rule": OPTIMIZERS, "schedule": bpgpu.Constant()}),
    "cosine": (SIGMOID, {"rule": OPTIMIZERS[1], "schedule": bpgpu.Cosine(0.3), "validation": 0.2}),
    "goal": (SIGMOID, {"rule": ADAM, "schedule": bpgpu.Constant(0.03), "goal": [0.14, 0.1, 0]}),
    "patience": (
        SIGMOID,
        {"rule": bpgpu.Rprop(), "validation": [0.2, None, 0.5], "patience": 9, "monitor": "rms"},
    ),
    "divergence": (
        LINEAR,
        {"rule": bpgpu.Momentum(0.0), "schedule": [bpgpu.Constant(r) for r in (0.1, 1.2, 1.25)]},
    ),
    "saturation": (SIGMOID, {"rule": ADAM, "schedule": [bpgpu.Constant(r) for r in (6, 2, 4)]}),
}
STOP_REASONS = {
    "divergence": "diverged",
    "saturation": "diverged",
    "cosine": "epochs",
    "constant": "epochs",
}


@pytest.fixture
def block_sizes(monkeypatch):
    """The epoch count of each block, with a minimum block size of 2 and no limit on duration."""
    sizes, run_block = [], epoch_batcher.EpochBatcher.run_block
    monkeypatch.setattr(epoch_batcher, "MAX_BLOCK_SECONDS", 1e6)
    monkeypatch.setattr(epoch_batcher, "MIN_BLOCK_EPOCHS", 2)
    monkeypatch.setattr(
        epoch_batcher.EpochBatcher,
        "run_block",
        lambda *args: sizes.append(run_block(*args)) or sizes[-1],
    )
    return sizes


@pytest.fixture
def assert_batching_invariant(samples, block_sizes, monkeypatch, tmp_path):
    """A function that asserts bit-identical results and checkpoints with and without blocks."""
    saved = []

    def record_archive(path, archive):
        saved.append({name: array.tobytes() for name, array in archive.arrays.items()})

    def assert_batching_invariant(networks, epochs=45, **settings):
        # Forces the history buffer to be reallocated during the run.
        monkeypatch.setattr("bpgpu.training.history_recorder.MAX_INITIAL_BYTES", 0)
        settings["checkpoint"] = bpgpu.Checkpoint(tmp_path / "run.npz", every_epochs=37)
        actual = bpgpu.train_many(networks, *samples, epochs, **settings)
        count, sizes = len(saved), block_sizes.copy()
        expected = bpgpu.train_many(networks, *samples, epochs, callback=id, **settings)
        assert max(sizes) > 1
        assert block_sizes == sizes
        for batched, unbatched in zip(saved[:count], saved[count:], strict=True):
            assert [name for name in unbatched if batched[name] != unbatched[name]] == []
        for batched, unbatched in zip(actual, expected, strict=True):
            assert_same_bits(batched, unbatched)
        return actual

    monkeypatch.setattr(checkpoint, "write_archive", record_archive)
    return assert_batching_invariant


@pytest.mark.parametrize("case", CASES)
def test_batched_results_and_checkpoints_are_bit_identical(
    assert_batching_invariant, backend, case
):
    networks, settings = CASES[case]
    results = assert_batching_invariant(networks, backend=backend, **settings)
    reason = STOP_REASONS.get(case, case)
    stop_epochs = [result.epochs for result in results if result.stop_reason == reason]
    assert max(stop_epochs) > 2


def test_single_saturated_member_stops_at_same_epoch_when_batched(assert_batching_invariant):
    settings = {"rule": ADAM, "schedule": bpgpu.Constant(6), "backend": "reference"}
    assert (
        assert_batching_invariant(SIGMOID[:1], **settings)[0].stop_reason
        == bpgpu.StopReason.DIVERGED
    )


def test_batched_layerwise_streaming_run_is_bit_identical(assert_batching_invariant, monkeypatch):
    use_cuda(monkeypatch)
    with plans.forced("layerwise"):
        assert_batching_invariant(SIGMOID, 20, backend="cuda", memory=640, **CASES["cosine"][1])


def test_batched_multithreaded_run_is_bit_identical(block_sizes):
    inputs, targets = np.random.default_rng(0).random((2, 3000, 20))
    args = [bpgpu.Network([20, 110, 20], seed=seed) for seed in range(2)], inputs, targets, 20
    settings = {"rule": ADAM, "schedule": bpgpu.Cosine(), "backend": "cpu", "validation": 0.2}
    actual = bpgpu.train_many(*args, **settings)
    assert max(block_sizes) > 1
    for batched, unbatched in zip(
        actual, bpgpu.train_many(*args, callback=id, **settings), strict=True
    ):
        assert_same_bits(batched, unbatched)


def test_time_limit_stops_batched_run(samples):
    settings = {"schedule": bpgpu.Constant(), "backend": "cpu"}
    bpgpu.train(SIGMOID[0], *samples, 1, **settings)
    start = time.monotonic()
    result = bpgpu.train(SIGMOID[0], *samples, 10**9, time_limit=0.05, **settings)
    assert result.stop_reason == bpgpu.StopReason.TIME_LIMIT
    assert time.monotonic() - start < 1


def test_custom_scheduler_steps_every_epoch(samples):
    class HalvingScheduler(Scheduler):
        def step(self, epoch, loss, failed):
            self.step_params.learning_rate[:] = 0.5 ** (epoch // 50)

    schedule = type("Steps", (Schedule,), {"scheduler_class": HalvingScheduler})()
    result = bpgpu.train(SIGMOID[0], *samples, 200, schedule=schedule, backend="cpu")
    assert result.history.learn_rate.tolist() == np.repeat([1, 0.5, 0.25, 0.125], 50).tolist()
