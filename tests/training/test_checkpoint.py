import multiprocessing
import time

import numpy as np
import pytest

import bpgpu
from bpgpu.storage.archive import open_archive, write_archive
from bpgpu.training.checkpoint import load_checkpoint
from tests.fixtures.compare import assert_same_bits
from tests.fixtures.systems import requires_fork

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

NETWORKS = [bpgpu.Network([3, width, 2], seed=width) for width in (5, 4)]
NETWORKS[0].masks[0][1, 2] = False
OPTIMIZERS = [bpgpu.Momentum(), bpgpu.FastProp(3.0), bpgpu.Adam(weight_decay=0.1)]
SCHEDULES = {
    "constant": bpgpu.Constant(),
    "control": bpgpu.LearnRateControl(300.0, warm_up=1),
    "accelerating": bpgpu.Accelerating(0.5, omega=1.3, maximum=5),
    "cosine": bpgpu.Cosine(),
}
METHODS = {"rprop": {"rule": bpgpu.Rprop()}} | {
    f"{type(optimizer).__name__}-{name}-{size}": {
        "rule": optimizer,
        "schedule": schedule,
        "batch_size": size,
    }
    for optimizer in OPTIMIZERS
    for name, schedule in SCHEDULES.items()
    for size in (None, 16)
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@pytest.fixture
def run_training(samples):
    def run_training(epochs=8, networks=NETWORKS, data=samples, **settings):
        return bpgpu.train_many(networks, *data, epochs, **{"validation": 0.2} | settings)

    return run_training


def assert_same_runs(actual, expected):
    for result, reference in zip(actual, expected, strict=True):
        assert_same_bits(result, reference)


@pytest.mark.parametrize("method", METHODS)
def test_resumed_run_is_bit_identical_to_uninterrupted_run(method, backend, run_training, path):
    settings = {"backend": backend, "patience": [None, 2], "keep": "last", **METHODS[method]}
    run_training(checkpoint=path, callback=lambda progress: progress.epoch == 4, **settings)
    assert_same_runs(run_training(resume=path, **settings), run_training(**settings))


def test_rate_control_resumes_from_any_epoch_including_rollback(run_training, path):
    settings = {"rule": bpgpu.FastProp(3.0), "schedule": bpgpu.LearnRateControl(1e4, warm_up=1)}
    uninterrupted = run_training(60, **settings)
    for epoch in range(61):
        run_training(epoch, checkpoint=path, **settings)
        assert_same_runs(run_training(60, resume=path, **settings), uninterrupted)


def test_unseeded_run_resumes_with_checkpoint_seed(run_training, path):
    first = [bpgpu.Network([3, 5, 2])]
    settings = {"batch_size": 8, "schedule": bpgpu.Constant()}
    run_training(4, first, checkpoint=path, **settings)
    resumed = run_training(8, [bpgpu.Network([3, 5, 2])], resume=path, **settings)
    assert_same_runs(resumed, run_training(8, first, **settings))


@requires_fork
def test_run_resumes_bit_identically_after_sigkill(run_training, tmp_path):
    settings = {"rule": bpgpu.Adam(), "batch_size": 16, "threads": 1}
    uninterrupted, epochs = run_training(60, **settings), set()
    for index, delay in enumerate(np.random.default_rng(0).uniform(0, 0.02, 50)):
        path = tmp_path / f"{index}.npz"
        options = {"checkpoint": bpgpu.Checkpoint(path, every_epochs=1), **settings}
        child = multiprocessing.get_context("fork").Process(
            target=run_training, args=[60], kwargs=options
        )
        child.start()
        while child.is_alive() and not path.exists():
            time.sleep(0.001)
        time.sleep(delay)
        child.kill()
        child.join()
        epochs.add(load_checkpoint(path).archive.header["epoch"])
        assert_same_runs(run_training(60, resume=path, **settings), uninterrupted)
    assert min(epochs) < 60


@requires_fork
def test_write_error_keeps_previous_checkpoint_and_training_continues(run_training, path, info_log):
    import resource

    def resume_on_full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        assert_same_runs(
            run_training(resume=path, checkpoint=bpgpu.Checkpoint(path, 1)), run_training()
        )
        assert f"Cannot write {path}" in info_log.text

    run_training(4, checkpoint=path)
    before = path.read_bytes()
    child = multiprocessing.get_context("fork").Process(target=resume_on_full_disk)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_checkpoints_are_written_at_epoch_interval(run_training, path):
    saved = []

    def record_epoch(progress):
        saved.append(path.exists() and load_checkpoint(path).archive.header["epoch"])

    run_training(checkpoint=bpgpu.Checkpoint(path, every_epochs=3), callback=record_epoch)
    assert saved == [False, False, 3, 3, 3, 6, 6, 6]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rule": bpgpu.Momentum(0.5)}, "different rule or schedule"),
        ({"precision": "float64"}, "different precision"),
        ({"validation": 0.3}, "different data or validation rows"),
        ({"pattern_weights": np.arange(40)}, "different data"),
        ({"networks": NETWORKS[::-1]}, "different layers"),
        ({"networks": NETWORKS[:1]}, "has 2 networks, expected 1"),
        ({"epochs": 3}, "at epoch 4, which exceeds epochs=3"),
    ],
)
def test_resume_rejects_different_settings(change, message, run_training, path):
    run_training(4, checkpoint=path)
    with pytest.raises(bpgpu.InputError, match=message):
        run_training(resume=path, **change)


def test_resume_rejects_data_with_one_modified_row(run_training, path, samples):
    run_training(4, checkpoint=path)
    for factors in ([1 + 1e-6, 1, 1], [-1, -1, 1]):
        inputs = samples[0].copy()
        inputs[23] *= factors
        with pytest.raises(bpgpu.InputError, match="different data"):
            run_training(data=(inputs, samples[1]), resume=path)


@pytest.mark.parametrize("name", ["epoch", "epochs", "identity", "weights", "stopping.reason"])
@pytest.mark.parametrize("invalid", [None, "text", 99])
def test_resume_rejects_invalid_field_with_valid_digest(name, invalid, run_training, path):
    run_training(4, checkpoint=path)
    with open_archive(path) as archive:
        pass
    if name in archive.header:
        archive.header[name] = -invalid if invalid == 99 else invalid
    elif invalid is None:
        del archive.arrays[name]
    else:
        archive.arrays[name] = np.full(2, invalid)
    write_archive(path, archive)
    with pytest.raises(bpgpu.ModelFileError, match="corrupt"):
        run_training(resume=path)
