import numpy as np
import pytest

import bpgpu
from bpgpu.optim.shuffle import compute_epoch_keys, permute_indices
from bpgpu.optim.step_parameters import StepParameters
from tests.fixtures.compare import assert_close

NETWORK = bpgpu.Network([3, 5, 2], seed=0)


def simulate_schedule(schedule, losses):
    """Return the learning rate and momentum that `schedule` sets for each of `losses`."""
    optimizer = bpgpu.Momentum(0.8)
    step_params = StepParameters([optimizer], [schedule.get_initial_rate(optimizer)])
    scheduler, rows = schedule.scheduler_class([schedule], step_params, len(losses)), []
    for epoch, loss in enumerate(losses):
        scheduler.step(epoch, np.array([loss], float), None)
        rows.append((step_params.learning_rate.item(), step_params.momentum.item()))
    return np.transpose(rows).tolist()


def test_accelerating_matches_published_rates():
    rates, _ = simulate_schedule(bpgpu.Accelerating(), np.ones(4400))
    assert_close(rates[:3], [0.01, 0.01001, 0.01002001], 1e-15)
    assert rates[4319] < 0.75 == rates[4320] == rates[-1]  # ln 75 / ln 1.001 = 4319.6


def test_accelerating_zeroes_momentum_from_loss_increase_until_decrease():
    _, momenta = simulate_schedule(
        bpgpu.Accelerating(), [100, 100.9, 102, 102.1, 102.1, 102, 102.5]
    )
    assert momenta == [0.8, 0.8, 0, 0, 0, 0.8, 0.8]


def test_cosine_decays_over_run_length_or_epochs_parameter():
    assert_close(simulate_schedule(bpgpu.Cosine(0.4), [1] * 3)[0], [0.4, 0.3, 0.1], 1e-15)
    schedule = bpgpu.Cosine(0.5, final=0.1, epochs=2)
    assert_close(simulate_schedule(schedule, [1] * 4)[0], [0.5, 0.3, 0.1, 0.1], 1e-15)


def test_rate_control_adapts_to_loss_ratio_after_warm_up():
    slow, fast = 0.9999 ** np.arange(8), 0.5 ** np.arange(1, 4)
    rates, _ = simulate_schedule(bpgpu.LearnRateControl(0.1, warm_up=4), [*slow, *fast, 0.14])
    assert np.sign(np.diff(rates)).tolist() == [0, 0, 0, 1, 1, 1, 1, 0, 0, 0, -1]


def test_rate_control_clamps_rate_to_minimum_and_maximum():
    losses = [*0.9999 ** np.arange(100), *1.01 ** np.arange(100)]
    rates, _ = simulate_schedule(bpgpu.LearnRateControl(0.1, minimum=0.01, maximum=0.3), losses)
    assert (min(rates), max(rates)) == (0.01, 0.3)


@pytest.mark.parametrize("output", ["sigmoid", "linear"])
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_rate_control_recovers_from_rate_scaled_by_1000(output, factor, samples):
    networks = [bpgpu.Network([3, 8, 2], ["sigmoid", output], seed) for seed in range(8)]

    def compute_rmses(rate):
        results = bpgpu.train_many(networks, *samples, 1500, schedule=bpgpu.LearnRateControl(rate))
        assert {result.stop_reason for result in results} == {"epochs"}
        return np.array([result.rms for result in results])

    baseline, actual = compute_rmses(1.0), compute_rmses(factor)
    assert np.median(actual) < 1.5 * np.median(baseline)
    assert actual.max() < samples[1].std(axis=0).mean() / 3


@pytest.mark.parametrize(("loss_ratio", "expected"), [(0.99, 2.0), (1.01, 0.0)])
def test_rate_control_disables_fast_prop_only_after_repeated_loss_increases(loss_ratio, expected):
    schedule, step_params = bpgpu.LearnRateControl(), StepParameters([bpgpu.FastProp(2.0)], [0.1])
    scheduler = schedule.scheduler_class([schedule], step_params, 30)
    for epoch in range(30):
        scheduler.step(epoch, np.array([loss_ratio**epoch]), None)
    assert step_params.fast_prop.item() == expected


def test_rate_control_prevents_fast_prop_divergence(samples):
    noisy = 10 * samples[1] + np.random.default_rng(0).normal(0, 2, (40, 2))
    network = bpgpu.Network([3, 5, 2], ["symmetric_tanh", "linear"], seed=0)
    controlled, uncontrolled = (
        bpgpu.train(network, samples[0], noisy, 1000, rule=bpgpu.FastProp(3), schedule=schedule)
        for schedule in (bpgpu.LearnRateControl(0.02), bpgpu.Constant(0.02))
    )
    assert (controlled.stop_reason, uncontrolled.stop_reason) == ("epochs", "diverged")
    assert controlled.rms < np.sqrt(noisy.var(axis=0).mean())


def test_history_records_learning_rate_of_each_update(samples):
    history = bpgpu.train(NETWORK, *samples, 3, schedule=bpgpu.Cosine(0.4)).history
    assert_close(history.learn_rate, [0.4, 0.3, 0.1], 1e-15)


@pytest.mark.parametrize("count", [1, 2, 3, 64, 65, 1009])
def test_permute_indices_returns_permutation(count):
    key = compute_epoch_keys(np.array([7], np.uint64), 0)[0]
    assert sorted(permute_indices(np.arange(count), count, key)) == list(range(count))


def test_first_shuffled_index_is_uniform_across_epochs():
    keys = [compute_epoch_keys(np.array([7], np.uint64), epoch)[0] for epoch in range(1000)]
    counts = np.bincount([permute_indices(np.arange(1), 10, key).item() for key in keys])
    assert np.abs(counts - 100).max() < 40
