import subprocess
import sys

import numpy as np
import pytest
from scipy import sparse

import bpgpu
from tests.fixtures.compare import assert_close, assert_same_bits, get_parameters

NETWORK = bpgpu.Network([3, 5, 2], seed=0)
CONSTANT_RATE = {"schedule": bpgpu.Constant(0.5), "precision": "float64"}


def compute_rmse(network, inputs, targets):
    outputs = bpgpu.recall(network, inputs, backend="reference", precision="float64")
    return np.sqrt(np.mean((outputs - targets) ** 2))


def test_history_starts_at_initial_weights_and_metrics_match_final_weights(backend, samples):
    initial_params = get_parameters(NETWORK)
    result = bpgpu.train(NETWORK, *samples, 7, backend=backend, **CONSTANT_RATE)
    assert (get_parameters(NETWORK) == initial_params).all()
    assert (len(result.history), result.epochs, result.stop_reason) == (7, 7, "epochs")
    assert result.history.validation_rms is None
    assert_close(result.history.rms[0], compute_rmse(NETWORK, *samples), 1e-12)
    assert_close(result.rms, compute_rmse(result.network, *samples), 1e-12)


def test_zero_epochs_evaluates_without_updating(samples):
    result = bpgpu.train(NETWORK, *samples, 0, **CONSTANT_RATE)
    assert (get_parameters(result) == get_parameters(NETWORK)).all()
    assert_close(result.rms, compute_rmse(NETWORK, *samples), 1e-12)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_result_has_best_validation_weights_and_their_metrics(batch_size, samples):
    inputs, targets = samples
    validation = inputs, (targets + bpgpu.recall(NETWORK, inputs)) / 2
    settings = {"validation": validation, "batch_size": batch_size, **CONSTANT_RATE}
    best = bpgpu.train(NETWORK, *samples, 200, **settings)
    assert 0 < best.kept_epoch == best.history.validation_rms.argmin() < 199
    assert_close(best.validation_rms, compute_rmse(best.network, *validation), 1e-12)
    assert_close(best.rms, compute_rmse(best.network, *samples), 1e-12)
    last = bpgpu.train(NETWORK, *samples, 200, keep="last", **settings)
    expected = bpgpu.train(NETWORK, *samples, 200, batch_size=batch_size, **CONSTANT_RATE)
    assert_close(get_parameters(last), get_parameters(expected), 1e-12)


@pytest.mark.parametrize(
    ("validation", "validation_rows"),
    [
        (bpgpu.HoldOut(0.25, "first"), range(10)),
        (bpgpu.HoldOut(0.25, "last"), range(30, 40)),
        (bpgpu.Split(range(1, 40, 2), list(range(0, 40, 2))), range(0, 40, 2)),
    ],
)
def test_validation_rows_are_evaluated_and_excluded_from_training(
    validation, validation_rows, backend, samples
):
    mask = np.isin(np.arange(40), validation_rows)
    settings = {"keep": "last", "backend": backend, **CONSTANT_RATE}
    actual = bpgpu.train(NETWORK, *samples, 5, validation=validation, **settings)
    expected = bpgpu.train(NETWORK, *(part[~mask] for part in samples), 5, **settings)
    assert_close(get_parameters(actual), get_parameters(expected), 1e-12)
    assert_close(
        actual.validation_rms, compute_rmse(actual.network, *(p[mask] for p in samples)), 1e-12
    )


def test_random_holdout_depends_on_seed(samples):
    def compute_validation_rmse(validation):
        return bpgpu.train(NETWORK, *samples, 0, validation=validation).validation_rms

    assert (
        compute_validation_rmse(0.2)
        == compute_validation_rmse(bpgpu.HoldOut(0.2, seed=0))
        != compute_validation_rmse(bpgpu.HoldOut(0.2, seed=1))
    )


def test_integer_sample_weights_equal_repeated_rows(backend, samples):
    repeat_counts = np.arange(40) % 3
    weighted = bpgpu.train(
        NETWORK, *samples, 5, pattern_weights=repeat_counts, backend=backend, **CONSTANT_RATE
    )
    repeated = bpgpu.train(
        NETWORK, *(p.repeat(repeat_counts, axis=0) for p in samples), 5, **CONSTANT_RATE
    )
    assert_close(get_parameters(weighted), get_parameters(repeated), 1e-12)
    assert_close(weighted.history.rms, repeated.history.rms, 1e-12)


def test_oversized_mini_batch_equals_full_batch(backend, samples):
    batched = bpgpu.train(NETWORK, *samples, 5, batch_size=1000, backend=backend, **CONSTANT_RATE)
    assert_close(
        get_parameters(batched),
        get_parameters(bpgpu.train(NETWORK, *samples, 5, **CONSTANT_RATE)),
        1e-12,
    )


