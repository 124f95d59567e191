"""`bpgpu tune` and stored plans, with mocked timings."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import bpgpu
from bpgpu.backends.cuda import plans, stored_plans, tuning
from bpgpu.backends.cuda.design import Task
from bpgpu.errors import InputError
from tests.backends.cuda.jobs import SMALL, make_architecture

NETWORK = bpgpu.Network(SMALL.sizes, SMALL.activations, seed=0)
TASK = Task(SMALL, "mixed")


@pytest.fixture(autouse=True)
def plan_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("BPGPU_PLAN_DIR", str(tmp_path / "plans"))
    return tmp_path / "plans"


def mock_timings(monkeypatch, seconds):
    """Mock the timer to run each benchmark once and return the next value of `seconds`."""
    times = iter(seconds)
    monkeypatch.setattr(
        tuning, "_measure_seconds", lambda gpu, run: (run(), gpu.synchronize(), next(times))[-1]
    )


def store_kernel(spec, kernel="layerwise", task=TASK, samples=1000, members=1):
    stored_plans.create_plan_directory()
    return stored_plans.store_plan(task, spec, samples, members, kernel)


def test_tune_stores_fastest_plan_and_training_uses_it(machine, monkeypatch):
    mock_timings(monkeypatch, itertools.chain([3, 1], itertools.repeat(2)))
    training, inference = bpgpu.tune(NETWORK, 200, precision="mixed", plan_count=1)
    default, fastest, *_ = training.samples_per_second
    assert (training.kernel, training.samples_per_second[fastest]) == (fastest, 200)
    assert default == plans.candidates(TASK, machine.spec, 200)[0].kernel
    assert inference.kernel == next(iter(inference.samples_per_second))
    assert plans.choose_plan(TASK, machine.spec, 200).kernel == fastest

    inputs, targets = np.random.default_rng(0).random((2, 200, 4))

    def train_weights():
        settings = {"backend": "cuda", "precision": "mixed"}
        return bpgpu.train(NETWORK, inputs, targets[:, :2], 3, **settings).network.weights[0]

    tuned = train_weights()
    with plans.forced(fastest):
        assert np.array_equal(train_weights(), tuned)


def test_tune_keeps_default_plan_below_minimum_speedup(machine, monkeypatch):
    mock_timings(monkeypatch, itertools.chain([1], itertools.repeat(0.99)))
    training, _ = bpgpu.tune(NETWORK, 200, precision="mixed", batch_size=3, plan_count=1)
    assert training.kernel == plans.candidates(TASK, machine.spec, 3)[0].kernel


@pytest.mark.parametrize(
    ("changes", "is_used"),
    [
        ({}, True),
        ({"samples": 3000}, True),
        ({"task": Task(make_architecture(4, 8, 2), "mixed")}, True),
        ({"samples": 5000}, False),
        ({"members": 8}, False),
        ({"task": Task(SMALL, "float32")}, False),
        ({"task": Task(SMALL, "mixed", training=False)}, False),
        ({"task": Task(make_architecture(4, 9, 2), "mixed")}, False),
        ({"kernel": "a kernel of another version"}, False),
    ],
    ids=str,
)
def test_stored_plan_applies_only_to_similar_workloads(machine, changes, is_used):
    store_kernel(machine.spec, **changes)
    assert (plans.choose_plan(TASK, machine.spec, 1000).kernel == "layerwise") == is_used


def test_stored_plan_is_ignored_on_other_device_or_when_forced(machine):
    store_kernel(machine.spec)
    assert plans.choose_plan(TASK, replace(machine.spec, name="Other"), 1000).config
    with plans.forced("fused"):
        assert plans.choose_plan(TASK, machine.spec, 1000).config


@pytest.mark.parametrize(
    "content", [b"", b"[1]", b'{"subject":"","patterns":0,"members":1,"kernel":""}']
)
def test_corrupt_plan_file_is_logged_and_ignored(machine, caplog, content):
    path = store_kernel(machine.spec)
    path.write_bytes(content)
    assert plans.choose_plan(TASK, machine.spec, 1000).config
    assert str(path) in caplog.text


def test_unwritable_plan_directory_raises_before_timing(machine, plan_directory):
    plan_directory.write_text("a file")
    with pytest.raises(InputError, match="BPGPU_PLAN_DIR"):
        bpgpu.tune(NETWORK, 200)
    assert not machine.launched


def test_tune_command_stores_training_and_inference_plans(machine, cli, plan_directory):
    results = cli("tune 4,8,2 --samples 70 --precision mixed --plan-count 1 --json").parse_json()
    assert [result["work"] for result in results] == ["training", "inference"]
    assert all(rate > 0 for result in results for rate in result["samples_per_second"].values())
    assert {result["path"] for result in results} == set(map(str, plan_directory.iterdir()))
    assert cli("tune 4-8-2 --samples 70 --precision mixed --plan-count 1").out.count("\n* ") == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.npz --samples 9", "two or more sizes"),
        ("4,8,2 --samples 9 --transfer relu,relu,relu", "3 names"),
        ("4,8,2 --samples 9 --precision half", "precision"),
    ],
)
def test_tune_command_reports_invalid_argument(machine, cli, arguments, message):
    assert message in cli(f"tune {arguments}", status=1).err
