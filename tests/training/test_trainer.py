"""`Trainer` on every backend. tests/backends/cuda/test_step_queue.py has the CUDA-only cases."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bpgpu
from tests.fixtures.compare import get_parameters

NETWORK = bpgpu.Network([3, 6, 5, 2], ["silu", "sigmoid", "linear"], seed=0)
NETWORK.masks[0][1, 2] = False
METHODS = [
    (bpgpu.Adam(weight_decay=0.01), bpgpu.Cosine(0.01, epochs=8)),
    (bpgpu.Momentum(), bpgpu.LearnRateControl(warm_up=1)),
    (bpgpu.FastProp(0.5), bpgpu.Accelerating()),
    (bpgpu.Rprop(), bpgpu.Constant()),
]


def make_batch(row_count=20, seed=0, outputs=2):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(row_count, 3)), rng.uniform(0.1, 0.9, (row_count, outputs))


def run_steps(trainer, seeds, **arrays):
    losses = [trainer.step(*make_batch(9 + 7 * (seed % 4), seed), **arrays) for seed in seeds]
    return [float(loss) for loss in losses]


@pytest.mark.parametrize(("rule", "schedule"), METHODS)
def test_steps_on_one_batch_match_train(backend, rule, schedule):
    settings = {"rule": rule, "schedule": schedule, "precision": "float64", "backend": backend}
    batch, weights = make_batch(), np.linspace(0, 2, 20)
    expected = bpgpu.train(NETWORK, *batch, 8, pattern_weights=weights, **settings)
    trainer = bpgpu.Trainer(NETWORK, **settings)
    losses = [trainer.step(*batch, pattern_weights=weights) for _ in range(8)]
    assert list(map(float, losses)) == pytest.approx(expected.history.loss, rel=1e-12)
    assert get_parameters(trainer.network) == pytest.approx(get_parameters(expected), abs=1e-12)
    assert trainer.network.weights[0][1, 2] == 0
    assert (trainer.step_count, trainer.backend) == (8, backend)


@pytest.mark.parametrize(
    ("loss", "activation"),
    [
        ("huber:0.1", "linear"),
        ("quantile:0.9", "linear"),
        ("poisson", "softplus"),
        ("bce", "sigmoid"),
        (None, "softmax"),
    ],
)
def test_each_loss_matches_train(backend, loss, activation):
    network, (inputs, targets) = bpgpu.Network([3, 4, 2], ["sech", activation], 0), make_batch()
    targets = targets.argmax(axis=1) if activation == "softmax" else targets
    settings = {"loss": loss, "rule": bpgpu.Adam(), "schedule": bpgpu.Constant(0.01)}
    expected = bpgpu.train(network, inputs, targets, 3, backend="reference", **settings)
    trainer = bpgpu.Trainer(network, backend=backend, **settings)
    losses = [float(trainer.step(inputs, targets)) for _ in range(3)]
    assert losses == pytest.approx(expected.history.loss, rel=1e-5)


def test_members_match_separate_trainers(backend):
    networks = [bpgpu.Network([3, width, 2], "relu", seed=width) for width in (4, 7)]
    schedules = [bpgpu.Constant(0.01), bpgpu.Constant(0.003)]
    together = bpgpu.Trainer(networks, schedule=schedules, precision="float64", backend=backend)
    run_steps(together, range(5))
    losses, inputs = np.asarray(together.step(*make_batch())), make_batch()[0]
    for index, network in enumerate(networks):
        alone = bpgpu.Trainer(
            network, schedule=schedules[index], precision="float64", backend="reference"
        )
        run_steps(alone, range(5))
        assert float(alone.step(*make_batch())) == pytest.approx(losses[index], rel=1e-11)
        assert together.network[index].layers == network.layers
        assert together.predict(inputs)[index] == pytest.approx(alone.predict(inputs), abs=1e-11)


def test_predict_follows_the_weights(backend):
    trainer, inputs = bpgpu.Trainer(NETWORK, backend=backend), make_batch()[0]
    for seed in range(3):
        expected = bpgpu.recall(trainer.network, inputs, backend="reference")
        assert trainer.predict(inputs) == pytest.approx(expected, abs=1e-5)
        run_steps(trainer, [seed])
    with pytest.raises(bpgpu.InputError, match="inputs must be finite"):
        trainer.predict([[0, np.nan, 0]])


@pytest.mark.parametrize(("rule", "schedule"), METHODS)
def test_saved_and_pickled_trainers_resume_bitwise(backend, rule, schedule, tmp_path):
    trainer = bpgpu.Trainer(
        NETWORK, rule=rule, schedule=schedule, loss="huber:0.5", backend=backend
    )
    run_steps(trainer, range(4))
    trainer.save(tmp_path / "state.npz")
    bpgpu.load(tmp_path / "state.npz").save(tmp_path / "again.npz")
    copies = [bpgpu.load(tmp_path / "again.npz"), pickle.loads(pickle.dumps(trainer))]
    copies.append(copy.deepcopy(trainer))
    expected = run_steps(trainer, range(4, 9))
    for resumed in copies:
        assert run_steps(resumed, range(4, 9)) == expected
        assert (get_parameters(resumed.network) == get_parameters(trainer.network)).all()
        assert (resumed.step_count, resumed.backend) == (9, backend)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"inputs": np.zeros((20, 4))}, r"inputs must have shape \(samples, 3\)"),
        ({"inputs": np.zeros((20, 3), complex)}, "inputs .* complex128"),
        ({"inputs": np.zeros((0, 3)), "targets": np.zeros((0, 2))}, "inputs must have at least"),
        ({"inputs": np.full((20, 3), np.nan)}, "inputs must be finite"),
        ({"targets": np.zeros((19, 2))}, "inputs and targets"),
        ({"targets": np.full((20, 2), np.inf)}, "targets must be finite"),
        ({"pattern_weights": -np.ones(20)}, "pattern_weights must not be negative"),
        ({"target_jacobian": np.zeros((20, 3, 2))}, r"target_jacobian .* \(20, 2, 3\), got"),
        ({"target_jacobian": np.full((20, 2, 3), np.nan)}, "target_jacobian must be finite"),
        ({"sample_weight": np.ones(20)}, "it is 'pattern_weights'"),
    ],
)
def test_invalid_batch_raises_and_changes_no_state(backend, changes, message):
    trainer, expected = (bpgpu.Trainer(NETWORK, backend=backend) for _ in range(2))
    arrays = dict(zip(["inputs", "targets"], make_batch(), strict=True)) | changes
    for seed in range(2):
        with pytest.raises(bpgpu.InputError, match=message):
            trainer.step(**arrays)
        assert run_steps(trainer, [seed]) == run_steps(expected, [seed])
    assert (get_parameters(trainer.network) == get_parameters(expected.network)).all()
    assert trainer.step_count == 2


@pytest.mark.parametrize("learning_rate", [1e6, 1e39], ids=["loss", "weights"])
def test_divergence_restores_the_last_finite_weights_of_that_member(backend, learning_rate):
    network, batch = bpgpu.Network([3, 4, 2], "linear", seed=0), make_batch()
    schedules = [bpgpu.Constant(0.01), bpgpu.Constant(learning_rate)]
    trainer = bpgpu.Trainer(
        [network] * 2, rule=bpgpu.Momentum(), schedule=schedules, backend=backend
    )
    history = []

    def run_until_error():
        for _ in range(50):
            history.append(trainer.network[1])
            float(trainer.step(*batch))

    with pytest.raises(bpgpu.DivergenceError, match=r"networks at indices \[1\]"):
        run_until_error()
    stable, restored = trainer.network
    assert any(np.allclose(get_parameters(restored), get_parameters(x), 1e-6) for x in history[-2:])
    assert np.isfinite(bpgpu.recall(restored, batch[0], precision="float64")).all()
    settings = {"rule": bpgpu.Momentum(), "schedule": schedules[0]}
    expected = bpgpu.train(network, *batch, trainer.step_count, **settings)
    assert get_parameters(stable) == pytest.approx(get_parameters(expected), abs=1e-5)


def test_rate_control_recovers_from_a_non_finite_loss(backend):
    network, batch = bpgpu.Network([3, 4, 2], "linear", seed=0), make_batch()
    schedule = bpgpu.LearnRateControl(1e12, maximum=1e12)
    trainer = bpgpu.Trainer(network, rule=bpgpu.Momentum(), schedule=schedule, backend=backend)
    losses = [float(trainer.step(*batch)) for _ in range(70)]
    assert losses[-1] < losses[0] / 2


def test_zero_sample_weights_skip_the_update(backend):
    trainer = bpgpu.Trainer(NETWORK, precision="float64", backend=backend)
    before = get_parameters(trainer.network)
    assert float(trainer.step(*make_batch(), pattern_weights=np.zeros(20))) == 0
    assert (get_parameters(trainer.network) == before).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": bpgpu.LevenbergMarquardt()}, "first-order"),
        ({"schedule": bpgpu.Cosine(0.1)}, r"Cosine\(epochs="),
        ({"jacobian_weight": -1}, "jacobian_weight"),
        ({"lr": 0.1}, "schedule"),
        ({"precision": "half"}, "precision"),
    ],
)
def test_invalid_settings_raise(settings, message):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.Trainer(NETWORK, **settings)


def test_trainer_file_is_not_a_table_model(cli, tmp_path):
    bpgpu.Trainer(NETWORK).save(tmp_path / "state.npz")
    (tmp_path / "rows.csv").write_text("a,b,c\n1,2,3\n")
    assert "Trainer" in cli("predict state.npz rows.csv", status=1).err


def test_steps_from_several_threads_match_sequential_steps():
    batch, (shared, expected) = make_batch(3000), (bpgpu.Trainer(NETWORK) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        losses = list(pool.map(lambda _: shared.step(*batch).item(), range(200)))
    assert sorted(losses) == sorted(expected.step(*batch).item() for _ in range(200))