def test_early_stopping_counts_epochs_from_best_epoch(samples):
    validation = samples[0], (samples[1] + bpgpu.recall(NETWORK, samples[0])) / 2
    result = bpgpu.train(
        NETWORK, *samples, 500, validation=validation, patience=30, **CONSTANT_RATE
    )
    assert (result.stop_reason, result.epochs) == ("patience", result.kept_epoch + 30)


@pytest.mark.parametrize("batch_size", [None, 8])
def test_goal_stops_at_first_epoch_below_threshold(batch_size, samples):
    result = bpgpu.train(NETWORK, *samples, 5000, goal=0.1, batch_size=batch_size, **CONSTANT_RATE)
    assert result.stop_reason == "goal"
    assert compute_rmse(result.network, *samples) <= 0.1 < result.history.rms[:-1].min()


def test_time_limit_stops_training(samples):
    result = bpgpu.train(NETWORK, *samples, 10**12, time_limit=0.02, backend="cpu")
    assert result.stop_reason == "time_limit"


def test_callback_runs_every_epoch_and_can_stop_training(samples):
    rmses = []

    def record_rmse(progress):
        rmses.append(progress.rms)
        return progress.epoch == 4

    result = bpgpu.train(NETWORK, *samples, 100, callback=record_rmse, **CONSTANT_RATE)
    assert (result.stop_reason, result.epochs) == ("callback", 4)
    assert rmses == result.history.rms.tolist()
    assert (
        get_parameters(result) == get_parameters(bpgpu.train(NETWORK, *samples, 4, **CONSTANT_RATE))
    ).all()


@pytest.mark.parametrize("batch_size", [None, 8])
def test_each_member_matches_separately_trained_network(batch_size, backend, samples):
    networks = [bpgpu.Network([3, width, 2], seed=width) for width in (5, 2, 4, 3)]
    networks[2].masks[0][0] = False
    per_member = {
        "rule": [bpgpu.Adam(), bpgpu.FastProp(), bpgpu.Momentum(0.1), bpgpu.Momentum()],
        "schedule": [bpgpu.Constant(rate) for rate in (0.05, 0.3, 1e6, 0.5)],
        "validation": [0.2, None, bpgpu.HoldOut(0.5, "last"), None],
        "patience": [2, None, None, None],
        "goal": [None, None, None, 0.5],
    }
    shared = {"batch_size": batch_size, "precision": "float64"}
    results = bpgpu.train_many(networks, *samples, 8, backend=backend, **per_member, **shared)
    assert [result.stop_reason for result in results[1:]] == ["epochs", "diverged", "goal"]
    for index, actual in enumerate(results):
        settings = {name: values[index] for name, values in per_member.items()}
        expected = bpgpu.train(networks[index], *samples, 8, **settings, **shared)
        assert (actual.stop_reason, actual.epochs) == (expected.stop_reason, expected.epochs)
        assert_close(get_parameters(actual), get_parameters(expected), 1e-10)
        assert_close(actual.rms, expected.rms, 1e-10)


@pytest.mark.parametrize("schedule", [bpgpu.LearnRateControl, bpgpu.Accelerating])
def test_diverging_member_does_not_affect_other_members(schedule, samples):
    network = bpgpu.Network([3, 5, 2], ["relu", "linear"], seed=0)
    stable, unstable = schedule(0.01), schedule(1e6, maximum=1e6)
    actual, expected = (
        bpgpu.train_many([network] * 2, *samples, 300, schedule=[stable, other])[0]
        for other in (unstable, stable)
    )
    assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda a: a.astype(">f4"),
        lambda a: np.hstack([a, a]).astype("f4")[:, : a.shape[1]],
        lambda a: a.astype("f4").repeat(2, axis=1)[:, ::2],
        lambda a: a[::-1].astype("f4")[::-1],
    ],
    ids=["fortran", "lists", "big-endian", "columns", "strided", "reversed"],
)
def test_array_layout_and_dtype_do_not_change_result(convert, samples):
    actual = bpgpu.train(NETWORK, *map(convert, samples), 3)
    assert_same_bits(actual, bpgpu.train(NETWORK, *samples, 3))


def create_invalid_array(value, columns):
    array = np.full((40, columns), 0.5)
    array[17, 1] = value
    return array


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"inputs": create_invalid_array(np.nan, 3)},
            r"inputs must be finite, but \[17, 1\] is NaN",
        ),
        ({"inputs": create_invalid_array(1e300, 3)}, "too large for float32"),
        (
            {"targets": create_invalid_array(np.inf, 2)},
            r"targets must be finite, but \[17, 1\] is inf",
        ),
        ({"inputs": np.zeros((39, 3))}, r"shapes \(39, 3\) and \(40, 2\)"),
        ({"inputs": np.zeros((40, 4))}, r"\(samples, 3\), got \(40, 4\)"),
        ({"inputs": np.zeros((0, 3)), "targets": np.zeros((0, 2))}, "at least one row"),
        ({"inputs": [["a", "b", "c"]] * 40}, "array of numbers"),
        ({"inputs": [[1, 2, 3], [1]]}, r"rectangular.*[^.]\. Their type is .*For a table"),
        ({"inputs": sparse.csr_array((40, 3))}, "toarray"),
        ({"inputs": np.ma.masked_equal(create_invalid_array(9, 3), 9)}, "some elements are masked"),
        ({"pattern_weights": -np.ones(40)}, "negative"),
        ({"pattern_weights": np.zeros(40)}, "all zero"),
        ({"pattern_weights": np.ones(3)}, r"pattern_weights must have .* \(40\), got 3"),
        ({"epochs": -1}, "epochs must be"),
        ({"batch_size": -1}, "batch_size must be"),
        ({"rule": "adam"}, "rule must be an object"),
        ({"rule": [bpgpu.Adam()] * 2}, r"rule must have one value per network \(1\), got 2"),
        ({"rule": bpgpu.Rprop(), "batch_size": 8}, "cannot use mini-batches"),
        ({"rule": bpgpu.Rprop(), "schedule": bpgpu.Cosine()}, "be Constant, got Cosine"),
        ({"validation": 1.5}, "HoldOut.fraction must be"),
        ({"validation": "last"}, "validation must be"),
        ({"validation": bpgpu.Split([0, 40])}, r"outside \[0, 40\)"),
        ({"validation": (np.zeros((0, 3)), np.zeros((0, 2)))}, "validation=.* 1 row, got 0"),
        ({"callback": 3}, "callback must be"),
        ({"backend": "gpu"}, "Unknown backend"),
        ({"backend": "cpu", "precision": "mixed"}, "tensor cores"),
        ({"checkpoint": "no/such/directory/run.npz"}, "Cannot write"),
    ],
)
def test_invalid_argument_raises_input_error(settings, message, samples):
    arguments = {"inputs": samples[0], "targets": samples[1], "epochs": 1} | settings
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.train(NETWORK, **arguments)


@pytest.mark.parametrize(
    ("networks", "message"),
    [
        ([], "at least one Network"),
        ([NETWORK, bpgpu.Network([3, 5, 5, 2])], "differ only in the width"),
        ([NETWORK] * 65_536, "Too many members"),
        ([bpgpu.Network([3, 1000, 1000, 2])] * 65_535, "GiB of memory"),
    ],
    ids=["none", "depths", "members", "memory"],
)
def test_incompatible_members_are_rejected(networks, message, samples):
    with pytest.raises(bpgpu.InputError, match=message):
        bpgpu.train_many(networks, *samples)


def test_array_interface_imports_no_heavy_dependency():
    heavy = "{'numba', 'pandas', 'sklearn', 'cupy', 'typer'}"
    script = f"import sys, bpgpu; bpgpu.train, bpgpu.Network; assert not {heavy} & {{*sys.modules}}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_diverged_mini_batch_run_restores_best_weights(samples):
    networks = [bpgpu.Network([3, 8, 2], ["relu", "linear"], seed) for seed in range(20)]
    schedules = [bpgpu.Constant(rate) for rate in np.linspace(0.5, 2, 20)]
    settings = {"batch_size": 40, "rule": bpgpu.Momentum(), "schedule": schedules}
    inputs, targets = 2 * samples[0], 5 * samples[1]
    results = bpgpu.train_many(networks, inputs, targets, 50, **settings)
    diverged = [result for result in results if result.stop_reason == "diverged"]
    assert any(result.kept_epoch for result in diverged)
    for result in diverged:
        residuals = bpgpu.recall(result.network, inputs) - targets
        assert np.sqrt(np.mean(residuals**2)) == pytest.approx(np.nanmin(result.history.rms), 1e-5)


def test_single_transposed_row_keeps_all_target_columns():
    network, inputs = bpgpu.Network([2, 3], seed=0), np.float32([[0.5], [-1]]).T
    targets = np.float32([[0.1], [0.9], [0.4]]).T
    actual, expected = (
        bpgpu.train(network, inputs, targets, 2, backend=name).rms for name in ("cpu", "reference")
    )
    assert actual == pytest.approx(expected, 1e-5)
